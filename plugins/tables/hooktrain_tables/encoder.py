"""Implements the feature encoding in TensorFlow ops, so that an exported model accepts raw columns."""

import math
import unicodedata
from collections.abc import Mapping, Sequence

import keras
import tensorflow as tf

from hooktrain_tables.features import SECONDS_PER_DAY, CategoricalFeature, Feature, NumericFeature

_ISO_DATE_PATTERN = (
    r"^(\d{4})-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
    r"(?:[T ](\d\d):(\d\d)(?::(\d\d(?:\.\d+)?))?(?:Z|([-+])(\d\d):?(\d\d)?)?)?$"
)


def build_encoder(features: Sequence[Feature]) -> keras.Model:
    """Build the model that encodes raw columns.

    Args:
        features: The fitted features, in input order.

    Returns:
        A model from a dict of columns to float32 inputs. Numeric columns are float64; categories and ISO 8601 dates
        are strings.
    """
    columns = {
        feature.name: keras.Input(
            (), dtype="float64" if feature.column_type == "number" else "string", name=f"column{i}"
        )
        for i, feature in enumerate(features)
    }
    for name, column in columns.items():
        column.name = name  # Keras warns if a tensor's name differs from its key, but rejects "/" in a layer's name
    return keras.Model(columns, Encoding(features)(columns), name="encoder")


class Encoding(keras.layers.Layer):
    """Encodes a dict of raw columns with the fitted `features`, and concatenates the results."""

    def __init__(self, features: Sequence[Feature]) -> None:
        super().__init__(name="encoding", dtype="float32", autocast=False)
        self._features = tuple(features)

    def compute_output_spec(self, columns: Mapping[str, keras.KerasTensor]) -> keras.KerasTensor:
        """Return the output spec directly, so that a run that exports nothing never traces `call`."""
        return keras.KerasTensor((None, sum(feature.width for feature in self._features)), "float32")

    def call(self, columns: Mapping[str, tf.Tensor]) -> tf.Tensor:
        encoded = [
            _encode_categorical(feature, columns[feature.name])
            if isinstance(feature, CategoricalFeature)
            else _encode_numeric(feature, columns[feature.name])
            for feature in self._features
        ]
        return tf.concat([tf.cast(tensor, tf.float32) for tensor in encoded], axis=1)


def _encode_numeric(feature: NumericFeature, column: tf.Tensor) -> tf.Tensor:
    values = _parse_iso_dates(_normalize_whitespace(column), feature.name) if feature.is_date else column
    if feature.fill is not None:
        values = tf.where(tf.math.is_nan(values), tf.constant(feature.fill, tf.float64), values)
    values = _assert_valid(values, tf.math.is_finite(values), feature.name, "an empty or infinite cell")
    angles = [values % period * (math.tau / period) for period in feature.periods]
    cyclic_inputs = [function(angle) for angle in angles for function in (tf.sin, tf.cos)]
    return tf.stack([(values - feature.mean) * feature.factor, *cyclic_inputs], axis=1)


def _encode_categorical(feature: CategoricalFeature, column: tf.Tensor) -> tf.Tensor:
    text = _normalize_whitespace(column)
    if not feature.takes_empty:
        text = _assert_valid(text, text != "", feature.name, "an empty cell")
    # TensorFlow has no Unicode normalization op, so both normal forms of each category are matched.
    variants = tf.constant(
        [[unicodedata.normalize(form, value) for value in feature.values] for form in ("NFC", "NFD")]
    )
    if not feature.keeps_case:
        text, variants = tf.strings.lower(text, "utf-8"), tf.strings.lower(variants, "utf-8")
    return tf.reduce_any(text[:, None, None] == variants, axis=1)


def _normalize_whitespace(text: tf.Tensor) -> tf.Tensor:
    return tf.strings.strip(tf.strings.regex_replace(text, r"[\s\pZ]+", " "))


def _parse_iso_dates(text: tf.Tensor, column_name: str) -> tf.Tensor:
    """Return Unix timestamps in seconds, with NaN for an empty cell."""
    is_empty = text == ""
    is_valid = is_empty | tf.strings.regex_full_match(text, _ISO_DATE_PATTERN)
    text = _assert_valid(text, is_valid, column_name, "a date that is not ISO 8601")

    def extract_number(replacement: str) -> tf.Tensor:
        digits = tf.strings.regex_replace(tf.where(is_empty, "1970-01-01", text), _ISO_DATE_PATTERN, replacement)
        return tf.strings.to_number(digits, tf.float64)

    year, month, day, hour, minute, second = (extract_number(rf"0\{group}") for group in range(1, 7))
    # In a year that starts in March, the leap day is last, and every 5 months have 153 days.
    year, month = year - tf.cast(month < 3, tf.float64), (month + 9) % 12
    days = 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day - 719_469
    utc_offset_minutes = 60 * extract_number(r"\70\8") + extract_number(r"\70\9")  # group 7 is the sign
    seconds = SECONDS_PER_DAY * days + 3600 * hour + 60 * (minute - utc_offset_minutes) + second
    return tf.where(is_empty, tf.constant(math.nan, tf.float64), seconds)


def _assert_valid(values: tf.Tensor, is_valid: tf.Tensor, column_name: str, problem: str) -> tf.Tensor:
    """Return `values`, with a control dependency on an assertion that all of `is_valid` is true."""
    assertion = tf.Assert(tf.reduce_all(is_valid), [f'The column "{column_name}" has {problem}.'])
    with tf.control_dependencies([assertion]):
        return tf.identity(values)

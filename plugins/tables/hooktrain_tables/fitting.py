"""Fits the features on the training rows, and encodes any rows with them."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from core import UsageError
from hooktrain_tables.columns import ColumnChunk, Mask
from hooktrain_tables.features import CategoricalFeature, Feature, NumericFeature, to_integer_codes
from hooktrain_tables.messages import (
    format_list,
    format_list_override,
    format_location,
    quote_value,
    suggest_categorical,
    suggest_drop,
    suggest_id_or_drop,
    suggest_missing,
)
from hooktrain_tables.numbers import NUMBER_LIKE_PATTERN
from hooktrain_tables.parsing import ParsedTable
from hooktrain_tables.schema import matches_majority
from hooktrain_tables.settings import Settings

MIN_ROWS_FOR_ID_DETECTION = 30
"""With at least this many rows, a text column whose values are all unique is rejected as identifiers."""
_CELLS_PER_BATCH = 1 << 20
_INSIGNIFICANT_CHARACTERS = re.compile(r"""[\s\0_'"\u2018-\u201f\u200b]|[.,]$|(?<=\w)[-\u2010-\u2014](?=\w)""")


def fit_features(table: ParsedTable, train_mask: Mask, settings: Settings) -> list[Feature]:
    """Fit the encoding of every feature column.

    Args:
        table: The training file.
        train_mask: Selects the training rows of `table`.
        settings: The `data.*` settings.

    Returns:
        The features, in the order of `table.schema.feature_types`.

    Raises:
        UsageError: A column is empty in every training row, or cannot be encoded.
    """
    features: list[Feature] = []
    for name, column_type in table.schema.feature_types.items():
        values = table.read_column(name)[train_mask]
        if (is_empty := np.isnan(values)).all():
            raise UsageError(f'{table.reader.path}, column "{name}": every training row is empty. {suggest_drop(name)}')
        if column_type == "category":
            features.append(fit_categorical(table, name, to_integer_codes(values), settings).apply_fill(settings.fill))
        else:
            values = values[~is_empty] if is_empty.any() else values
            features.append(NumericFeature.fit(name, column_type == "date", values, settings.fill))
    return features


def fit_categorical(table: ParsedTable, name: str, codes: NDArray[np.intp], settings: Settings) -> CategoricalFeature:
    """Fit the categories of a feature or target column.

    Args:
        table: The training file.
        name: The column name.
        codes: The vocabulary codes of the rows to fit on, with -1 for an empty cell.
        settings: The `data.*` settings.

    Returns:
        The fitted feature.

    Raises:
        UsageError: The column is not declared categorical, and is mostly numeric or has no repeated value.
    """
    vocabulary = table.vocabularies[name]
    values = vocabulary.values
    is_target = name == table.schema.target_name
    is_declared = name in map(table.reader.find_column, settings.categorical)
    unique = ColumnChunk(table.reader.path, name, pa.array(values, pa.string()), np.array(vocabulary.first_row_numbers))
    if not is_declared and not (is_target and settings.kind == "classification"):
        # The sample from which the column type was inferred may have contained only the non-numeric value.
        if matches_majority(unique, NUMBER_LIKE_PATTERN):
            is_non_numeric = ~unique.match_pattern(NUMBER_LIKE_PATTERN)
            if is_non_numeric.any():
                hint = f"{suggest_missing(values[is_non_numeric.argmax()])} {suggest_categorical(name)}"
                raise unique.build_error(is_non_numeric, "is not a number.", hint)
        if len(values) == table.row_count >= MIN_ROWS_FOR_ID_DETECTION:
            problem = "occurs once, like every value in the column, so the model cannot generalize from it."
            raise unique.build_error(0, problem, suggest_id_or_drop(name))
    counts = zip(["", *values], np.bincount(codes + 1, minlength=len(values) + 1).tolist(), strict=True)
    return CategoricalFeature.fit(name, {value: count for value, count in counts if count}, is_declared)


def encode_inputs(
    table: ParsedTable, features: Sequence[Feature], split_masks: Mapping[str, Mask]
) -> dict[str, NDArray[np.float32]]:
    """Encode the feature columns.

    Args:
        table: The rows to encode.
        features: The fitted features, in the order of `table.schema.feature_types`.
        split_masks: The rows of each split, by split name.

    Returns:
        The inputs of each split, of shape `(rows, inputs)`.

    Raises:
        UsageError: The inputs exceed `data.max_gb`.
    """
    end_offsets = np.cumsum([feature.width for feature in features]).tolist()
    input_width = end_offsets[-1]
    table.check_size_limit(table.row_count, input_width)
    # Maps vocabulary codes to category indices. The code of an empty cell, -1, selects the trailing "".
    category_indices = {
        i: feature.get_indices([*table.vocabularies[name].values, ""])
        for i, (name, feature) in enumerate(zip(table.schema.feature_types, features, strict=True))
        if isinstance(feature, CategoricalFeature)
    }
    inputs = {split: np.empty((int(mask.sum()), input_width), np.float32) for split, mask in split_masks.items()}
    rows_written = dict.fromkeys(split_masks, 0)
    batch_size = max(256, _CELLS_PER_BATCH // input_width)
    for row_slice, block in table.read_blocks():
        for start in range(0, block.shape[1], batch_size):
            batch = block[:, start : start + batch_size]
            encoded = np.empty((input_width, batch.shape[1]), np.float32)
            for i, feature in enumerate(features):
                out = encoded[end_offsets[i] - feature.width : end_offsets[i]]
                if isinstance(feature, CategoricalFeature):
                    feature.encode(category_indices[i][to_integer_codes(batch[i])], out)
                else:
                    feature.encode(batch[i], out)
            for split, mask in split_masks.items():
                split_rows = encoded.T[mask[row_slice][start : start + batch_size]]
                inputs[split][rows_written[split] : rows_written[split] + len(split_rows)] = split_rows
                rows_written[split] += len(split_rows)
    return inputs


def generate_category_notes(table: ParsedTable, features: Sequence[Feature]) -> Iterator[str]:
    """Yield notes on the values in `table` that are unknown to `features`, merged, or near-duplicates."""
    for name, feature in zip(table.schema.feature_types, features, strict=True):
        if isinstance(feature, CategoricalFeature):
            vocabulary = table.vocabularies[name]
            values = vocabulary.values
            if unknown_codes := np.flatnonzero(feature.get_indices(values) < 0).tolist():
                location = format_location(table.reader.path, vocabulary.first_row_numbers[unknown_codes[0]], name)
                unknown_values = format_list((quote_value(values[code]) for code in unknown_codes), 3)
                yield f"{location}: no training row has {unknown_values}. Unknown categories are encoded as all zeros."
            yield from generate_spelling_notes(feature, values)


def generate_spelling_notes(feature: CategoricalFeature, values: Sequence[str]) -> Iterator[str]:
    """Yield notes on `values` that `feature` merges, and on categories that differ only in punctuation or spacing."""
    if pair := _describe_first_collision(values, feature.get_lookup_key):
        yield (
            f'In "{feature.name}", spellings such as {pair} are merged into one category. '
            f"To keep them separate, add {format_list_override('categorical', feature.name)}."
        )
    if pair := _describe_first_collision(feature.values, _strip_insignificant_characters):
        yield f'In "{feature.name}", {pair} are separate categories. If they are equivalent, correct the file.'


def _strip_insignificant_characters(value: str) -> str:
    return _INSIGNIFICANT_CHARACTERS.sub("", unicodedata.normalize("NFKC", value))


def _describe_first_collision(values: Sequence[str], get_key: Callable[[str], str]) -> str | None:
    """Return the first two distinct `values` with the same key, formatted for a message, or None."""
    values_by_key: dict[str, str] = {}
    for value in values:
        if (first := values_by_key.setdefault(get_key(value), value)) != value:
            return f"{quote_value(first)} and {quote_value(value)}"
    return None

"""Selects a table's columns, and infers the type of each from a sample of its first cells."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from core import UsageError
from hooktrain_tables.columns import ColumnChunk, ColumnType
from hooktrain_tables.dates import DATE_LIKE_PATTERN
from hooktrain_tables.messages import format_list_override, suggest_drop, suggest_id_or_drop
from hooktrain_tables.numbers import NUMBER_LIKE_PATTERN
from hooktrain_tables.readers import TableReader
from hooktrain_tables.settings import Settings

MAX_SAMPLE_SIZE = 2000


@dataclass(frozen=True)
class Schema:
    """The columns to read from one file, with names spelled as in that file.

    Attributes:
        feature_types: The type of each feature column, in input order.
        target_name: The target column, or None if the file has no targets.
        target_type: The type of the target column.
        id_name: The id column, or None to use row indices.
        samples: The first non-empty cells of each feature column and of the target column.
    """

    feature_types: dict[str, ColumnType]
    target_name: str | None
    target_type: ColumnType
    id_name: str | None
    samples: dict[str, ColumnChunk]


def infer_schema(reader: TableReader, settings: Settings) -> Schema:
    """Return the schema of the training file that `reader` reads. Types that `settings` declares take precedence.

    Raises:
        UsageError: The settings name an unknown column, conflict or leave no features, or a column is empty or
            appears to contain ids.
    """
    names_by_setting = {
        key: [reader.require_column(name, f"data.{key}") for name in getattr(settings, key)]
        for key in ("use", "drop", "categorical", "numeric")
    }
    target_name = reader.require_column(settings.target, "data.target")
    id_name = reader.require_column(settings.id, "data.id") if settings.id else reader.find_column("id")
    if not settings.id and id_name in (target_name, *(name for names in names_by_setting.values() for name in names)):
        id_name = None
    if id_name == target_name:
        raise UsageError(f'data.id and data.target both name the column "{target_name}".')
    if conflicting_names := set(names_by_setting["categorical"]) & set(names_by_setting["numeric"]):
        raise UsageError(f'"{conflicting_names.pop()}" is in both data.categorical and data.numeric.')
    excluded_names = {target_name, id_name, *names_by_setting["drop"]}
    feature_names = [
        reader.require_column(name, "the model")  # rejects duplicate column names
        for name in dict.fromkeys(names_by_setting["use"] or reader.column_names)
        if name not in excluded_names
    ]
    if not feature_names:
        raise UsageError(
            f'{reader.path} has no feature column to predict "{target_name}" from. '
            f"Columns: {', '.join(reader.column_names)}."
        )

    samples = sample_columns(reader, [*feature_names, target_name], settings.missing)
    for name, sample in samples.items():
        if not sample:
            hint = "" if name == target_name else f" {suggest_drop(name)}"
            raise UsageError(f'{reader.path}, column "{name}": every row is empty.{hint}')
    declared_types: dict[str, ColumnType] = dict.fromkeys(names_by_setting["categorical"], "category")
    declared_types.update(dict.fromkeys(names_by_setting["numeric"], "number"))
    feature_types = {name: declared_types.get(name) or _infer_feature_type(samples[name]) for name in feature_names}
    target_type = declared_types.get(target_name) or _infer_target_type(samples[target_name], settings)
    return Schema(feature_types, target_name, target_type, id_name, samples)


def sample_columns(reader: TableReader, names: Sequence[str], missing_markers: list[str]) -> dict[str, ColumnChunk]:
    """Sample each column from the first chunk in which it has a non-empty cell.

    Args:
        reader: The file's reader.
        names: The columns to sample.
        missing_markers: The values that count as empty.

    Returns:
        Up to `MAX_SAMPLE_SIZE` non-empty cells per column name. The sample of an all-empty column has length 0.

    Raises:
        UsageError: The file has no data rows.
    """
    samples: dict[str, ColumnChunk] = {}
    for chunk in reader.read_chunks(names):
        for column in chunk:
            if not samples.get(column.name):
                column = (column.to_text() if column.is_text else column).nullify_missing(missing_markers)
                has_value = ~column.get_null_mask()
                samples[column.name] = column.filter_rows(has_value & (np.cumsum(has_value) <= MAX_SAMPLE_SIZE))
        if all(samples.values()):
            break
    if not samples:
        raise UsageError(f"{reader.path} has a header, but no rows.")
    return samples


def matches_majority(column: ColumnChunk, pattern: str) -> bool:
    """Return whether `pattern` matches at least half of the cells, or at least half of the distinct values.

    The second test covers a column whose most frequent value is a placeholder such as "none".
    """
    matches = column.match_pattern(pattern)
    distinct_match_count = pc.count_distinct(column.filter_rows(matches).values).as_py()
    return bool(matches.mean() >= 0.5 or 2 * distinct_match_count >= pc.count_distinct(column.values).as_py())


def _infer_column_type(sample: ColumnChunk) -> ColumnType:
    if not sample.is_text:
        return "date" if pa.types.is_temporal(sample.values.type) else "number"
    with suppress(pa.ArrowInvalid):  # fast path: avoids compiling the patterns once per column of a wide table
        sample.values.cast(pa.float64())
        return "number"
    if matches_majority(sample, DATE_LIKE_PATTERN):
        return "date"
    return "number" if matches_majority(sample, NUMBER_LIKE_PATTERN) else "category"


def _infer_feature_type(sample: ColumnChunk) -> ColumnType:
    column_type = _infer_column_type(sample)
    is_float = pa.types.is_floating(sample.values.type)
    if column_type == "number" and not is_float and sample.to_text().match_pattern(r"\d{16,}").all():
        numeric_override = format_list_override("numeric", sample.name)
        hint = f"{suggest_id_or_drop(sample.name)} To treat it as numeric, add {numeric_override}."
        raise sample.build_error(0, "has 16 or more digits, so the column looks like ids.", hint)
    return column_type


def _infer_target_type(sample: ColumnChunk, settings: Settings) -> ColumnType:
    if settings.kind == "regression":
        return "number"
    text = sample.to_text()
    if text.match_pattern(r"0\d+|\d{16,}").any() and text.match_pattern(r"\d+").all():
        return "category"  # leading zeros and long integers would not round-trip through a float
    if settings.kind == "classification":
        return "number" if text.match_pattern(r"-?\d+(\.0*)?").all() else "category"
    return "number" if _infer_column_type(sample) == "number" else "category"

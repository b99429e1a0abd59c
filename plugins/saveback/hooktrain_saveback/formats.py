"""Writes and reads one part file in each format. Writing is deterministic: the same table gives the same bytes."""

import gzip
import json
import math
import re
import zipfile
from collections.abc import Callable, Iterator
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv, parquet

from core import UsageError
from hooktrain_saveback import columns
from hooktrain_saveback.manifests import Format

# Matches the start of text that a spreadsheet would evaluate as a formula. Text that already looks escaped is escaped
# again, so that unescaping is lossless.
_FORMULA_PATTERN = r"('*(?:\s*[=+\-@＝＋－＠]|[\t\r\n]))"  # noqa: RUF001
_TEXT_ESCAPES = str.maketrans({"\\": r"\\", "\t": r"\t", "\n": r"\n", "\r": r"\r"})
_VALUES_PER_BATCH = 1 << 18


def write_parquet(table: pa.Table, path: Path) -> None:
    """Write `table` to `path` as zstd-compressed Parquet."""
    parquet.write_table(table, path, compression="zstd")


def read_parquet(path: Path, schema: pa.Schema) -> pa.Table:
    """Read the Parquet file at `path` as a table with `schema`."""
    return parquet.read_table(path, schema=schema)


def write_jsonl(table: pa.Table, path: Path) -> None:
    """Write `table` to `path` as gzipped JSON Lines.

    Raises:
        UsageError: A value has no JSON representation.
    """
    with gzip.GzipFile(path, "wb", compresslevel=6, mtime=0) as file:
        for batch in _iterate_batches(table):
            file.write("".join(f"{_to_json(record)}\n" for record in batch.to_pylist()).encode())


def read_jsonl(path: Path, schema: pa.Schema) -> pa.Table:
    """Read the gzipped JSON Lines file at `path` as a table with `schema`."""
    with gzip.open(path) as file:
        records = [json.loads(line) for line in file]
    arrays = [_from_json([record.get(field.name) for record in records], field.type) for field in schema]
    return pa.table(arrays, schema=schema)


def write_csv(table: pa.Table, path: Path) -> None:
    """Write `table` to `path` as CSV, with nested values as JSON and with spreadsheet formulas escaped.

    Raises:
        UsageError: A value has no JSON representation.
    """

    def encode_column(column: pa.Array) -> pa.Array:
        if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
            return pa.array([None if value is None else _to_json(value) for value in column.to_pylist()], pa.string())
        is_text = pa.types.is_string(column.type)
        return pc.replace_substring_regex(column, f"^{_FORMULA_PATTERN}", r"'\1") if is_text else column

    header = encode_column(pa.array(table.column_names)).to_pylist()
    with path.open("wb") as file:
        for batch_index, batch in enumerate(_iterate_batches(table)):
            options = csv.WriteOptions(include_header=batch_index == 0)
            csv.write_csv(pa.table([encode_column(column) for column in batch.columns], header), file, options)


def read_csv(path: Path, schema: pa.Schema) -> pa.Table:
    """Read the CSV file at `path` as a table with `schema`, reversing the encoding of `write_csv`."""

    def decode_column(cells: pa.ChunkedArray, arrow_type: pa.DataType) -> pa.Array | pa.ChunkedArray:
        if pa.types.is_nested(arrow_type):
            return _from_json([cell and json.loads(cell) for cell in cells.to_pylist()], arrow_type)
        if pa.types.is_null(arrow_type):
            return pa.nulls(len(cells))
        return pc.replace_substring_regex(cells, f"^'{_FORMULA_PATTERN}", r"\1").cast(arrow_type)

    table = csv.read_csv(
        path,
        csv.ReadOptions(column_names=schema.names, skip_rows_after_names=1, block_size=path.stat().st_size + 1),
        csv.ParseOptions(newlines_in_values=True),
        csv.ConvertOptions(
            column_types=dict.fromkeys(schema.names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    return pa.table([decode_column(table[field.name], field.type) for field in schema], schema=schema)


def write_text(table: pa.Table, path: Path) -> None:
    """Write `table` to `path` as one tab-separated line per row, with lists joined by spaces.

    Raises:
        UsageError: A value inside a dict has no JSON representation.
    """

    def format_value(value: object) -> str:
        if isinstance(value, list):
            return " ".join(map(format_value, value))
        if isinstance(value, float):
            return format(value, ".9g")  # 9 significant digits round-trip every float32
        return "" if value is None else _to_json(value) if isinstance(value, dict) else str(value)

    with path.open("w", encoding="utf-8", newline="\n") as file:
        for batch in _iterate_batches(table):
            for record in batch.to_pylist():
                print(*(format_value(value).translate(_TEXT_ESCAPES) for value in record.values()), sep="\t", file=file)


def write_npz(table: pa.Table, path: Path) -> None:
    """Write `table` to `path` as NumPy arrays. A ragged column is stored as flat values plus row splits.

    Raises:
        UsageError: A column contains dicts or missing values.
    """
    arrays: dict[str, NDArray[Any]] = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        values, lengths = columns.flatten_column(name, column)
        values = np.array(values.tolist()) if values.dtype == object else values
        if columns.is_ragged(lengths):
            arrays |= {f"{name}.row_splits{i}": np.cumsum([0, *level]) for i, level in enumerate(lengths)}
            arrays[name] = values
        else:
            arrays[name] = columns.to_dense(values, lengths)
    # With np.savez, a column named "file" would collide with the `file` parameter.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read_npz(path: Path, schema: pa.Schema) -> pa.Table:
    """Read the npz file at `path` as a table with `schema`."""
    with np.load(path, allow_pickle=False) as arrays:

        def read_column(name: str) -> pa.Array:
            row_splits = [arrays[key] for key in arrays if re.fullmatch(rf"{re.escape(name)}\.row_splits\d+", key)]
            return columns.nest_values(columns.to_column(arrays[name]), row_splits)

        return pa.table([read_column(field.name).cast(field.type) for field in schema], schema=schema)


WRITERS: dict[Format, Callable[[pa.Table, Path], None]] = {
    "parquet": write_parquet,
    "jsonl": write_jsonl,
    "csv": write_csv,
    "text": write_text,
    "npz": write_npz,
}
READERS: dict[Format, Callable[[Path, pa.Schema], pa.Table]] = {
    "parquet": read_parquet,
    "jsonl": read_jsonl,
    "csv": read_csv,
    "npz": read_npz,
}


def _iterate_batches(table: pa.Table) -> Iterator[pa.RecordBatch]:
    """Yield batches of about `_VALUES_PER_BATCH` values, since numbers take ten times the memory as Python objects."""
    yield from table.to_batches(max(1, _VALUES_PER_BATCH * len(table) // max(1, table.nbytes // 4)))


def _to_json(value: object) -> str:
    """Serialize `value` as strict JSON, in which NaN, infinities and dates become strings."""

    def replace_non_finite(item: object) -> object:
        if isinstance(item, list):
            return [replace_non_finite(element) for element in item]
        if isinstance(item, dict):
            return {key: replace_non_finite(element) for key, element in item.items()}
        return json.dumps(item) if isinstance(item, float) and not math.isfinite(item) else item

    def serialize_date(item: object) -> str:
        if not isinstance(item, date):
            raise UsageError(f"saveback can write a value of type {type(item).__name__} only with format=parquet.")
        return item.isoformat()

    def serialize_strictly(item: object) -> str:
        return json.dumps(item, allow_nan=False, ensure_ascii=False, separators=(",", ":"), default=serialize_date)

    try:
        return serialize_strictly(value)
    except UsageError:  # a subclass of ValueError
        raise
    except ValueError:
        return serialize_strictly(replace_non_finite(value))


def _from_json(values: list[Any], arrow_type: pa.DataType) -> pa.Array:
    """Convert parsed JSON values to an array of `arrow_type`, restoring those that `_to_json` wrote as strings."""

    def restore_value(value: object, value_type: pa.DataType) -> object:
        if isinstance(value, list):
            return [restore_value(item, value_type.value_type) for item in value]
        if isinstance(value, dict):
            return {key: restore_value(item, value_type.field(key).type) for key, item in value.items()}
        if isinstance(value, str) and value_type != pa.string():
            return pa.scalar(value).cast(value_type).as_py()
        return value

    return pa.array([restore_value(value, arrow_type) for value in values], arrow_type)

"""Selects a reader by file suffix, and implements the Parquet and JSON Lines readers."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from numpy.typing import NDArray

from core import UsageError
from hooktrain_tables.columns import ColumnChunk, get_column_key, normalize_text
from hooktrain_tables.delimited import DelimitedReader
from hooktrain_tables.messages import format_list_override, format_location
from hooktrain_tables.readers import Chunk, TableReader, TextReader

CELLS_PER_CHUNK = 1 << 19
COLUMN_DISCOVERY_RECORDS = 10_000


def open_table(path: Path, encoding: str | None, expected_names: Sequence[str]) -> TableReader:
    """Open a file with the reader for its suffix.

    Args:
        path: The file.
        encoding: The encoding of a text file, or None to detect it.
        expected_names: Column names that the header of a delimited file is likely to contain.

    Returns:
        The reader.

    Raises:
        UsageError: The file is missing, unreadable or in an unsupported format.
    """
    if path.is_dir():
        raise UsageError(f"{path} is a directory. Specify a file.")
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    suffix = (path.with_suffix("") if path.suffix in (".gz", ".bz2", ".zst") else path).suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise UsageError(f"{path} is a workbook. Save its sheet as CSV.")
    with _convert_read_errors(path):
        if suffix in (".parquet", ".pq"):
            return ParquetReader(path)
        if suffix in (".jsonl", ".ndjson", ".json"):
            return JsonLinesReader(path, encoding)
        return DelimitedReader(path, encoding, expected_names)


class ParquetReader(TableReader):
    """Reads the Parquet file at `path`. Columns other than numbers, dates and timestamps become text."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with pyarrow.parquet.ParquetFile(path) as file:
            self.estimated_row_count = file.metadata.num_rows
            # pandas stores an unnamed index as a column.
            field_names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        self.column_names = [normalize_text(name) for name in field_names]
        self._field_names = dict(zip(self.column_names, field_names, strict=True))

    def read_chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        field_names = [self._field_names[name] for name in names]
        next_row_number = 1
        with (
            _convert_read_errors(self.path),
            pyarrow.parquet.ParquetFile(self.path, buffer_size=1 << 16, pre_buffer=False) as file,
        ):
            batches = file.iter_batches(_get_rows_per_chunk(len(names)), columns=field_names, use_threads=False)
            for batch in filter(len, batches):
                row_numbers = np.arange(next_row_number, next_row_number + len(batch))
                next_row_number += len(batch)
                columns = [
                    ColumnChunk(self.path, name, batch.column(self._field_names[name]), row_numbers) for name in names
                ]
                yield [column if _is_number_or_date(column.values.type) else column.to_text() for column in columns]


class JsonLinesReader(TextReader):
    """Reads JSON Lines. Numbers stay text, so that long ids keep their precision.

    The columns are the keys of the first `COLUMN_DISCOVERY_RECORDS` records. The arguments are those of `TextReader`.
    """

    def __init__(self, path: Path, encoding: str | None) -> None:
        super().__init__(path, encoding)
        self._discovered_names: dict[str, str] = {}
        for _ in islice(self._read_records(), COLUMN_DISCOVERY_RECORDS):
            pass
        self.column_names = list(self._discovered_names.values())

    def read_chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        records = self._read_records()
        while batch := list(islice(records, _get_rows_per_chunk(len(names)) // 8 + 1)):
            row_numbers = np.array([row_number for row_number, _ in batch])
            yield [self._build_column(name, [record.get(name) for _, record in batch], row_numbers) for name in names]
        if ignored_names := list(self._discovered_names.values())[len(self.column_names) :]:
            self.notes = [
                f'"{name}" is absent from the first {COLUMN_DISCOVERY_RECORDS:,} rows of {self.path}, and is ignored.'
                for name in ignored_names
            ]

    def _build_column(self, name: str, values: list[object], row_numbers: NDArray[np.int64]) -> ColumnChunk:
        if not set(map(type, values)) <= {str, type(None)}:
            for row_number, value in zip(row_numbers, values, strict=True):
                if isinstance(value, list | dict):
                    raise UsageError(
                        f"{format_location(self.path, row_number, name)}: the cell contains a JSON array or object.\n"
                        f"Split it into one column per value, or add {format_list_override('drop', name)}."
                    )
            values = [json.dumps(value) if isinstance(value, bool) else value for value in values]
        return ColumnChunk(self.path, name, pa.array(values, pa.string()), row_numbers)

    def _read_records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each row number and record, and add new keys to `_discovered_names`."""
        decoder = json.JSONDecoder(
            parse_int=str, parse_float=str, parse_constant=lambda constant: None if constant == "NaN" else constant
        )
        canonical_names: set[str] = set()
        try:
            with self.open_text() as lines:
                for row_number, line in enumerate(lines, 1):
                    if not (text := line.strip().lstrip("\ufeff")):
                        continue
                    try:
                        record = decoder.decode(text)
                    except ValueError:
                        record = None
                    if not isinstance(record, dict):
                        raise UsageError(f"{self.path}, row {row_number}: each line must be one valid JSON object.")
                    if not record.keys() <= canonical_names:
                        record = {
                            self._discovered_names.setdefault(get_column_key(name), normalize_text(name)): value
                            for name, value in record.items()
                        }
                        canonical_names.update(record)
                    yield row_number, record
        except UnicodeError:
            raise self.build_decode_error() from None


@contextmanager
def _convert_read_errors(path: Path) -> Iterator[None]:
    """Convert I/O and Arrow errors to `UsageError`."""
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise UsageError(f"{path} cannot be read: {error}") from None


def _get_rows_per_chunk(column_count: int) -> int:
    return max(256, CELLS_PER_CHUNK // column_count)


def _is_number_or_date(arrow_type: pa.DataType) -> bool:
    predicates = (pa.types.is_integer, pa.types.is_floating, pa.types.is_timestamp, pa.types.is_date)
    return any(predicate(arrow_type) for predicate in predicates)

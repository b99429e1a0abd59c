"""Reads CSV and other delimited text. The header is located by its column names, and Arrow parses the data rows."""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from core import UsageError
from hooktrain_tables.columns import ColumnChunk, Mask, get_column_key, normalize_text
from hooktrain_tables.messages import quote_value
from hooktrain_tables.readers import Chunk, TextReader

DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 100
BLOCK_BYTES = 4 << 20


class _Record(NamedTuple):
    """One row, split at a candidate delimiter. A quoted line break makes a row span several lines."""

    cells: list[str]
    delimiter: str
    row_number: int
    last_line_number: int


class DelimitedReader(TextReader):
    """Reads delimited text, and detects its delimiter and header row.

    Args:
        path: The file.
        encoding: The text encoding, or None to detect it.
        expected_names: Column names that the header is likely to contain.

    Raises:
        UsageError: The file is not text or has no header.
    """

    delimiter: str

    def __init__(self, path: Path, encoding: str | None, expected_names: Sequence[str]) -> None:
        super().__init__(path, encoding)
        expected_keys = set(map(get_column_key, expected_names))
        records_by_delimiter = {delimiter: _parse_records(self.head, delimiter) for delimiter in DELIMITERS}
        candidates = [record for records in records_by_delimiter.values() for record in records]
        if not candidates:
            raise UsageError(f"{path} has no header. Its first row must contain the column names.")
        candidates.sort(key=lambda record: record.row_number)
        self._header = header = max(candidates, key=lambda record: _score_header(record.cells, expected_keys))
        # In a single-column file, a comma is part of a number.
        self.delimiter = header.delimiter if len(header.cells) > 1 else "\t"
        self._header_names = [normalize_text(name) for name in header.cells]
        self.column_names = [name for name in self._header_names if name]
        data_records = records_by_delimiter[self.delimiter][header.row_number :]
        data_rows = [record.cells for record in data_records if any(record.cells)]
        self._column_count = _infer_column_count(self._header_names, data_rows)
        unnamed_column_notes = [
            f"Column {index + 1} of {path} has no name, and is ignored."
            for index, name in enumerate(self._header_names)
            if not name and any(index < len(cells) and cells[index].strip() for cells in data_rows)
        ]
        self.notes = [*self.notes, *unnamed_column_notes]

    def read_chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        indices = {name: index for index, name in enumerate(self._header_names)}
        last_name = self._header_names[: self._column_count][-1]
        last_column = None
        for batch, row_numbers in self._read_batches():
            columns = [ColumnChunk(self.path, "", values, row_numbers) for values in batch.columns]
            if (is_nonblank := _get_nonblank_row_mask(columns)).any():
                last_column = ColumnChunk(self.path, last_name, batch.columns[-1], row_numbers).filter_rows(is_nonblank)
                yield [
                    ColumnChunk(self.path, name, batch.column(indices[name]), row_numbers).filter_rows(is_nonblank)
                    for name in names
                ]
        if last_column:
            self._check_quote_closed(last_column)

    def _check_quote_closed(self, last_column: ColumnChunk) -> None:
        """Detect an unclosed quote, for which Arrow silently puts the rest of the file into the last cell."""
        text = last_column.values[-1].as_py() or ""
        if "\n" in text and text.partition("\n")[2].count(self.delimiter) >= self._column_count - 1:
            raise last_column.build_error(
                len(last_column) - 1, "extends to the end of the file.", "Add the closing quote."
            )

    def _read_batches(self) -> Iterator[tuple[pa.RecordBatch, NDArray[np.int64]]]:
        """Yield batches of string columns, each with its row numbers."""
        header = self._header
        skipped_row_numbers: list[int] = []
        invalid_rows: list[pyarrow.csv.InvalidRow] = []
        # Arrow counts `skip_rows` in lines, and everything after them in rows.
        row_offset = header.row_number - header.last_line_number

        def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
            if row.text.replace(self.delimiter, "").strip(' \t"\x1a'):
                invalid_rows.append(row)
                return "error"
            skipped_row_numbers.append(row.number + row_offset)
            return "skip"

        field_names = [str(index) for index in range(self._column_count)]
        next_row_number = header.row_number + 1
        has_space_before_quotes = f'{self.delimiter} "' in self.head
        try:
            with pyarrow.csv.open_csv(
                self.path,
                pyarrow.csv.ReadOptions(
                    use_threads=False,  # Arrow reports row numbers only when single-threaded
                    block_size=BLOCK_BYTES,
                    skip_rows=header.last_line_number,
                    column_names=field_names,
                    encoding=self.encoding,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=handle_invalid_row,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(field_names, pa.string()), null_values=[""], strings_can_be_null=True
                ),
            ) as reader:
                for batch in filter(len, reader):
                    row_numbers = np.arange(next_row_number, next_row_number + len(batch) + len(skipped_row_numbers))
                    row_numbers = row_numbers[~np.isin(row_numbers, skipped_row_numbers)][: len(batch)]
                    next_row_number = row_numbers[-1] + 1
                    skipped_row_numbers[:] = [number for number in skipped_row_numbers if number >= next_row_number]
                    yield _strip_quotes(batch) if has_space_before_quotes else batch, row_numbers
        except (pa.ArrowInvalid, UnicodeError) as error:
            if invalid_rows:
                row = invalid_rows[0]
                raise UsageError(
                    f"{self.path}, row {row.number + row_offset}: {quote_value(row.text)} has "
                    f"{row.actual_columns} cells, but the table has {self._column_count} columns.\n"
                    f"Correct or delete the row. A cell that contains {self.delimiter!r} must be quoted."
                ) from None
            if isinstance(error, UnicodeError) or "UTF8" in str(error):
                raise self.build_decode_error() from None
            ends_at_header = not self.head.split("\n", header.last_line_number)[header.last_line_number :]
            if ends_at_header or "Empty CSV" in str(error):
                return
            raise UsageError(
                f"{self.path} cannot be parsed after row {next_row_number}. Check for an unclosed quote. {error}"
            ) from None


def _parse_records(head: str, delimiter: str) -> list[_Record]:
    reader = csv.reader(io.StringIO(head, newline=""), delimiter=delimiter, skipinitialspace=True)
    records = []
    with suppress(csv.Error):  # with the wrong delimiter, a cell can exceed the field size limit
        for row_number, cells in enumerate(islice(reader, HEADER_SEARCH_ROWS), 1):
            records.append(_Record(cells, delimiter, row_number, reader.line_num))
    return records


def _score_header(cells: list[str], expected_keys: set[str]) -> tuple[int, int]:
    """Rank a candidate header by its count of expected names, then by its count of names with a letter."""
    keys = {get_column_key(cell) for cell in cells}
    return len(keys & expected_keys), sum(any(map(str.isalpha, key)) for key in keys)


def _infer_column_count(header: list[str], data_rows: list[list[str]]) -> int:
    """Return the number of cells per row, allowing a trailing delimiter on only the header or only the data rows."""
    cell_counts = {len(cells) for cells in data_rows if "".join(cells).strip()}
    if len(cell_counts) != 1:
        return len(header)
    (cell_count,) = cell_counts
    extra_cells = [*header[cell_count:], *(cell for cells in data_rows for cell in cells[len(header) :])]
    return len(header) if "".join(extra_cells).strip() else cell_count


def _strip_quotes(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Remove quotes that follow a space, which Arrow treats as part of the value."""
    return pa.record_batch(
        [pc.replace_substring_regex(values, '^ +"(.*)" *$', r"\1") for values in batch.columns], batch.schema
    )


def _get_nonblank_row_mask(columns: list[ColumnChunk]) -> Mask:
    is_nonblank = np.zeros(len(columns[0]), bool)
    for column in columns:
        is_nonblank |= ~column.to_text().get_null_mask()
        if is_nonblank.all():
            break
    return is_nonblank

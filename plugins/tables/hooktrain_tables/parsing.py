"""Validates a file in one pass, and converts each cell to a float: a number, a timestamp or a vocabulary code."""

import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from core import UsageError
from hooktrain_tables.columns import ColumnChunk, ColumnType, FloatArray, Mask, normalize_text
from hooktrain_tables.dates import DateParser
from hooktrain_tables.messages import suggest_drop, suggest_id_or_drop
from hooktrain_tables.numbers import NumberParser
from hooktrain_tables.readers import Chunk, TableReader
from hooktrain_tables.schema import Schema
from hooktrain_tables.settings import Settings

SPOOL_BYTES = 64 << 20


class Vocabulary:
    """Assigns consecutive codes to one column's distinct values, in order of first occurrence.

    Args:
        max_size: The maximum number of distinct values, or None for no limit.

    Attributes:
        first_row_numbers: The row in which each value first occurs, indexed by code.
    """

    def __init__(self, max_size: int | None) -> None:
        self.first_row_numbers: list[int] = []
        self._codes: dict[str, int] = {}
        self._max_size = max_size

    @property
    def size(self) -> int:
        return len(self._codes)

    @property
    def values(self) -> list[str]:
        """The distinct values, indexed by code."""
        return list(self._codes)

    def __call__(self, column: ColumnChunk) -> FloatArray:
        """Add the new values in `column`, and return the code of each cell, or NaN for an empty cell.

        Raises:
            UsageError: The number of distinct values exceeds `max_size`.
        """
        text = column.to_text()
        encoded = text.values.dictionary_encode()
        indices = encoded.indices.fill_null(-1).to_numpy()
        values = [normalize_text(value) for value in encoded.dictionary.to_pylist()]
        if not self._codes.keys() >= set(values):
            unique_indices, first_occurrences = np.unique(indices, return_index=True)
            for value, cell_index in zip(values, first_occurrences[unique_indices >= 0].tolist(), strict=True):
                if value not in self._codes:
                    self._add_value(value, text, cell_index)
        codes: FloatArray = np.array([*map(self._codes.get, values), np.nan])[indices]
        return codes

    def _add_value(self, value: str, column: ColumnChunk, cell_index: int) -> None:
        if self.size == self._max_size:
            raise column.build_error(
                cell_index,
                f"exceeds the limit of {self._max_size:,} distinct values in a categorical column.",
                f"{suggest_id_or_drop(column.name)} To allow more categories, increase data.max_categories.",
            )
        self._codes[value] = self.size
        self.first_row_numbers.append(int(column.row_numbers[cell_index]))


class ParsedTable:
    """A file's rows, parsed but not yet encoded, with NaN for an empty cell. Entering the context parses the file.

    Features need float64 until they are standardized, which takes twice the memory of the encoded inputs. They are
    therefore spooled to a temporary file once they exceed `SPOOL_BYTES`.

    Args:
        reader: The file's reader.
        schema: The columns to parse.
        settings: The `data.*` settings.
        input_width: The number of model inputs per row, or None if the encoding is not fitted yet.

    Attributes:
        row_count: The number of rows, excluding skipped ones.
        skipped_row_count: The number of rows that were skipped because their target is empty.
        vocabularies: The vocabulary of each categorical column, by column name.
        targets: The parsed target of each row, or None if `schema` has no target.
        ids: The id of each row.
        row_numbers: The number of each row in the file.

    Raises:
        UsageError: On entering, if a cell is invalid or a size limit is exceeded.
    """

    def __init__(self, reader: TableReader, schema: Schema, settings: Settings, input_width: int | None = None) -> None:
        self.reader, self.schema = reader, schema
        self.row_count = self.skipped_row_count = 0
        self.vocabularies: dict[str, Vocabulary] = {}
        self._settings, self._input_width = settings, input_width
        self._spool = tempfile.SpooledTemporaryFile(SPOOL_BYTES)  # noqa: SIM115
        self._block_row_counts: list[int] = []

    def __enter__(self) -> Self:
        try:
            self._parse_file()
        except BaseException:
            self._spool.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._spool.close()

    def read_column(self, name: str) -> FloatArray:
        """Return the parsed values of the feature column `name`."""
        names = list(self.schema.feature_types)
        column_index, values, start = names.index(name), np.empty(self.row_count), 0
        for row_count in self._block_row_counts:
            self._spool.seek(values.itemsize * (start * len(names) + column_index * row_count))
            self._spool.readinto(values[start : start + row_count].data)
            start += row_count
        return values

    def read_blocks(self) -> Iterator[tuple[slice, FloatArray]]:
        """Yield consecutive row ranges, each with its parsed values of shape `(features, rows)`."""
        self._spool.seek(0)
        start = 0
        for row_count in self._block_row_counts:
            block = np.empty((len(self.schema.feature_types), row_count))
            self._spool.readinto(block.data)
            yield slice(start, start + row_count), block
            start += row_count

    def check_size_limit(self, row_count: int, input_width: int) -> None:
        """Raise `UsageError` if `row_count` rows of `input_width` float32 inputs exceed `data.max_gb`."""
        if (size_gb := 4 * row_count * input_width / 1e9) > self._settings.max_gb:
            widest_name = max(self.vocabularies, key=lambda name: self.vocabularies[name].size, default=None)
            is_feature = widest_name in self.schema.feature_types
            cause = f' The column with the most categories is "{widest_name}".' if is_feature else ""
            raise UsageError(
                f"{self.reader.path} is too large: at least {row_count:,} rows of {input_width:,} inputs each "
                f"take {size_gb:.3g} GB, and data.max_gb is {self._settings.max_gb:g}.{cause}\n"
                "Use fewer columns, or increase data.max_gb if the machine has three times that much memory."
            )

    def _parse_file(self) -> None:
        schema = self.schema
        parsers = self._create_parsers()
        names = list(dict.fromkeys([*parsers, *filter(None, [schema.id_name])]))
        targets, ids, row_numbers, rows_read = [], [], [], 0
        for chunk in _prefetch_chunks(self.reader.read_chunks(names)):
            columns = {column.name: column for column in chunk}
            values = {
                name: parse(columns[name].nullify_missing(self._settings.missing)) for name, parse in parsers.items()
            }
            keep_mask = self._check_empty_cells(columns, values)
            for name in schema.feature_types:
                self._spool.write((values[name] if keep_mask.all() else values[name][keep_mask]).data)
            if schema.target_name:
                targets.append(values[schema.target_name][keep_mask])
            if schema.id_name:
                ids.append(_parse_ids(columns[schema.id_name].filter_rows(keep_mask)))
            else:
                ids.append(rows_read + np.flatnonzero(keep_mask))
            row_numbers.append(chunk[0].row_numbers[keep_mask].astype(np.uint32))
            rows_read += len(keep_mask)
            self._block_row_counts.append(len(ids[-1]))
            self.row_count += len(ids[-1])
            self.check_size_limit(
                max(self.row_count, self.reader.estimated_row_count), self._input_width or self._estimate_input_width()
            )
        self.skipped_row_count = rows_read - self.row_count
        self.targets: FloatArray | None = np.concatenate(targets) if schema.target_name else None
        self.ids: NDArray[Any] = np.concatenate(ids)
        self.row_numbers: NDArray[np.uint32] = np.concatenate(row_numbers)
        pa.default_memory_pool().release_unused()

    def _create_parsers(self) -> dict[str, Callable[[ColumnChunk], FloatArray]]:
        """Return the parser of each feature column and of the target column."""
        schema, settings = self.schema, self._settings
        column_types: dict[str, ColumnType] = dict(schema.feature_types)
        if schema.target_name:
            column_types[schema.target_name] = schema.target_type
        number_samples = [schema.samples[name] for name, column_type in column_types.items() if column_type == "number"]
        number_parser = NumberParser(settings.decimal, self.reader.delimiter, number_samples)
        parsers: dict[str, Callable[[ColumnChunk], FloatArray]] = {}
        for name, column_type in column_types.items():
            if column_type == "number":
                parsers[name] = number_parser
            elif column_type == "date":
                parsers[name] = DateParser(settings.date_format, schema.samples[name])
            else:
                max_size = None if self._input_width else settings.max_categories
                parsers[name] = self.vocabularies[name] = Vocabulary(max_size)
        return parsers

    def _check_empty_cells(self, columns: dict[str, ColumnChunk], values: dict[str, FloatArray]) -> Mask:
        """Reject the empty cells that the settings do not allow, and return the mask of the rows to keep."""
        target_name, settings = self.schema.target_name, self._settings
        keep_mask = ~np.isnan(values[target_name]) if target_name else np.ones(len(next(iter(values.values()))), bool)
        if target_name and not keep_mask.all() and not settings.skip_unlabelled:
            hint = "data.fill does not apply to the target. To skip such rows, set data.skip_unlabelled=true."
            raise _build_empty_cell_error(columns[target_name], ~keep_mask, hint)
        if settings.fill is None:
            for name in self.schema.feature_types:
                if (is_empty := np.isnan(values[name]) & keep_mask).any():
                    hint = "To fill such cells, set data.fill to mean, median or a number."
                    if not self._input_width:  # a fitted encoding requires the column
                        hint = f"{hint} {suggest_drop(name)}"
                    raise _build_empty_cell_error(columns[name], is_empty, hint)
        return keep_mask

    def _estimate_input_width(self) -> int:
        """Estimate the number of inputs per row from the categories seen so far."""
        return sum(
            self.vocabularies[name].size if name in self.vocabularies else 1 for name in self.schema.feature_types
        )


def _build_empty_cell_error(column: ColumnChunk, is_empty: Mask, hint: str) -> UsageError:
    text = column.to_text()
    problem = "is empty." if text.get_null_mask()[is_empty.argmax()] else "marks a missing value."
    return text.build_error(is_empty, problem, hint)


def _parse_ids(column: ColumnChunk) -> NDArray[Any]:
    """Return integers for an integer column and strings for any other, so that "001" keeps its leading zeros."""
    column = column if pa.types.is_integer(column.values.type) else column.to_text()
    if (is_empty := column.get_null_mask()).any():
        raise column.build_error(is_empty, "is empty.", "Every row must have an id.")
    ids: NDArray[Any] = column.values.to_numpy(zero_copy_only=False)
    return ids.astype(np.dtypes.StringDType()) if column.is_text else ids.copy()


def _prefetch_chunks(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Read the next chunk in a background thread while the caller processes the current one."""
    with ThreadPoolExecutor(1, "hooktrain-tables") as executor:
        future = executor.submit(next, chunks, None)
        while (chunk := future.result()) is not None:
            future = executor.submit(next, chunks, None)
            yield chunk

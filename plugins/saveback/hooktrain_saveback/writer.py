"""Streams one evaluation's rows into part files. The dataset's directory appears atomically at the end."""

import base64
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from core import Series, UsageError, write_json, write_whole
from hooktrain_saveback import columns, manifests
from hooktrain_saveback.formats import READERS, WRITERS
from hooktrain_saveback.manifests import Format

PART_BYTES = 32 << 20
_MAX_BUFFERED_TABLES = 256


class _Part(NamedTuple):
    path: Path
    row_count: int
    schema: pa.Schema


class DatasetWriter:
    """Writes one dataset, and buffers at most one part in memory.

    Args:
        output_directory: Where the dataset appears on `commit`.
        source: The manifest's `source` entry.
        format: The format of the part files.
        part_rows: The maximum number of rows per part. A part also ends at about `PART_BYTES`.
        converter: A function to apply to each example, or None.
        include_id: Whether to write the "id" column.
    """

    def __init__(
        self,
        output_directory: Path,
        source: dict[str, Any],
        format: Format,
        part_rows: int,
        converter: columns.Converter | None,
        include_id: bool,
    ) -> None:
        self.output_directory = output_directory
        self._source, self._format, self._part_rows = source, format, part_rows
        self._converter, self._include_id = converter, include_id
        self._schema = pa.schema([])
        self._buffer: list[pa.Table] = []
        self._buffered_rows = self._buffered_bytes = 0
        self._parts: list[_Part] = []
        self._exit_stack = ExitStack()
        self._staging_directory = self._exit_stack.enter_context(write_whole(output_directory))
        self._staging_directory.mkdir()

    def write_batch(self, series: Series) -> None:
        """Buffer the examples in `series`, and write a part whenever the buffer is full.

        Raises:
            UsageError: A value is unsupported, or its type conflicts with earlier values in its column.
        """
        table = columns.to_table(columns.apply_converter(series, self._converter) if self._converter else series)
        if not len(table):
            return
        self._promote_schema(table.schema)
        self._append_to_buffer(table if self._include_id else table.drop_columns("id"))
        while self._buffered_rows >= self._part_rows or self._buffered_bytes >= PART_BYTES:
            self._write_part()
        if len(self._buffer) > _MAX_BUFFERED_TABLES:  # the overhead of a small table exceeds its data, so merge them
            self._append_to_buffer(self._drain_buffer())

    def commit(self, **metadata: object) -> int:
        """Write the remaining rows and the manifest, and move the dataset to `output_directory`.

        Args:
            **metadata: Additional manifest entries.

        Returns:
            The total number of rows.

        Raises:
            UsageError: The format does not support a value.
        """
        if self._buffered_rows:
            self._write_part()
        for part in self._parts:
            if part.schema != self._schema and self._format in READERS:  # readers require one schema for all parts
                WRITERS[self._format](self._cast_to_schema(READERS[self._format](part.path, part.schema)), part.path)
        row_count = sum(part.row_count for part in self._parts)
        manifest = {
            "format_version": manifests.FORMAT_VERSION,
            "source": self._source,
            "rows": row_count,
            "columns": {field.name: str(field.type) for field in self._get_output_fields()},
            "parts": [manifests.describe_part(part.path, part.row_count) for part in self._parts],
            **metadata,
            "arrow_schema": base64.b64encode(self._schema.serialize()).decode(),
        }
        write_json(self._staging_directory / manifests.FILENAME, manifest)
        self._exit_stack.close()
        return row_count

    def abort(self) -> None:
        """Delete everything written so far."""
        # `write_whole` discards its staging directory only when it exits with an exception.
        self._exit_stack.__exit__(InterruptedError, InterruptedError(), None)

    def _promote_schema(self, schema: pa.Schema) -> None:
        """Unify with a batch's `schema`, which may add a column, a float type or the item type of empty lists."""
        try:
            self._schema = pa.unify_schemas([self._schema, schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise UsageError(f"saveback requires one value type per column. {error}") from None

    def _get_output_fields(self) -> list[pa.Field]:
        return [field for field in self._schema if self._include_id or field.name != "id"]

    def _cast_to_schema(self, table: pa.Table) -> pa.Table:
        names = [field.name for field in self._get_output_fields()]
        return pa.concat_tables([self._schema.empty_table(), table], promote_options="permissive").select(names)

    def _append_to_buffer(self, table: pa.Table) -> None:
        self._buffer.append(table)
        self._buffered_rows += len(table)
        self._buffered_bytes += table.nbytes

    def _drain_buffer(self) -> pa.Table:
        table = self._cast_to_schema(pa.concat_tables(self._buffer, promote_options="permissive")).combine_chunks()
        self._buffer, self._buffered_rows, self._buffered_bytes = [], 0, 0
        return table

    def _write_part(self) -> None:
        table = self._drain_buffer()
        part_table, remainder = table.slice(0, self._part_rows), table.slice(self._part_rows)
        path = self._staging_directory / f"part-{len(self._parts):05}.{manifests.SUFFIXES[self._format]}"
        WRITERS[self._format](part_table, path)
        self._parts.append(_Part(path, len(part_table), self._schema))
        if len(remainder):
            self._append_to_buffer(remainder)

"""Column values together with their source location, so that every error names its file, row and column."""

import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from core import UsageError
from hooktrain_tables.messages import format_location, quote_value, suggest_drop

type FloatArray = NDArray[np.float64]
type Mask = NDArray[np.bool_]
type ColumnType = Literal["number", "date", "category"]


@dataclass(frozen=True)
class ColumnChunk:
    """Some cells of one column.

    Attributes:
        path: The source file.
        name: The column name.
        values: The cell values. An empty cell is null.
        row_numbers: The row of each cell, numbered from 1 as in a spreadsheet.
    """

    path: Path
    name: str
    values: pa.Array
    row_numbers: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.row_numbers)

    @property
    def is_text(self) -> bool:
        return bool(self.values.type == pa.string())

    def replace_values(self, values: pa.Array) -> Self:
        """Return a chunk with the same location and the given `values`."""
        return replace(self, values=values)

    def filter_rows(self, mask: Mask) -> Self:
        """Return the cells for which `mask` is true."""
        if mask.all():
            return self
        return replace(self, values=self.values.filter(mask), row_numbers=self.row_numbers[mask])

    def to_text(self) -> Self:
        """Return the cells as trimmed strings. NaN and whitespace-only cells become null.

        Raises:
            UsageError: The column's Arrow type cannot be cast to a string.
        """
        values = self.values
        if pa.types.is_floating(values.type):
            values = pc.if_else(pc.is_nan(values), None, values)
        try:
            text = pc.utf8_trim_whitespace(values.cast(pa.string()))
        except pa.ArrowException:
            raise self.build_error(0, f"has the unsupported type {values.type}.", suggest_drop(self.name)) from None
        return self.replace_values(pc.if_else(pc.equal(text, ""), None, text))

    def nullify_missing(self, markers: list[str]) -> Self:
        """Return the cells with null in place of each missing-value marker, matched case-insensitively."""
        if not markers:
            return self
        lowercase_markers = pa.array([marker.strip().lower() for marker in markers])
        is_missing = pc.is_in(pc.utf8_lower(self.to_text().values), lowercase_markers)
        return self.replace_values(pc.if_else(is_missing, None, self.values))

    def get_null_mask(self) -> Mask:
        """Return the mask of the cells that are null or NaN."""
        return _to_mask(self.values.is_null(nan_is_null=True))

    def match_pattern(self, pattern: str) -> Mask:
        """Return the mask of the cells that fully match the RE2 regular expression `pattern`."""
        return _to_mask(pc.match_substring_regex(self.values, f"^(?:{pattern})$"))

    def build_error(self, position: int | Mask, problem: str, hint: str) -> UsageError:
        """Build the error for one cell.

        Args:
            position: The index of the cell, or a mask whose first true element selects it.
            problem: The rest of a sentence whose subject is the cell's value.
            hint: The suggested fix.

        Returns:
            An error whose message starts with the file, row and column.
        """
        index = position if isinstance(position, int) else int(position.argmax())
        value = self.values[index].as_py()
        subject = "the cell" if value is None or value != value else quote_value(value)
        location = format_location(self.path, self.row_numbers[index], self.name)
        return UsageError(f"{location}: {subject} {problem}\n{hint}")


def normalize_text(text: str) -> str:
    """Collapse the whitespace in `text` and convert it to Unicode NFC."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def get_column_key(name: str) -> str:
    """Return the key by which column names are compared: `name`, normalized and case-folded."""
    return normalize_text(name).casefold()


def _to_mask(booleans: pa.Array) -> Mask:
    return np.asarray(booleans.fill_null(False).to_numpy(zero_copy_only=False))

"""Parses numbers with a decimal point or a decimal comma."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hooktrain_tables.columns import ColumnChunk, FloatArray
from hooktrain_tables.messages import suggest_categorical, suggest_missing
from hooktrain_tables.settings import DecimalSeparator

_MINUS = "\N{MINUS SIGN}"
_GROUP_SEPARATORS = " '\u2019\u00a0\u2009\u202f"
_POINT_NUMBER_PATTERN = (
    rf"[-+{_MINUS}]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[,{_GROUP_SEPARATORS}]\d{{3}})+)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
)
_SWAP_POINT_AND_COMMA = bytes.maketrans(b",.", b".,")

_UNIT_PATTERN = rf"[%\p{{Sc}}]|[{_GROUP_SEPARATORS}]°?\pL{{1,3}}|[.,]\d+\pL{{1,3}}"
NUMBER_LIKE_PATTERN = (
    rf"[-+{_MINUS}–('<>~]?\p{{Sc}}?[{_GROUP_SEPARATORS}]?[-+{_MINUS}]?"
    rf"[.,]?\d[\d.,{_GROUP_SEPARATORS}]*(?:[eE][-+]?\d+)?(?:{_UNIT_PATTERN})?[-)]?"
)
"""Matches more than the parser accepts, so that a column such as prices is rejected, not treated as categorical."""


class NumberParser:
    """Parses the numbers of one file, which has one decimal separator.

    Args:
        separator: The `data.decimal` setting. If None, it is inferred from the first unambiguous cells.
        delimiter: The file's field delimiter, or None if it is not delimited text.
        samples: The first non-empty cells of each numeric column.
    """

    def __init__(
        self, separator: DecimalSeparator | None, delimiter: str | None, samples: Sequence[ColumnChunk]
    ) -> None:
        self._delimiter = delimiter
        # A `data.decimal` that was set for a CSV file must not change the value of JSON numbers.
        self._separator = (
            (separator if delimiter else None)
            or self._infer_separator([sample for sample in samples if sample.is_text])
            or separator
        )

    def __call__(self, column: ColumnChunk) -> FloatArray:
        """Return the value of each cell of `column`, or NaN for an empty cell.

        Raises:
            UsageError: A cell is not a finite number, or its decimal separator is ambiguous or inconsistent.
        """
        values = self._parse_text(column) if column.is_text else _cast_to_float(column)
        numbers = np.asarray(values.to_numpy(zero_copy_only=False))
        if not (is_finite := np.isfinite(numbers)).all():
            is_invalid = ~is_finite & ~column.replace_values(values).get_null_mask()
            if is_invalid.any():
                index = int(is_invalid.argmax())
                raise column.build_error(index, "is not a finite number.", _suggest_fix(column, index))
        return numbers

    def _parse_text(self, column: ColumnChunk) -> pa.Array:
        self._separator = self._separator or self._infer_separator([column])
        if self._separator is None:
            self._check_unambiguous(column.to_text())
        normalized = _swap_separators(column) if self._separator == "comma" else column
        with suppress(pa.ArrowInvalid):  # fast path: Arrow can usually cast every cell
            values = normalized.values.cast(pa.float64())
            if not pc.any(pc.is_nan(values)).as_py():
                return values
        normalized = normalized.to_text()
        if (is_invalid := ~normalized.match_pattern(_POINT_NUMBER_PATTERN) & ~normalized.get_null_mask()).any():
            index = int(is_invalid.argmax())
            if _swap_separators(normalized).match_pattern(_POINT_NUMBER_PATTERN)[index]:
                problem = f"is not written with a decimal {self._separator}, unlike the file's other numbers."
                raise column.build_error(index, problem, "Correct it, or set data.decimal to point or comma.")
            raise column.build_error(index, "is not a number.", _suggest_fix(column, index))
        ungrouped = pc.replace_substring_regex(normalized.values, f"[+,{_GROUP_SEPARATORS}]", "")
        return pc.replace_substring(ungrouped, _MINUS, "-").cast(pa.float64())

    def _infer_separator(self, columns: Sequence[ColumnChunk]) -> DecimalSeparator | None:
        """Return the separator of most unambiguous cells, or None if there is no such cell."""
        point_count = comma_count = 0
        for column in filter(_has_point_or_comma, columns):
            text = column.to_text()
            is_valid_with_point = text.match_pattern(_POINT_NUMBER_PATTERN)
            is_valid_with_comma = _swap_separators(text).match_pattern(_POINT_NUMBER_PATTERN)
            # In comma-delimited files and in JSON, 1.234 also counts as evidence of a decimal point.
            implies_point = self._delimiter in (",", None) and text.match_pattern(r"[^,]*\.[^,]*")
            point_count += int((is_valid_with_point & (~is_valid_with_comma | implies_point)).sum())
            comma_count += int((is_valid_with_comma & ~is_valid_with_point).sum())
        if not point_count and not comma_count:
            return None
        return "comma" if comma_count > point_count else "point"

    def _check_unambiguous(self, text: ColumnChunk) -> None:
        if not _has_point_or_comma(text):
            return
        separator_pattern = "[.,]" if self._delimiter == ";" else ","
        is_ambiguous = text.match_pattern(_POINT_NUMBER_PATTERN) & text.match_pattern(f".*{separator_pattern}.*")
        if is_ambiguous.any():
            problem = "is ambiguous: it may have a decimal separator or a thousands separator."
            raise text.build_error(is_ambiguous, problem, "Set data.decimal=point or data.decimal=comma.")


def _cast_to_float(column: ColumnChunk) -> pa.Array:
    if pa.types.is_temporal(column.values.type):
        raise column.build_error(0, "is not a number.", "The column contains dates.")
    return column.values.cast(pa.float64(), safe=False)


def _suggest_fix(column: ColumnChunk, index: int) -> str:
    if column.is_text and column.to_text().match_pattern(NUMBER_LIKE_PATTERN)[index]:
        hint = "Write plain numbers, without units."
    else:
        hint = suggest_missing(str(column.values[index].as_py()).strip())
    return f"{hint} {suggest_categorical(column.name)}"


def _get_data_buffer(column: ColumnChunk) -> bytes:
    return bytes(column.values.buffers()[2] or b"")


def _has_point_or_comma(column: ColumnChunk) -> bool:
    data = _get_data_buffer(column)
    return b"." in data or b"," in data


def _swap_separators(column: ColumnChunk) -> ColumnChunk:
    """Swap points and commas in the Arrow data buffer, which is much faster than replacing them cell by cell."""
    values = column.values
    buffers = [*values.buffers()[:2], pa.py_buffer(_get_data_buffer(column).translate(_SWAP_POINT_AND_COMMA))]
    return column.replace_values(pa.Array.from_buffers(values.type, len(values), buffers, offset=values.offset))

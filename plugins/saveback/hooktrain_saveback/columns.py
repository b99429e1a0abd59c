"""Converts series to Arrow columns, and Arrow columns to NumPy arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from core import Series, UsageError

type Converter = Callable[[dict[str, Any]], Any]
type IntArray = NDArray[np.integer]


def to_table(series: Series) -> pa.Table:
    """Return a table with one column per entry of `series`.

    Raises:
        UsageError: A series has values that Arrow cannot represent in one column.
    """
    columns = {}
    for name, values in series.items():
        try:
            columns[str(name)] = to_column(values)
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise UsageError(
                f'saveback cannot write "{name}": {error}\n'
                "Values must be numbers, strings, or lists and dicts of them, with one type per column."
            ) from None
    return pa.table(columns)


def apply_converter(series: Series, converter: Converter) -> Series:
    """Apply `converter` to each example of `series`.

    Returns:
        The resulting records, as series. A record without an "id" gets its example's, and other missing keys are None.

    Raises:
        UsageError: `converter` returned something other than a dict, a list of dicts, or None.
    """
    records = []
    for values in zip(*series.values(), strict=True):
        example = dict(zip(series, values, strict=True))
        result = converter(dict(example))
        if result is None:
            continue
        for record in result if isinstance(result, list) else [result]:
            if not isinstance(record, Mapping):
                raise UsageError(
                    f"plugins.saveback.converter returned a value of type {type(record).__name__}. "
                    "Return a dict, a list of dicts, or None."
                )
            records.append({"id": example["id"], **record})
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name) for record in records] for name in names}


def to_column(values: Sequence[Any] | NDArray[Any]) -> pa.Array:
    """Convert one value per example to an Arrow array.

    Axes after the first become variable-length lists, because their sizes may differ in the next batch.
    """
    if not isinstance(values, np.ndarray) or values.dtype.kind in "OST":
        return pa.array([_to_arrow_compatible(value) for value in values])
    list_counts = np.cumprod(values.shape)
    row_splits = [np.arange(count + 1) * size for count, size in zip(list_counts, values.shape[1:], strict=False)]
    return nest_values(pa.array(values.reshape(-1)), row_splits)


def nest_values(values: pa.Array, row_splits: Sequence[IntArray]) -> pa.Array:
    """Group the flat `values` into nested lists. `row_splits` has the offsets of each level, outermost first."""
    for offsets in reversed(row_splits):
        values = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values)
    return values


def flatten_column(name: str, column: pa.ChunkedArray) -> tuple[NDArray[Any], list[IntArray]]:
    """Flatten a column of nested lists.

    Args:
        name: The column name, for the error message.
        column: The column.

    Returns:
        The flat values, and the list lengths at each nesting level, outermost first.

    Raises:
        UsageError: The column contains dicts or nulls.
    """
    lengths = []
    while pa.types.is_list(column.type) and not column.null_count:
        lengths.append(pc.list_value_length(column).to_numpy())
        column = pc.list_flatten(column)
    if column.null_count or pa.types.is_nested(column.type):
        raise UsageError(f'The column "{name}" cannot be converted to an array: it contains dicts or missing values.')
    return column.to_numpy(), lengths


def is_ragged(lengths: Sequence[IntArray]) -> bool:
    """Return whether the list lengths differ within any nesting level."""
    return any((level != level[:1]).any() for level in lengths)


def to_dense(values: NDArray[Any], lengths: Sequence[IntArray], pad_value: float | str | None = None) -> NDArray[Any]:
    """Convert the result of `flatten_column` to a dense array, padding short lists with `pad_value`."""
    for level in reversed(lengths):
        shape = (len(level), int(level.max(initial=0)), *values.shape[1:])
        if is_ragged([level]):
            padded = np.full(shape, pad_value, values.dtype)
            padded[np.arange(shape[1]) < level[:, None]] = values
            values = padded
        values = values.reshape(shape)
    return values


def _to_arrow_compatible(value: Any) -> Any:
    """Convert `value` for Arrow, which accepts only 1-D arrays and would treat NumPy byte strings as binary data."""
    if hasattr(value, "numpy"):
        value = value.numpy()
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, np.bytes_):
        return value.decode(errors="backslashreplace")
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "biuf":
        return value
    if isinstance(value, np.ndarray | list | tuple):
        return [_to_arrow_compatible(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _to_arrow_compatible(item) for key, item in value.items()}
    return value

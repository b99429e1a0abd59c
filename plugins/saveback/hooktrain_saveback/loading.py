"""Reads a saved dataset as an Arrow table or as training data.

Arrow and TensorFlow are imported lazily, so that config validation is fast.
"""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

import core
from core import UsageError, unknown
from hooktrain_saveback import manifests

if TYPE_CHECKING:
    import pyarrow as pa

    # Inspecting the signature of `load` would import TensorFlow if it were annotated with `core.Data`.
    from core import Data

type Fraction = Annotated[float, Field(ge=0, lt=1)]
type ArrayTree = NDArray[Any] | tuple[ArrayTree, ...] | dict[str, ArrayTree]


def read(path: Path | str) -> pa.Table:
    """Read a saved dataset after verifying its checksums.

    Args:
        path: The dataset's directory, or a parent directory that contains exactly one dataset.

    Returns:
        All rows, with their original types.

    Raises:
        UsageError: `path` does not contain exactly one dataset, or the dataset is corrupt, has a newer format version
            or is in the `text` format.
    """
    return _read_dataset(path)[0]


def load(
    path: Path | str,
    inputs: str = "input",
    targets: str | None = "target",
    weights: str | None = "auto",
    series: Sequence[str] = (),
    pad: float | str | None = None,
    val_fraction: Fraction = 0.1,
    test_fraction: Fraction = 0.1,
) -> Data:
    """Load a saved dataset as training data.

    `inputs`, `targets` and `weights` each name a column or a column group: "input" also matches "input.a", "input.b".

    Args:
        path: The dataset's directory, or a parent directory that contains exactly one dataset.
        inputs: The input column.
        targets: The target column, or None for no targets.
        weights: The sample weight column, or None for no weights. "auto" selects "weight" if it exists.
        series: Additional columns for evaluators and plugins.
        pad: The padding value for variable-length examples. Weights are always padded with 0.
        val_fraction: The fraction of rows to hold out for validation.
        test_fraction: The fraction of rows to hold out for testing.

    Returns:
        The training, validation and test splits.

    Raises:
        UsageError: `read` fails, a column is missing or cannot be converted to an array, a target is not a known class,
            or no training rows remain.
    """
    from hooktrain_saveback import columns

    table, manifest = _read_dataset(path)
    if not len(table):
        raise UsageError(f"The dataset in {path} has no rows.")

    def load_column(name: str) -> NDArray[Any]:
        values, lengths = columns.flatten_column(name, table[name])
        if columns.is_ragged(lengths) and pad is None:
            raise UsageError(f'The examples of "{name}" differ in length. Set a padding value, such as data.pad=0.')
        # Zero weights exclude padded positions from the loss, whatever `pad` is.
        pad_value = 0 if _get_group_name(name) == weights else pad
        if values.dtype == object and not isinstance(pad_value, str):
            pad_value = ""
        return columns.to_dense(values, lengths, pad_value)

    def load_group(setting: str, name: str) -> ArrayTree:
        if name in table.column_names:
            return load_column(name)
        suffixes = [column.removeprefix(f"{name}.") for column in table.column_names if column.startswith(f"{name}.")]
        members = {key: load_group(setting, f"{name}.{key}") for key in dict.fromkeys(map(_get_group_name, suffixes))}
        if not members:
            raise unknown(f'data.{setting} is "{name}", but {path} has no such column.', name, table.column_names)
        return tuple(members.values()) if list(members) == list(map(str, range(len(members)))) else members

    if weights == "auto":
        weights = "weight" if "weight" in map(_get_group_name, table.column_names) else None
    for name in series:
        if name not in table.column_names:
            raise unknown(f'data.series names "{name}", but {path} has no such column.', name, table.column_names)
    input_arrays = load_group("inputs", inputs)
    target_arrays = None if targets is None else load_group("targets", targets)
    all_rows = core.Split(
        input_arrays,
        _encode_class_names(target_arrays, manifest["classes"], are_class_names=targets in ("prediction", "label")),
        None if weights is None else load_group("weights", weights),
        ids=table["id"].to_numpy(),
        series={name: table[name].to_pylist() for name in series},
    )
    split_indices = core.split_indices(len(table), val=val_fraction, test=test_fraction)
    splits = {name: _select_rows(all_rows, indices) for name, indices in split_indices.items()}
    return core.Data(
        splits.get("train"),
        splits.get("val"),
        splits.get("test"),
        classes=manifest["classes"],
        regression=manifest["regression"],
    )


def _read_dataset(path: Path | str) -> tuple[pa.Table, manifests.Manifest]:
    import pyarrow as pa

    from hooktrain_saveback.formats import READERS

    directory = manifests.find_dataset(Path(path).expanduser())
    manifest = manifests.load_verified_manifest(directory)
    read_part = READERS.get(manifest["source"]["format"])
    if read_part is None:
        raise UsageError(
            f"{directory} is plain text, which stores no types. To load it, save it with another "
            "plugins.saveback.format."
        )
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(manifest["arrow_schema"])))
    parts = [read_part(directory / part["file"], schema) for part in manifest["parts"]]
    return pa.concat_tables(parts or [schema.empty_table()]), manifest


def _get_group_name(column_name: str) -> str:
    return column_name.partition(".")[0]


def _encode_class_names(
    targets: ArrayTree | None, classes: list[Any] | None, *, are_class_names: bool
) -> ArrayTree | None:
    """Convert class names to class indices.

    Strings are always class names. Numbers are only if `are_class_names` is true, since a name can be a number.
    """
    if classes is None or not isinstance(targets, np.ndarray) or not (are_class_names or targets.dtype == object):
        return targets
    class_indices = {name: index for index, name in enumerate(classes)}
    try:
        encoded: NDArray[np.int32] = np.vectorize(class_indices.__getitem__, ["int32"])(targets)
    except KeyError as error:
        raise UsageError(f"The data.targets column contains {error}, which is not a known class.") from None
    return encoded


def _select_rows(split: core.Split, indices: NDArray[np.intp]) -> core.Split:
    series = {name: [values[index] for index in indices] for name, values in split.series.items()}
    inputs, targets, weights = split.arrays.map(lambda array: array[indices])
    return core.Split(inputs, targets, weights, split.ids[indices], series)

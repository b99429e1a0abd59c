"""Converts a batch and its outputs to named NumPy series."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from core.common.errors import UsageError, unknown
from core.data.batch import Batch, Nest, Split, Stream
from core.data.splits import Data
from core.tasks.series import Derive, Series
from core.tasks.task import Task


def name_tensors(batch: Batch, outputs: Nest) -> dict[str, tf.Tensor]:
    """Name each tensor: `input`, `target`, `weight`, `output`, or for several, `output.0` or `input.text`."""
    parts = {"input": batch.inputs, "target": batch.targets, "weight": batch.weights, "output": outputs}
    return {
        ".".join(map(str, (name, *path))): tensor
        for name, part in parts.items()
        for path, tensor in keras.tree.flatten_with_path(part)
        if tensor is not None
    }


def to_series(task: Task, split: Split | Stream, rows: NDArray[Any], batch: Batch, outputs: Nest) -> Series:
    series: Series = {"id": rows}
    if isinstance(split, Split):
        series["id"] = rows if split.ids is None else split.ids[rows]
        series |= {
            name: values[rows] if isinstance(values, np.ndarray) else [values[row] for row in rows]
            for name, values in split.series.items()
        }
    series |= {name: _to_numpy(tensor) for name, tensor in name_tensors(batch, outputs).items()}
    for step in _list_postprocess(task, series):
        if all(source in series for source in step.sources):  # data to predict on has no targets
            series[step.name] = step.function(*(series[source] for source in step.sources))
    for name, values in series.items():
        if not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0 or len(values) != len(rows):
            raise UsageError(f'The series "{name}" does not have one entry for each of {len(rows)} examples.')
    return series


def check_series(task: Task, data: Data, tensors: Iterable[str]) -> None:
    """Reject a series that is defined twice, or read but never defined."""
    split_series = {name for split in data.splits.values() if isinstance(split, Split) for name in split.series}
    names: list[str] = []

    def add_names(*new_names: str) -> None:
        for name in new_names:
            if name in names:
                raise UsageError(f'Two series are named "{name}". Series names must be unique.')
            names.append(name)

    def check_sources(consumer: str, sources: Iterable[str]) -> None:
        for source in sources:
            if source not in names and data.spec.targets is not None:
                raise unknown(f'"{consumer}" reads the series "{source}", which is missing.', source, names, "Series")

    add_names("id", *tensors, *split_series)
    for step in _list_postprocess(task, names):
        check_sources(step.name, step.sources)
        add_names(step.name)
    for evaluator in task.evaluators:
        check_sources(evaluator.name, [evaluator.output, evaluator.reference])


def _list_postprocess(task: Task, existing: Iterable[str]) -> list[Derive]:
    defined = {*existing, *(step.name for step in task.postprocess)}
    return [*(step for step in task.default_postprocess if step.name not in defined), *task.postprocess]


def _to_numpy(tensor: tf.Tensor) -> NDArray[Any]:
    array: NDArray[Any] = tensor.numpy()
    if tensor.dtype == "string":
        decode = np.frompyfunc(lambda text: text.decode(errors="backslashreplace"), 1, 1)
        return np.asarray(decode(array), object)
    return array.astype("float32") if tensor.dtype in ("float16", "bfloat16") else array

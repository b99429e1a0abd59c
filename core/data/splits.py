"""`Data`: the training examples, and any number of named validation and test splits."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from core.common.errors import UsageError
from core.data.batch import Batch, Nest, Split, Stream
from core.data.pipeline_graph import copy_pipeline
from core.data.pipelines import batch_stream, get_batch_spec
from core.data.tensors import align_array, to_tensor

MAX_INFERRED_CLASSES = 100_000


class Data:
    """Each split is `(inputs, targets)`, `(inputs, targets, weights)`, inputs alone, a `Split` or a dataset.

    Each may also be a dict of such splits, by name. The last validation split selects the best checkpoint.

    Args:
        classes: The number or the names of the classes.
        regression: The targets are continuous, so the default loss is the squared error.
        batched: Whether datasets yield batches, if their shapes are ambiguous.
        fitted: The preprocessing state that a loader fitted on the training split, as JSON. It is stored with
            the run, and `core.evaluate` passes it back, as `fitted`, when the loader reads new data.
        encoder: A Keras model from raw inputs to the model's, which an export prepends.
    """

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        *,
        classes: int | Sequence[Any] | None = None,
        regression: bool = False,
        batched: bool | None = None,
        fitted: Any = None,
        encoder: keras.Model | None = None,
    ) -> None:
        self.regression, self.fitted, self.encoder = regression, fitted, encoder
        self.training = _parse_splits("train", train, batched)
        self.val = _parse_splits("val", val, batched)
        self.test = _parse_splits("test", test, batched)
        class_names = range(classes) if isinstance(classes, int | np.integer) else classes
        self.classes = None if class_names is None else list(class_names)
        names = [*({"train", *self.training}), *self.val, *self.test]
        if duplicates := {name for name in names if names.count(name) > 1}:
            raise UsageError(f'Two splits are named "{duplicates.pop()}". Split names must be unique.')
        if not self.splits:
            raise UsageError("The data has no split: give train, val or test.")

    @property
    def train(self) -> Split | Stream | None:
        """The training split, or the first of several."""
        return next(iter(self.training.values()), None)

    @property
    def splits(self) -> dict[str, Split | Stream]:
        return self.training | self.val | self.test

    @cached_property
    def spec(self) -> Batch:
        """A `tf.TensorSpec` for each tensor of a batch."""
        return self.get_spec(next(iter(self.splits)))

    def get_spec(self, name: str) -> Batch:
        split = self.splits[name]
        return get_batch_spec(split) if isinstance(split, Stream) else split.arrays.get_spec(None)

    def get_sample(self, name: str, count: int) -> Batch:
        """Return the first `count` examples of a split, as tensors."""
        split = self.splits[name]
        if isinstance(split, Stream):
            if isinstance(split.source, keras.utils.PyDataset):
                return split.reader.first_batch.map(lambda array: to_tensor(array[:count]))
            if split.graph.resources or split.graph.writes_variables:
                split = replace(split, source=copy_pipeline(split.source, bypass_caches=True))
            return Batch(*next(iter(batch_stream(split, count)))).map(lambda x: x[:count])
        return split.arrays.map(lambda array: to_tensor(array[:count]))

    def set_model_inputs(self, inputs: Sequence[keras.KerasTensor]) -> None:
        """Tell the streams the rank of the model's input, which distinguishes batches from examples."""
        for split in self.splits.values():
            if isinstance(split, Stream) and len(inputs) == 1:
                split.input_rank = len(inputs[0].shape)

    def align_arrays(self) -> None:
        """Align the arrays as TensorFlow requires, so that forked processes share one copy."""
        for split in self.splits.values():
            if isinstance(split, Split):
                split.inputs, split.targets, split.weights = split.arrays.map(align_array)

    @cached_property
    def output_size(self) -> int:
        """The number of outputs that a model needs: one per class, or per column of the targets."""
        targets, first = self.spec.targets, next(iter(self.splits.values()))
        if self.classes is not None:
            return len(self.classes)
        if not isinstance(targets, tf.TensorSpec) or targets.dtype == tf.string:
            raise UsageError("The built-in models need one numeric array as targets. Use model=custom.")
        if targets.shape[-1] not in (None, 1):
            return int(targets.shape[-1])
        if targets.dtype.is_floating or self.regression:
            return 1
        if isinstance(first, Stream):
            raise UsageError("The number of classes in a dataset is not known. Give core.Data(classes=...).")
        if (largest := int(first.targets.max())) >= MAX_INFERRED_CLASSES:
            raise UsageError(f"The largest label is {largest}. Number the classes from 0, without gaps.")
        return max(2, largest + 1)


def _parse_splits(kind: str, value: Any, batched: bool | None) -> dict[str, Split | Stream]:
    if value is None:
        return {}
    split_types = (tuple, Split, tf.data.Dataset, keras.utils.PyDataset)
    if not (isinstance(value, Mapping) and all(isinstance(split, split_types) for split in value.values())):
        value = {kind: value}
    for name in value:
        if not re.fullmatch(r"\w[\w.-]*", str(name)):
            raise UsageError(f'A split is named "{name}". Use letters, digits, "_", "-" and ".".')
    return {str(name): _parse_split(name, split, batched) for name, split in value.items()}


def _parse_split(name: str, value: Any, batched: bool | None) -> Split | Stream:
    if isinstance(value, tf.data.Dataset | keras.utils.PyDataset):
        return Stream(value, batched)
    if hasattr(value, "__next__"):
        raise UsageError(f"The {name} split is an iterator, which can be read only once. Use Dataset.from_generator.")
    if isinstance(value, tuple) and not 1 <= len(value) <= 3:
        raise UsageError(f"The {name} split has {len(value)} parts. Give (inputs, targets[, weights]).")
    if not isinstance(value, Split):
        value = Split(*value) if isinstance(value, tuple) else Split(value)
    arrays = Batch(*(_to_arrays(part) for part in value.arrays))
    # A pandas column would be indexed by its labels.
    series = {key: np.asarray(x) if hasattr(x, "__array__") else x for key, x in value.series.items()}
    split = Split(*arrays, ids=None if value.ids is None else np.asarray(value.ids), series=series)
    _check_split(name, split)
    return split


def _to_arrays(part: Any) -> Nest:
    """Convert the leaves to NumPy arrays. A list is one array, unless it lists arrays, as for several inputs."""
    if part is None:
        return None
    if isinstance(part, Mapping):
        return {key: _to_arrays(value) for key, value in part.items()}
    if isinstance(part, tuple) or (isinstance(part, list) and part and np.ndim(part[0]) and hasattr(part[0], "shape")):
        return tuple(_to_arrays(value) for value in part)
    try:
        array = np.asanyarray(part)
    except ValueError:
        raise UsageError("The examples differ in length. Pad them, or batch them with tf.data.") from None
    if array.dtype == object and all(isinstance(x, int | float | np.number | np.bool) for x in array.flat):
        return array.astype("float32")  # a data frame whose columns differ in type
    return array


def _check_split(name: str, split: Split) -> None:
    columns: dict[str, Any] = {
        ".".join(map(str, path)): array
        for path, array in keras.tree.flatten_with_path(split.arrays._asdict() | {"ids": split.ids})
        if array is not None
    }
    lengths = {key: len(array) if array.ndim else 0 for key, array in columns.items()}
    lengths |= {key: len(values) for key, values in split.series.items()}
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{count} {key}" for key, count in list(lengths.items())[:8])
        found += ", … If those are examples, join them with np.stack" * (len(lengths) > 8)
        raise UsageError(f"The parts of the {name} split differ in length: {found}.")
    if not any(lengths.values()):
        raise UsageError(f"The {name} split is empty.")
    for key, array in columns.items():
        if key != "ids" and array.dtype.kind not in "biufV" and not isinstance(array.flat[0], str | bytes):
            raise UsageError(f"The {key} of the {name} split are neither numbers nor text ({array.dtype}).")
        if key.startswith("weights") and not (array.min() >= 0 and np.isfinite(array.max())):
            raise UsageError(f"The {key} of the {name} split must be finite and not negative.")

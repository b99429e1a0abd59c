"""Containers of examples: a batch, a split held as arrays, and a stream."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import keras
import tensorflow as tf

from core.data.pipeline_graph import PipelineGraph, inspect_pipeline
from core.data.tensors import get_model_dtype

if TYPE_CHECKING:
    from core.data.py_dataset import PyDatasetReader

type Nest = Any
"""A tensor or array, a dict or tuple of those, or None."""


class Batch(NamedTuple):
    """A number of examples. The first axis of every tensor is the example."""

    inputs: Nest
    targets: Nest = None
    weights: Nest = None

    def map(self, function: Callable[[tf.Tensor], object]) -> Batch:
        """Apply `function` to every tensor."""
        mapped: Batch = tf.nest.map_structure(lambda tensor: None if tensor is None else function(tensor), self)
        return mapped

    def list_tensors(self) -> list[tf.Tensor]:
        return [tensor for tensor in tf.nest.flatten(self) if tensor is not None]

    def replace_tensors(self, tensors: Iterable[tf.Tensor]) -> Batch:
        """Return a batch with this structure that holds `tensors`, in the order of `list_tensors`."""
        remaining = iter(tensors)
        return self.map(lambda _: next(remaining))

    def get_size(self) -> int | tf.Tensor:
        """Return the number of examples, as an int if the static shape has it."""
        first = self.list_tensors()[0]
        return tf.shape(first)[0] if first.shape[0] is None else first.shape[0]

    def get_spec(self, size: int | None) -> Batch:
        """Return the `tf.TensorSpec`s of such a batch with `size` examples."""
        return self.map(lambda tensor: tf.TensorSpec([size, *tensor.shape[1:]], get_model_dtype(tensor.dtype)))

    def gather_rows(self, first: int | tf.Tensor, count: int | tf.Tensor, stride: int = 1) -> Batch:
        rows, static_count = first + stride * tf.range(count), count if isinstance(count, int) else None
        return self.map(lambda tensor: tf.ensure_shape(tf.gather(tensor, rows), [static_count, *tensor.shape[1:]]))

    def get_shard(self, index: int, count: int) -> Batch:
        """Return one of `count` nearly equal shards. A shard that would be empty gets the last example."""
        size = self.get_size()
        maximum = max if isinstance(size, int) else tf.maximum
        return self.gather_rows(tf.minimum(index, size - 1), maximum(1, (size + count - 1 - index) // count), count)


@dataclass
class Split:
    """Arrays with one row per example. `ids` and `series` reach plugins and evaluators, never the model."""

    inputs: Nest
    targets: Nest = None
    weights: Nest = None
    ids: Any = None
    series: Mapping[str, Any] = field(default_factory=dict)

    @property
    def arrays(self) -> Batch:
        return Batch(self.inputs, self.targets, self.weights)

    def __len__(self) -> int:
        return len(self.arrays.list_tensors()[0])


@dataclass
class Stream:
    """A dataset of inputs, or of tuples as `Model.fit` takes them."""

    source: tf.data.Dataset | keras.utils.PyDataset
    batched: bool | None = None
    input_rank: int | None = None
    """The rank of the model's only input, if known. It distinguishes batches from examples."""

    @cached_property
    def graph(self) -> PipelineGraph:
        """Cached, because serializing a pipeline copies every array that is embedded in it."""
        return inspect_pipeline(self.source)

    @cached_property
    def reader(self) -> PyDatasetReader:
        """The only reader of a `PyDataset`, shared by everything that inspects or iterates over it."""
        from core.data.py_dataset import PyDatasetReader

        return PyDatasetReader(self.source)

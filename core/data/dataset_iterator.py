"""Iterates over a `tf.data` pipeline, whose batches are stacked into chunks in the background."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from core.common.errors import RunError, UsageError
from core.data.batch import Batch, Nest
from core.data.blocks import Block
from core.data.chunks import DIVERGENCE_WARNING, REPLAY_WARNING, create_reader
from core.data.pipeline_graph import PipelineGraph
from core.data.pipelines import get_element_spec, map_dataset
from core.data.resumable_iterator import ResumableIterator
from core.storage.checkpoint_format import Arrays


class Chunk(NamedTuple):
    number: tf.Tensor
    """Counted from 0 in each pass over the dataset."""
    columns: tuple[tf.Tensor, ...]
    """Each tensor of the batches, stacked and padded."""
    shapes: tuple[tf.Tensor, ...]
    """Each tensor's shape in each batch, before padding."""


class DatasetIterator:
    """The pipeline is never probed: `seek` opens it, and the batch size comes from the first batch that is used.

    For training, one TensorFlow iterator runs through all epochs, so that the next epoch is prefetched too.

    Args:
        name: The split's name.
        dataset: Yields `Batch`es.
        graph: The user's part of the pipeline.
        capacity: The number of batches in a chunk.
        get_epoch_examples: For training, maps the batch size to the length of an epoch, or to None for one pass.
            Without it, each `seek` starts a single pass.
    """

    def __init__(
        self,
        name: str,
        dataset: tf.data.Dataset,
        graph: PipelineGraph,
        capacity: int,
        get_epoch_examples: Callable[[int], int | None] | None = None,
    ) -> None:
        self._name, self._graph, self._capacity, self._get_epoch_examples = name, graph, capacity, get_epoch_examples
        self._is_training, self._length = get_epoch_examples is not None, int(dataset.cardinality())
        if self._length == 0:
            raise UsageError(f"The {name} split is empty.")
        self._spec, is_capped = get_element_spec(dataset), get_epoch_examples and get_epoch_examples(1)
        self._chunks = self._stack_batches(dataset.repeat() if is_capped else dataset)
        self._irregular_reader = create_reader(name, self._spec.get_spec(None), capacity)
        self._iterator: ResumableIterator | None = None
        self._epoch = self._step_in_epoch = self._epoch_steps = self.batch_size = 0
        self.steps_per_epoch: float | None = None
        self.warning: str | None = None
        self.is_infinite = self._length == tf.data.INFINITE_CARDINALITY and not is_capped

    @property
    def epoch(self) -> float:
        return self._epoch + (self._step_in_epoch / self.steps_per_epoch if self.steps_per_epoch else 0)

    def peek_block(self, max_steps: int) -> Block:
        if self._epoch_steps:
            max_steps = min(max_steps, self._epoch_steps - self._step_in_epoch)
        sizes = self._batch_sizes[self._step_in_chunk : self._step_in_chunk + max_steps]
        is_regular = self._is_regular(sizes[0])
        sizes = list(itertools.takewhile(lambda size: self._is_regular(size) == is_regular, sizes))
        if is_regular:
            return Block(self._regular_reader, self._padded_columns, self._step_in_chunk, len(sizes), self.batch_size)
        tensors = [*self._chunk.columns, *self._chunk.shapes]
        return Block(self._irregular_reader, tensors, self._step_in_chunk, len(sizes), max(sizes))

    def advance(self, step_count: int) -> int:
        example_count = sum(self._batch_sizes[self._step_in_chunk : self._step_in_chunk + step_count])
        self._step_in_chunk += step_count
        self._step_in_epoch += step_count
        is_epoch_end = self._step_in_epoch == self._epoch_steps
        if self._step_in_chunk == len(self._batch_sizes):
            is_epoch_end = is_epoch_end or self._next_chunk is None or int(self._next_chunk.number) == 0
            if self._next_chunk is not None or self._is_training:
                self._set_chunks(self._next_chunk, self._read_chunk())
        if self._length > 0 and not self._epoch_steps and is_epoch_end != (self._step_in_epoch >= self._length):
            self._raise_length_error(f"{self._step_in_epoch}" if is_epoch_end else "more")
        if is_epoch_end:
            self._epoch, self._step_in_epoch = self._epoch + 1, 0
        return example_count

    def seek(self, epoch: int) -> None:
        # An unused iterator is kept, because abandoning one can truncate a cache. A stateful pipeline's may be stale.
        if self._iterator is None or self._epoch or self._step_in_epoch or not self._graph.is_stateless:
            self._iterator = ResumableIterator(self._chunks, self._graph if self._is_training else None)
            if (first := self._read_chunk()) is None:
                raise UsageError(f"The {self._name} split is empty.")
            if not self.batch_size:
                self._set_batch_size(int(first.shapes[0][0, 0]))
            self._set_chunks(first, self._read_chunk())
            self.warning = REPLAY_WARNING if self._iterator.shuffle_count is None else None
        self._epoch, self._step_in_epoch = epoch, 0

    def get_state(self) -> Arrays:
        assert self._iterator is not None
        state = {"position": np.array([self._epoch, self._step_in_epoch, self._step_in_chunk])}
        for name, chunk in (("current", self._chunk), ("ahead", self._next_chunk)):
            state |= {f"{name}/{index}": content for index, content in enumerate(_serialize_chunk(chunk))}
        return state | self._iterator.get_state()

    def set_state(self, state: Arrays) -> None:
        def parse_chunk(name: str) -> Chunk:
            specs = enumerate(tf.nest.flatten(self._chunks.element_spec))
            tensors = [tf.io.parse_tensor(state[f"{name}/{index}"].tobytes(), spec.dtype) for index, spec in specs]
            return Chunk(*tf.nest.pack_sequence_as(self._chunks.element_spec, tensors))

        assert self._iterator is not None
        replayed = _serialize_chunk(self._iterator.set_state(state) or self._next_chunk)
        self._set_chunks(parse_chunk("current"), parse_chunk("ahead"))
        self._epoch, self._step_in_epoch, self._step_in_chunk = state["position"].tolist()
        was_replayed = len(set(state["counts"].tolist())) > 1
        if was_replayed and not all(map(np.array_equal, replayed, _serialize_chunk(self._next_chunk), strict=True)):
            self.warning = DIVERGENCE_WARNING

    def close(self) -> None:
        """Stop the pipeline's threads now. At interpreter exit, one that runs Python code could never be joined."""
        if self._iterator:
            self._iterator.close()

    def _stack_batches(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        def add_shapes(batch: Batch) -> Nest:
            return tuple(batch.list_tensors()), tuple(map(tf.shape, batch.list_tensors()))

        stacked = map_dataset(dataset, add_shapes).padded_batch(self._capacity).enumerate()
        chunks = map_dataset(stacked, lambda number, parts: Chunk(number, *parts))
        options = tf.data.Options()
        options.deterministic = True
        return (chunks.repeat() if self._is_training else chunks).prefetch(1).with_options(options)

    def _read_chunk(self) -> Chunk | None:
        assert self._iterator is not None
        try:
            chunk: Chunk | None = self._iterator.get_next()
        except tf.errors.FailedPreconditionError as error:
            if "was expected to contain" not in error.message:  # the message of `assert_cardinality`
                raise
            raise RunError(f"The {self._name} split does not have its known length. {error.message}") from None
        return chunk

    def _raise_length_error(self, actual_length: str) -> None:
        raise RunError(
            f"The {self._name} split has a known length of {self._length} batches, but a pass over it yielded "
            f"{actual_length}. A partly read cache can cause that. Build the dataset anew."
        )

    def _set_batch_size(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self._regular_reader = create_reader(self._name, self._spec.get_spec(batch_size), self._capacity)
        epoch_examples = self._get_epoch_examples(batch_size) if self._get_epoch_examples else None
        self._epoch_steps = math.ceil((epoch_examples or 0) / batch_size)
        self.steps_per_epoch = self._epoch_steps or (self._length if self._length > 0 else None)

    def _set_chunks(self, chunk: Chunk | None, next_chunk: Chunk | None) -> None:
        """One chunk is read ahead, because only the next chunk shows that an epoch has ended."""
        if chunk is None:
            raise RunError(f"The {self._name} split yields nothing when it is read again.")
        self._chunk, self._next_chunk, self._step_in_chunk = chunk, next_chunk, 0
        self._batch_sizes: list[int] = chunk.shapes[0].numpy()[:, 0].tolist()
        if any(map(self._is_regular, self._batch_sizes)):
            self._padded_columns = [self._pad_column(column) for column in chunk.columns]

    def _pad_column(self, column: tf.Tensor) -> tf.Tensor:
        """Give a column the static shape that the regular reader is compiled for."""
        if column.shape[1] != self.batch_size:
            column = column[:, : self.batch_size]
        return tf.gather(column, np.arange(self._capacity) % len(column)) if len(column) < self._capacity else column

    def _is_regular(self, batch_size: int) -> bool:
        return self._regular_reader.is_regular and batch_size == self.batch_size


def _serialize_chunk(chunk: Chunk | None) -> list[NDArray[np.uint8]]:
    return [np.frombuffer(tf.io.serialize_tensor(tensor).numpy(), np.uint8) for tensor in tf.nest.flatten(chunk or ())]

"""Iterates over arrays, which stay on the device if they are small and are otherwise gathered in the background."""

from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from core.data.batch import Batch, Split
from core.data.blocks import Block, BlockReader
from core.data.tensors import to_tensor
from core.storage.checkpoint_format import Arrays

MAX_RESIDENT_BYTES = 1 << 30
CHUNK_BYTES = 32 << 20

type Rows = NDArray[np.intp]
type _Position = tuple[int, int]
"""An epoch, and an offset in examples within it."""


class ArrayIterator:
    """Epochs are consecutive ranges of an endless sequence of permutations, each seeded by `seed` and its index.

    With no `seed`, the examples keep their order.
    """

    warning: str | None = None

    def __init__(self, name: str, split: Split, batch_size: int, seed: int | None, epoch_examples: int | None) -> None:
        self._name, self._arrays, self._row_count, self._seed = name, split.arrays, len(split), seed
        self._epoch_length = epoch_examples or self._row_count
        self.batch_size = min(batch_size, self._epoch_length)
        self.steps_per_epoch: float | None = self._epoch_length / self.batch_size
        self._epoch = self._offset = 0
        self._readers: dict[int, BlockReader] = {}
        self._permutation: tuple[int, Rows] | None = None

        byte_count = sum(array.nbytes for array in self._arrays.list_tensors())
        self._resident = self._convert_rows(slice(None)) if byte_count <= MAX_RESIDENT_BYTES else None
        chunk_size = max(1, CHUNK_BYTES * self._row_count // max(1, byte_count) // self.batch_size) * self.batch_size
        self._capacity = self._epoch_length if self._resident else min(self._epoch_length, chunk_size)
        self._chunk_start = (-1, -1)
        self._chunk: list[tf.Tensor] = []
        self._prefetched: dict[_Position, Future[list[tf.Tensor]]] = {}

    @property
    def epoch(self) -> float:
        return self._epoch + self._offset / self._epoch_length

    def peek_block(self, max_steps: int) -> Block:
        (epoch, start), size = self._chunk_start, self._get_next_batch_size()
        if epoch != self._epoch or not start <= self._offset <= start + self._capacity - size:
            self._load_chunk((self._epoch, self._offset))
        offset = self._offset - self._chunk_start[1]
        step_count = min(max_steps, min(self._capacity - offset, self._epoch_length - self._offset) // size)
        rows = self._chunk_rows[offset : offset + size]
        return Block(self._get_reader(size), self._chunk, offset, step_count, size, rows)

    def advance(self, step_count: int) -> int:
        example_count = step_count * self._get_next_batch_size()
        self.seek(self._epoch, self._offset + example_count)
        return example_count

    def seek(self, epoch: int, example_count: int = 0) -> None:
        self._epoch, self._offset = self._normalize_position(epoch, example_count)

    def get_state(self) -> Arrays:
        return {"position": np.array([self._epoch, self._offset])}

    def set_state(self, state: Arrays) -> None:
        self.seek(*state["position"].tolist())

    def close(self) -> None:
        wait(self._prefetched.values())

    def _get_next_batch_size(self) -> int:
        return min(self.batch_size, self._epoch_length - self._offset)

    def _normalize_position(self, epoch: int, offset: int) -> _Position:
        return divmod(epoch * self._epoch_length + offset, self._epoch_length)

    def _load_chunk(self, start: _Position) -> None:
        """Every chunk has the same shape, so that XLA compiles once."""
        self._chunk_start, self._chunk_rows = start, self._get_chunk_rows(start)
        if self._resident:
            self._chunk = [tf.constant(self._chunk_rows.astype("int32")), *self._resident]
            return
        future = self._prefetched.get(start)
        self._chunk = future.result() if future else self._gather_chunk(self._chunk_rows)
        next_start = self._normalize_position(start[0], min(start[1] + self._capacity, self._epoch_length))
        executor = ThreadPoolExecutor(1, "hooktrain-data")
        self._prefetched = {next_start: executor.submit(self._gather_chunk, self._get_chunk_rows(next_start))}
        executor.shutdown(wait=False)

    def _gather_chunk(self, rows: Rows) -> list[tf.Tensor]:
        return [tf.range(self._capacity), *self._convert_rows(rows)]

    def _convert_rows(self, rows: Rows | slice) -> list[tf.Tensor]:
        return [to_tensor(array[rows]) for array in self._arrays.list_tensors()]

    def _get_chunk_rows(self, start: _Position) -> Rows:
        """Return a chunk's row numbers. Past the end of the epoch they repeat as padding, which is never read."""
        (epoch, offset), row_count = start, self._row_count
        first = offset + epoch * self._epoch_length
        last = first + min(self._capacity, self._epoch_length - offset)
        parts = [
            self._get_permutation(cycle)[max(0, first - cycle * row_count) : last - cycle * row_count]
            for cycle in range(first // row_count, (last - 1) // row_count + 1)
        ]
        return np.resize(np.concatenate(parts), self._capacity)

    def _get_permutation(self, cycle: int) -> Rows:
        if self._seed is None:
            return np.arange(self._row_count)
        if self._permutation is None or self._permutation[0] != cycle:
            # NumPy keeps the output of RandomState, unlike that of Generator, the same across versions.
            self._permutation = cycle, np.random.RandomState([self._seed, cycle]).permutation(self._row_count)
        return self._permutation[1]

    def _get_reader(self, size: int) -> BlockReader:
        def read_batch(tensors: list[tf.Tensor], offset: tf.Tensor, index: tf.Tensor) -> Batch:
            order, *columns = tensors
            # XLA would treat the start of a tf.slice as a constant, and recompile for each value.
            rows = tf.gather(order, offset + index * size + tf.range(size))
            return self._arrays.replace_tensors(tf.gather(column, rows) for column in columns)

        if size not in self._readers:
            specs = [tf.TensorSpec.from_tensor(tensor) for tensor in self._chunk]
            self._readers[size] = BlockReader(self._name, read_batch, specs, is_regular=size == self.batch_size)
        return self._readers[size]

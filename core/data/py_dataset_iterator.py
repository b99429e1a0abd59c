"""Iterates over a `PyDataset`, whose length and shapes may change at any time."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import tensorflow as tf
import xxhash

from core.common.errors import UsageError
from core.data.batch import Batch
from core.data.blocks import Block, BlockReader
from core.data.chunks import DIVERGENCE_WARNING, REPLAY_WARNING, choose_capacity, create_reader
from core.data.py_dataset import PyDatasetReader
from core.data.tensors import to_tensor
from core.storage.checkpoint_format import Arrays

type Shapes = tuple[tuple[int | None, ...], ...]


class PyDatasetIterator:
    """One thread prefetches batches, but never beyond the current pass, so the epoch hooks run on time.

    Args:
        name: The split's name.
        reader: The dataset.
        seed: Shuffles the indices of each pass. With None, they are read in order.
        epoch_steps: The length of an epoch, if it is not one pass.
        transform: Applied to the batches of each pass. An evaluation split uses it to limit and divide them.
    """

    def __init__(
        self,
        name: str,
        reader: PyDatasetReader,
        seed: int | None = None,
        epoch_steps: int | None = None,
        transform: Callable[[Iterator[Batch]], Iterator[Batch]] = iter,
    ) -> None:
        self._name, self._reader, self._seed, self._transform = name, reader, seed, transform
        self._epoch_steps, self.steps_per_epoch = epoch_steps, epoch_steps or reader.dataset.num_batches
        self.is_infinite = self.steps_per_epoch is None
        self.warning: str | None = REPLAY_WARNING
        first = next(transform(iter([reader.first_batch])))
        self.batch_size = first.get_size()
        self._capacity = choose_capacity(sum(array.nbytes for array in first.list_tensors()))
        self._readers: dict[Shapes, BlockReader] = {}
        self._executor, self._is_cancelled = ThreadPoolExecutor(1, "hooktrain-data"), threading.Event()
        self._prefetch: Future[list[Batch]] | None = None
        self._epoch = self._step_in_epoch = self._pass_count = 0
        self._batches: list[Batch] = []
        self._block: tuple[BlockReader, list[tf.Tensor], int] | None = None
        self._offset, self._last_batch = 0, first

    @property
    def epoch(self) -> float:
        length = max(self.steps_per_epoch, self._step_in_epoch + 1) if self.steps_per_epoch else None
        return self._epoch + (self._step_in_epoch / length if length else 0)

    def peek_block(self, max_steps: int) -> Block:
        self._ensure_batches()
        if self._block is None:
            self._block, self._offset = self._stack_batches(), 0
        reader, tensors, stacked_count = self._block
        remaining = self._epoch_steps - self._step_in_epoch if self._epoch_steps else max_steps
        step_count = min(max_steps, remaining, stacked_count - self._offset)
        size = max(batch.get_size() for batch in self._batches[:step_count])
        return Block(reader, tensors, self._offset, step_count, size)

    def advance(self, step_count: int) -> int:
        self._ensure_batches()
        consumed, self._batches = self._batches[:step_count], self._batches[step_count:]
        self._last_batch = consumed[-1]
        self._offset += step_count
        self._step_in_epoch += step_count
        if self._block and self._offset == self._block[2]:
            self._block = None
        if is_pass_end := not (self._batches or self._take_prefetched()):
            self._prefetch = None
            self._reader.end_epoch()
        if self._step_in_epoch == self._epoch_steps or (is_pass_end and not self._epoch_steps):
            self._epoch, self._step_in_epoch = self._epoch + 1, 0
            self.steps_per_epoch = self._epoch_steps or self._reader.dataset.num_batches
        return sum(batch.get_size() for batch in consumed)

    def seek(self, epoch: int) -> None:
        if self._prefetch:  # an evaluation was cancelled, or only looked at its first batch
            self._cancel_prefetch()
            self._reader.end_epoch()
        self._epoch, self._step_in_epoch = epoch, 0

    def get_state(self) -> Arrays:
        return {"position": np.array([self._epoch, self._step_in_epoch]), "digest": _hash_batch(self._last_batch)}

    def set_state(self, state: Arrays) -> None:
        """Replay every batch and epoch hook, since the dataset's own state may depend on them."""
        while [self._epoch, self._step_in_epoch] < state["position"][:2].tolist():
            self.advance(1)
        if "digest" in state and not np.array_equal(state["digest"], _hash_batch(self._last_batch)):
            self.warning = DIVERGENCE_WARNING

    def close(self) -> None:
        self._cancel_prefetch()
        self._executor.shutdown()

    def _ensure_batches(self) -> None:
        if self._prefetch is None:
            count = self._reader.begin_epoch()
            self.steps_per_epoch = self._epoch_steps or count
            indices: Iterable[int] = itertools.count() if count is None else range(count)
            if self._seed is not None and count is not None:
                indices = np.random.RandomState([self._seed, self._pass_count]).permutation(count).tolist()
            self._pass_count += 1
            self._source = self._transform(map(self._reader.read_batch, indices))
            self._prefetch = self._executor.submit(self._read_batches, 1)
            self._take_prefetched()

    def _take_prefetched(self) -> bool:
        """Chunks double in length, so that the first step does not wait for a full one."""
        self._batches = self._prefetch.result() if self._prefetch else []
        if self._batches:
            self._prefetch = self._executor.submit(self._read_batches, min(self._capacity, 2 * len(self._batches)))
        return bool(self._batches)

    def _read_batches(self, count: int) -> list[Batch]:
        return list(
            itertools.takewhile(lambda _: not self._is_cancelled.is_set(), itertools.islice(self._source, count))
        )

    def _cancel_prefetch(self) -> None:
        self._is_cancelled.set()
        if self._prefetch:
            self._prefetch.exception()
        self._is_cancelled.clear()
        self._prefetch, self._batches, self._block = None, [], None

    def _get_static_shapes(self, batch: Batch) -> Shapes:
        """Return the dimensions that match the samples. They depend on the batch alone, and so does its rounding."""
        arrays, specs = batch.list_tensors(), self._reader.spec.list_tensors()
        if [array.ndim for array in arrays] != [spec.shape.rank for spec in specs]:
            raise UsageError(f"The batches of the {self._name} split differ in the number or rank of their arrays.")
        for array, spec in zip(arrays, specs, strict=True):
            if array.dtype.kind == "f" and spec.dtype.is_integer and (array % 1).any():
                raise UsageError(
                    f"The {self._name} split yields fractions where its first batch has {spec.dtype.name}."
                )
        pairs = (
            zip(x.shape, [self.batch_size, *spec.shape[1:]], strict=True) for x, spec in zip(arrays, specs, strict=True)
        )
        shapes = tuple(tuple(size if size == expected else None for size, expected in pair) for pair in pairs)
        return shapes if all(None not in shape for shape in shapes) else tuple((None, *shape[1:]) for shape in shapes)

    def _stack_batches(self) -> tuple[BlockReader, list[tf.Tensor], int]:
        """Stack and pad the leading batches that have the same static shapes."""
        shapes, group = next(itertools.groupby(self._batches, self._get_static_shapes))
        columns, dtypes = list(zip(*(x.list_tensors() for x in group), strict=True)), self._reader.spec.list_tensors()
        if shapes not in self._readers:
            spec = self._reader.spec.replace_tensors(
                tf.TensorSpec(*x) for x in zip(shapes, (x.dtype for x in dtypes), strict=True)
            )
            self._readers[shapes] = create_reader(self._name, spec, self._capacity)
        reader, tensors, sizes = self._readers[shapes], [], []
        for arrays, spec in zip(columns, dtypes, strict=True):
            sizes.append(np.array([array.shape for array in arrays], "int32"))
            length = self._capacity if reader.is_regular else len(arrays)
            stacked = np.full(
                [length, *sizes[-1].max(0)], b"" if spec.dtype == tf.string else 0, spec.dtype.as_numpy_dtype
            )
            for row, array in zip(stacked, arrays, strict=False):
                row[tuple(map(slice, array.shape))] = array
            tensors.append(to_tensor(stacked))
        return reader, tensors if reader.is_regular else [*tensors, *map(tf.constant, sizes)], len(columns[0])


def _hash_batch(batch: Batch) -> np.ndarray:
    content = [repr(x.tolist()).encode() if x.dtype.kind in "OT" else x.tobytes() for x in batch.list_tensors()]
    return np.frombuffer(xxhash.xxh3_64_digest(b"".join(content)), np.uint8)

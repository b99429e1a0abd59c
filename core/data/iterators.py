"""Creates the iterator for a split, according to the trainer's settings."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import keras
import tensorflow as tf

from core.common.errors import UsageError
from core.common.settings import DEFAULT_BATCH_SIZE, Settings
from core.data import pipelines
from core.data.array_iterator import ArrayIterator
from core.data.batch import Batch, Split, Stream
from core.data.blocks import BatchIterator
from core.data.chunks import choose_capacity
from core.data.dataset_iterator import DatasetIterator
from core.data.isolation import isolate_evaluation_splits
from core.data.py_dataset_iterator import PyDatasetIterator
from core.data.splits import Data

# The capacity of a chunk whose size in bytes is not known before it is read.
_CAUTIOUS_CAPACITY = 8


def create_training_iterator(
    name: str, split: Split | Stream, settings: Settings, *, probes_pipeline: bool = False
) -> BatchIterator:
    """With `probes_pipeline`, a first iterator is discarded, which advances the pipeline's shuffles."""
    size, seed = settings.batch_size or DEFAULT_BATCH_SIZE, settings.seed if settings.shuffle else None
    get_epoch_examples = partial(_get_example_limit, settings.epoch_examples, settings.epoch_steps)
    if isinstance(split, Split):
        arrays = ArrayIterator(name, split, size, seed, get_epoch_examples(size))
        arrays.seek(settings.start_epoch, settings.skip_examples)
        return arrays
    iterator: DatasetIterator | PyDatasetIterator
    if isinstance(split.source, keras.utils.PyDataset):
        first_size = split.reader.first_batch.get_size()
        epoch_steps = math.ceil((get_epoch_examples(first_size) or 0) / first_size)
        iterator = PyDatasetIterator(name, split.reader, seed, epoch_steps or None)
    else:
        dataset = pipelines.batch_stream(split, size)
        capacity = _probe_capacity(dataset) if probes_pipeline else _estimate_capacity(split, size)
        iterator = DatasetIterator(name, dataset, split.graph, capacity, get_epoch_examples)
    try:
        iterator.seek(settings.start_epoch)
        _prepare_training_stream(split, iterator, settings)
    except BaseException:
        iterator.close()
        raise
    return iterator


class EvaluationIterators:
    """Owns the iterators of the validation and test splits, which are isolated from the training data."""

    def __init__(self, data: Data, settings: Settings) -> None:
        self._splits, self.warnings = isolate_evaluation_splits(data, settings)
        self._validation_names, self._settings = set(data.val), settings
        self._iterators: dict[str, tuple[int, BatchIterator]] = {}

    def fix_batch_size(self, batch_size: int) -> None:
        """Make `batch_size` the default of `eval_batch_size`, so that arrays are not batched by a divisor instead."""
        self._settings = replace(self._settings, eval_batch_size=self._settings.eval_batch_size or batch_size)

    def get_iterator(self, name: str, max_batch_size: int) -> BatchIterator:
        if name in self._iterators and self._iterators[name][0] != max_batch_size:
            self._iterators.pop(name)[1].close()
        if name not in self._iterators:
            split, is_validation = self._splits[name], name in self._validation_names
            iterator = _create_evaluation_iterator(name, split, self._settings, max_batch_size, is_validation)
            self._iterators[name] = max_batch_size, iterator
        return self._iterators[name][1]

    def close(self) -> None:
        for _, iterator in self._iterators.values():
            iterator.close()


def _create_evaluation_iterator(
    name: str, split: Split | Stream, settings: Settings, max_batch_size: int, is_validation: bool
) -> BatchIterator:
    """Create an iterator whose first epoch is the split, in order, in batches of at most `max_batch_size`."""
    size = settings.eval_batch_size or settings.batch_size or DEFAULT_BATCH_SIZE
    if isinstance(split, Split):
        limit = _get_example_limit(settings.eval_examples, settings.eval_batches, size) if is_validation else None
        count = min(limit or len(split), len(split))
        # A size that leaves no partial batch saves one compilation.
        candidates = () if settings.eval_batch_size else range(max_batch_size, max_batch_size // 2, -1)
        return ArrayIterator(name, split, next((n for n in candidates if count % n == 0), max_batch_size), None, count)
    is_python = isinstance(split.source, keras.utils.PyDataset)
    is_infinite = (
        split.source.num_batches is None if is_python else split.source.cardinality() == tf.data.INFINITE_CARDINALITY
    )
    if is_infinite and not (settings.eval_batches or settings.eval_examples):
        raise UsageError(f"The {name} split is infinite. Set trainer.eval_batches or trainer.eval_examples.")
    limits = (settings.eval_batches, settings.eval_examples) if is_validation or is_infinite else (None, None)
    if is_python:
        return PyDatasetIterator(name, split.reader, transform=partial(_limit_batches, *limits, max_batch_size))
    if split.source.cardinality() == 0:
        raise UsageError(f"The {name} split is empty.")
    size = size if settings.eval_batches else max_batch_size
    dataset = pipelines.limit_batches(pipelines.batch_stream(split, size), *limits, max_batch_size)
    iterator = DatasetIterator(name, dataset, split.graph, _estimate_capacity(split, size))
    if split.graph.is_stateless:
        iterator.seek(0)  # raises errors such as a missing file now, and the first evaluation uses what it has read
    return iterator


def _prepare_training_stream(stream: Stream, iterator: DatasetIterator | PyDatasetIterator, settings: Settings) -> None:
    size = settings.batch_size or iterator.batch_size
    is_single_partial_batch = iterator.steps_per_epoch == 1 and size > iterator.batch_size
    if pipelines.is_batched(stream) and size != iterator.batch_size and not is_single_partial_batch:
        raise UsageError(
            f"trainer.batch_size is {size}, but the training dataset yields batches of {iterator.batch_size}. "
            "Remove either the setting or the dataset's batching."
        )
    if iterator.is_infinite and {point.unit for point in settings.get_end_points()} == {"epoch"}:
        raise UsageError(
            "The training dataset is infinite, so no epoch ever ends. "
            "Set trainer.epoch_steps, or give trainer.duration in steps or time."
        )
    remaining = settings.skip_examples
    while remaining > 0:
        remaining -= iterator.advance(1)
    if remaining:
        raise UsageError("trainer.skip_examples must be a whole number of the dataset's batches.")


def _estimate_capacity(stream: Stream, batch_size: int) -> int:
    """Choose the length of a chunk from static shapes. `batch_size` applies if the stream is not batched."""
    specs = pipelines.get_element_spec(pipelines.batch_stream(stream, batch_size)).list_tensors()
    size = specs[0].shape[0] or (stream.graph.batch_size if pipelines.is_batched(stream) else batch_size)
    if not size or not all(spec.shape[1:].is_fully_defined() for spec in specs):
        return _CAUTIOUS_CAPACITY
    return choose_capacity(size * sum(spec.shape[1:].num_elements() * spec.dtype.size for spec in specs))


def _probe_capacity(dataset: tf.data.Dataset) -> int:
    return choose_capacity(sum(int(tf.size(x)) * x.dtype.size for x in Batch(*next(iter(dataset))).list_tensors()))


def _limit_batches(
    max_batches: int | None, max_examples: int | None, max_size: int, batches: Iterator[Batch]
) -> Iterator[Batch]:
    """The equivalent of `pipelines.limit_batches` for NumPy batches."""
    remaining = max_examples or math.inf
    for batch in itertools.islice(batches, max_batches):
        size = int(min(batch.get_size(), remaining))
        for start in range(0, size, max_size):
            yield batch.map(lambda array, start=start, size=size: array[start : min(start + max_size, size)])  # type: ignore[misc]
        if not (remaining := remaining - size):
            return


def _get_example_limit(example_count: int | None, step_count: int | None, batch_size: int) -> int | None:
    return min(filter(None, [example_count, step_count and step_count * batch_size]), default=None)

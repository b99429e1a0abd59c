"""Reads a `keras.utils.PyDataset`, so that each index and each epoch hook is called once per epoch."""

import keras
import numpy as np
import tensorflow as tf

from core.common.errors import UsageError
from core.data.batch import Batch
from core.data.tensors import get_model_dtype

_SAMPLE_COUNT = 8


class PyDatasetReader:
    """The constructor samples a few batches for their shapes. It keeps them, and the first epoch uses them."""

    def __init__(self, dataset: keras.utils.PyDataset) -> None:
        self.dataset, self._is_in_epoch = dataset, False
        self._samples: dict[int, Batch] = {}
        count = self.begin_epoch()
        indices = np.linspace(0, (count or _SAMPLE_COUNT) - 1, _SAMPLE_COUNT, dtype=int).tolist()
        self._samples = {index: self.read_batch(index) for index in dict.fromkeys(indices)}
        self.first_batch = self._samples[0]
        columns = zip(*(batch.list_tensors() for batch in self._samples.values()), strict=True)
        self.spec = self.first_batch.replace_tensors(map(_infer_spec, columns))
        """A dimension is static if it is the same in all sampled batches. Later batches may still differ."""

    def begin_epoch(self) -> int | None:
        """Start an epoch unless one is in progress. Return its number of batches, or None if it is infinite."""
        if not self._is_in_epoch:
            self._is_in_epoch = True
            self.dataset.on_epoch_begin()
        if (batch_count := self.dataset.num_batches) == 0:
            raise UsageError(f"The PyDataset {type(self.dataset).__name__} is empty.")
        return None if batch_count is None else int(batch_count)

    def end_epoch(self) -> None:
        if self._is_in_epoch:
            self._is_in_epoch, self._samples = False, {}
            self.dataset.on_epoch_end()

    def read_batch(self, index: int) -> Batch:
        if index in self._samples:
            return self._samples.pop(index)
        item = keras.tree.lists_to_tuples(self.dataset[index])
        if isinstance(item, tuple) and len(item) > 3:
            raise UsageError("A dataset yields more than three parts. Yield (inputs, targets[, weights]).")
        # The arrays are copied, because a dataset may reuse its buffers for the next batch.
        return Batch(*item if isinstance(item, tuple) else [item]).map(np.array)


def _infer_spec(arrays: tuple[np.ndarray, ...]) -> tf.TensorSpec:
    sizes = zip(*(array.shape[1:] for array in arrays), strict=True)
    shape = [None, *(size if len({size, *others}) == 1 else None for size, *others in sizes)]
    return tf.TensorSpec(shape, get_model_dtype(arrays[0].dtype))

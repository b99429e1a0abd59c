"""Generates a combination's examples, and wraps them in its kind of source. Uses no hooktrain code."""

import math

import keras
import numpy as np
import tensorflow as tf

FEATURE_COUNT = 4
IMAGE_SHAPE = (5, 5, 2)
SEQUENCE_LENGTH = 4
VOCABULARY_SIZE = 7
CLASS_COUNT = 3


def get_class_weights(combination):
    if not combination.has_class_weights:
        return None
    return {0: 0.25, 1: 3.0} if combination.targets == "binary" else {0: 0.25, 1: 3.0, 2: 1.5}


def generate_arrays(combination, split):
    """Return `(inputs, targets)` or `(inputs, targets, weights)` for the split "train" or "val"."""
    rng = np.random.default_rng([combination.seed, split == "train"])
    row_count = combination.train_count if split == "train" else combination.val_count
    if combination.encoder == "dense":
        inputs = rng.normal(size=(row_count, FEATURE_COUNT)).astype("float32")
    elif combination.encoder == "convolution":
        inputs = rng.normal(size=(row_count, *IMAGE_SHAPE)).astype("float32")
    else:
        is_token = np.arange(SEQUENCE_LENGTH) < rng.integers(1, SEQUENCE_LENGTH + 1, (row_count, 1))
        inputs = (rng.integers(1, VOCABULARY_SIZE, is_token.shape) * is_token).astype("int32")

    shape = (row_count, SEQUENCE_LENGTH) if combination.has_token_targets else (row_count,)
    match combination.targets:
        case "sparse":
            targets = rng.integers(0, CLASS_COUNT, shape).astype("int32")
        case "one_hot":
            targets = np.eye(CLASS_COUNT, dtype="float32")[rng.integers(0, CLASS_COUNT, shape)]
        case "binary":
            targets = rng.integers(0, 2, (*shape, 1)).astype("float32")
        case "continuous":
            targets = rng.normal(size=(*shape, CLASS_COUNT)).astype("float32")
    if not combination.sample_weights:
        return inputs, targets
    # The mean weight is far from 1, so dividing by the example count gives a different result.
    weights = rng.choice([0, 0.25, 1, 3, 6], shape if combination.sample_weights == "token" else row_count)
    return inputs, targets, weights.astype("float32")


def slice_batches(arrays, batch_size, order=None):
    """Return the batches of `arrays`, with the rows in `order` if it is given."""
    order = np.arange(len(arrays[0])) if order is None else order
    starts = range(0, len(order), batch_size)
    return [tuple(array[order[start : start + batch_size]] for array in arrays) for start in starts]


class ArrayPyDataset(keras.utils.PyDataset):
    """Yields batches of `arrays`. If `reorders` is true, `on_epoch_end` rotates the rows."""

    def __init__(self, arrays, batch_size, reorders):
        super().__init__()
        self.arrays, self.batch_size, self.reorders = arrays, batch_size, reorders
        self.order = np.arange(len(arrays[0]))

    def __len__(self):
        return math.ceil(len(self.order) / self.batch_size)

    def __getitem__(self, index):
        return slice_batches(self.arrays, self.batch_size, self.order)[index]

    def on_epoch_end(self):
        if self.reorders:
            self.order = np.roll(self.order, 3)


def build_source(combination, split):
    """Return a new source of the split "train" or "val". Only the training split changes its order."""
    arrays, batch_size = generate_arrays(combination, split), combination.batch_size
    if combination.source.endswith("arrays"):
        return arrays
    if combination.source.endswith("py_dataset"):
        return ArrayPyDataset(arrays, batch_size, combination.source == "reordering_py_dataset" and split == "train")
    if combination.source == "generator":
        signature = tuple(tf.TensorSpec((None, *array.shape[1:]), array.dtype) for array in arrays)
        return tf.data.Dataset.from_generator(lambda: slice_batches(arrays, batch_size), output_signature=signature)

    dataset = tf.data.Dataset.from_tensor_slices(arrays)
    if combination.source == "unbatched_dataset":
        return dataset
    if combination.source == "shuffled_dataset" and split == "train":
        dataset = dataset.shuffle(2 * batch_size, seed=combination.seed + 1)
    dataset = dataset.batch(batch_size)
    return dataset.cache().prefetch(2) if combination.source == "cached_dataset" else dataset

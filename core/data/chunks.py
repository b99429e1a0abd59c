"""Chunks: a stream's batches, stacked so that one compiled call can read many."""

import tensorflow as tf

from core.data.batch import Batch
from core.data.blocks import BlockReader

# A saved position counts chunks, so these are part of the stored format.
CHUNK_BYTES = 8 << 20
CHUNK_STEPS = 128

REPLAY_WARNING = (
    "The training pipeline runs Python code or keeps state outside its iterator, so its position cannot be saved. "
    "A resumed run replays it from the start, and is exact only if it yields the same batches. "
    "To avoid that, use TensorFlow ops and tf.random.stateless_*, or augment in the step with task.augment."
)
DIVERGENCE_WARNING = (
    "The replayed training pipeline yields different batches than before, so this run will not equal an "
    "uninterrupted one. Seed its shuffles and random ops, and build it anew for each Trainer."
)


def choose_capacity(batch_bytes: int) -> int:
    """Return the number of batches in a full chunk."""
    return min(CHUNK_STEPS, max(1, CHUNK_BYTES // max(1, batch_bytes)))


def create_reader(split: str, spec: Batch, capacity: int) -> BlockReader:
    """Create the reader for chunks of batches that match `spec`.

    With static shapes, a chunk is one column of `capacity` batches per tensor. Otherwise it is the padded columns,
    followed by each tensor's shapes before padding.
    """
    specs = spec.list_tensors()

    def read_static(columns: list[tf.Tensor], offset: tf.Tensor, index: tf.Tensor) -> Batch:
        return spec.replace_tensors(tf.gather(column, offset + index) for column in columns)

    def read_padded(tensors: list[tf.Tensor], offset: tf.Tensor, index: tf.Tensor) -> Batch:
        columns, shapes, row = tensors[: len(specs)], tensors[len(specs) :], offset + index
        return spec.replace_tensors(
            tf.ensure_shape(tf.slice(column[row], [0] * each.shape.rank, shape[row]), each.shape)
            for column, shape, each in zip(columns, shapes, specs, strict=True)
        )

    if all(each.shape.is_fully_defined() for each in specs):
        return BlockReader(split, read_static, [tf.TensorSpec([capacity, *x.shape], x.dtype) for x in specs], True)
    columns = [tf.TensorSpec([None, *each.shape], each.dtype) for each in specs]
    shapes = [tf.TensorSpec([None, each.shape.rank], tf.int32) for each in specs]
    return BlockReader(split, read_padded, [*columns, *shapes], is_regular=False)

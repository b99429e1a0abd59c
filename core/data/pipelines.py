"""Converts a user's dataset to a `tf.data` pipeline of `Batch`es."""

from collections.abc import Callable

import keras
import tensorflow as tf
from tensorflow.autograph.experimental import do_not_convert

from core.common.errors import UsageError
from core.data.batch import Batch, Nest, Stream
from core.data.tensors import get_model_dtype


def batch_stream(stream: Stream, batch_size: int) -> tf.data.Dataset:
    """Batch the stream unless it is batched."""
    dataset = stream.source
    specs = tf.nest.flatten(dataset.element_spec)
    if any(isinstance(spec, tf.RaggedTensorSpec | tf.SparseTensorSpec) for spec in specs):
        raise UsageError("A dataset yields ragged or sparse tensors. Make them dense, as padded_batch does.")
    if any(spec.shape.rank is None for spec in specs if isinstance(spec, tf.TensorSpec)):
        raise UsageError("A dataset yields tensors of unknown rank. Give their shapes with tf.ensure_shape.")
    if isinstance(dataset.element_spec, tuple) and len(dataset.element_spec) > 3:
        raise UsageError("A dataset yields more than three parts. Yield (inputs, targets[, weights]).")
    if not is_batched(stream):
        if not all(spec.shape.is_fully_defined() for spec in specs if isinstance(spec, tf.TensorSpec)):
            raise UsageError("A dataset's examples differ in shape. Batch them yourself, with padded_batch.")
        dataset = dataset.batch(batch_size)

    def to_batch(*parts: Nest) -> Batch:
        # tf.data spreads a plain tuple over the arguments, but not a named one.
        batch = parts[0] if isinstance(parts[0], Batch) else Batch(*parts)
        return batch.map(lambda x: tf.cast(x, get_model_dtype(x.dtype)))

    return map_dataset(dataset, to_batch)


def is_batched(stream: Stream) -> bool:
    if stream.batched is None:
        stream.batched = isinstance(stream.source, keras.utils.PyDataset) or _yields_batches(stream)
    return stream.batched


def _yields_batches(stream: Stream) -> bool:
    """A batch's tensors share their first dimension. An example's tensors usually do not."""
    dataset = stream.source
    shapes = [spec.shape for spec in tf.nest.flatten(dataset.element_spec) if isinstance(spec, tf.TensorSpec)]
    if not all(shape.rank for shape in shapes) or len({shape[0] for shape in shapes}) > 1:
        return False
    if stream.input_rank and shapes[0].rank in (stream.input_rank - 1, stream.input_rank):
        return bool(shapes[0].rank == stream.input_rank)
    if (size := shapes[0][0]) is None:
        return True
    if stream.graph.batch_size is None:
        raise UsageError(
            f"A dataset's tensors all have {size} rows. Is that a batch of {size}, or one example? "
            "Say so with core.Data(..., batched=True) or batched=False."
        )
    return True


def get_batch_spec(stream: Stream) -> Batch:
    if isinstance(stream.source, keras.utils.PyDataset):
        return stream.reader.spec
    return get_element_spec(batch_stream(stream, 1)).get_spec(None)


def get_element_spec(dataset: tf.data.Dataset) -> Batch:
    return Batch(*dataset.element_spec).map(lambda spec: spec if isinstance(spec, tf.TensorSpec) else None)


def limit_batches(
    dataset: tf.data.Dataset, max_batches: int | None, max_examples: int | None, max_size: int
) -> tf.data.Dataset:
    """Keep the first `max_batches` and `max_examples`, and split batches of more than `max_size` examples."""

    def trim_batch(remaining: tf.Tensor, batch: Batch) -> tuple[tf.Tensor, Batch]:
        return tf.maximum(0, remaining - batch.get_size()), batch.map(lambda x: x[:remaining])

    def split_batch(batch: Batch) -> tf.data.Dataset:
        starts = tf.data.Dataset.range(0, tf.cast(batch.get_size(), tf.int64), max_size)
        return map_dataset(starts, lambda start: batch.map(lambda x: x[start : start + max_size]))

    if (length := dataset.cardinality()) > 0:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(length))
    if max_batches:
        dataset = dataset.take(max_batches)
    if max_examples:
        dataset = dataset.scan(max_examples, do_not_convert(trim_batch))
        dataset = dataset.take_while(do_not_convert(lambda batch: batch.get_size() > 0))
    return dataset.flat_map(do_not_convert(split_batch))


def map_dataset(dataset: tf.data.Dataset, function: Callable[..., Nest]) -> tf.data.Dataset:
    """`map` without AutoGraph, whose conversion takes longer than the function."""
    return dataset.map(do_not_convert(function))

"""Training-mode batch norm as one op. Keras uses dozens, which outside XLA cost as much as a convolution."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import keras
import tensorflow as tf

from core.compat.keras_internals import override_call
from core.storage.layer_paths import named_layers


@contextmanager
def fuse_batch_norm(model: keras.Model) -> Iterator[None]:
    """Use the fused op in what the block traces. Subclasses and non-default settings keep their own arithmetic."""
    with ExitStack() as stack:
        for layer in filter(_is_fusable, named_layers(model).values()):
            stack.enter_context(override_call(layer, _create_fused_call(layer)))
        yield


def _is_fusable(layer: keras.Layer) -> bool:
    is_unmodified = type(layer) is keras.layers.BatchNormalization and "call" not in vars(layer)
    return is_unmodified and layer.scale and layer.center and not layer.renorm and not layer.synchronized


def _create_fused_call(layer: keras.layers.BatchNormalization) -> Callable[..., tf.Tensor]:
    unfused_call = layer.call

    def call(inputs: tf.Tensor, training: bool | None = None, mask: tf.Tensor | None = None) -> tf.Tensor:
        shape = inputs.shape
        count = (shape[:-1].num_elements() or 0) if shape.is_fully_defined() else 0
        is_supported = layer.axis in (-1, shape.rank - 1) and inputs.dtype == layer.compute_dtype == "float32"
        if not (training and layer.trainable and mask is None and count > 1 and is_supported):
            return unfused_call(inputs, training, mask)
        images = tf.reshape(inputs, [shape[0], -1, 1, shape[-1]])
        scale, offset = tf.convert_to_tensor(layer.gamma), tf.convert_to_tensor(layer.beta)
        outputs, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
            x=images, scale=scale, offset=offset, mean=[], variance=[], epsilon=layer.epsilon
        )
        # The op's variance has Bessel's correction, and Keras' does not.
        for moving, value in ((layer.moving_mean, mean), (layer.moving_variance, variance * ((count - 1) / count))):
            moving.assign(moving * layer.momentum + value * (1 - layer.momentum))
        return tf.reshape(outputs, shape)

    return call

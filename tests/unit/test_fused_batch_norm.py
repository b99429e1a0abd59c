"""Fused batch normalization matches Keras, and applies only to supported configurations."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from core.builtin.cpu_rewrites.fused_batch_norm import fuse_batch_norm
from random_tensors import sample_tensor


class BatchNormSubclass(keras.layers.BatchNormalization):
    pass


@pytest.mark.parametrize(
    ("shape", "settings", "arguments", "is_fused"),
    [
        ((3, 4, 5, 2), {}, {}, True),
        ((2, 3), {"axis": 1, "epsilon": 1e-7}, {}, True),
        ((1, 2, 3), {"gamma_initializer": "uniform", "beta_initializer": "ones"}, {}, True),
        ((2, 2, 3, 2, 17), {}, {}, True),
        ((1, 1, 3), {}, {}, False),
        ((3, 4, 5, 2), {"axis": 1}, {}, False),
        ((3, 4, 2), {"scale": False}, {}, False),
        ((3, 4, 2), {"trainable": False}, {}, False),
        ((3, 4, 2), {"dtype": "mixed_bfloat16"}, {}, False),
        ((3, 4, 2), {"layer_class": BatchNormSubclass}, {}, False),
        ((3, 4, 2), {}, {"training": False}, False),
        ((2, 2, 2), {}, {"mask": np.array([[True, True], [True, False]])}, False),
    ],
)
def test_batch_norm_matches_keras_outputs_gradients_and_statistics(shape, settings, arguments, is_fused):
    def compute_results(layer):
        with tf.GradientTape() as tape:
            tape.watch(x := sample_tensor(*shape) + 20)
            y = tf.cast(layer(x, **{"training": True} | arguments), tf.float32)
            loss = tf.reduce_sum(tf.cos(y + sample_tensor(*shape)))
        return [y, *tape.gradient(loss, [x, *layer.trainable_weights]), *map(tf.identity, layer.weights)]

    layer_class = settings.pop("layer_class", keras.layers.BatchNormalization)
    layer, reference_layer = layer_class(momentum=0.6, **settings), layer_class(momentum=0.6, **settings)
    layer.build(shape)
    reference_layer.build(shape)
    layer.set_weights(reference_layer.get_weights())
    with fuse_batch_norm(layer):
        traced = tf.function(lambda: compute_results(layer), autograph=False).get_concrete_function()
    assert any(op.type == "FusedBatchNormV3" for op in traced.graph.get_operations()) == is_fused
    assert "call" not in vars(layer)
    for actual, expected in zip(traced(), compute_results(reference_layer), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-3, 1e-3)

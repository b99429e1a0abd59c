"""Gradient rewrites match TensorFlow's gradients, and apply only to the patterns that they target."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from core.builtin.cpu_rewrites.gradient_rewrites import GRADIENT_RULES
from core.compat.tensorflow_internals import rewrite_ops
from random_tensors import sample_tensor


def differentiate(function):
    """Return a function that computes the gradient of a scalar loss over the outputs of `function`."""

    def compute_gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            outputs = tf.nest.flatten(function(x))
            loss = sum(tf.reduce_sum(tf.cos(output + index + 1)) for index, output in enumerate(outputs))
        return tape.gradient(loss, x)

    return compute_gradient


def check_gradient(function, x, shape=None, tolerance=0):
    """Assert that the rewritten gradient matches the original, and return the type of its final op."""
    original = tf.function(differentiate(function), autograph=False).get_concrete_function(
        spec := tf.TensorSpec(shape or x.shape)
    )
    with rewrite_ops(GRADIENT_RULES):
        rewritten = tf.function(differentiate(function), autograph=False).get_concrete_function(spec)
    np.testing.assert_allclose(rewritten(x), original(x), tolerance, tolerance)
    assert np.any(rewritten(x))
    return rewritten.outputs[0].op.inputs[0].op.type


@pytest.mark.parametrize(("size", "stride", "padding"), [(2, 2, "VALID"), (3, 2, "SAME"), (3, 1, "VALID")])
def test_pooled_relu_gradient_handles_ties_and_all_zero_windows(size, stride, padding):
    def apply_relu_and_pool(x):
        return tf.nn.max_pool2d(tf.nn.relu(x), size, stride, padding)

    assert check_gradient(apply_relu_and_pool, sample_tensor(3, 7, 7, 2)) == "MaxPoolGrad"


@pytest.mark.parametrize(
    ("function", "shape", "expected_op"),
    [
        (lambda w: sample_tensor(2, 5, 3) @ w, (3, 4), "MatMul"),
        (lambda w: sample_tensor(2, 1, 6, 5, 3) @ w, (3, 4), "MatMul"),
        (lambda w: tf.matmul(sample_tensor(2, 5, 4), w, transpose_b=True), (3, 4), "MatMul"),
        (lambda w: sample_tensor(2, 5, 3) @ (sample_tensor(2, 3, 4) + w), (3, 4), "Reshape"),
        (lambda w: sample_tensor(2, 5, 3) @ (sample_tensor(2, 3, 4) + w), (1, 4), "Reshape"),
        (lambda w: tf.matmul(sample_tensor(2, 3, 3), w, transpose_a=True), (3, 3), "Reshape"),
        (lambda w: w @ sample_tensor(2, 3, 3), (3, 3), "Reshape"),
        (lambda w: sample_tensor(2, 6, 5, 3) @ w, (6, 3, 4), "Reshape"),
    ],
)
def test_matmul_gradient_is_rewritten_only_for_matrix_shared_across_batch(function, shape, expected_op):
    assert check_gradient(function, sample_tensor(*shape), tolerance=1e-5) == expected_op


@pytest.mark.parametrize("shape", [(4, 5, 6), (None, 5, 6)])
@pytest.mark.parametrize(
    ("take_slices", "expected_op"),
    [
        (lambda x: [x[:, :, 4:], x[:, :, :1], x[:, :, 1:4]], "ConcatV2"),
        (lambda x: [x[..., :-2], x[..., -2:99]], "ConcatV2"),
        (lambda x: [x[:, :2, ...], x[:, 2:]], "ConcatV2"),
        (lambda x: [x[..., :3], x[..., 2:5]], "AddN"),
        (lambda x: [x[..., :2], x[..., 3:]], "AddN"),
        (lambda x: [x[..., ::2], x[..., 1::2]], "AddN"),
        (lambda x: [x[..., :3], x[..., :2:-1]], "AddN"),
        (lambda x: [x[::-1, :, :3], x[..., 3:]], "AddN"),
        (lambda x: [x[:3, :, :3], x[:3, :, 3:]], "AddN"),
        (lambda x: [x[..., 0], x[..., 1:]], "AddN"),
        (lambda x: [x[:, None, :2], x[:, None, 2:]], "AddN"),
        (lambda x: [x[..., :3], x[..., 3:], x], "AddN"),
    ],
)
def test_slice_gradients_are_concatenated_only_if_slices_partition_one_axis(take_slices, expected_op, shape):
    assert check_gradient(take_slices, sample_tensor(4, 5, 6), shape) == expected_op


def test_slice_gradients_are_summed_on_axis_of_unknown_length():
    assert check_gradient(lambda x: [x[:1], x[1:]], sample_tensor(4, 5), (None, 5)) == "AddN"


def test_second_order_gradient_matches_original():
    def multiply_and_slice(w):
        product = sample_tensor(2, 5, 3) @ w
        return product[..., :1], product[..., 1:]

    check_gradient(differentiate(multiply_and_slice), sample_tensor(3, 4), tolerance=1e-4)


@pytest.mark.parametrize(
    ("build_layer", "op_type"),
    [
        (lambda: keras.layers.GRU(4), "AddN"),
        (lambda: keras.layers.EinsumDense("abc,cde->abde", (None, 2, 4)), "Reshape"),
    ],
)
def test_rewrites_apply_to_targeted_keras_layers(build_layer, op_type):
    layer, rewrite_results = build_layer(), []

    def record_rewrite(op):
        rewrite_results.append(result := GRADIENT_RULES[op_type](op))
        return result

    def compute_gradients():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.cos(layer(sample_tensor(2, 3, 5))))
        return tape.gradient(loss, layer.trainable_weights)

    expected_gradients = compute_gradients()
    with rewrite_ops({op_type: record_rewrite}):
        rewritten = tf.function(compute_gradients, autograph=False).get_concrete_function()
    assert any(result is not None for result in rewrite_results)
    for actual, expected in zip(rewritten(), expected_gradients, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)

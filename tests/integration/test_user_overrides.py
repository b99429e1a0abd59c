"""An optimizer's overrides, op seeds and layers' dtypes keep their meaning in a run."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import core
from core.execution.precision import PrecisionOverride
from core.execution.rng import redirect_random_ops
from core.models import mlp
from core.testing import tiny_data, tiny_trainer
from support import assert_weights_close, build_dense, build_plain_model, read_history


class ClippingSgd(keras.optimizers.SGD):
    def apply_gradients(self, grads_and_vars):
        return super().apply_gradients([(tf.clip_by_value(x, -0.01, 0.01), weight) for x, weight in grads_and_vars])


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, keras.optimizers.LossScaleOptimizer])
def test_apply_gradients_override_matches_eager_step(tmp_path, wrap):
    expected, actual, (inputs, labels) = build_plain_model(), build_plain_model(), tiny_data().train.arrays[:2]
    with tf.GradientTape() as tape:
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(labels, expected(inputs))
    for gradient, weight in zip(tape.gradient(loss, expected.weights), expected.weights, strict=True):
        weight.assign_sub(np.clip(gradient, -0.01, 0.01))
    task = core.Supervised(actual, wrap(ClippingSgd(1.0)))
    tiny_trainer(tmp_path, task=task, data=core.Data((inputs, labels)), batch_size=50, duration=1).fit()
    assert_weights_close(actual, expected)


@pytest.mark.parametrize("global_seed", [None, 0, 5])
def test_ops_with_one_seed_agree_and_others_differ(global_seed):
    def draw_numbers(condition):
        # With a global seed, TensorFlow numbers the unseeded ops 0 and 1.
        numbers = [tf.random.uniform([4], seed=seed) for seed in (None, None, 1, 0, 1, 0)]
        return [*numbers, tf.cond(condition, lambda: tf.random.uniform([4], seed=1), lambda: tf.zeros([4]))]

    tf.random.set_seed(global_seed)
    with redirect_random_ops(keras.random.SeedGenerator(1)):
        function = tf.function(draw_numbers, autograph=False).get_concrete_function(tf.TensorSpec([], tf.bool))
    tf.random.set_seed(None)
    draws = [x.numpy().tobytes() for _ in range(2) for x in function(tf.constant(True))]
    assert [draws.index(x) for x in draws] == [0, 1, 2, 3, 2, 3, 2, 7, 8, 9, 10, 9, 10, 9]


def test_precision_keeps_quantized_and_pinned_layers(tmp_path):
    layers = [build_dense(8, 1, name="quantized"), build_dense(8, 2), build_dense(3, 3, dtype="float32", name="pinned")]
    model, (inputs, labels) = keras.Sequential([keras.Input((4,)), *layers]), tiny_data().val["val"].arrays[:2]
    layers[0].quantize("int8")
    expected = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(labels, model(inputs))
    with tiny_trainer(tmp_path, task=core.Supervised(model), precision="mixed_bfloat16") as trainer:
        assert [x.dtype_policy.name for x in layers] == ["int8_from_float32", "mixed_bfloat16", "float32"]
        trainer.evaluate()
    assert read_history(tmp_path, "val")[0]["loss"] == pytest.approx(float(expected), 0.02)


def list_overridden_dtypes(model):
    (precision := PrecisionOverride(model, "mixed_float16")).apply()
    dtypes = [layer.compute_dtype for layer in model.layers]
    precision.restore()
    return dtypes


def test_precision_applies_to_loaded_model_and_to_second_run():
    layers = [keras.layers.Bidirectional(keras.layers.GRU(2)), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((3, 4)), *layers])
    for each in (model, model, keras.Sequential.from_config(model.get_config())):
        assert list_overridden_dtypes(each) == ["float16", "float16"]


def test_regression_head_keeps_full_precision():
    inputs = tiny_data().train.inputs
    model = mlp(core.Data((inputs, 180_000 + inputs[:, 0]), regression=True), [4], 0)
    assert list_overridden_dtypes(model) == ["float16", "float16", "float32", "float32"]
    assert list_overridden_dtypes(keras.Sequential.from_config(model.get_config()))[-1] == "float32"

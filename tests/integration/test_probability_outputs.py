"""The loss matches what the model outputs: logits or probabilities."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import core
from core.tasks.probabilities import classify_output
from core.testing import tiny_trainer
from support import build_dense

RNG = np.random.default_rng(0)
INPUTS, LABELS = RNG.normal(0, 3, (8, 2, 4)).astype("float32"), RNG.integers(0, 3, (8, 2))

OUTPUT_KINDS = {
    "reshape and cast": (lambda x: tf.cast(tf.reshape(tf.nn.softmax(x), [-1, 4]), "float16"), "probabilities"),
    "sigmoid slice": (lambda x: tf.sigmoid(x)[:, 0], "probabilities"),
    "average": (lambda x: layers.Average()([ops.softmax(x), ops.softmax(-x), ops.softmax(2 * x)]), "probabilities"),
    "weighted average": (lambda x: 0.3 * ops.softmax(x) + 0.7 * ops.softmax(-x), "probabilities"),
    "mixture": (lambda x: ops.sum(ops.softmax(x[..., 0])[..., None] * ops.softmax(x), 1), "probabilities"),
    "clip": (lambda x: ops.clip(ops.softmax(x), 1e-6, 1), "probabilities"),
    "first axis": (lambda x: layers.Softmax(1)(x), "probabilities"),
    "normalization": (lambda x: (y := ops.exp(x)) / ops.sum(y, -1, keepdims=True), "probabilities"),
    "nested function": (tf.function(tf.nn.softmax, autograph=False), "probabilities"),
    "map_fn": (lambda x: tf.map_fn(tf.nn.softmax, x), "probabilities"),
    "sum of softmaxes": (lambda x: ops.softmax(x) + ops.softmax(-x), "ambiguous"),
    "attention over logits": (lambda x: ops.sum(ops.softmax(x[..., 0])[..., None] * x, 1), "other"),
    "log of softmax": (lambda x: ops.log(ops.softmax(x)), "other"),
    "swish": (lambda x: x * ops.sigmoid(x), "other"),
    "relu": (lambda x: ops.maximum(x, 0), "other"),
}


@pytest.mark.parametrize("name", OUTPUT_KINDS)
def test_output_kind_is_derived_from_ops(name):
    function, expected_kind = OUTPUT_KINDS[name]
    traced = tf.function(lambda x: function(x), autograph=False).get_concrete_function(tf.TensorSpec([5, 2, 4]))
    assert classify_output(traced.outputs[0]) == expected_kind


def build_model(activation):
    head = layers.TimeDistributed(build_dense(3, activation=activation))
    return keras.Sequential([keras.Input((2, 4)), head])


def compute_cross_entropy(probabilities):
    return -np.log(np.take_along_axis(np.asarray(probabilities), LABELS[..., None], -1)).mean()


@pytest.mark.parametrize("plan", ["graph", "eager"])
def test_default_loss_takes_probabilities_from_time_distributed(tmp_path, plan):
    model, data = build_model("softmax"), core.Data((INPUTS, LABELS))
    expected = compute_cross_entropy(model(INPUTS))
    summary = tiny_trainer(tmp_path, task=core.Supervised(model, "sgd"), data=data, duration=1, plan=plan).fit()
    assert summary["metrics"]["train/loss"] == pytest.approx(expected, 1e-5)


class InferenceSoftmax(keras.Layer):
    def call(self, x, training=False):
        return x if training else tf.identity(tf.nn.softmax(x))


def test_softmax_in_inference_only_is_not_applied_twice(tmp_path):
    model, split = keras.Sequential([build_model(None), InferenceSoftmax()]), (INPUTS, LABELS)
    summary = tiny_trainer(tmp_path, task=core.Supervised(model), data=core.Data(split, split), duration=0).fit()
    assert summary["metrics"]["val/loss"] == pytest.approx(compute_cross_entropy(model(INPUTS)), 1e-5)


@pytest.mark.parametrize(
    ("activation", "loss", "message"),
    [
        ("softmax", keras.losses.SparseCategoricalCrossentropy(from_logits=True), "takes logits"),
        (None, "sparse_categorical_crossentropy", "takes probabilities"),
        (lambda x: 2 * ops.softmax(x), None, "either probabilities or logits"),
    ],
)
def test_loss_that_may_not_match_output_is_rejected(tmp_path, activation, loss, message):
    task = core.Supervised(build_model(activation), loss=loss)
    with pytest.raises(core.UsageError, match=message):
        tiny_trainer(tmp_path, task=task, data=core.Data((INPUTS, LABELS))).fit()

"""A metric function that returns the mean of a batch counts once for each example."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import core
from core.testing import tiny_trainer

INPUTS, TARGETS = np.zeros((9, 1), "float32"), np.array([0] * 8 + [90], "float32")[:, None]


def compute_error(target, output, keepdims=False):
    return tf.reduce_mean(tf.abs(target - output), keepdims=keepdims)


class RegressionTask(core.Task):
    def losses(self, batch, outputs, training):
        return core.Loss(tf.square(outputs))


def build_model():
    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])


def build_compiled_task():
    wrapper = keras.metrics.MeanMetricWrapper(compute_error, "wrapped", keepdims=True)
    (model := build_model()).compile(keras.optimizers.SGD(0.0), "mse", metrics=[compute_error, wrapper])
    return core.Supervised(model)


def build_custom_task():
    return RegressionTask(build_model(), "sgd", [keras.metrics.MeanMetricWrapper(compute_error, "wrapped")])


@pytest.mark.parametrize("build_task", [build_compiled_task, build_custom_task])
def test_batch_mean_is_weighted_by_example_count(tmp_path, build_task):
    task, data = build_task(), core.Data((INPUTS, TARGETS), (INPUTS, TARGETS))
    metrics = tiny_trainer(tmp_path, task=task, data=data, duration="1ep", eval_batch_size=4).fit()["metrics"]
    errors = [metrics[f"{split}/{name}"] for split in ("train", "val") for name in task.metrics]
    assert errors == pytest.approx([TARGETS.mean()] * 2 * len(task.metrics))


def test_batch_mean_with_sample_weights_is_rejected(tmp_path):
    with pytest.raises(core.UsageError, match='"compute_error" returns one number'):
        tiny_trainer(tmp_path, task=build_compiled_task(), data=core.Data((INPUTS, TARGETS, np.ones(9)))).fit()

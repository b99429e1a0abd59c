"""Tests in which TensorFlow's allocator really fails, without mocks. test_oom_allocator.py runs them."""

import gc
import resource
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import core
from core.testing import At, interrupt, tiny_data, tiny_trainer
from hooktrain_oom import Backoff
from support import PLANS, assert_same_history, assert_weights_close, build_dense, read_last_state


class MemoryLimit(keras.layers.Layer):
    """An identity layer that allocates petabytes if its input has more than `max_elements` elements."""

    def __init__(self, max_elements, max_evaluation_elements=None):
        super().__init__()
        self.max_elements = {True: max_elements, False: max_evaluation_elements or max_elements}

    def compute_output_shape(self, shape):
        return shape

    def call(self, x, training=False):
        side_length = tf.where(tf.size(x) > self.max_elements[bool(training)], 1 << 24, 1)
        matrix = tf.fill([side_length, side_length], tf.stop_gradient(tf.reduce_sum(x)))
        return x + tf.minimum(0.0, tf.abs(tf.reduce_sum(tf.cumsum(matrix) @ matrix[:, :1])))


def build_task(max_examples, max_evaluation_examples=None):
    """Build a task with an embedding, whose table XLA would deallocate irrecoverably in a failed call."""
    embedding = keras.layers.Embedding(3, 2, keras.initializers.RandomNormal(seed=0))
    embedding(np.array([0]))
    limit = MemoryLimit(8 * max_examples, max_evaluation_examples and 8 * max_evaluation_examples)
    layers = [embedding, keras.layers.Flatten(), limit, build_dense(3)]
    return core.Supervised(keras.Sequential([keras.Input((4,), dtype="int32"), *layers]), keras.optimizers.Adam(0.02))


def build_data():
    return core.Data(*((np.digitize(split.inputs, [0, 1]), split.targets) for split in tiny_data().splits.values()))


@pytest.mark.parametrize("plan", PLANS)
def test_backoff_at_step_0_matches_run_without_memory_limit(tmp_path, plan, capsys):
    settings = {"data": build_data(), "plan": plan, "schedule": core.Cosine(), "duration": 9, "eval_batch_size": 21}
    unlimited_task, limited_task = build_task(1000), build_task(3, max_evaluation_examples=6)
    tiny_trainer(tmp_path / "unlimited", task=unlimited_task, **settings).fit()
    tiny_trainer(tmp_path / "limited", Backoff(), task=limited_task, **settings).fit()
    assert_weights_close(limited_task.model, unlimited_task.model)
    assert_same_history(tmp_path / "limited", tmp_path / "unlimited")
    output = capsys.readouterr().out
    assert "in training with microbatch size 4. Retrying with 2." in output
    assert "in evaluation with microbatch size 11. Retrying with 6." in output


@pytest.mark.parametrize("plan", PLANS)
def test_oversized_batch_late_in_run_is_applied_once(tmp_path, plan):
    def train_model(run_name, max_elements):
        lengths = tf.data.Dataset.range(12).map(lambda index: tf.where(index == 9, 40, 5))
        batches = lengths.map(
            lambda length: (
                tf.reshape(tf.sin(tf.range(8.0 * tf.cast(length, "float32"))), [4, length, 2]),
                [0, 1, 2, 1],
            )
        )
        batches = batches.map(lambda x, y: (tf.ensure_shape(x, [4, None, 2]), y))
        layers = [build_dense(2), MemoryLimit(max_elements), keras.layers.GlobalAveragePooling1D(), build_dense(3, 1)]
        task = core.Supervised(keras.Sequential([keras.Input((None, 2)), *layers]))
        settings = {"data": core.Data(batches), "batch_size": None, "duration": "1ep", "plan": plan}
        summary = tiny_trainer(tmp_path / run_name, Backoff(), task=task, **settings).fit()
        assert (summary["examples"], int(task.optimizer.iterations.numpy())) == (48, 12)
        return task.model

    assert_weights_close(train_model("limited", 100), train_model("unlimited", 10_000))
    assert_same_history(tmp_path / "limited", tmp_path / "unlimited")


def test_resume_restores_reduced_microbatch_size(tmp_path, capsys):
    tiny_trainer(tmp_path / "uninterrupted", Backoff(), task=build_task(1, 2), data=build_data()).fit()
    with pytest.raises(KeyboardInterrupt):
        tiny_trainer(tmp_path / "resumed", Backoff(), At(9, interrupt), task=build_task(1, 2), data=build_data()).fit()
    assert "Retrying with 1." in capsys.readouterr().out
    tiny_trainer(tmp_path / "resumed", Backoff(), task=build_task(1, 2), data=build_data()).fit()
    assert "Out of memory" not in capsys.readouterr().out
    assert read_last_state(tmp_path / "resumed") == read_last_state(tmp_path / "uninterrupted")


def test_out_of_memory_at_microbatch_size_1_raises_run_error(tmp_path):
    with pytest.raises(core.RunError, match=r"with microbatch size 1\."):
        tiny_trainer(tmp_path, Backoff(), task=build_task(0, 2), data=build_data()).fit()


def test_backoff_is_refused_if_coupling_cannot_be_checked(tmp_path):
    with pytest.raises(core.UsageError, match="two examples do not fit"):
        tiny_trainer(tmp_path, Backoff(), task=build_task(1), data=build_data()).fit()


@pytest.mark.parametrize("plan", ["graph", "xla_step", "xla_loop"])
def test_out_of_memory_run_resumes_after_adding_plugin(tmp_path, plan):
    failed_task = build_task(3)
    with pytest.raises(tf.errors.ResourceExhaustedError):
        tiny_trainer(tmp_path, task=failed_task, data=build_data(), plan=plan).fit()
    assert_weights_close(failed_task.model, build_task(3).model, 0)
    summary = tiny_trainer(tmp_path, Backoff(), task=build_task(3), data=build_data(), plan=plan, duration=2).fit()
    assert summary["step"] == 2


def test_other_errors_are_not_retried(tmp_path, capsys):
    model = keras.Sequential(
        [keras.Input((4,)), keras.layers.Lambda(lambda x: tf.debugging.check_numerics(x / 0, "x")), build_dense(3)]
    )
    with pytest.raises(tf.errors.InvalidArgumentError):
        tiny_trainer(tmp_path, Backoff(), task=core.Supervised(model), plan="auto").fit()
    assert "Out of memory" not in capsys.readouterr().out


def test_out_of_memory_after_first_step_without_plugin_raises_without_crashing(tmp_path):
    def lower_memory_limit(run):
        used_bytes = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (used_bytes + (60 << 20), original_limits[1]))

    original_limits = resource.getrlimit(resource.RLIMIT_DATA)
    layers = [
        keras.layers.RepeatVector(4000),
        build_dense(64, activation="tanh"),
        build_dense(64),
        keras.layers.GlobalMaxPooling1D(),
    ]
    task = core.Supervised(keras.Sequential([keras.Input((4,)), *layers, build_dense(3)]))
    data = core.Data((np.ones((256, 4)), np.zeros(256, int)))
    try:
        with pytest.raises(tf.errors.ResourceExhaustedError):
            tiny_trainer(
                tmp_path, At(1, lower_memory_limit), task=task, data=data, batch_size=128, plan="xla_loop"
            ).fit()
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, original_limits)
    assert np.isnan(task.model.get_weights()[0]).all()
    del task
    gc.collect()

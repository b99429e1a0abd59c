"""Results depend on the seed, and not on logging, evaluation, observing plugins or global state."""

import random
import signal
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

import core
from core.testing import At, last_weights, tiny_trainer
from hooktrain_ckpt import Checkpoints
from hooktrain_tb import TensorBoard
from support import PLANS, build_dense, read_history, read_last_state


class LossRecorder:
    every = 1

    def __init__(self):
        self.records = []

    @core.hookimpl
    def on_step(self, run):
        self.records.append((run.step, run.metrics["train/loss"]))


def read_state_without_metrics(run_dir):
    return {key: value for key, value in read_last_state(run_dir).items() if not key.startswith(("loss/", "metric/"))}


@pytest.mark.parametrize("plan", PLANS)
def test_logging_evaluation_and_observers_leave_state_bit_identical(tmp_path, plan):
    tiny_trainer(tmp_path / "baseline", plan=plan, eval_every=None, log_every=1000).fit()
    recorder = LossRecorder()
    plugins = TensorBoard(histograms=True), Checkpoints(every=2), recorder
    tiny_trainer(tmp_path / "observed", *plugins, plan=plan, eval_every=3, log_every=2, quiet=False).fit()
    assert read_state_without_metrics(tmp_path / "observed") == read_state_without_metrics(tmp_path / "baseline")
    assert [step for step, _ in recorder.records] == list(range(1, 22))


def test_mid_epoch_evaluation_leaves_training_metrics_and_weights_unchanged(tmp_path):
    tiny_trainer(tmp_path / "evaluated", eval_every=3, log_every="1ep").fit()
    tiny_trainer(tmp_path / "baseline", eval_every=None, log_every="1ep").fit()
    assert read_history(tmp_path / "evaluated", "train") == read_history(tmp_path / "baseline", "train")
    assert read_last_state(tmp_path / "evaluated") == read_last_state(tmp_path / "baseline")


def test_inspection_methods_leave_state_unchanged(tmp_path):
    def inspect_run(run):
        for split in ("train", "val"):
            with run.rehearsal(split) as run_step:
                run_step()
                run_step()
        assert len(run.sample()["output"]) == 8
        assert run.graph("evaluate").get_operations()

    tiny_trainer(tmp_path / "inspected", At(3, inspect_run), duration=9).fit()
    tiny_trainer(tmp_path / "baseline", duration=9).fit()
    assert read_last_state(tmp_path / "inspected") == read_last_state(tmp_path / "baseline")


def test_seed_determines_shuffle_order_and_dropout(tmp_path):
    for name, seed in {"a": 0, "b": 0, "c": 1}.items():
        tiny_trainer(tmp_path / name, seed=seed, duration=5).fit()
    assert read_last_state(tmp_path / "a") == read_last_state(tmp_path / "b") != read_last_state(tmp_path / "c")


def test_trainer_preserves_global_state_and_runs_outside_main_thread(tmp_path):
    def get_global_state():
        handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
        return random.getstate(), np.random.get_state()[1].tobytes(), keras.config.dtype_policy().name, handlers

    trainers = [tiny_trainer(tmp_path / name, precision="mixed_bfloat16", duration=3) for name in "ab"]
    state_before = get_global_state()
    trainers[0].fit()
    assert get_global_state() == state_before
    thread = threading.Thread(target=trainers[1].fit)
    thread.start()
    thread.join()
    assert last_weights(tmp_path / "a") == last_weights(tmp_path / "b")


def test_dropout_layers_with_same_seed_produce_same_masks(tmp_path):
    inputs = keras.Input((4,))
    difference = keras.layers.Dropout(0.5, seed=7)(inputs) - keras.layers.Dropout(0.5, seed=7)(inputs)
    model = keras.Model(inputs, build_dense(4, use_bias=False)(difference))
    data = core.Data((np.ones((8, 4)), np.zeros((8, 4))))
    tiny_trainer(tmp_path, task=core.Supervised(model, loss="mse"), data=data, duration=3).fit()
    assert read_history(tmp_path, "train")[-1]["loss"] == 0


def test_xla_dropout_is_unbiased_and_independent_across_steps(tmp_path):
    class KeepCounter(keras.layers.Layer):
        def build(self, shape):
            self.keep_counts = self.add_weight(shape=shape[1:], initializer="zeros", trainable=False)

        def call(self, x):
            self.keep_counts.assign_add(tf.reduce_sum(tf.cast(x > 0, "float32"), 0))
            return x

    model = keras.Sequential([keras.Input((2000,)), keras.layers.Dropout(0.3), KeepCounter(), build_dense(3)])
    data = core.Data((np.ones((8, 2000)), np.zeros(8, int)))
    tiny_trainer(tmp_path, task=core.Supervised(model), data=data, duration=50, plan="xla_loop").fit()
    keep_counts = model.layers[1].keep_counts.numpy()  # binomial if the 400 samples of each unit are independent
    assert keep_counts.mean() == pytest.approx(400 * 0.7, abs=1)
    assert keep_counts.var() == pytest.approx(400 * 0.7 * 0.3, rel=0.15)

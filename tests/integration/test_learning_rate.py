"""Learning rate schedules during training."""

import keras
import pytest

import core
from core.testing import tiny_trainer
from support import build_plain_model, read_history


def test_learning_rate_is_scheduled_and_logged(tmp_path):
    task = core.Supervised(build_plain_model(), keras.optimizers.SGD(0.1))
    schedule = core.Piecewise(milestones=["1ep"], factor=0.5, warmup=2)
    tiny_trainer(tmp_path, task=task, schedule=schedule, duration=9, log_every=1).fit()
    learning_rates = [row["learning_rate"] for row in read_history(tmp_path, "train")]
    assert learning_rates == pytest.approx([0.05, 0.1, 0.1, 0.1, 0.1, 0.1, 0.1, 0.05, 0.05])
    assert float(task.optimizer.learning_rate) == pytest.approx(0.1)


def test_keras_schedule_in_optimizer_is_applied(tmp_path):
    optimizer = keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(0.8, 1, 0.5))
    tiny_trainer(tmp_path, task=core.Supervised(build_plain_model(), optimizer), duration=3, log_every=1).fit()
    assert [row["learning_rate"] for row in read_history(tmp_path, "train")] == pytest.approx([0.8, 0.4, 0.2])


def test_schedule_keeps_original_length_when_run_is_extended(tmp_path):
    tiny_trainer(tmp_path, duration=4, schedule=core.Cosine(floor=0.5)).fit()
    summary = tiny_trainer(tmp_path, duration=6, schedule=core.Cosine(floor=0.5)).fit()
    assert summary["metrics"]["train/learning_rate"] == pytest.approx(0.01)

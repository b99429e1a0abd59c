"""Epoch boundaries, start offsets, and the conditions that end a run."""

import time

import numpy as np
import pytest

import core
from core.testing import At, tiny_trainer


def test_each_epoch_visits_every_example_once_in_new_order(tmp_path):
    batch_ids = []

    class NextBatchRecorder:
        every, at = 1, (0,)

        @core.hookimpl
        def on_step(self, run):
            batch_ids.append(run.sample()["id"])

    tiny_trainer(tmp_path, NextBatchRecorder(), duration="2ep").fit()
    first_epoch, second_epoch = np.concatenate(batch_ids[:7]), np.concatenate(batch_ids[7:14])
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(50))
    assert list(first_epoch) != list(second_epoch)
    assert [len(ids) for ids in batch_ids[:7]] == [8] * 6 + [2]


def test_start_epoch_and_skip_examples_offset_data_and_schedule(tmp_path):
    batch_ids = {}
    with tiny_trainer(tmp_path / "baseline") as trainer:
        trainer.train(14 + 2)
        batch_ids["baseline"] = trainer.run.sample()["id"]
    summary = tiny_trainer(
        tmp_path / "offset",
        At(0, lambda run: batch_ids.update(offset=run.sample()["id"])),
        start_epoch=2,
        skip_examples=16,
        schedule=core.Piecewise(milestones=["2ep"], factor=0.5),
    ).fit()
    assert list(batch_ids["offset"]) == list(batch_ids["baseline"])
    assert (summary["step"], summary["epoch"], summary["examples"]) == (5, 3, 34)
    assert summary["metrics"]["train/learning_rate"] == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("settings", "step_count", "example_count"), [({"epoch_examples": 120}, 30, 240), ({"epoch_steps": 2}, 4, 32)]
)
def test_epoch_length_is_configurable_in_examples_or_steps(tmp_path, settings, step_count, example_count):
    summary = tiny_trainer(tmp_path, duration="2ep", **settings).fit()
    assert (summary["step"], summary["examples"]) == (step_count, example_count)


@pytest.mark.parametrize(("duration", "last_step"), [([10, "1ep"], 7), (["2ep", 10], 10), ("1.5ep", 11)])
def test_run_ends_at_first_duration_reached(tmp_path, duration, last_step):
    assert tiny_trainer(tmp_path, duration=duration).fit()["step"] == last_step


def test_time_in_hooks_counts_toward_max_time(tmp_path):
    summary = tiny_trainer(tmp_path, At(1, lambda run: time.sleep(0.1)), duration="1d", max_time="100ms").fit()
    assert (summary["status"], summary["step"]) == ("interrupted", 1)

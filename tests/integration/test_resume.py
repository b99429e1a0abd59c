"""A resumed run is bit-identical to an uninterrupted run."""

import signal

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings, strategies as st

import core
from core.testing import At, Crash, FakeClock, crash, interrupt, tiny_data, tiny_model, tiny_trainer
from hooktrain_ckpt import Checkpoints
from support import (
    PLANS,
    assert_identical_runs,
    build_dense,
    list_checkpoint_steps,
    read_history,
    read_last_state,
    read_summary,
    snapshot_files,
)


def fit_until_interrupted(trainer):
    with pytest.raises(KeyboardInterrupt):
        trainer.fit()


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.slow
def test_run_extended_from_20_to_40_steps_matches_40_step_run(tmp_path, plan):
    tiny_trainer(tmp_path / "uninterrupted", duration=40, plan=plan).fit()
    tiny_trainer(tmp_path / "resumed", duration=20, plan=plan).fit()
    assert tiny_trainer(tmp_path / "resumed", duration=40, plan="auto").fit()["plan"] == plan
    assert read_last_state(tmp_path / "resumed") == read_last_state(tmp_path / "uninterrupted")


@settings(max_examples=6)
@given(st.dictionaries(st.integers(0, 21), st.sampled_from([interrupt, crash]), max_size=3), st.integers(1, 9))
@example({17: interrupt, 19: interrupt, 21: interrupt}, 4)  # twice within epoch 3, then at its last step
@example({0: interrupt, 14: interrupt, 18: crash}, 5)
@pytest.mark.slow
def test_any_interrupts_crashes_and_save_period_give_identical_run(
    reference_run, tmp_path_factory, actions_by_step, save_period
):
    run_dir = tmp_path_factory.mktemp("resumed")
    for step, action in sorted(actions_by_step.items()):
        with pytest.raises((KeyboardInterrupt, Crash)):
            tiny_trainer(run_dir, Checkpoints(every=save_period), At(step, action)).fit()
    tiny_trainer(run_dir).fit()
    assert_identical_runs(run_dir, reference_run)


class StatefulNoise(keras.layers.Layer):
    """Uses the state that Keras does not save: a plain `tf.Variable`, and the global TensorFlow and Keras RNGs."""

    def __init__(self):
        super().__init__()
        self.call_count = tf.Variable(0.0, trainable=False)

    def call(self, x, training=False):
        self.call_count.assign_add(1.0)
        return x + 0.1 * (tf.random.normal(tf.shape(x)) + keras.random.normal(tf.shape(x))) + 0.01 * self.call_count


def build_noise_task():
    return core.Supervised(keras.Sequential([keras.Input((4,)), StatefulNoise(), build_dense(3)]))


def build_ema_task():
    return core.Supervised(tiny_model(), keras.optimizers.AdamW(0.02, use_ema=True, global_clipnorm=0.5))


def build_augmentation_task():
    return core.Supervised(tiny_model(), augment=[keras.layers.GaussianNoise(0.1 * n) for n in range(1, 6)])


@pytest.mark.parametrize(
    ("build_task", "options"),
    [
        (build_noise_task, {"plan": "graph"}),
        (build_noise_task, {"plan": "xla_loop"}),
        (build_noise_task, {"plan": "eager"}),
        (build_augmentation_task, {}),
        (build_ema_task, {"precision": "mixed_float16", "microbatches": 3, "schedule": core.Cosine(warmup=3)}),
    ],
)
def test_resume_restores_rng_and_auxiliary_state(tmp_path, build_task, options):
    uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "resumed"
    tiny_trainer(uninterrupted, task=build_task(), eval_every=None, **options).fit()
    fit_until_interrupted(tiny_trainer(resumed, At(9, interrupt), task=build_task(), eval_every=4, **options))
    tiny_trainer(resumed, task=build_task(), **options).fit()
    assert read_last_state(resumed) == read_last_state(uninterrupted)


def test_finished_run_returns_summary_without_training(copied_run, capsys):
    files_before = snapshot_files(copied_run)
    task = core.Supervised(tiny_model(), keras.optimizers.Adam(0.02))
    assert tiny_trainer(copied_run, At(21, crash), task=task, quiet=False).fit() == read_summary(copied_run)
    assert snapshot_files(copied_run) == files_before
    assert "Finished at step 21" in capsys.readouterr().out
    for actual, expected in zip(task.model.get_weights(), core.load(copied_run).get_weights(), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_run_stopped_by_plugin_does_not_resume(tmp_path):
    stopper = At(6, lambda run: run.request_stop())
    summary = tiny_trainer(tmp_path, stopper).fit()
    assert (summary["status"], summary["step"]) == ("stopped", 6)
    rows = [(row["step"], row["split"]) for row in read_history(tmp_path)]
    assert rows == [(5, "train"), (6, "train"), (6, "val"), (6, "test")]
    files_before = snapshot_files(tmp_path)
    assert tiny_trainer(tmp_path, stopper, duration="9ep").fit() == summary
    assert snapshot_files(tmp_path) == files_before


class SigtermDuringEvaluation:
    """Raises SIGTERM during the first evaluation of `split`."""

    def __init__(self, split):
        self.split = split

    @core.hookimpl
    def wants_outputs(self, result):
        return result.split == self.split

    @core.hookimpl
    def on_outputs(self):
        signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(("split", "step"), [("val", 7), ("test", 21)])
def test_interrupted_evaluation_is_discarded_and_repeated_on_resume(tmp_path, split, step):
    uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "resumed"
    tiny_trainer(uninterrupted, eval_batch_size=4).fit()
    with pytest.raises(SystemExit, match="143"):
        tiny_trainer(resumed, SigtermDuringEvaluation(split), eval_batch_size=4).fit()
    assert list_checkpoint_steps(resumed)[-1] == step
    assert not read_history(resumed, split)
    assert read_summary(resumed)["status"] == "interrupted"
    tiny_trainer(resumed, eval_batch_size=4).fit()
    assert_identical_runs(resumed, uninterrupted)


def test_interrupt_adds_no_history_row_unless_test_on_interrupt(tmp_path):
    fit_until_interrupted(tiny_trainer(tmp_path / "default", At(9, interrupt)))
    assert [row["step"] for row in read_history(tmp_path / "default")] == [5, 7]
    fit_until_interrupted(tiny_trainer(tmp_path / "tested", At(9, interrupt), test_on_interrupt=True))
    assert "test/accuracy" in read_summary(tmp_path / "tested")["metrics"]


def test_max_time_is_per_launch_and_duration_spans_launches(reference_run, tmp_path):
    launch_results = []
    for _ in range(3):
        clock = FakeClock()
        summary = tiny_trainer(tmp_path, clock, clock=clock, max_time="8s", duration="21s").fit()
        launch_results.append((summary["status"], summary["step"]))
    assert launch_results == [("interrupted", 8), ("interrupted", 16), ("finished", 21)]
    assert_identical_runs(tmp_path, reference_run)


def test_changed_test_split_is_reevaluated_without_training(reference_run, copied_run):
    source = tiny_data()
    data = core.Data(source.train, source.val, source.val["val"], classes=source.classes)
    summary = tiny_trainer(copied_run, data=data).fit()
    assert summary["metrics"]["test/loss"] == summary["metrics"]["val/loss"]
    assert len(read_history(copied_run, "test")) == 1
    assert read_last_state(copied_run) == read_last_state(reference_run)

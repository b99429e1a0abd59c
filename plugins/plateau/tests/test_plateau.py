import contextlib
import json
import math

import keras
import pytest
import tensorflow as tf

import core
from core.testing import At, Conformance, Crash, crash, interrupt, last_weights, tiny_data, tiny_model, tiny_trainer
from hooktrain_plateau import Plateau

LEARNING_RATE = 0.125


class TestConformance(Conformance):
    def plugin(self):
        return Plateau(cut_patience=1, min_delta=10)


class ScriptedMetric:
    """A plugin that overrides a validation metric with `values`, one value for every second step."""

    def __init__(self, values, metric="loss", split="val"):
        self._values, self._metric, self._split = values, metric, split

    @core.hookimpl
    def wants_outputs(self, result):
        return int(result.split == self._split)

    @core.hookimpl
    def on_outputs_end(self, result):
        result.metrics[self._metric] = self._values[math.ceil(result.step / 2) - 1]


def run_training(run_dir, values, *plugins, metric="loss", phases=(), **settings):
    task = core.Supervised(tiny_model(), keras.optimizers.SGD(LEARNING_RATE), phases=phases)
    settings = {"duration": 2 * len(values), "eval_every": 2, "log_every": 2, "monitor": metric} | settings
    return tiny_trainer(run_dir, ScriptedMetric(values, metric), *plugins, task=task, **settings).fit()


def read_lr_scales(run_dir):
    """Return the learning rate logged before each evaluation, divided by `LEARNING_RATE`."""
    rows = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [row["learning_rate"] / LEARNING_RATE for row in rows if row["split"] == "train"]


@pytest.mark.parametrize("abort", [None, interrupt, crash])
def test_resume_restores_evaluation_count(tmp_path, abort):
    losses = [0.5, 0.1, 0.3, 0.45, 0.5, 0.01, 0.01]
    if abort:
        with pytest.raises((KeyboardInterrupt, Crash)):
            run_training(tmp_path, losses, Plateau(None, stop_patience=3), At(7, abort))
    summary = run_training(tmp_path, losses, Plateau(None, stop_patience=3))
    assert (summary["status"], summary["stopped_by"], summary["step"]) == ("stopped", "plateau", 10)
    assert (summary["best"]["value"], summary["best"]["step"]) == (0.1, 4)


@pytest.mark.parametrize(
    ("settings", "losses", "expected_scales"),
    [
        pytest.param({"cut_patience": 2}, [1] * 6, [1, 1, 1, 0.5, 0.5, 0.25], id="tie is not an improvement"),
        pytest.param({"cut_patience": 2}, [3, 3, 2, 2, 2, 2], [1, 1, 1, 1, 1, 0.5], id="improvement resets count"),
        pytest.param({"cooldown": 2}, [1] * 6, [1, 1, 0.5, 0.5, 0.5, 0.25], id="cooldown"),
        pytest.param({"cooldown": 2}, [2, 2, 1, 1, 1, 1], [1, 1, 0.5, 0.5, 0.5, 0.25], id="improvement in cooldown"),
        pytest.param({"min_scale": 0.375}, [1] * 5, [1, 1, 0.5, 0.375, 0.375], id="min_scale"),
        pytest.param({"min_delta": 0.1}, [1, 0.94, 0.88, 0.88], [1, 1, 0.5, 0.5], id="small deltas accumulate"),
        pytest.param({}, [1, 1 - 1e-9, 1 - 2e-9, 1], [1, 1, 1, 1], id="values are not rounded"),
        pytest.param({}, [math.nan, 1, -math.inf, 0.5, 1], [1, 0.5, 0.5, 0.25, 0.25], id="only finite values improve"),
    ],
)
def test_reduces_learning_rate(tmp_path, settings, losses, expected_scales):
    run_training(tmp_path, losses, Plateau(**{"cut_patience": 1} | settings))
    assert read_lr_scales(tmp_path) == expected_scales


def test_reduction_does_not_delay_early_stopping_in_max_mode(tmp_path):
    summary = run_training(tmp_path, [0.1, 0.2, 0.1, 0.1, 0.1, 0.9], Plateau(1, stop_patience=3), metric="accuracy")
    assert read_lr_scales(tmp_path) == [1, 1, 1, 0.5, 0.25]
    assert summary["status"] == "stopped"


def test_reduction_multiplies_scheduled_learning_rate(tmp_path):
    run_training(tmp_path / "reduced", [1] * 4, Plateau(1), schedule=core.Cosine())
    run_training(tmp_path / "baseline", [1] * 4, Plateau(99), schedule=core.Cosine())
    scheduled_scales = read_lr_scales(tmp_path / "baseline")
    assert len(set(scheduled_scales)) == 4
    expected = [scale * factor for scale, factor in zip(scheduled_scales, [1, 1, 0.5, 0.25], strict=True)]
    assert read_lr_scales(tmp_path / "reduced") == pytest.approx(expected)


def test_extended_run_matches_uninterrupted_run(tmp_path):
    run_training(tmp_path / "uninterrupted", [1] * 5, Plateau(2))
    run_training(tmp_path / "extended", [1] * 5, Plateau(2), duration=3)
    run_training(tmp_path / "extended", [1] * 5, Plateau(2))
    assert last_weights(tmp_path / "extended") == last_weights(tmp_path / "uninterrupted")


@pytest.mark.parametrize("interrupt_step", [None, 6, 7])
def test_each_phase_resets_state(tmp_path, interrupt_step):
    losses, phases = [1, 1, 1, 5, 4, 4, 4], [core.Phase("first", 6), core.Phase("second", 8)]
    if interrupt_step:
        with pytest.raises(KeyboardInterrupt):
            run_training(tmp_path, losses, Plateau(1, 3), At(interrupt_step, interrupt), phases=phases)
    assert run_training(tmp_path, losses, Plateau(1, 3), phases=phases)["status"] == "finished"
    assert read_lr_scales(tmp_path) == [1, 1, 0.5, 1, 1, 1, 0.5]


def test_counts_only_monitored_split(tmp_path):
    base_data = tiny_data()
    data = core.Data(base_data.train, {"other": base_data.test["test"], "val": base_data.val["val"]})
    other_loss = ScriptedMetric([6, 5, 4, 3, 2, 1], split="other")
    summary = run_training(tmp_path, [1] * 6, Plateau(None, 3), other_loss, data=data)
    assert summary["step"] == 8


def test_retried_evaluation_counts_once(tmp_path):
    pending_errors = [tf.errors.ResourceExhaustedError(None, None, "out of memory")]

    class FailingTask(core.Supervised):
        should_fail = False

        def outputs(self, batch, training):
            if self.should_fail and not training and pending_errors:
                raise pending_errors.pop()
            return super().outputs(batch, training)

    class AlwaysRetry:
        @core.hookimpl
        def on_failure(self):
            return True

    task = FailingTask(tiny_model())
    enable_failure = At(6, lambda run: setattr(task, "should_fail", True))
    plugins = ScriptedMetric([1] * 6), Plateau(None, 3), AlwaysRetry(), enable_failure
    summary = tiny_trainer(tmp_path, *plugins, task=task, plan="eager", duration=12, eval_every=2).fit()
    assert not pending_errors
    assert summary["step"] == 8


def test_resume_rejects_changed_settings(tmp_path):
    with contextlib.suppress(KeyboardInterrupt):
        run_training(tmp_path, [1] * 4, Plateau(2), At(3, interrupt))
    with pytest.raises(core.UsageError, match="cut_patience was 2, and is now 3"):
        run_training(tmp_path, [1] * 4, Plateau(3))


def test_has_no_effect_on_standalone_evaluation(tmp_path):
    tiny_trainer(tmp_path / "run", duration=2).fit()
    assert tiny_trainer(tmp_path / "evaluation", Plateau(1, 1)).score(tmp_path / "run")["status"] == "finished"


def test_requires_validation_split_and_scheduled_evaluations(tmp_path):
    with pytest.raises(core.UsageError, match="validation split"):
        tiny_trainer(tmp_path / "no_validation", Plateau(), data=core.Data(tiny_data().train)).fit()
    with pytest.raises(core.UsageError, match="eval_every"):
        tiny_trainer(tmp_path / "no_schedule", Plateau(), eval_every=None).fit()


@pytest.mark.parametrize(
    "settings",
    [
        {"factor": 1},
        {"cut_patience": 0},
        {"min_delta": math.nan},
        {"cooldown": -1},
        {"min_scale": 2},
        {"cut_patience": None, "stop_patience": None},
    ],
)
def test_invalid_setting_error_names_setting(settings):
    with pytest.raises(core.UsageError, match=f"plugins.plateau.{next(iter(settings))}"):
        Plateau(**settings)

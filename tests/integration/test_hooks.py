"""The order and timing of hook calls, plugin requests, and exceptions in hooks."""

import signal

import numpy as np
import pytest

import core
from core.testing import At, Crash, FakeClock, crash, interrupt, tiny_trainer
from support import list_checkpoint_steps, read_history, read_summary


class HookRecorder:
    """Records an `(event, step)` pair for each hook call."""

    def __init__(self, **attributes):
        self.calls = []
        vars(self).update(attributes)

    def get_steps(self, event):
        return [step for name, step in self.calls if name == event]

    @core.hookimpl
    def on_start(self, run):
        self.calls.append(("start", run.step))

    @core.hookimpl
    def on_step(self, run):
        self.calls.append(("step", run.step))

    @core.hookimpl
    def on_evaluate(self, result):
        self.calls.append((result.split, result.step))

    @core.hookimpl
    def on_save(self, path):
        assert (path / "state.json").exists()
        self.calls.append(("save", int(path.name.removeprefix("step-"))))

    @core.hookimpl
    def on_interrupt(self, run, signal):
        self.calls.append((signal.name, run.step))

    @core.hookimpl
    def on_finish(self, run):
        self.calls.append((run.status, run.step))


def test_last_step_is_logged_then_evaluated_then_saved(tmp_path):
    recorder = HookRecorder()
    tiny_trainer(tmp_path, recorder, duration=6).fit()
    expected = ["start", 0, "step", 5, "step", 6, "val", 6, "save", 6, "test", 6, "finished", 6]
    assert [item for call in recorder.calls for item in call] == expected


def test_pending_on_save_precedes_on_interrupt(tmp_path):
    recorder = HookRecorder()
    with pytest.raises(KeyboardInterrupt):
        tiny_trainer(tmp_path, recorder, At(8, interrupt)).fit()
    assert recorder.calls[-4:] == [("save", 7), ("SIGINT", 8), ("save", 8), ("interrupted", 8)]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_each_plugin_triggers_on_its_own_schedule(tmp_path):
    clock = FakeClock()
    plugins = [
        HookRecorder(every=4),
        HookRecorder(every="1.5ep"),
        HookRecorder(every="6s"),
        HookRecorder(at=[0, 3, 99]),
        HookRecorder(start_at="2ep"),
    ]
    tiny_trainer(tmp_path, clock, *plugins, clock=clock, eval_at=[0, 2]).fit()
    assert [plugin.get_steps("step") for plugin in plugins] == [
        [4, 8, 12, 16, 20],
        [11, 21],
        [6, 12, 18],
        [0, 3],
        [15, 20, 21],
    ]
    assert plugins[0].get_steps("val") == [0, 2, 7, 14, 21]
    assert plugins[-1].get_steps("val") == [14, 21]


def test_plugins_are_called_in_list_order(tmp_path):
    call_order = []
    plugins = [At(1, lambda run, index=index: call_order.append(index)) for index in range(4)]
    tiny_trainer(tmp_path, *plugins, duration=1).fit()
    assert call_order == [0, 1, 2, 3]


def test_stop_requested_in_on_evaluate_ends_run_at_that_step(tmp_path):
    class Stopper:
        @core.hookimpl
        def on_evaluate(self, run):
            run.request_stop()

    summary = tiny_trainer(tmp_path, Stopper()).fit()
    assert (summary["status"], summary["stopped_by"], summary["step"]) == ("stopped", "stopper", 7)
    assert [row["step"] for row in read_history(tmp_path, "train")] == [5, 7]
    assert tiny_trainer(tmp_path).fit()["step"] == 21  # removing the plugin discards its stop request


def test_hook_exception_names_plugin_skips_save_and_finishes_all_plugins(tmp_path):
    recorder = HookRecorder()
    with pytest.raises(Crash) as exc_info:
        tiny_trainer(tmp_path, At(9, crash), recorder).fit()
    assert exc_info.value.__notes__ == ['Raised by the plugin "at" in on_step.']
    assert recorder.calls[-1] == ("failed", 9)
    assert list_checkpoint_steps(tmp_path) == [7]
    assert read_summary(tmp_path)["error"] == "Crash: at step 9"


def test_on_finish_exception_fails_run_and_other_plugins_still_finish(tmp_path):
    class CrashOnFinish:
        @core.hookimpl
        def on_finish(self, run):
            crash(run)

    recorder = HookRecorder()
    with pytest.raises(Crash):
        tiny_trainer(tmp_path, CrashOnFinish(), recorder, duration=1).fit()
    assert recorder.calls[-1] == ("failed", 1)
    assert read_summary(tmp_path)["status"] == "failed"


def test_plugin_state_survives_launch_without_plugin(tmp_path):
    class LaunchCounter:
        @core.hookimpl
        def on_start(self, state):
            self.state = state or {"launches": 0, "best": np.inf}
            self.state["launches"] += 1

        @core.hookimpl
        def save_state(self):
            return self.state

    counter = LaunchCounter()
    for duration, plugins in enumerate([[LaunchCounter()], [], [counter]], 1):
        tiny_trainer(tmp_path, *plugins, duration=duration).fit()
    assert counter.state == {"launches": 2, "best": np.inf}


def test_setting_lr_scale_requires_steers(tmp_path):
    plugin = At(2, lambda run: setattr(run, "lr_scale", 0.5))
    with pytest.raises(core.UsageError, match="steers = True"):
        tiny_trainer(tmp_path / "a", plugin).fit()
    plugin.steers = True
    summary = tiny_trainer(tmp_path / "b", plugin, duration=3).fit()
    assert summary["metrics"]["train/learning_rate"] == pytest.approx(0.01)

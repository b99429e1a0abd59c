"""The training loop: the order of events at a boundary, and the response to requests and signals."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from signal import Signals

from core.common.errors import UsageError
from core.common.periods import NEVER
from core.common.settings import to_sort_key
from core.common.signals import SignalHandler
from core.distributed.single import Cluster
from core.execution.runner import StepRunner
from core.hooks.events import Evaluation
from core.hooks.manager import PluginManager
from core.storage.checkpoint_format import rank_checkpoints
from core.training.checkpointer import Checkpointer
from core.training.evaluation import EvaluationLoop
from core.training.identity import Identity, flatten_identity
from core.training.monitor import check_monitor
from core.training.run import Run
from core.training.scheduler import EventScheduler
from core.training.state import RunState
from core.training.synchronization import synchronize_workers


@dataclass
class Controller:
    run: Run
    state: RunState
    scheduler: EventScheduler
    step_runner: StepRunner
    evaluation: EvaluationLoop
    checkpointer: Checkpointer
    plugins: PluginManager
    cluster: Cluster
    signals: SignalHandler
    stop_signal: Signals | None = None
    """The signal that any worker had received at the last synchronization."""

    def run_until_done(self, until_step: int = NEVER) -> None:
        """Alternate between handling due events and running compiled steps, until the run ends or `until_step`."""
        state, duration = self.state, self.scheduler.duration
        while True:
            self.synchronize()
            is_last_step, is_phase_end = duration.is_run_over(state), duration.is_phase_over(state)
            self.log_if_due(force=is_last_step or is_phase_end)
            self.evaluate_if_due(force=is_last_step, is_phase_end=is_phase_end)
            self.synchronize()
            if self.stop_signal or (not duration.is_run_over(state) and self.scheduler.is_time_limit_reached(state)):
                return self.pause()
            if is_last_step:
                return self.finish()
            if not duration.is_run_over(state):
                self.save_if_requested()
            if duration.is_run_over(state):
                continue  # a plugin has made this step the last, so it must be logged and evaluated
            if state.step >= until_step:
                return None
            self.run_steps(until_step - state.step, is_phase_end=is_phase_end)

    def run_steps(self, max_steps: int, *, is_phase_end: bool) -> None:
        """Make one compiled call, which ends at or before the next event."""
        state, runner, plugins = self.state, self.step_runner, self.plugins
        if is_phase_end:
            runner.start_phase(state.phase_index + 1)
            state.start_phase(state.phase_index + 1)
        limits = self.scheduler.get_steps_until_event(state), plugins.get_steps_until_trigger(state)
        step_count = min(self.cluster.all_gather(min(max_steps, runner.throughput.max_steps, *limits)))
        can_retry = bool(plugins.list_implementers("on_failure"))
        plugins.retry_on_failure(self.run, lambda: runner.run_steps(step_count, can_retry=can_retry))
        state.clear_step_results()
        self.checkpointer.is_dirty = True

    def log_if_due(self, *, force: bool) -> None:
        state, trigger = self.state, self.scheduler.log_trigger
        is_logging = not state.is_logged and (force or trigger.is_due(state))
        self.plugins.call_on_step(self.run, is_logging=is_logging)
        if is_logging:
            state.latest_metrics = self.run.metrics
            self.evaluation.inference.forward.metrics.reset()
            trigger.mark_fired(state)
            state.is_logged = self.checkpointer.is_dirty = True

    def evaluate_if_due(self, *, force: bool, is_phase_end: bool = False) -> None:
        """Evaluate each validation split at most once per step. An evaluation that a signal cancels stays pending."""
        state, is_due = self.state, self.scheduler.eval_trigger.is_due(self.state)
        if is_due or force or is_phase_end:
            splits = [split for split in self.run.data.val if split not in state.step_results]
            pending = state.pending_evaluations
            state.pending_evaluations = {x: is_due or is_phase_end or pending.get(x, False) for x in splits}
        for split, is_scheduled in list(state.pending_evaluations.items()):
            if (result := self.evaluate_or_save(Evaluation(split, "val", state.step, is_scheduled))) is None:
                break
            del state.pending_evaluations[split]
            state.step_results[split], self.checkpointer.is_dirty = result.metrics, True
            self.update_best_checkpoint(result)
            self.evaluation.report_result(result)
        if is_due:
            self.scheduler.eval_trigger.mark_fired(state)

    def evaluate_or_save(self, request: Evaluation) -> Evaluation | None:
        """If the split is invalid, save the step before raising, so that no training is lost."""
        try:
            return self.evaluation.evaluate_split(request)
        except UsageError as error:
            self.save_and_wait()
            error.args = (f"{error}\nThe run was saved at step {self.state.step:,}.",)
            raise

    def update_best_checkpoint(self, result: Evaluation) -> None:
        """Request a save for a new best value. Neither a tie nor NaN is one."""
        run, state, current = self.run, self.state, self.checkpointer.describe_step(self.state)
        if run.monitor and run.monitor.startswith(f"{result.split}/"):
            if not result.metrics:
                raise UsageError(f"The {result.split} split has no loss: it has no targets, or all its weights are 0.")
            check_monitor(run.monitor, list(current.metrics))
            result.is_best = current in rank_checkpoints(filter(None, [state.best, current]), run.mode)[:1]
            if run.phase and current.value is not None:
                entry = {"step": current.step, "epoch": current.epoch, "value": current.value}
                entries = state.phase_bests.get(run.phase, entry), entry
                state.phase_bests[run.phase] = min(entries, key=lambda each: to_sort_key(each["value"], run.mode))
        if result.is_best or (state.best and state.best.step == state.step):
            state.best, state.is_save_requested = current, True

    def save_if_requested(self) -> None:
        if self.state.is_save_requested:
            self.start_save()
        self.report_saves()

    def save_and_wait(self) -> None:
        self.start_save()
        self.report_saves(wait=True)

    def start_save(self) -> None:
        self.state.is_save_requested = False
        if self.checkpointer.is_dirty:
            with self.state.clock.measure("save"):
                states = self.plugins.collect_states(self.run) if self.cluster.is_chief else {}
                stopped_with = describe_plugin(self.plugins, self.state.stopped_by)
                self.checkpointer.save(self.state, {"plugins": states, "stopped_with": stopped_with})

    def report_saves(self, *, wait: bool = False) -> None:
        """Call `on_save` for each checkpoint that has been completed."""
        if wait:
            with self.state.clock.measure("save"):
                self.checkpointer.writer.wait()
        checkpoint = None
        for checkpoint in self.checkpointer.collect_completed():
            self.plugins.call("on_save", self.plugins.get_active_plugins(self.run), run=self.run, path=checkpoint.path)
        if checkpoint:
            self.synchronize()

    def finish(self) -> None:
        self.save_and_wait()
        if self.run.monitor and not self.state.best:
            self.run.say(f"{self.run.monitor} was never finite, so the last weights are used as the best.")
        if self.evaluation.evaluate_final_weights():
            self.state.status = "stopped" if self.state.stopped_by else "finished"
        else:
            self.synchronize()
            self.report_interrupt()  # without a save, which would keep the test rows that are already logged

    def pause(self) -> None:
        self.report_saves(wait=True)
        self.report_interrupt()
        self.checkpointer.is_dirty = True
        self.save_and_wait()
        if self.stop_signal and self.run.settings.test_on_interrupt:
            replace(self.evaluation, signals=None).evaluate_final_weights()

    def report_interrupt(self) -> None:
        self.state.status = "interrupted"
        self.plugins.call("on_interrupt", self.plugins.plugins, run=self.run, signal=self.stop_signal)

    def synchronize(self) -> None:
        self.stop_signal = synchronize_workers(self.cluster, self.state, self.stop_signal or self.signals.pending)

    @contextmanager
    def handle_signals(self) -> Iterator[None]:
        """Defer SIGINT and SIGTERM during the block, and raise them once the run is saved."""
        with self.signals.defer_signals():
            yield
            self.synchronize()
            if self.stop_signal and self.state.status == "running":
                self.pause()
        self.raise_stop_signal()

    def raise_stop_signal(self) -> None:
        self.signals.pending = self.stop_signal or self.signals.pending
        self.signals.raise_pending()


def describe_plugin(plugins: PluginManager, name: str | None) -> Identity | None:
    """Return the settings of the named plugin. A stopped run stays stopped only while these are unchanged."""
    return next((flatten_identity(settings=each.get_settings()) for each in plugins.plugins if each.name == name), None)

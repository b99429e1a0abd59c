"""Writes the graph and a profile of selected steps."""

from dataclasses import dataclass, field
from typing import ClassVar

from core import Period, Run, UsageError, hookimpl, parse_period, unknown, write_whole
from hooktrain_trace.timeline import build_slowest_ops_table, format_chrome_trace


@dataclass
class Trace:
    """Profile a training step and an evaluation step, for TensorBoard, Chrome tracing and the terminal.

    Args:
        at: Steps to trace. Step 0 is before the first update.
        every: Also trace at this period.
        splits: Splits to trace. Defaults to "train" and the monitored split.
        top: Number of ops in the printed table. 0 disables the table.

    Raises:
        UsageError: A step or `top` is negative, `every` is not a valid period, or no step is selected.
    """

    name: ClassVar[str] = "trace"

    at: list[int] = field(default_factory=lambda: [0])
    every: Period | None = None
    splits: list[str] | None = None
    top: int = 10

    def __post_init__(self) -> None:
        if any(step < 0 for step in self.at):
            raise UsageError(f"plugins.trace.at must not contain negative steps, got {self.at}.")
        if self.every is not None:
            parse_period(self.every, "plugins.trace.every")
        elif not self.at:
            raise UsageError("plugins.trace.at is empty and plugins.trace.every is null. Set at least one.")
        if self.top < 0:
            raise UsageError(f"plugins.trace.top must be at least 0, got {self.top}.")

    @hookimpl
    def on_start(self, run: Run) -> None:
        """Select the splits to trace. In a standalone evaluation, trace them immediately.

        Raises:
            UsageError: `splits` contains a split that the run does not have.
        """
        training_splits = ["train"] if run.is_training else []
        evaluation_splits = [*run.data.val, *run.data.test]
        monitored_splits = [run.monitor.partition("/")[0]] if run.monitor else evaluation_splits[:1]
        available_splits = training_splits + evaluation_splits
        self._splits = self.splits or training_splits + monitored_splits
        for split in self._splits:
            if split not in available_splits:
                raise unknown(f'plugins.trace.splits contains the unknown split "{split}".', split, available_splits)
        if not run.is_training:
            self.on_step(run)  # a standalone evaluation never advances to another step
        elif run.step and self.every is None and max(self.at) <= run.step and not (run.dir / self.name).exists():
            run.say(f"Every step in plugins.trace.at has passed: the run is at step {run.step:,}.")

    @hookimpl
    def on_step(self, run: Run) -> None:
        """Trace one step on each selected split."""
        for split in self._splits:
            self._trace_split(run, split)

    def _trace_split(self, run: Run, split: str) -> None:
        from hooktrain_trace import profiler  # deferred: config validation must not import TensorFlow

        output_directory, step_name = run.dir / self.name / split, f"step-{run.step:08}"
        try:
            with run.rehearsal(split) as run_step:
                run_step()  # a warm-up call keeps compilation and initial allocations out of the profile
                if not run.is_chief:
                    run_step()  # the chief's profiled step blocks until all workers have run it
                    return
                profile_path = profiler.record_profile(run_step, output_directory / "plugins" / "profile" / step_name)
        except profiler.RECOVERABLE_ERRORS as error:
            reason = error.message.strip().partition("\n")[0]
            run.say(f"Skipped the trace of {split} at step {run.step:,}: {reason}")
            return
        events = profiler.read_events(profile_path)
        with write_whole(output_directory / f"{step_name}.trace.json") as temporary_path:
            temporary_path.write_text(format_chrome_trace(events))
        if run.plan != "eager":  # a model that runs eagerly may not be traceable
            profiler.write_graph(run.graph("train" if split == "train" else "evaluate"), output_directory)
        if self.top:
            run.say(build_slowest_ops_table(events, self.top, f"Slowest ops of a {split} batch at step {run.step:,}"))

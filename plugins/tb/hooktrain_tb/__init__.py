"""TensorBoard logging."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

import core
from core import Evaluation, Run, Series, hookimpl


@dataclass
class TensorBoard:
    """Write a TensorBoard run for each split, under `tb/` in the run directory.

    Args:
        x_axis: Whether events are indexed by the step or by the number of training examples.
        graph: Whether to write the graph of one training step.
        histograms: Whether to write a histogram of every weight at each evaluation.
    """

    name: ClassVar[str] = "tb"

    x_axis: Literal["steps", "examples"] = "steps"
    graph: bool = True
    histograms: bool = False

    @hookimpl
    def on_start(self, run: Run, state: dict[str, int] | None) -> None:
        """Truncate the event files to the sizes in `state`. For a new run, write the config and the graph."""
        from hooktrain_tb.events import EventWriter  # deferred: config validation must not import TensorFlow

        self._writer = EventWriter(run.dir / "tb")
        self._logged_examples, self._logged_seconds = run.examples, run.seconds["train"]
        if not run.is_chief:
            return
        self._writer.truncate_files(state or {}, self._get_event_step(run))
        if state is None and run.is_training:
            self._writer.write_hyperparameters(dict(_flatten_config("", run.config)))
            if self.graph and run.plan != "eager":
                self._writer.write_graph("train", run.graph())

    @hookimpl
    def on_step(self, run: Run) -> None:
        """Write the training metrics, and the throughput since the previous call."""
        if not run.is_chief:
            return
        example_count, seconds = run.examples - self._logged_examples, run.seconds["train"] - self._logged_seconds
        self._logged_examples, self._logged_seconds = run.examples, run.seconds["train"]
        throughput = {"examples_per_second": example_count / seconds} if seconds > 0 else {}
        self._writer.write_scalars("train", run.train_metrics | throughput, self._get_event_step(run))

    @hookimpl
    def wants_outputs(self, run: Run, result: Evaluation) -> int:
        """Request one batch if the task or the model writes custom summaries."""
        has_summaries = type(run.task).summarize is not core.Task.summarize or hasattr(run.model, "summarize")
        is_repeated_validation = result.final and result.kind == "val" and run.is_training
        return int(run.is_chief and has_summaries and not is_repeated_validation)

    @hookimpl
    def on_outputs(self, series: Series) -> None:
        """Store the batch for `on_outputs_end`."""
        self._series = series

    @hookimpl
    def on_outputs_end(self, run: Run, result: Evaluation) -> None:
        """Write the task's custom summaries of the stored batch."""
        with self._writer.capture_summaries(result.split, self._get_event_step(run)):
            run.task.summarize(result.split, self._series)

    @hookimpl
    def on_evaluate(self, run: Run, result: Evaluation) -> None:
        """Write the evaluation's metrics and, with the first validation split, the weight histograms."""
        if not run.is_chief:
            return
        step = self._get_event_step(run)
        self._writer.write_scalars(result.split, result.metrics, step)
        if self.histograms and not result.final and result.split == next(iter(run.data.val)):
            self._writer.write_histograms("train", core.named_weights(run.model), step)

    @hookimpl
    def save_state(self) -> dict[str, int]:
        """Return the size of each event file, to which a resumed run truncates it."""
        return self._writer.get_file_sizes()

    @hookimpl
    def on_finish(self) -> None:
        """Close the event files."""
        self._writer.close()

    def _get_event_step(self, run: Run) -> int:
        return run.step if self.x_axis == "steps" else run.examples


def _flatten_config(key: str, value: object) -> Iterator[tuple[str, bool | int | float | str]]:
    """Yield dotted keys with scalar values, because the HParams plugin accepts neither None nor lists."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _flatten_config(f"{key}.{name}".lstrip("."), item)
    elif value is not None and key != "run_dir":
        yield key, value if isinstance(value, int | float) else str(value)

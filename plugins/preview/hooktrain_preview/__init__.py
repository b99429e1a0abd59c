"""Prints a few validation examples and their predictions in the terminal."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

from core import Evaluation, Period, Run, Series, Span, UsageError, hookimpl, parse_period, unknown
from hooktrain_preview.layout import ExampleTable


@dataclass
class Preview:
    """Prints a split's first examples next to the model's predictions, during training and at the end.

    Args:
        examples: The number of examples to print.
        series: The series to print, in order. Defaults to all except the weights, with "label" and "prediction"
            replacing "target" and "output" if the task has them.
        splits: The splits to preview. Defaults to the monitored split, or to every evaluated split if there is none.
        every: The minimum period between previews of a split, or None to preview only the final evaluation.
        max_length: The maximum number of characters per value.

    Raises:
        UsageError: An argument is invalid. Split and series names are checked when the run starts.
    """

    name: ClassVar[str] = "preview"

    examples: int = 15
    series: list[str] | None = None
    splits: list[str] | None = None
    every: Period | None = "30s"
    max_length: int = 200

    def __post_init__(self) -> None:
        for key, value in (("examples", self.examples), ("max_length", self.max_length)):
            if value < 1:
                raise UsageError(f"plugins.preview.{key} is {value}, but it must be at least 1.")
        self._period = None if self.every is None else parse_period(self.every, "plugins.preview.every")

    @hookimpl
    def on_start(self, run: Run) -> None:
        evaluated_splits = [*run.data.val, *run.data.test]
        if not evaluated_splits:
            raise UsageError("preview requires a validation or test split, but the data has neither.")
        default_splits = [run.monitor.partition("/")[0]] if run.monitor else evaluated_splits
        self._next_due = dict.fromkeys(self.splits or default_splits, Span(0, "step"))
        for split in self._next_due:
            if split not in evaluated_splits:
                problem = f'plugins.preview.splits names "{split}", which is not evaluated.'
                raise unknown(problem, split, evaluated_splits)
            available_series = run.sample(split) if self.series else {}
            for name in self.series or ():
                if name not in available_series:
                    problem = f'plugins.preview.series names "{name}", which the {split} split does not have.'
                    raise unknown(problem, name, available_series, "Series")

    @hookimpl
    def wants_outputs(self, run: Run, result: Evaluation) -> int:
        self._columns: dict[str, list[Any]] = {}
        if result.split not in self._next_due:
            return 0
        is_due = self._period is not None and self._next_due[result.split].is_reached(run)
        return self.examples if run.is_chief and (is_due or result.final) else 0

    @hookimpl
    def on_outputs(self, series: Series) -> None:
        for name in dict.fromkeys(self.series or _select_default_series(series)):
            column = self._columns.setdefault(name, [])
            column.extend(series[name][: self.examples - len(column)])

    @hookimpl
    def on_outputs_end(self, run: Run, result: Evaluation) -> None:
        best_suffix = " (best checkpoint)" if result.final and run.best is not None else ""
        title = f"{result.split} at step {result.step:,}{best_suffix}"
        run.say(ExampleTable(title, self._columns, self.max_length))
        if self._period:
            self._next_due[result.split] = self._period.get_next_point(run)


def _select_default_series(names: Collection[str]) -> list[str]:
    """Return `names` without the weights, with "label" and "prediction" replacing "target" and "output" if present."""
    ordered_names = list(names)
    excluded_groups = {"weight"}
    for raw_name, decoded_name in (("target", "label"), ("output", "prediction")):
        if decoded_name in names:
            excluded_groups.add(raw_name)
            ordered_names = [decoded_name if name == raw_name else name for name in ordered_names]
    return [name for name in ordered_names if name.partition(".")[0] not in excluded_groups]

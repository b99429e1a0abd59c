"""Runs the task's evaluators, which are plain Python, on the outputs of each evaluation."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from core.hooks.events import Evaluation
from core.hooks.specs import hookimpl
from core.tasks.series import Evaluator, Series
from core.training.run import Run


class Evaluators:
    def __init__(self) -> None:
        self._batches: list[Series] = []

    @hookimpl
    def on_step(self, run: Run) -> None:
        if evaluators := [evaluator for evaluator in run.task.evaluators if evaluator.on_train]:
            run.train_metrics.update(_compute_scores(evaluators, [run.sample()]))

    @hookimpl
    def wants_outputs(self, run: Run, result: Evaluation) -> bool:
        self._batches = []
        is_already_reported = result.final and result.kind == "val" and run.is_training
        return bool(run.task.evaluators) and not is_already_reported

    @hookimpl
    def on_outputs(self, run: Run, series: Series) -> None:
        names = {name for each in run.task.evaluators for name in (each.output, each.reference)}
        self._batches.append({name: series[name] for name in names & series.keys()})

    @hookimpl
    def on_outputs_end(self, run: Run, result: Evaluation) -> None:
        result.metrics.update(_compute_scores(run.task.evaluators, self._batches))
        self._batches = []


def _compute_scores(evaluators: Iterable[Evaluator], batches: list[Series]) -> dict[str, float]:
    return {
        each.name: float(each.function(_join_batches(batches, each.output), _join_batches(batches, each.reference)))
        for each in evaluators
        if each.output in batches[0] and each.reference in batches[0]
    }


def _join_batches(batches: list[Series], name: str) -> Any:
    """Return one array, or a list of examples if the batches are lists or differ in shape."""
    parts = [batch[name] for batch in batches]
    if all(isinstance(part, np.ndarray) and part.shape[1:] == parts[0].shape[1:] for part in parts):
        return np.concatenate(parts)
    return [example for part in parts for example in part]

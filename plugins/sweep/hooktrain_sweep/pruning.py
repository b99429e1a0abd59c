"""Stops trials whose results are worse than those of the others."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import optuna
from optuna.trial import FrozenTrial, TrialState

import core
from hooktrain_sweep.journal import open_study


@dataclass
class Halving(optuna.pruners.BasePruner):
    """Asynchronous successive halving.

    The rungs are at `first_rung` evaluations, and wherever that count has grown `reduction` times. A trial passes a
    rung only if it is in the best `1 / reduction` of the trials that reached it.

    Optuna's pruner marks a rung as passed before it decides, so a trial that is killed before its stop is saved
    would never be pruned there. This one keeps no state.
    """

    first_rung: int
    reduction: int

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        evaluation_count, rung = trial.last_step or 0, self.first_rung
        while rung < evaluation_count:
            rung *= self.reduction
        if rung != evaluation_count:
            return False
        all_reports = (each.intermediate_values for each in study.trials if each.state != TrialState.FAIL)
        values = sorted(reports[evaluation_count] for reports in all_reports if evaluation_count in reports)
        return trial.intermediate_values[evaluation_count] > values[max(1, len(values) // self.reduction) - 1]


@dataclass
class Pruner:
    """A plugin that reports a trial's best value at each evaluation, and stops the trial if it is pruned.

    Trials are compared after the same number of evaluations, not of steps, which differ with the batch size.
    """

    name: ClassVar[str] = "pruner"

    journal: Path
    number: int
    rule: Literal["halving", "median"]
    prune_after: int
    reduction: int

    @core.hookimpl
    def on_start(self, state: int | None) -> None:
        self._evaluation_count = state or 0

    @core.hookimpl
    def on_evaluate(self, run: core.Run, result: core.Evaluation) -> None:
        is_monitored = run.monitor is not None and run.monitor.startswith(f"{result.split}/")
        if not (is_monitored and result.scheduled and result.step > 0):
            return
        self._evaluation_count += 1
        if run.is_chief and self._should_prune(run) and run.progress < 1:
            run.request_stop()

    @core.hookimpl
    def save_state(self) -> int:
        return self._evaluation_count

    def _should_prune(self, run: core.Run) -> bool:
        study = open_study(self.journal)
        record = study.trials[self.number]
        # After a kill, the run repeats evaluations that it has already passed.
        if record.state.is_finished() or self._evaluation_count < (record.last_step or 0):
            return False
        best = math.inf if run.best is None or run.best.value is None else core.to_sort_key(run.best.value, run.mode)
        if self._evaluation_count not in record.intermediate_values:
            optuna.Trial(study, self.number).report(best, self._evaluation_count)  # in a journal, its number is its id
        if self.rule == "halving":
            return Halving(self.prune_after, self.reduction).prune(study, study.trials[self.number])
        return optuna.pruners.MedianPruner(2, self.prune_after).prune(study, study.trials[self.number])

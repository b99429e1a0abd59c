"""The search's Optuna study, kept consistent with the trials' directories."""

import itertools
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from core import UsageError, to_sort_key
from core.sweep import Trial
from hooktrain_sweep.journal import open_study
from hooktrain_sweep.space import Choice, Numbers, Space, format_value


class Study:
    def __init__(self, path: Path, space: Space, identity: list[str]) -> None:
        """`identity` identifies the space and all fixed settings."""
        self.path = path
        self._study = open_study(path)
        self._distributions = {key: _create_distribution(axis) for key, axis in space.items()}
        self._tracked_trials: dict[int, Trial] = {}
        if not self._study.trials:
            self._study.set_user_attr("subject", identity)
        elif self._study.user_attrs["subject"] != identity:
            raise UsageError(
                f"The search in {path.parent} has another space or other settings, so its trials cannot be "
                "compared with these. Choose another run_dir."
            )

    def list_choices(self) -> list[dict[str, str]]:
        """Return every choice that has been proposed, in order."""
        return [dict(zip(self._distributions, values, strict=True)) for values in self._get_latest_records()]

    def propose_choice(self, sampler: str, startup_trials: int, seed: int) -> dict[str, str]:
        """Record and return a new choice. The space must have one left."""
        tried, history = self._get_latest_records(), self._study.trials
        for attempt in itertools.count():
            # Seeded by the position, because a resumed search would otherwise draw its first values again.
            attempt_seed = zlib.crc32(repr((seed, len(tried), attempt)).encode())
            # On a copy, because `ask` does not write a trial atomically, and may return a duplicate.
            if sampler == "tpe" and attempt < 3:
                tpe = optuna.samplers.TPESampler(n_startup_trials=startup_trials, seed=attempt_seed, constant_liar=True)
                copy = optuna.create_study(sampler=tpe)
                copy.add_trials(history)
            else:
                copy = optuna.create_study(sampler=optuna.samplers.RandomSampler(attempt_seed))
            params = copy.ask(self._distributions).params
            if self._format_params(params) not in tried:
                break
        self._add_record(params, {})
        return self.list_choices()[-1]

    def track_trial(self, trial: Trial, choice: Mapping[str, str]) -> int:
        """Register `trial` for `report_outcomes`. Return its number in the study."""
        record = self._get_latest_records()[tuple(choice.values())]
        if record.state == TrialState.FAIL:  # it is retried, but Optuna's records are final
            self._add_record(record.params, record.intermediate_values)
            record = self._get_latest_records()[tuple(choice.values())]
        self._tracked_trials[record.number] = trial
        return record.number

    def report_outcomes(self) -> None:
        """Report the trials that have ended to Optuna."""
        for record in self._study.get_trials(states=[TrialState.RUNNING]):
            if (trial := self._tracked_trials.get(record.number)) is None:
                continue
            outcome = trial.outcome
            if outcome.status == "failed":
                self._study.tell(record.number, state=TrialState.FAIL)
            elif outcome.status == "pruned":
                self._study.tell(record.number, state=TrialState.PRUNED)
            elif outcome.is_done:
                if outcome.value is None:
                    raise UsageError("A search compares its trials by validation, but the data has no such split.")
                self._check_objective(f"{outcome.mode} {outcome.metric}", trial)
                self._study.tell(record.number, to_sort_key(outcome.value, outcome.mode))

    def _check_objective(self, objective: str, trial: Trial) -> None:
        if (first := self._study.user_attrs.get("measure")) is None:
            self._study.set_user_attr("measure", objective)
        elif first != objective:
            raise UsageError(
                f"Trial {trial.number} has the objective {objective}, but others have {first}. Set trainer.monitor."
            )

    def _add_record(self, params: dict[str, Any], reports: dict[int, float]) -> None:
        record = optuna.trial.create_trial(
            state=TrialState.RUNNING, params=params, distributions=self._distributions, intermediate_values=reports
        )
        self._study.add_trial(record)

    def _get_latest_records(self) -> dict[tuple[str, ...], FrozenTrial]:
        return {self._format_params(record.params): record for record in self._study.get_trials(deepcopy=False)}

    def _format_params(self, params: Mapping[str, Any]) -> tuple[str, ...]:
        return tuple(format_value(params[key]) for key in self._distributions)


def _create_distribution(axis: Choice | Numbers) -> BaseDistribution:
    if isinstance(axis, Choice):
        return CategoricalDistribution(axis.values)
    if isinstance(axis.low, int):
        return IntDistribution(axis.low, int(axis.high), axis.log, int(axis.step or 1))
    return FloatDistribution(float(format_value(axis.low)), float(format_value(axis.high)), axis.log, axis.step)

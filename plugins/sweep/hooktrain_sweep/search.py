"""`hydra/sweeper=search`: Optuna chooses each trial by the outcomes so far."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from core import UsageError
from core.sweep import Sweep, Trial
from hooktrain_sweep import space

if TYPE_CHECKING:
    from hooktrain_sweep.study import Study


@dataclass
class Search:
    """A sweep strategy. docs/sweeps.md describes each setting."""

    n_trials: PositiveInt = 20
    sampler: Literal["tpe", "random"] = "tpe"
    startup_trials: NonNegativeInt = 5
    seed: NonNegativeInt = 0
    pruner: Literal["halving", "median"] | None = "halving"
    prune_after: PositiveInt = 2
    reduction: Annotated[int, Field(ge=2)] = 2
    max_batch_size: PositiveInt = 4

    def __call__(self, sweep: Sweep) -> None:
        axes = {key: space.parse_axis(override) for key, override in sweep.swept.items()}
        if not axes:
            raise UsageError(
                "There is nothing to search. Add a range, such as 'optimizer.learning_rate=interval(1e-4,1e-2)'."
            )
        if monitor_keys := {"trainer.monitor", "trainer.mode"} & set(axes):
            raise UsageError(f"A search compares its trials by one metric, so it cannot vary {min(monitor_keys)}.")
        identity = [
            repr(sorted(axes.items())),
            *sorted(point.digest for point in sweep.check(space.list_boundary_choices(axes))),
        ]

        from hooktrain_sweep.study import Study  # imports Optuna, which is too slow for config validation

        study = Study(sweep.lock_directory() / "search.jsonl", axes, identity)
        previous = study.list_choices()
        budget = int(min(max(self.n_trials, len(previous)), math.prod(axis.count_values() for axis in axes.values())))
        trials = [_admit_choice(sweep, choice) for choice in previous]
        try:
            sweep.run(self._generate_trials(sweep, study, trials, budget), budget, self.max_batch_size)
        finally:
            study.report_outcomes()

    def _generate_trials(self, sweep: Sweep, study: Study, previous: list[Trial], budget: int) -> Iterator[Trial]:
        from hooktrain_sweep.pruning import Pruner

        def attach_pruner(trial: Trial, choice: dict[str, str]) -> Trial:
            number = study.track_trial(trial, choice)
            if self.pruner:
                trial.plugins[Pruner.name] = Pruner(study.path, number, self.pruner, self.prune_after, self.reduction)
            return trial

        for trial, choice in zip(previous, study.list_choices(), strict=True):
            yield attach_pruner(trial, choice)
        for _ in range(len(previous), budget):
            study.report_outcomes()
            choice = study.propose_choice(self.sampler, self.startup_trials, self.seed)
            yield attach_pruner(_admit_choice(sweep, choice), choice)


def _admit_choice(sweep: Sweep, choice: dict[str, str]) -> Trial:
    try:
        points = sweep.check([choice])
    except UsageError:  # each value is valid alone, and one invalid combination must not end the search
        points = [sweep.create_unchecked_point(choice)]
    return sweep.admit(points)[0]

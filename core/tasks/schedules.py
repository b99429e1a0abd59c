"""Learning rate schedules: factors on the optimizer's own rate, as NumPy functions of the step."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from core.common.errors import UsageError
from core.common.periods import Period, parse_period

type Floats = NDArray[np.float64]
type Steps = NDArray[np.int64]
type FactorFunction = Callable[[Steps], Floats]


@dataclass(frozen=True)
class Horizon:
    """The length of the run and of an epoch, in steps. The first launch fixes both."""

    length: int | None
    steps_per_epoch: float | None

    def to_steps(self, period: Period, key: str) -> int:
        steps = parse_period(period, key, zero=True).to_steps(self.steps_per_epoch)
        if steps is None:
            raise UsageError(f'{key} is "{period}": give steps, or epochs of data whose length is known.')
        return steps


@dataclass(kw_only=True)
class Schedule:
    """A linear warm-up times a decay, updated `per` batch or epoch."""

    warmup: Period = 0
    per: Literal["batch", "epoch"] = "batch"

    def __post_init__(self) -> None:
        parse_period(self.warmup, "schedule.warmup", zero=True)

    def create_decay(self, horizon: Horizon) -> FactorFunction:
        """Return a function that maps the numbers of completed steps to factors."""
        raise NotImplementedError

    def create_factors(self, horizon: Horizon) -> FactorFunction:
        decay = self.create_decay(horizon)
        stride = 1 if self.per == "batch" else horizon.to_steps("1ep", "schedule.per")
        warmup = max(1, horizon.to_steps(self.warmup, "schedule.warmup"))

        def compute_factors(steps: Steps) -> Floats:
            rounded_steps = steps // stride * stride
            return np.minimum(1.0, (rounded_steps + stride) / warmup) * decay(rounded_steps)

        return compute_factors


@dataclass(kw_only=True)
class Constant(Schedule):
    """Keeps the optimizer's rate after the warm-up."""

    def create_decay(self, horizon: Horizon) -> FactorFunction:
        return lambda steps: np.ones(len(steps))


@dataclass(kw_only=True)
class Cosine(Schedule):
    """Half a cosine from 1 after the warm-up down to `floor` at `length`, by default the run's duration."""

    floor: float = 0.0
    length: Period | None = None

    def create_decay(self, horizon: Horizon) -> FactorFunction:
        end = horizon.length if self.length is None else horizon.to_steps(self.length, "schedule.length")
        if end is None:
            raise UsageError("The cosine schedule cannot determine the run's length in steps. Set schedule.length.")
        start = horizon.to_steps(self.warmup, "schedule.warmup")

        def compute_decay(steps: Steps) -> Floats:
            progress = np.clip((steps - start) / max(1, end - start), 0, 1)
            factors: Floats = self.floor + (1 - self.floor) * (1 + np.cos(math.pi * progress)) / 2
            return factors

        return compute_decay


@dataclass(kw_only=True)
class Piecewise(Schedule):
    """Multiplies the rate by `factor` at each of the `milestones`."""

    milestones: list[Period] = field(default_factory=list)
    factor: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.milestones:
            raise UsageError("The piecewise schedule needs schedule.milestones, such as [10ep,15ep].")
        for milestone in self.milestones:
            parse_period(milestone, "schedule.milestones")

    def create_decay(self, horizon: Horizon) -> FactorFunction:
        milestones = sorted(horizon.to_steps(milestone, "schedule.milestones") for milestone in self.milestones)
        return lambda steps: np.power(float(self.factor), np.searchsorted(milestones, steps, side="right"))

"""Periods (`500` steps, `2ep` epochs, or wall time such as `3m15s`) and triggers that fire at them."""

import math
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from core.common.errors import UsageError

type Period = int | str
type Periods = Period | list[Period]

NEVER = sys.maxsize

_NUMBER = r"\d+(?:\.\d+)?"
_UNIT_NAMES = {
    0.001: "ms",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
}
_SECONDS = {name: seconds for seconds, names in _UNIT_NAMES.items() for name in names.split()}


class Position(Protocol):
    """A point in a run, such as the run's state or a checkpoint."""

    @property
    def step(self) -> int: ...
    @property
    def epoch(self) -> float: ...
    @property
    def elapsed(self) -> float: ...


class PositionWithRates(Position, Protocol):
    """A position with the rates that convert epochs and seconds to steps."""

    steps_per_epoch: float | None
    steps_per_second: float


@dataclass(frozen=True)
class Span:
    """A parsed period. Counted from the start of a run, it is also a point in that run."""

    amount: float
    unit: Literal["step", "epoch", "elapsed"]

    def count_periods(self, position: Position) -> float:
        """Return how many such periods precede `position`, rounded so that three tenths of an epoch are 0.3."""
        return round(float(getattr(position, self.unit)) / self.amount, 10) if self.amount else math.inf

    def is_reached(self, position: Position) -> bool:
        return self.count_periods(position) >= 1

    def get_next_point(self, position: Position) -> Span:
        """Return the first point after `position` at which this period fires."""
        if self.unit == "elapsed":
            return Span(position.elapsed + self.amount, self.unit)
        return Span((math.floor(self.count_periods(position)) + 1) * self.amount, self.unit)

    def get_steps_until(self, position: PositionWithRates) -> int:
        """Return the steps that may run before this point must be checked again. For wall time, an estimate."""
        rate = {"step": 1, "epoch": position.steps_per_epoch, "elapsed": position.steps_per_second}[self.unit]
        if rate is None:
            return NEVER  # a compiled call never crosses the end of an epoch
        return max(1, math.ceil((self.amount - getattr(position, self.unit)) * rate - 1e-3))

    def to_steps(self, steps_per_epoch: float | None) -> int | None:
        """Return the length in steps, or None if that is not known in advance."""
        if self.unit == "step":
            return int(self.amount)
        if self.unit == "elapsed" or steps_per_epoch is None:
            return None
        epochs, fraction = divmod(self.amount, 1)
        return int(epochs) * math.ceil(steps_per_epoch) + math.ceil(round(fraction * steps_per_epoch, 6))


def parse_period(period: Period, key: str = "A period", *, zero: bool = False) -> Span:
    """Parse a number of steps, a number of epochs or a wall time.

    Args:
        period: For example `500`, `"2ep"` or `"3m15s"`.
        key: The setting's name, for the error message.
        zero: Whether a length of 0 is valid.

    Raises:
        UsageError: If `period` is not a valid period.
    """
    span = _parse_span(str(period).strip().lower())
    if span is None or (span.amount == 0 and not zero):
        raise UsageError(
            f'{key} is "{period}", which is not a period.\n'
            "Give a positive number of steps (500), epochs (2ep) or wall time (30s, 3m15s, 4minutes, 1d)."
        )
    return span


def parse_periods(periods: Periods | None, key: str, *, zero: bool = False) -> list[Span]:
    period_list = [] if periods is None else periods if isinstance(periods, list | tuple) else [periods]
    return [parse_period(period, key, zero=zero) for period in period_list]


def parse_seconds(period: Period, key: str, *, zero: bool = False) -> float:
    """Like `parse_period`, but accept only wall time, and return it in seconds."""
    span = parse_period(period, key, zero=zero)
    if span.unit != "elapsed":
        raise UsageError(f'{key} is "{period}", but it takes wall time, such as 30s or 4h.')
    return span.amount


def _parse_span(text: str) -> Span | None:
    if match := re.fullmatch(r"(\d+)(?:\.0)?\s*(?:steps?)?", text):
        return Span(int(match[1]), "step")
    if match := re.fullmatch(rf"({_NUMBER})\s*(?:ep|epochs?)", text):
        return Span(float(match[1]), "epoch")
    pattern = rf"({_NUMBER})\s*([a-z]+)\s*"
    parts = re.findall(pattern, text)
    if re.fullmatch(f"(?:{pattern})+", text) and all(unit in _SECONDS for _, unit in parts):
        return Span(sum(float(number) * _SECONDS[unit] for number, unit in parts), "elapsed")
    return None


class PeriodicTrigger:
    """Fires at each of `periods` and at the listed `steps`, at most once per step.

    A resumed run has already handled the step at `start`. A new run has not, so a listed step 0 fires.
    """

    def __init__(self, periods: Sequence[Span], steps: Iterable[int], start: Position, *, is_resumed: bool) -> None:
        self._periods, self._steps = periods, sorted(steps)
        first_listed = [Span(step, "step") for step in self._steps[:1]]
        self.mark_fired(start)
        if not is_resumed:
            self._next_points += first_listed
            self._last_step = -1

    def is_due(self, position: Position) -> bool:
        return position.step != self._last_step and any(point.is_reached(position) for point in self._next_points)

    def mark_fired(self, position: Position) -> None:
        """Call this after the triggered work, so that the work's duration does not shorten a wall-time period."""
        self._last_step = position.step
        self._steps = [step for step in self._steps if step > position.step]
        self._next_points: list[Span] = [period.get_next_point(position) for period in self._periods]
        self._next_points += [Span(step, "step") for step in self._steps[:1]]

    def get_steps_until_due(self, position: PositionWithRates) -> int:
        return min((point.get_steps_until(position) for point in self._next_points), default=NEVER)

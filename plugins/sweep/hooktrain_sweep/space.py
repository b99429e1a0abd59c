"""The search space, parsed from Hydra's sweep syntax."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep

from core import UsageError


@dataclass(frozen=True)
class Choice:
    values: tuple[str, ...]

    def count_values(self) -> float:
        return len(self.values)

    def list_boundaries(self) -> tuple[str, ...]:
        return self.values


@dataclass(frozen=True)
class Numbers:
    """From `low` to `high`, both included. Without a `step`, the interval is continuous.

    Its repr and that of `Choice` are stored in the journal, where they identify the search space.
    """

    low: float
    high: float
    step: float | None
    log: bool

    def count_values(self) -> float:
        if self.low == self.high:
            return 1
        return round((self.high - self.low) / self.step) + 1 if self.step else math.inf

    def list_boundaries(self) -> tuple[str, ...]:
        return format_value(self.low), format_value(self.high)


Space = Mapping[str, Choice | Numbers]


def parse_axis(override: Override) -> Choice | Numbers:
    sweep: Any = override.value()
    if unknown_tags := sweep.tags - {"log"}:
        raise UsageError(f'{override.input_line} has the tag "{min(unknown_tags)}". The only tag is log.')
    log = "log" in sweep.tags
    if isinstance(sweep, IntervalSweep):
        assert sweep.start is not None and sweep.end is not None
        is_integer = isinstance(sweep.start, int) and isinstance(sweep.end, int)
        numbers = Numbers(sweep.start, sweep.end, 1 if is_integer else None, log)
    elif isinstance(sweep, RangeSweep):
        if not (values := list(sweep.range())):
            raise UsageError(f"{override.input_line} gives no value to try.")
        step: Any = sweep.step
        numbers = Numbers(min(values), max(values), abs(step), log)
    elif log:
        raise UsageError(f"{override.input_line} is a choice, which has no scale. Remove the tag.")
    else:
        return Choice(tuple(dict.fromkeys(override.sweep_string_iterator())))
    if not -math.inf < numbers.low <= numbers.high < math.inf:
        raise UsageError(f"{override.input_line} needs two finite bounds, the lower one first.")
    if log and (numbers.low <= 0 or not (numbers.step is None or (numbers.step == 1 and isinstance(numbers.low, int)))):
        raise UsageError(f"{override.input_line} is on a log scale, so it must start above 0 and have no step.")
    return numbers


def list_boundary_choices(space: Space) -> list[dict[str, str]]:
    """Return a few choices among which every listed value and every bound occurs."""
    boundaries = {key: axis.list_boundaries() for key, axis in space.items()}
    count = max(map(len, boundaries.values()))
    return [{key: values[i % len(values)] for key, values in boundaries.items()} for i in range(count)]


def format_value(value: object) -> str:
    """Format a value for an override, without the rounding error of sums such as 0.1 + 0.2."""
    return repr(float(f"{value:.12g}")) if isinstance(value, float) else str(value)

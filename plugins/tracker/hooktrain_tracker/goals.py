"""Parses and checks goals, such as `val/accuracy >= 0.9`."""

import math
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from core import UsageError

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_GOAL_PATTERN = re.compile(r"\s*(\S.*?)\s*([<>]=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*")


@dataclass(frozen=True)
class Goal:
    """A comparison of a metric with a threshold.

    Attributes:
        metric: The metric, as `split/name`.
        comparison: One of `>=`, `>`, `<=` and `<`.
        threshold: The right-hand operand.
    """

    metric: str
    comparison: str
    threshold: float

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse a goal.

        Args:
            text: A metric, a comparison operator and a number, such as "val/accuracy >= 0.9".

        Returns:
            The goal.

        Raises:
            UsageError: `text` does not have that form.
        """
        match = _GOAL_PATTERN.fullmatch(text)
        if match is None:
            raise UsageError(
                f'plugins.tracker.goals contains "{text}", which is not a valid goal.\n'
                'Expected a metric, an operator (>=, >, <= or <) and a number, such as "val/accuracy >= 0.9".'
            )
        return cls(match[1], match[2], float(match[3]))

    def is_met(self, metrics: Mapping[str, float]) -> bool:
        """Return whether `metrics`, keyed by `split/name`, has a finite value that satisfies the comparison."""
        value = metrics.get(self.metric, math.nan)
        return math.isfinite(value) and bool(_COMPARISONS[self.comparison](value, self.threshold))

    def __str__(self) -> str:
        return f"{self.metric} {self.comparison} {self.threshold}"

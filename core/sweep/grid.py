"""The default strategy."""

import itertools
from dataclasses import dataclass

from pydantic import PositiveInt

from core.common.errors import UsageError
from core.sweep.driver import Sweep


@dataclass
class Grid:
    """Every combination of the swept values."""

    max_batch_size: PositiveInt | None = None

    def __call__(self, sweep: Sweep) -> None:
        values = {}
        for key, override in sweep.swept.items():
            if not override.is_discrete_sweep():
                raise UsageError(f"{override.input_line} is continuous. List values, or add hydra/sweeper=search.")
            values[key] = list(override.sweep_string_iterator())
            if not values[key]:
                raise UsageError(f"{override.input_line} gives no value to try.")
        choices = [dict(zip(values, row, strict=True)) for row in itertools.product(*values.values())]
        trials = sweep.admit(sweep.check(choices))
        sweep.run(trials, len(trials), self.max_batch_size)

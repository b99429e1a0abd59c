"""Periodic checkpointing and checkpoint rotation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from core import Checkpoint, Evaluation, Period, Run, UsageError, hookimpl, parse_period, to_sort_key


@dataclass
class Checkpoints:
    """Save checkpoints periodically, and delete those that no `keep_` setting retains.

    Args:
        every: Period between saves. None disables periodic saves.
        keep_last: Number of most recent checkpoints to keep. None disables deletion.
        keep_best: Number of checkpoints with the best monitored metric to keep.
        keep_every: Also keep the first checkpoint at or after each multiple of this period.
        on_evaluation: Whether to also save at each evaluation.

    Raises:
        UsageError: `keep_last` or `keep_best` is less than 1, or `keep_every` is not a valid period.
    """

    name: ClassVar[str] = "ckpt"

    every: Period | None = "5m"
    keep_last: int | None = 2
    keep_best: int = 1
    keep_every: Period | None = None
    on_evaluation: bool = False

    def __post_init__(self) -> None:
        for key, count in (("keep_last", self.keep_last), ("keep_best", self.keep_best)):
            if count is not None and count < 1:
                raise UsageError(
                    f"plugins.ckpt.{key} must be at least 1, got {count}. "
                    "The last and the best checkpoint are always kept."
                )
        self._retention_period = (
            None if self.keep_every is None else parse_period(self.keep_every, "plugins.ckpt.keep_every")
        )

    @hookimpl
    def on_step(self, run: Run) -> None:
        """Request the periodic save."""
        if self.every is not None:
            run.request_save()

    @hookimpl
    def on_evaluate(self, run: Run, result: Evaluation) -> None:
        """Request a save if `on_evaluation` is set, or if this step ranks among the `keep_best` best."""
        if result.final:
            return
        # The core saves a step only if it is the new best, so the lower ranks need an explicit request.
        if self.on_evaluation or (self.keep_best > 1 and self._is_among_best(run, result)):
            run.request_save()

    @hookimpl
    def on_save(self, run: Run) -> None:
        """Delete the expired checkpoints."""
        if run.is_chief:
            for checkpoint in self.select_expired(run.checkpoints, run.best_checkpoints()):
                run.delete(checkpoint)

    def select_expired(self, oldest_first: Sequence[Checkpoint], best_first: Sequence[Checkpoint]) -> list[Checkpoint]:
        """Select the checkpoints that no `keep_` setting retains.

        Args:
            oldest_first: All checkpoints, in step order.
            best_first: The checkpoints that have a monitored value, ranked by that value.

        Returns:
            The checkpoints to delete, in step order.
        """
        if self.keep_last is None:
            return []
        retained = [*oldest_first[-self.keep_last :], *best_first[: self.keep_best]]
        if period := self._retention_period:
            first_by_period = {
                math.floor(period.count_periods(checkpoint)): checkpoint for checkpoint in reversed(oldest_first)
            }
            retained += [checkpoint for period_index, checkpoint in first_by_period.items() if period_index > 0]
        retained_steps = {checkpoint.step for checkpoint in retained}
        return [checkpoint for checkpoint in oldest_first if checkpoint.step not in retained_steps]

    def _is_among_best(self, run: Run, result: Evaluation) -> bool:
        monitor = run.monitor or ""
        value = run.metrics.get(monitor, math.nan)
        if not monitor.startswith(f"{result.split}/") or not math.isfinite(value):
            return False
        keys = [
            to_sort_key(checkpoint.value, run.mode) for checkpoint in run.checkpoints if checkpoint.value is not None
        ]
        return sum(key <= to_sort_key(value, run.mode) for key in keys) < self.keep_best

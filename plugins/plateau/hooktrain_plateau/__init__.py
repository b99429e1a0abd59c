"""Learning rate reduction and early stopping when the monitored metric stops improving."""

import math
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from core import Evaluation, Run, UsageError, hookimpl, to_sort_key


@dataclass
class PlateauState:
    """The plugin's state in the current phase. Checkpoints store it under these field names.

    Attributes:
        phase: Name of the phase, or None if the task has no phases.
        best: The monitored value at the last improvement.
        length: Number of evaluations since the last improvement.
        towards_cut: Number of evaluations that count towards `cut_patience`. Negative during a cooldown.
    """

    phase: str | None
    best: float | None = None
    length: int = 0
    towards_cut: int = 0


@dataclass
class Plateau:
    """Reduce the learning rate, or stop the run, after a number of evaluations without improvement.

    Args:
        cut_patience: Evaluations without improvement before each reduction. None disables reductions.
        stop_patience: Evaluations without improvement before the run stops. None disables early stopping.
        factor: Multiplier applied to the learning rate at each reduction.
        min_delta: Margin that an improvement must exceed.
        cooldown: Evaluations after a reduction that do not count towards `cut_patience`.
        min_scale: Lower bound on the learning rate, as a fraction of the scheduled rate.

    Raises:
        UsageError: A setting is out of range, or `cut_patience` and `stop_patience` are both None.
    """

    name: ClassVar[str] = "plateau"
    steers: ClassVar[bool] = True

    cut_patience: int | None = 3
    stop_patience: int | None = 10
    factor: float = 0.5
    min_delta: float = 0.0
    cooldown: int = 0
    min_scale: float = 0.0

    def __post_init__(self) -> None:
        constraints = {
            "cut_patience": (self.cut_patience is None or self.cut_patience >= 1, "at least 1, or null"),
            "stop_patience": (self.stop_patience is None or self.stop_patience >= 1, "at least 1, or null"),
            "factor": (0 < self.factor < 1, "greater than 0 and less than 1"),
            "min_delta": (0 <= self.min_delta < math.inf, "finite and at least 0"),
            "cooldown": (self.cooldown >= 0, "at least 0"),
            "min_scale": (0 <= self.min_scale < 1, "at least 0 and less than 1"),
        }
        for key, (is_valid, requirement) in constraints.items():
            if not is_valid:
                raise UsageError(f"plugins.plateau.{key} must be {requirement}, got {getattr(self, key)}.")
        if self.cut_patience is None and self.stop_patience is None:
            raise UsageError(
                "plugins.plateau.cut_patience and plugins.plateau.stop_patience are both null. Set at least one."
            )

    @hookimpl
    def on_start(self, run: Run, state: dict[str, Any] | None) -> None:
        """Restore the state, and check that the run evaluates a validation split.

        Raises:
            UsageError: The run trains without a validation split or without scheduled evaluations.
        """
        self._state = PlateauState(**state) if state else PlateauState(run.phase)
        if not run.is_training:
            return
        if run.monitor is None:
            raise UsageError(
                "The plateau plugin requires a validation split, but the data has none. Add one, or remove the plugin."
            )
        if not (run.settings.eval_every or run.settings.eval_at):
            raise UsageError(
                "The plateau plugin requires scheduled evaluations. Set trainer.eval_every or trainer.eval_at."
            )

    @hookimpl
    def on_evaluate(self, run: Run, result: Evaluation) -> None:
        """Count an evaluation of the monitored split, and reduce the learning rate or stop if that is due."""
        split, _, metric = (run.monitor or "").partition("/")
        # A longer run would not have the unscheduled evaluation at this run's last step, so it must not count.
        if result.split != split or not result.scheduled:
            return
        if run.phase != self._state.phase:
            self._state = PlateauState(run.phase)  # the core has already reset `run.lr_scale`
        state, value = self._state, result.metrics[metric]
        state.length += 1
        state.towards_cut += 1
        if self._is_improvement(value, run):
            state.best, state.length, state.towards_cut = value, 0, min(state.towards_cut, 0)
        elif state.length == self.stop_patience:
            run.say(f"{self._describe_plateau(run)}: stopping.")
            run.request_stop()
        elif state.towards_cut == self.cut_patience and run.lr_scale > self.min_scale:
            run.lr_scale = max(run.lr_scale * self.factor, self.min_scale)
            state.towards_cut = -self.cooldown
            run.say(f"{self._describe_plateau(run)}: learning rate scale reduced to {run.lr_scale:.3g}.")

    @hookimpl
    def save_state(self) -> dict[str, Any]:
        """Return the fields of `PlateauState`."""
        return asdict(self._state)

    def _is_improvement(self, value: float, run: Run) -> bool:
        best = self._state.best
        return math.isfinite(value) and (best is None or to_sort_key(best - value, run.mode) > self.min_delta)

    def _describe_plateau(self, run: Run) -> str:
        evaluation_count = self._state.length
        return f"{run.monitor} has not improved in {evaluation_count} evaluation{'s' * (evaluation_count > 1)}"

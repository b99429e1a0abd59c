"""`RunState`: everything about a run that is not a variable, an iterator's position or a plugin's own state."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from core.execution.train_step import StepState
from core.storage.checkpoint_format import Checkpoint
from core.training.monitor import Monitor

type Status = Literal["running", "finished", "stopped", "interrupted", "failed"]

# The fields that a checkpoint stores as they are, by their keys in `state.json`.
_STORED_FIELDS = {
    **{name: name for name in ("step", "epoch", "examples", "lr_scale", "phase_start", "phase_bests", "stopped_by")},
    "phase": "phase_index",
    "latest": "latest_metrics",
    "logged": "is_logged",
    "evaluated": "step_results",
    "owed": "pending_evaluations",
}


@dataclass(kw_only=True)
class RunState(StepState):
    monitor: Monitor
    phase_index: int = 0
    phase_start: dict[str, float] = field(default_factory=dict)
    """The step, epoch and elapsed time at which the current phase started."""
    phase_bests: dict[str, dict[str, float]] = field(default_factory=dict)
    """The step, epoch and monitored value of each phase's best evaluation."""
    latest_metrics: dict[str, float] = field(default_factory=dict)
    is_logged: bool = True
    """Whether the current step's training metrics have been logged."""
    step_results: dict[str, dict[str, float]] = field(default_factory=dict)
    """The metrics of each split that has been evaluated at the current step."""
    pending_evaluations: dict[str, bool] = field(default_factory=dict)
    """The splits still to evaluate at the current step, each with whether the evaluation is scheduled."""
    stopped_by: str | None = None

    # These last for one launch, and are not stored.
    is_resumed: bool = False
    is_save_requested: bool = False
    status: Status = "running"
    error: BaseException | None = None
    best: Checkpoint | None = None
    train_metrics: dict[str, float] | None = None
    """The accumulators' results, cached for the current step so that plugins can add to them."""

    def load_dict(self, stored: Mapping[str, Any]) -> None:
        """Restore the fields from a checkpoint's `state.json`."""
        for key, name in _STORED_FIELDS.items():
            setattr(self, name, stored[key])
        self.clock.restore(stored["elapsed"], stored["seconds"])
        self.microbatch_size, self.is_resumed = stored["held"]["train"], True
        self.eval_batch_size = min(self.eval_batch_size, stored["held"]["evaluate"])

    def to_dict(self) -> dict[str, Any]:
        return {key: getattr(self, name) for key, name in _STORED_FIELDS.items()} | {
            "elapsed": self.elapsed,
            "seconds": self.clock.seconds,
            "held": {"train": self.microbatch_size, "evaluate": self.eval_batch_size},
            "metrics": self.get_step_metrics(),
            "monitor": self.monitor.name,
            "mode": self.monitor.mode,
        }

    def get_step_metrics(self) -> dict[str, float]:
        """Return the current step's validation metrics, as `split/name`."""
        return {f"{split}/{name}": x for split, metrics in self.step_results.items() for name, x in metrics.items()}

    def start_phase(self, phase_index: int) -> None:
        self.phase_index, self.lr_scale = phase_index, 1.0
        self.phase_start = {"step": self.step, "epoch": self.epoch, "elapsed": self.elapsed}
        self.latest_metrics = {key: x for key, x in self.latest_metrics.items() if not key.startswith("train/")}

    def clear_step_results(self) -> None:
        self.is_logged, self.step_results, self.train_metrics = False, {}, None

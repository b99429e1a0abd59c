"""Decides how many trials run at once on this machine, and how they are displayed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from core.sweep.trial import Trial


@dataclass(frozen=True, eq=False)
class Slot:
    """The resources for one trial at a time."""

    threads: int | None = None
    """Applies to a trial that does not set `trainer.threads`."""
    environment: Mapping[str, str] = field(default_factory=dict)
    plugins: Mapping[str, object] = field(default_factory=dict)
    """Each trial in this slot gets a copy of these."""
    has_terminal: bool = False
    """If false, the trial prints to its `output.log`."""


class Launcher:
    """Runs one trial at a time, in the terminal. To change that, name a subclass in `hydra.launcher._target_`."""

    def slots(self, trials: int, threads: int | None) -> Sequence[Slot]:
        """Divide the machine among a number of `trials`, none of which requests more than `threads` threads."""
        return [Slot(has_terminal=True)]

    def show(self, running: Mapping[Slot, Trial], trials: Sequence[Trial]) -> None:
        """Update the display. Called several times per second, with all `trials` so far."""

    def close(self) -> None:
        """Called when no trial is running any more."""

"""Phases: consecutive parts of a run that differ in trainable layers, optimizer or training splits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import NonNegativeFloat

from core.common.arguments import bind_arguments
from core.common.errors import UsageError
from core.common.periods import Period, parse_period


@dataclass(frozen=True)
class Phase:
    """One part of a run. Each phase starts with new optimizers."""

    name: str
    duration: Period
    train: Sequence[str] | None = None
    """The layers to train. By default, all trainable layers."""
    freeze: Sequence[str] = ()
    optimizer: Any = None
    """By default, a copy of the task's optimizer."""
    learning_rate: NonNegativeFloat | None = None
    passes: Sequence[str] = ()
    """The training splits that an epoch iterates over, in order. By default, all."""

    def __post_init__(self) -> None:
        parse_period(self.duration, f'The duration of the phase "{self.name}"')


def parse_phases(specs: Sequence[Phase | Mapping[str, Any]]) -> list[Phase]:
    arguments = [vars(spec) if isinstance(spec, Phase) else spec for spec in specs]
    phases = [bind_arguments(Phase, each, f"task.phases[{index}]")() for index, each in enumerate(arguments)]
    names = [phase.name for phase in phases]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise UsageError(f'Two phases are named "{duplicates[0]}".')
    return phases

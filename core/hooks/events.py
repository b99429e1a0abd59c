"""The record of an evaluation, which hooks receive as `result`."""

from dataclasses import dataclass, field
from typing import Literal

from core.storage.checkpoint_format import Arrays


@dataclass
class Evaluation:
    """One pass over one split."""

    split: str
    kind: Literal["val", "test"]
    step: int
    """The step whose weights are evaluated."""
    scheduled: bool = False
    """True if a period, `eval_at` or the end of a phase triggered it, so it also happens in an extended run."""
    final: bool = False
    """True when training is over and a checkpoint's weights are evaluated."""
    metrics: dict[str, float] = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)
    """The results that are not scalars, such as a confusion matrix."""
    examples: int = 0
    seconds: float = 0.0
    is_best: bool = False

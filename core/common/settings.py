"""The `trainer.*` keys, with the same names, types and defaults on the command line and in Python."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from core.common.arguments import bind_arguments
from core.common.errors import UsageError
from core.common.periods import Period, Periods, Span, parse_periods, parse_seconds

type Plan = Literal["graph", "xla_step", "xla_loop", "eager"]
type Mode = Literal["min", "max"]
type PathLike = str | Path

DEFAULT_BATCH_SIZE = 32
DEFAULT_DURATION = "20ep"


@dataclass(frozen=True)
class Settings:
    """docs/configuration.md describes each key."""

    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    duration: Periods | None = None
    max_time: Period | None = None

    batch_size: PositiveInt | None = None
    microbatches: PositiveInt = 1
    eval_batch_size: PositiveInt | None = None
    precision: Literal["float32", "mixed_float16", "mixed_bfloat16"] | None = None
    plan: Literal["auto", "graph", "xla_step", "xla_loop", "eager"] = "auto"
    threads: PositiveInt | None = None

    shuffle: bool = True
    epoch_steps: PositiveInt | None = None
    epoch_examples: PositiveInt | None = None
    start_epoch: NonNegativeInt = 0
    skip_examples: NonNegativeInt = 0

    log_every: Periods = field(default_factory=lambda: list[Period](["1ep", 1000]))
    eval_every: Periods | None = "1ep"
    eval_at: list[NonNegativeInt] = field(default_factory=list)
    eval_batches: PositiveInt | None = None
    eval_examples: PositiveInt | None = None
    monitor: str | None = None
    mode: Mode | None = None
    test_on_interrupt: bool = False

    init_from: PathLike | dict[str, PathLike | dict[str, PathLike]] | None = None
    freeze: list[str] = field(default_factory=list)

    quiet: bool = False

    def __post_init__(self) -> None:
        if not self.get_end_points() and self.duration is not None:
            raise UsageError("trainer.duration is an empty list, so the run would never end.")
        parse_periods(self.log_every, "trainer.log_every")
        parse_periods(self.eval_every, "trainer.eval_every")
        if self.max_time is not None:
            parse_seconds(self.max_time, "trainer.max_time")

    def get_end_points(self) -> list[Span]:
        """Return the parsed `duration`. The first of these points to be reached ends the run."""
        return parse_periods(self.duration, "trainer.duration", zero=True)


def parse_settings(arguments: Mapping[str, Any]) -> Settings:
    try:
        return bind_arguments(Settings, arguments, "trainer")()
    except UsageError as error:
        raise UsageError(str(error).replace("trainer.seed is", "seed is")) from None  # `seed` is a top-level key


def to_sort_key(value: float, mode: Mode | None) -> float:
    """Return a metric's `value`, negated if `mode` is "max", so that a lower key is always better."""
    return -value if mode == "max" else value

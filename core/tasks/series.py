"""Post-processing and evaluators: plain Python functions of a batch's named columns, its series."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from core.common.errors import UsageError
from core.common.settings import Mode

type Series = dict[str, Any]
"""Named columns with one entry per example of a batch: "id", "input", "target", "output" and others."""


@dataclass
class Derive:
    """Adds the series `name`, which is `function` of the `sources`. It is called once per batch."""

    name: str
    function: Callable[..., Any]
    sources: str | Sequence[str] = "output"

    def __post_init__(self) -> None:
        self.sources = [self.sources] if isinstance(self.sources, str) else list(self.sources)


@dataclass
class Evaluator:
    """A metric in plain Python: `function(output, reference)` maps two series of a whole split to one number."""

    function: Callable[[Any, Any], float]
    output: str = "output"
    reference: str = "target"
    name: str = ""
    mode: Mode | None = None
    on_train: bool = False
    """Also evaluate one training batch whenever the run logs."""

    def __post_init__(self) -> None:
        self.name = self.name or get_callable_name(self.function)
        if self.name == "<lambda>":
            raise UsageError("An evaluator made from a lambda needs a name.")


def get_callable_name(function: Callable[..., Any]) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", None) or getattr(function, "name", type(function).__name__.lower()))

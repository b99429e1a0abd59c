"""Exceptions. The command line prints `UsageError` and `RunError` without a traceback."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

type Activity = Literal["train", "evaluate"]


class UsageError(ValueError):
    """The command, the config or the data is invalid. Exit code 2."""


class RunError(RuntimeError):
    """A run failed for a known reason, such as a NaN loss or a full disk. Exit code 1."""


@dataclass(frozen=True)
class Failure:
    """An error in a compiled call whose effects have been rolled back."""

    error: Exception
    activity: Activity
    microbatch_size: int
    """The number of examples that the device processed at once."""


class CompiledCallError(Exception):
    """Carries a `Failure`, its only argument, from a runner to the `on_failure` hook."""


def unknown(problem: str, given: str, choices: Iterable[str], label: str = "Choose from") -> UsageError:
    """Create the error for a name that is not among `choices`.

    Args:
        problem: The first line of the message.
        given: The invalid name. The closest choice is suggested.
        choices: The valid names, which are listed if there are at most 30.
        label: The text before that list.
    """
    choices = list(choices)
    hints = [f'Did you mean "{match}"?' for match in difflib.get_close_matches(given, choices, n=1)]
    if 0 < len(choices) <= 30:
        hints.append(f"{label}: {', '.join(choices)}.")
    return UsageError(f"{problem}\n{' '.join(hints)}".rstrip())

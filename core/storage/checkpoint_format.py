"""The checkpoint format: a directory with `state.json` and `arrays.npz`, both with checksums."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from core.common.console import say
from core.common.errors import UsageError, unknown
from core.common.settings import Mode, to_sort_key
from core.storage.atomic import remove_path, write_whole

FORMAT = 2

type Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Checkpoint:
    """A saved step."""

    path: Path
    step: int
    epoch: float
    elapsed: float
    value: float | None
    """The monitored value, if the step was evaluated and the value is finite."""
    metrics: dict[str, float]
    """The step's validation metrics, as `split/name`."""


class CorruptCheckpointError(UsageError):
    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(f"The checkpoint {path} is corrupt ({reason}).")


def describe_checkpoint(path: Path, state: Mapping[str, Any]) -> Checkpoint:
    value = state["metrics"].get(state["monitor"], math.nan)
    finite_value = value if math.isfinite(value) else None
    return Checkpoint(path, state["step"], state["epoch"], state["elapsed"], finite_value, state["metrics"])


def write_checkpoint(path: Path, state: Mapping[str, Any], arrays: Arrays) -> None:
    with write_whole(path) as temporary:
        temporary.mkdir()
        np.savez(temporary / "arrays.npz", allow_pickle=False, **arrays)
        content = {"format": FORMAT, **state, "arrays": sorted(arrays)}
        (temporary / "state.json").write_text(json.dumps(content | {"checksum": _compute_checksum(content)}, indent=1))


def read_state(path: Path) -> dict[str, Any]:
    try:
        state: dict[str, Any] = json.loads((path / "state.json").read_bytes())
        check_format(state["format"], f"The checkpoint {path}")
        if state.pop("checksum") != _compute_checksum(state):
            raise CorruptCheckpointError(path, "state.json does not match its checksum")
    except UsageError:
        raise
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
        raise CorruptCheckpointError(path, f"state.json: {error}") from None
    return state


def read_states(run_dir: Path) -> tuple[dict[Path, dict[str, Any]], dict[Path, CorruptCheckpointError]]:
    """Return the states of a run's checkpoints, oldest first, and the errors of those that cannot be read."""
    states, errors = {}, {}
    paths = [path for path in run_dir.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", path.name)]
    for path in sorted(paths, key=lambda path: int(path.name.removeprefix("step-"))):
        try:
            states[path] = read_state(path)
        except CorruptCheckpointError as error:
            errors[path] = error
    return states, errors


def read_arrays(path: Path, prefixes: tuple[str, ...] = ("",)) -> Arrays:
    """Read the arrays whose keys start with one of `prefixes`, which verifies their CRC."""
    try:
        with (path / "arrays.npz").open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            if sorted(arrays) != read_state(path)["arrays"]:
                raise CorruptCheckpointError(path, "arrays.npz does not hold the arrays that state.json lists")
            return {key: arrays[key] for key in arrays if key.startswith(prefixes)}
    except UsageError, PermissionError, MemoryError:
        raise
    except Exception as error:  # a flipped byte in a header can raise almost any exception
        raise CorruptCheckpointError(path, f"arrays.npz: {error}") from None


def select_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Return the arrays whose keys start with `prefix`, with the prefix removed."""
    return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}


def check_format(version: int, subject: str) -> None:
    if version > FORMAT:
        raise UsageError(f"{subject} has format {version}, but this hooktrain reads up to {FORMAT}. Upgrade it.")


def rank_checkpoints(checkpoints: Iterable[Checkpoint], mode: Mode) -> list[Checkpoint]:
    """Return the checkpoints that have a monitored value, best first. The earlier step wins a tie."""
    evaluated = [checkpoint for checkpoint in checkpoints if checkpoint.value is not None]
    return sorted(evaluated, key=lambda checkpoint: (to_sort_key(checkpoint.value or 0.0, mode), checkpoint.step))


def find_checkpoint(path: Path, which: str | int = "best") -> Checkpoint:
    """Select "best", "last" or a step of the run at `path`. Without validation, the best is the last."""
    path = path.expanduser()
    if (path / "state.json").exists():
        return describe_checkpoint(path, read_state(path))
    states, errors = read_states(path)
    for error in errors.values():
        say(f"{error} It is skipped.")
    if not states:
        raise UsageError(f"{path} is neither a checkpoint nor a run that has one.")
    found = [describe_checkpoint(*item) for item in states.items()]
    best = rank_checkpoints(found, states[found[-1].path]["mode"]) or found[-1:]
    choices = {"best": best[0], "last": found[-1]} | {str(checkpoint.step): checkpoint for checkpoint in found}
    if str(which) not in choices:
        raise unknown(f'{path} has no checkpoint "{which}".', str(which), choices)
    return choices[str(which)]


def quarantine_checkpoint(path: Path) -> Path:
    """Rename a corrupt checkpoint so that it is ignored but kept. Return its new path."""
    candidates = (path.with_name(f"damaged-{path.name}-{number}") for number in itertools.count(1))
    return path.rename(next(candidate for candidate in candidates if not candidate.exists()))


def delete_checkpoint(path: Path) -> None:
    """Rename the checkpoint first, so that a partly deleted one is never visible."""
    remove_path(path.rename(path.with_name(f".partial-deleted-{path.name}")))


def _compute_checksum(state: Mapping[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(state).encode())

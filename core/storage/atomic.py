"""Atomic writes: whenever the process is killed, a file is either complete or absent."""

import csv
import json
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

_FORMULA = re.compile(r"(?!-[\d.]+([eE][+-]?\d+)?\Z)\s*[=+@-]")


@contextmanager
def write_whole(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, then sync it and rename it to `path`.

    An existing file or directory at `path` is replaced. If the block raises, `path` is unchanged.
    """
    temporary, replaced = (path.with_name(f".{prefix}-{path.name}") for prefix in ("partial", "replaced"))
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_path(temporary)
    try:
        yield temporary
        for written in [*temporary.rglob("*"), temporary]:
            _sync_path(written)
        if path.is_dir():
            remove_path(replaced)
            path.rename(replaced)
        temporary.replace(path)
        _sync_path(path.parent)
        remove_path(replaced)
    finally:
        remove_path(temporary)


def tidy(directory: Path) -> None:
    """Roll back the `write_whole` calls in `directory` that a killed process did not complete."""
    for replaced in directory.glob(".replaced-*"):
        if not (path := directory / replaced.name.removeprefix(".replaced-")).exists():
            replaced.rename(path)
    for leftover in [*directory.glob(".replaced-*"), *directory.glob(".partial-*")]:
        remove_path(leftover)


def remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """Atomically write `value` as strict JSON, in which NaN and infinity become null."""
    with write_whole(path) as temporary:
        temporary.write_text(json.dumps(to_strict_json(value), indent=2) + "\n")


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """Atomically write `rows` as CSV. Text that a spreadsheet would run as a formula gets a leading `'`."""
    escaped = ([f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row] for row in rows)
    with write_whole(path) as temporary, temporary.open("w", -1, "utf-8", "backslashreplace", newline="") as file:
        csv.writer(file).writerows(escaped)


def to_strict_json(value: Any) -> Any:
    """Convert `value` to JSON's types. NaN and infinity become None, and unknown objects become text."""
    if isinstance(value, np.generic | np.ndarray):
        return to_strict_json(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): to_strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_strict_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

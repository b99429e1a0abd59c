"""Append-only logs. A resumed run truncates them to their size at the checkpoint, so no step is logged twice."""

import json
import mmap
from collections.abc import Mapping
from pathlib import Path

from core.storage.atomic import to_strict_json


def truncate_log(path: Path, size: int | None = None, *, terminator: bytes = b"") -> None:
    """Shorten a log, or create it if it is missing.

    Args:
        path: The log file.
        size: The maximum size in bytes. None keeps the current size.
        terminator: The bytes that end each record. If given, an incomplete last record is removed too.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        end = file.tell() if size is None else min(size, file.tell())
        if terminator and end:
            with mmap.mmap(file.fileno(), end, access=mmap.ACCESS_READ) as content:
                end = index + len(terminator) if (index := content.rfind(terminator)) >= 0 else 0
        if end < file.tell():
            file.truncate(end)


class JsonLog:
    """A JSON Lines file at `path`. Return `get_size()` from `save_state`, and pass it as `size` in `on_start`."""

    def __init__(self, path: Path, size: int | None) -> None:
        self._path = path
        truncate_log(path, size or 0, terminator=b"\n")

    def append(self, record: Mapping[str, object]) -> None:
        """Append `record` as strict JSON."""
        with self._path.open("a") as file:
            file.write(json.dumps(to_strict_json(record)) + "\n")

    def get_size(self) -> int:
        return self._path.stat().st_size

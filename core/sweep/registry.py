"""`sweep.json`, which maps each trial's settings to a directory. A directory is never reused for other settings."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from core.common.errors import UsageError
from core.storage.atomic import write_json
from core.storage.checkpoint_format import FORMAT, check_format
from core.storage.run_directory import check_local_path, lock_directory, read_json, read_manifest
from core.sweep.trial import Point

# The trials of a killed sweep hold its lock until they detect that their parent has died.
LOCK_TIMEOUT_SECONDS = 2


class TrialRegistry:
    """Locks the sweep's directory until `close`."""

    def __init__(self, directory: Path) -> None:
        check_local_path(directory)
        if read_manifest(directory):
            raise UsageError(f"{directory} holds a single run. Resume it without -m, or choose another run_dir.")
        self.directory, self._path = directory, directory / "sweep.json"
        self._lock = lock_directory(directory, LOCK_TIMEOUT_SECONDS)
        stored: Any = read_json(self._path) if self._path.exists() else {"format": FORMAT, "trials": {}}
        try:
            check_format(stored["format"], f"The sweep in {directory}")
            self._entries: dict[str, dict[str, Any]] = dict(stored["trials"])
        except (KeyError, TypeError) as error:
            raise UsageError(f"{self._path} is corrupt: {error}.") from None

    def assign_numbers(self, points: Sequence[Point]) -> list[int]:
        """Return each point's trial number. New points get numbers whose directories do not exist."""
        used = {entry["trial"] for entry in self._entries.values()}
        unused = (n for n in itertools.count() if n not in used and not (self.directory / str(n)).exists())
        for point in points:
            if point.digest not in self._entries:
                self._entries[point.digest] = {"trial": next(unused), "overrides": point.overrides}
        if len(self._entries) > len(used):
            write_json(self._path, {"format": FORMAT, "trials": self._entries})
        return [self._entries[point.digest]["trial"] for point in points]

    def close(self) -> None:
        self._lock.release()

"""A run's directory: its lock, and the files that describe the run."""

import json
import warnings
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import yaml

from core.common.errors import UsageError
from core.storage.atomic import tidy, to_strict_json, write_json, write_whole
from core.storage.checkpoint_format import FORMAT, check_format
from core.storage.migrations import migrate_manifest

if TYPE_CHECKING:
    import keras

ARCHITECTURE_FILE = "untrained.keras"
_RESERVED_NAMES = (ARCHITECTURE_FILE, "config.yaml", "metrics.jsonl", "summary.json", "checkpoints", "sweep.json")


def generate_run_dir() -> Path:
    return Path("outputs", datetime.now().strftime("%Y-%m-%d/%H-%M-%S-%f"))


def read_json(path: Path) -> Any:
    """Return the file's content, or None if it does not exist."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError, NotADirectoryError:
        return None
    except ValueError as error:
        raise UsageError(f"{path} is corrupt: {error}.") from None


def read_manifest(run_dir: Path) -> dict[str, Any]:
    """Read `run.json`, which the first launch wrote. The result is empty if the directory holds no run."""
    if manifest := read_json(run_dir / "run.json") or {}:
        check_format(manifest["format"], f"The run in {run_dir}")
    return manifest and migrate_manifest(manifest)


def read_config(run_dir: Path) -> dict[str, Any]:
    return dict(yaml.safe_load((run_dir / "config.yaml").read_text("utf-8")))


def read_summary(run_dir: Path) -> dict[str, Any]:
    """Read `summary.json`. The result is empty if it is missing or corrupt, since the next launch rewrites it."""
    with suppress(UsageError):
        return read_json(run_dir / "summary.json") or {}
    return {}


def check_local_path(path: Path) -> None:
    if path.parts[:1] in (("gs:",), ("s3:",)):
        raise UsageError(f"run_dir is {path}, but it must be a directory on a mounted file system.")


def lock_directory(path: Path, timeout_seconds: float = 0) -> filelock.BaseFileLock:
    """Create the directory and acquire its lock, which the kernel releases if the process dies."""
    lock = filelock.FileLock(path / ".lock", timeout=timeout_seconds)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UsageError(f"Another process is running in {path}.") from None
    except OSError as error:
        raise UsageError(f"Cannot write to run_dir {path}: {error.strerror}.") from None
    return lock


class RunDirectory:
    """Locks an existing run until `close`. Only `create_run` creates a directory, so a usage error leaves no files."""

    def __init__(self, path: Path, *, is_chief: bool = True) -> None:
        check_local_path(path)
        self.path, self.manifest = path, read_manifest(path)
        if not self.manifest and (conflicts := [name for name in _RESERVED_NAMES if (path / name).exists()]):
            raise UsageError(f"{path} is not a run directory, but it contains {conflicts[0]}. Choose another run_dir.")
        self._lock = lock_directory(path) if self.manifest and is_chief else None
        summary = read_summary(path)
        if (summary.get("status"), summary.get("step")) == ("failed", 0) and not any(path.glob("checkpoints/*")):
            self.manifest = {}  # a run that failed before its first step may be replaced

    def create_run(self, manifest: dict[str, Any]) -> None:
        if self._lock is None:
            self._lock = lock_directory(self.path)
            if read_manifest(self.path):
                raise UsageError(f"Another process has just started a run in {self.path}.")
        for stale in ("config.yaml", ARCHITECTURE_FILE):
            (self.path / stale).unlink(missing_ok=True)
        self.manifest = {"format": FORMAT, **manifest}
        write_json(self.path / "run.json", self.manifest)

    def write_config_and_model(self, config: dict[str, Any], model: keras.Model) -> None:
        """Write the config and the model's architecture, unless an earlier launch did."""
        tidy(self.path)
        if not (path := self.path / "config.yaml").exists():
            text = yaml.safe_dump(to_strict_json(config), sort_keys=False, allow_unicode=True)
            with write_whole(path) as temporary:
                temporary.write_text(text, "utf-8")
        if not (path := self.path / ARCHITECTURE_FILE).exists():
            unsupported_model = suppress(NotImplementedError, TypeError, ValueError)  # core.load then asks for model=
            with unsupported_model, warnings.catch_warnings(action="ignore"), write_whole(path) as temporary:
                model.save(temporary)

    def close(self) -> None:
        if self._lock:
            self._lock.release()

"""Finds and verifies saved datasets. A dataset is complete only if it has a manifest that matches its part files."""

import hashlib
import json
from pathlib import Path
from typing import Any, Literal

from core import UsageError

type Manifest = dict[str, Any]
type Format = Literal["parquet", "jsonl", "csv", "text", "npz"]
SUFFIXES: dict[Format, str] = {"parquet": "parquet", "jsonl": "jsonl.gz", "csv": "csv", "text": "txt", "npz": "npz"}

FORMAT_VERSION = 1
FILENAME = "_manifest.json"  # Arrow, pandas and Spark ignore a "_" file when they read a directory as one table


def describe_part(path: Path, row_count: int) -> dict[str, str | int]:
    """Return the manifest entry of the part file at `path`, which has `row_count` rows."""
    return {"file": path.name, "rows": row_count, "bytes": path.stat().st_size, "sha256": _compute_checksum(path)}


def load_verified_manifest(directory: Path) -> Manifest:
    """Return the manifest of the dataset in `directory`, after verifying the checksum of every part.

    Raises:
        UsageError: The dataset is incomplete or corrupt, or has a newer format version.
    """
    try:
        manifest: Manifest = json.loads((directory / FILENAME).read_bytes())
        version = manifest["format_version"]
        parts = manifest["parts"] if version <= FORMAT_VERSION else []
        corrupt_files = [
            part["file"] for part in parts if _compute_checksum(directory / part["file"]) != part["sha256"]
        ]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{directory} is not a complete saveback dataset: {error}") from None
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{directory} has format version {version}, but this saveback supports up to {FORMAT_VERSION}. "
            "Upgrade hooktrain-saveback."
        )
    if corrupt_files:
        raise UsageError(
            f"{directory / corrupt_files[0]} is corrupt or modified: its checksum differs from the manifest."
        )
    return manifest


def is_reusable(directory: Path, source: dict[str, Any]) -> bool:
    """Return whether `directory` contains a valid dataset whose manifest has the given `source`."""
    try:
        return load_verified_manifest(directory).get("source") == source
    except UsageError:
        return False


def find_dataset(path: Path) -> Path:
    """Return the directory of the only dataset at `path` or up to three levels below it.

    Raises:
        UsageError: There is no dataset, or there are several.
    """
    manifest_paths = [file for depth in range(4) for file in sorted(path.glob("*/" * depth + FILENAME))]
    # A hidden directory is a write that is in progress, or that a killed run left incomplete.
    directories = [file.parent for file in manifest_paths if not file.parent.resolve().name.startswith(".")]
    if not directories:
        raise UsageError(
            f"{path} contains no complete saveback dataset. Specify a directory such as RUN/saveback/test."
        )
    if len(directories) > 1:
        problem = f"{path} contains {len(directories)} datasets. Specify one:"
        raise UsageError("\n  ".join([problem, *map(str, directories[-10:])]))
    return directories[0]


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

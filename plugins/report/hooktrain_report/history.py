"""Reads a run's history from `metrics.jsonl`, and writes it as CSV."""

import json
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from core import write_csv

type Row = dict[str, Any]
"""One line of `metrics.jsonl`. Non-finite metrics are None."""

_INDEX_COLUMNS = ("step", "epoch", "examples", "elapsed", "phase", "split")


def read_rows(path: Path) -> list[Row]:
    """Return the rows of the JSON Lines file at `path`, ignoring an unterminated last line."""
    *complete_lines, _ = path.read_bytes().split(b"\n")  # a full disk may have truncated the last line
    return [json.loads(line) for line in complete_lines]


def list_metric_names(rows: Sequence[Row]) -> list[str]:
    """Return the names of the metrics in `rows`, in order of first appearance."""
    return [name for name in dict.fromkeys(name for row in rows for name in row) if name not in _INDEX_COLUMNS]


def match_names(pattern: str, names: Sequence[str]) -> list[str]:
    """Return the `names` that equal `pattern` or match it as a case-sensitive glob."""
    return [name for name in names if name == pattern or fnmatchcase(name, pattern)]


def write_history_csv(rows: Sequence[Row], path: Path) -> None:
    """Write `rows` to `path` as UTF-8 CSV, with the index columns before the metrics."""
    columns = [*(name for name in _INDEX_COLUMNS if any(name in row for row in rows)), *list_metric_names(rows)]
    write_csv(path, [columns, *([row.get(name) for name in columns] for row in rows)])

"""Formats locations, values and suggested overrides for error messages and notes."""

import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import SupportsInt

MAX_VALUE_LENGTH = 60


def format_location(path: Path, row_number: SupportsInt, column_name: str) -> str:
    """Return the file, row and column of a cell, as the prefix of a message."""
    return f'{path}, row {row_number}, column "{column_name}"'


def quote_value(value: object) -> str:
    """Return `value` on one line in double quotes, truncated to `MAX_VALUE_LENGTH` characters."""
    text = " ".join(str(value).split())
    return f'"{text if len(text) <= MAX_VALUE_LENGTH else text[: MAX_VALUE_LENGTH - 3] + "..."}"'


def format_list(values: Iterable[object], max_items: int = 6) -> str:
    """Join the first `max_items` of `values` with commas, followed by the count of the rest."""
    items = [str(value) for value in values]
    return ", ".join(items[:max_items]) + (f" and {len(items) - max_items:,} more" if len(items) > max_items else "")


def format_list_override(key: str, item: str) -> str:
    """Return the override `data.KEY=[ITEM]`, quoted for Hydra and for the shell."""
    is_identifier = item.isascii() and item.isidentifier() and item.lower() not in ("null", "true", "false")
    value = item if is_identifier else '"' + item.replace('"', '\\"') + '"'
    return shlex.quote(f"data.{key}=[{value}]")


def suggest_drop(column_name: str) -> str:
    """Return a hint to list the column in `data.drop`."""
    return f"To exclude the column, add {format_list_override('drop', column_name)}."


def suggest_categorical(column_name: str) -> str:
    """Return a hint to list the column in `data.categorical`."""
    return f"To treat the column as categorical, add {format_list_override('categorical', column_name)}."


def suggest_missing(value: str) -> str:
    """Return a hint to list `value` in `data.missing`."""
    return f"Correct it, or if it marks a missing value, add {format_list_override('missing', value)}."


def suggest_id_or_drop(column_name: str) -> str:
    """Return a hint for a column that appears to contain identifiers."""
    return f"If the column contains ids, set data.id to it. {suggest_drop(column_name)}"

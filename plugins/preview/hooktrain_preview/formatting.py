"""Formats one example's value in a series as a single line of text."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

_LEADING_FLOAT_COUNT = 4
_MIN_COLLAPSED_RUN_LENGTH = 4


def format_value(value: object, max_length: int) -> str:
    """Return `value` as text, truncated to `max_length` characters, with newlines and tabs escaped."""
    text = _format_untruncated(value)
    text = text if len(text) <= max_length else f"{text[: max_length - 1]}…"
    return text.replace("\n", "\\n").replace("\t", "\\t")


def is_number(value: object) -> bool:
    """Return whether `value` is a Python or NumPy scalar number."""
    return isinstance(value, int | float | np.number)


def _format_untruncated(value: object) -> str:
    if isinstance(value, np.ndarray):
        if value.size > 1 and value.squeeze().ndim > 1:
            shape = " × ".join(map(str, value.shape))
            is_numeric = value.dtype.kind in "iuf"
            return f"{shape}, {value.min():.3g} to {value.max():.3g}" if is_numeric else f"{shape} values"
        value = value.ravel().tolist()
    if isinstance(value, list | tuple):
        return _format_sequence(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float | np.floating):
        return f"{value:.0f}" if 1e4 <= abs(float(value)) < 1e9 else f"{value:.4g}"
    return str(value)


def _format_sequence(items: Sequence[object]) -> str:
    if len(items) > _LEADING_FLOAT_COUNT + 2 and isinstance(items[0], float | np.floating):
        return f"{' '.join(map(_format_untruncated, items[:_LEADING_FLOAT_COUNT]))} … ({len(items):,})"
    # Padding and per-time-step labels repeat, so run-length encoding leaves space for the other tokens.
    runs = [(token, len(list(group))) for token, group in groupby(map(_format_untruncated, items)) if token]
    return " ".join(
        f"{token}×{count}" if count >= _MIN_COLLAPSED_RUN_LENGTH else " ".join([token] * count) for token, count in runs
    )

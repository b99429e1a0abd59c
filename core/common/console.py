"""Terminal output, in which users' text is never interpreted as markup."""

import re

import rich
from rich.console import RenderableType
from rich.text import Text

STATUS_STYLES = {"finished": "green", "stopped": "green", "interrupted": "yellow", "failed": "red"}

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(value: object, style: str = "") -> Text:
    """Return `value` as rich text in the given `style`, with markup and control characters escaped."""
    return Text(_CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], str(value)), style)


def say(message: RenderableType) -> None:
    """Print `message` above the progress bar. Text is not wrapped, so that commands can be copied."""
    if isinstance(message, str):
        message = plain(message)
    rich.get_console().print(message, soft_wrap=isinstance(message, Text))


def figure(value: float | None) -> str:
    """Format a metric with four decimals, or in scientific notation if it is very small or large."""
    if value is None:
        return "nan"
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e4 else f"{value:.3e}"


def format_duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, remainder = divmod(round(seconds), 60)
    return f"{minutes}m{remainder:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def format_best(mode: str | None, metric: str | None, value: float | None) -> str:
    return f"{'lowest' if mode == 'min' else 'highest'} {metric} {figure(value)}"


def print_field(label: str, text: str) -> None:
    say(Text.assemble(plain(f"{label:<8} ", "bold"), plain(text)))

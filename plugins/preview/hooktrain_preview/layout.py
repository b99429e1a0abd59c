"""Renders examples in a layout that depends on their values and on the terminal width."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from rich import box
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from core import plain
from hooktrain_preview.formatting import format_value, is_number
from hooktrain_preview.thumbnail import Thumbnail, is_image

_COLUMN_PADDING = 2
_THUMBNAIL_SIZE = 12
_MIN_WRAP_WIDTH = 30
"""The minimum width of a column whose text wraps."""


class ExampleTable:
    """A Rich renderable that shows examples and marks incorrect predictions.

    Args:
        title: The heading.
        columns: The values of each series, one per example, by series name.
        max_length: The maximum number of characters per value.
    """

    def __init__(self, title: str, columns: Mapping[str, Sequence[Any]], max_length: int) -> None:
        self._title = title
        self._columns = columns
        self._example_count = len(next(iter(columns.values())))
        self._texts = {
            name: [plain(format_value(value, max_length)) for value in values] for name, values in columns.items()
        }
        self._mark_incorrect_predictions()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        widths = {name: max(text.cell_len for text in [plain(name), *texts]) for name, texts in self._texts.items()}
        *other_widths, largest_width = sorted(widths.values())
        remaining_width = options.max_width - sum(width + _COLUMN_PADDING + 1 for width in other_widths)
        yield plain(self._title, "bold")
        if any(is_image(values[0]) for values in self._columns.values()):
            yield from self._render_image_grid(options.max_width)
        elif remaining_width >= min(largest_width, _MIN_WRAP_WIDTH):
            yield self._render_rows(wrapped_column=max(widths, key=widths.__getitem__))
        else:
            yield self._render_stacked()
        yield ""

    def _render_rows(self, wrapped_column: str) -> Table:
        """Render one row per example."""
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for name, values in self._columns.items():
            is_right_aligned = name != "prediction" and all(map(is_number, values))
            table.add_column(
                plain(name),
                justify="right" if is_right_aligned else "left",
                no_wrap=name != wrapped_column,
                overflow="fold",
            )
        for row in zip(*self._texts.values(), strict=True):
            table.add_row(*row)
        return table

    def _render_stacked(self) -> Table:
        """Render one row per series of each example, so that long sequences align vertically."""
        table = _create_labeled_grid()
        table.add_column(overflow="fold")
        for index in range(self._example_count):
            if index:
                table.add_row()
            for name, texts in self._texts.items():
                table.add_row(plain(name), texts[index])
        return table

    def _render_image_grid(self, max_width: int) -> Iterator[RenderableType]:
        """Render one column per example, because a thumbnail spans several lines."""
        label_width = max(plain(name).cell_len for name in self._columns)
        examples_per_row = max(1, (max_width - label_width) // (_THUMBNAIL_SIZE + _COLUMN_PADDING))
        for start in range(0, self._example_count, examples_per_row):
            indices = range(self._example_count)[start : start + examples_per_row]
            table = _create_labeled_grid()
            for _ in indices:
                table.add_column(width=_THUMBNAIL_SIZE, overflow="fold")
            for name, values in self._columns.items():
                cells = [
                    Thumbnail(values[index], _THUMBNAIL_SIZE) if is_image(values[index]) else self._texts[name][index]
                    for index in indices
                ]
                table.add_row(plain(name), *cells)
            if start:
                yield ""
            yield table

    def _mark_incorrect_predictions(self) -> None:
        labels = self._columns.get("label", self._columns.get("target", ()))
        for text, prediction, label in zip(
            self._texts.get("prediction", ()), self._columns.get("prediction", ()), labels, strict=False
        ):
            is_comparable = np.isscalar(prediction) and np.isscalar(label) and is_number(prediction) == is_number(label)
            if is_comparable and prediction != label and not isinstance(prediction, float | np.floating):
                text.append(Text(" ✗")).stylize("red")


def _create_labeled_grid() -> Table:
    """Return a grid whose first column is for series names."""
    table = Table.grid(padding=(0, _COLUMN_PADDING, 0, 0))
    table.add_column(style="dim", no_wrap=True)
    return table

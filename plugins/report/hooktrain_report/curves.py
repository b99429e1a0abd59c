"""Plots the learning curves, with one subplot per metric and one line per split."""

import io
import math
import warnings
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from core import Run, figure, plain
from hooktrain_report.history import Row, list_metric_names, match_names

# Keeps matplotlib from parsing dollar signs in user-supplied names as math.
_LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_SUBPLOT_SIZE_INCHES = 4.0, 2.9
_LOG_SCALE_MIN_RATIO = 100
_MAX_POINTS_WITH_MARKERS = 30


def plot_curves(rows: Sequence[Row], patterns: Sequence[str] | None, run: Run) -> bytes | None:
    """Plot the learning curves.

    Args:
        rows: The run's history.
        patterns: Names or glob patterns of the metrics to plot, or None for the default selection.
        run: The run, which provides the splits, the monitored metric and the best step.

    Returns:
        PNG data, or None if `rows` has none of the selected metrics.
    """
    metric_names = _select_metrics(rows, patterns, (run.monitor or "").partition("/")[2])
    if not metric_names:
        return None
    column_count = 2 if len(metric_names) == 4 else min(3, len(metric_names))
    row_count = math.ceil(len(metric_names) / column_count)
    width, height = _SUBPLOT_SIZE_INCHES
    plot = Figure((max(1.6, column_count) * width, row_count * height + 0.4), dpi=150)
    plot.set_layout_engine("constrained", w_pad=0.12, h_pad=0.08)
    legend_entries: dict[str, Artist] = {}
    for index, metric in enumerate(metric_names):
        axes = plot.add_subplot(row_count, column_count, index + 1, sharex=plot.axes[0] if index else None)
        legend_entries |= _plot_metric(axes, rows, metric, run)
        _mark_phases(axes, rows)
        _style_axes(axes, metric, is_bottom=index + column_count >= len(metric_names))
    if run.best:
        lines = [axes.axvline(run.best.step, color="0.3", linestyle="--", linewidth=0.9) for axes in plot.axes]
        legend_entries[f"best: {run.monitor} {figure(run.best.value)} at step {run.best.step:,}"] = lines[0]
    labels = [plain(label).plain for label in legend_entries]
    legend = plot.legend(
        legend_entries.values(), labels, loc="outside upper center", ncols=2 * column_count + 2, frameon=False
    )
    for text in legend.get_texts():
        text.set(**_LITERAL_TEXT)
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # every update would repeat this warning
        plot.savefig(buffer, format="png")
    return buffer.getvalue()


def _select_metrics(rows: Sequence[Row], patterns: Sequence[str] | None, monitored_metric: str) -> list[str]:
    names = list_metric_names(rows)
    if patterns is not None:
        return list(dict.fromkeys(name for pattern in patterns for name in match_names(pattern, names)))
    learning_rates = {row["learning_rate"] for row in rows if "learning_rate" in row}
    selected = [name for name in names if name != "learning_rate" and ("/" not in name or name == monitored_metric)]
    return [*selected, "learning_rate"] if len(learning_rates) > 1 else selected


def _plot_metric(axes: Axes, rows: Sequence[Row], metric: str, run: Run) -> dict[str, Artist]:
    """Plot `metric` for every split, and return the legend handle of each split."""
    lines: dict[str, Artist] = {}
    for split_index, split in enumerate(["train", *run.data.val, *run.data.test]):
        split_rows = [row for row in rows if row["split"] == split and metric in row]
        style: dict[str, Any] = {"marker": "o" if len(split_rows) <= _MAX_POINTS_WITH_MARKERS else "", "markersize": 3}
        if split in run.data.test:
            style = {"marker": "D", "markersize": 6, "markeredgecolor": "white", "linestyle": "", "zorder": 3}
        # A metric's definition can differ between phases, so each phase is a separate line.
        for _, phase_rows in groupby(split_rows, lambda row: row.get("phase")):
            steps, values = np.array([(row["step"], row[metric]) for row in phase_rows], float).T
            (lines[split],) = axes.plot(steps, values, color=f"C{split_index}", linewidth=1.4, **style)
    finite_values = [row[metric] for row in rows if row.get(metric) is not None]
    is_minimized = run.modes.get(metric) == "min"
    if finite_values and is_minimized and 0 < _LOG_SCALE_MIN_RATIO * min(finite_values) < max(finite_values):
        axes.set_yscale("log")
    return lines


def _mark_phases(axes: Axes, rows: Sequence[Row]) -> None:
    start_step = 0
    placement: dict[str, Any] = {"xycoords": ("data", "axes fraction"), "textcoords": "offset points", "va": "top"}
    training_rows = (row for row in rows if row["split"] == "train" and row.get("phase") is not None)
    for phase, phase_rows in groupby(training_rows, lambda row: row["phase"]):
        if start_step:
            axes.axvline(start_step, color="0.55", linewidth=0.9)
        label = plain(phase).plain
        axes.annotate(label, (start_step, 1), (3, -2), rotation=90, color="0.4", size=8, **placement, **_LITERAL_TEXT)
        start_step = max(row["step"] for row in phase_rows)


def _style_axes(axes: Axes, title: str, is_bottom: bool) -> None:
    axes.set_title(plain(title).plain, loc="left", size=11, weight="bold", **_LITERAL_TEXT)
    axes.set_xlabel("step" if is_bottom else "", color="0.35")
    axes.update_datalim([(0, 1)], updatey=False)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.tick_params(which="both", length=0, labelsize=9, labelcolor="0.35")
    axes.grid(color="0.92")
    axes.spines[:].set_visible(False)

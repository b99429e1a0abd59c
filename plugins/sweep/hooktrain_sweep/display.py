"""One live display of all running trials."""

import math
import mmap
import struct
from collections import Counter
from collections.abc import Mapping, Sequence

import rich
from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

import core
from core.sweep import Slot, Trial

_PROGRESS_RECORD = struct.Struct("3d")


class ProgressReporter:
    """A plugin that writes a trial's progress to memory that it shares with the sweep's process."""

    name = "progress_reporter"
    every = "500ms"

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _PROGRESS_RECORD.size)
        self._trial: Trial | None = None

    @core.hookimpl
    def on_step(self, run: core.Run) -> None:
        best = math.nan if run.best is None or run.best.value is None else run.best.value
        _PROGRESS_RECORD.pack_into(self._memory, 0, run.progress, run.epoch, best)

    def render_row(self, trial: Trial) -> tuple[Text, ProgressBar, Text, Text]:
        if trial is not self._trial:  # the shared memory still holds the slot's previous trial
            self._trial = trial
            _PROGRESS_RECORD.pack_into(self._memory, 0, 0, math.nan, math.nan)
        progress, epoch, best = _PROGRESS_RECORD.unpack(self._memory)
        status = "starting" if math.isnan(epoch) else f"epoch {epoch:.2f}"
        status += "" if math.isnan(best) else f"  best {core.figure(best)}"
        settings = core.plain(trial.format_settings())
        settings.no_wrap, settings.overflow = True, "ellipsis"
        return Text(f"Trial {trial.number}", "bold"), ProgressBar(1, progress), Text(status), settings


class Display:
    """Displays nothing if the output is not a terminal."""

    def __init__(self, trial_count: int) -> None:
        self._trial_count = trial_count
        # Without a thread to refresh it, which could hold a lock at the moment of a fork.
        self._live = Live(auto_refresh=False, transient=True) if rich.get_console().is_interactive else None

    def create_plugins(self) -> dict[str, object]:
        """Return the plugins for one slot."""
        return {ProgressReporter.name: ProgressReporter()} if self._live else {}

    def show(self, running: Mapping[Slot, Trial], trials: Sequence[Trial]) -> None:
        if self._live is None:
            return
        rows = Table.grid(padding=(0, 2), expand=True)
        for width in (9, 12, 25):
            rows.add_column(width=width, no_wrap=True)
        rows.add_column(ratio=1)
        for slot, trial in running.items():
            reporter = slot.plugins[ProgressReporter.name]
            assert isinstance(reporter, ProgressReporter)
            rows.add_row(*reporter.render_row(trial))
        counts = Counter(trial.outcome.status for trial in trials if trial not in running.values())
        counts["waiting"] = self._trial_count - len(running) - (counts.total() - counts["waiting"])
        totals = [f"{len(running)} running", *(f"{count} {status}" for status, count in counts.items() if count > 0)]
        self._live.start()
        self._live.update(Group(rows, Text(", ".join(totals), "dim")), refresh=True)

    def close(self) -> None:
        if self._live:
            self._live.stop()

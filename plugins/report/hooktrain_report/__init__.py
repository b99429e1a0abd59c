"""Learning curves as a plot, an HTML report and a CSV file."""

from dataclasses import dataclass
from typing import ClassVar

from core import Evaluation, Period, Run, hookimpl, parse_seconds, write_whole
from hooktrain_report.history import list_metric_names, match_names, read_rows, write_history_csv
from hooktrain_report.per_class import EvaluationArrays

# Upper bound on the fraction of the run's time spent on updates, which get slower as the history grows.
_MAX_TIME_FRACTION = 0.03


@dataclass
class Report:
    """Update a plot of the learning curves and a CSV file during training, and write an HTML report at the end.

    Args:
        curves: Names or glob patterns of the metrics to plot. Defaults to all except per-class metrics.
        refresh: Minimum wall time between updates.

    Raises:
        UsageError: `refresh` is not wall time.
    """

    name: ClassVar[str] = "report"
    every: ClassVar[Period] = "1s"
    """Polling period, so that an update skipped at one evaluation does not wait for the next evaluation."""

    curves: list[str] | None = None
    refresh: Period = "10s"

    def __post_init__(self) -> None:
        self._refresh_seconds = parse_seconds(self.refresh, "plugins.report.refresh", zero=True)

    @hookimpl
    def on_start(self, run: Run) -> None:
        """Replace the files of an earlier launch."""
        self._output_directory, self._history_path = run.dir / self.name, run.dir / "metrics.jsonl"
        self._arrays_by_split: dict[str, EvaluationArrays] = {}
        self._plotted_history_size = 0
        self._next_update_time = run.elapsed + self._refresh_seconds
        if run.is_chief and self._output_directory.exists():
            # These files may show steps after the restored checkpoint, or a final status that no longer applies.
            for stale_name in ("index.html", "curves.png"):
                (self._output_directory / stale_name).unlink(missing_ok=True)
            self._update_files(run)

    @hookimpl
    def on_step(self, run: Run) -> None:
        """Update the plot and the CSV file if an update is due and the history has changed."""
        is_due = run.is_chief and run.elapsed >= self._next_update_time
        if is_due and self._history_path.stat().st_size != self._plotted_history_size:
            self._update_files(run)

    @hookimpl
    def on_evaluate(self, run: Run, result: Evaluation) -> None:
        """Store the arrays of a final evaluation. Otherwise, check for an update after the last validation split."""
        if result.final:
            self.on_outputs_end(result)
        elif result.split == list(run.data.val)[-1]:
            self.on_step(run)

    @hookimpl
    def wants_outputs(self, run: Run, result: Evaluation) -> int:
        """Request the optional final pass over each validation split, for the best step's confusion matrices."""
        has_confusion_matrix = any(name.endswith("macro_f1") for name in run.modes)
        return int(has_confusion_matrix and result.final and result.kind == "val" and run.is_training)

    @hookimpl
    def on_outputs_end(self, result: Evaluation) -> None:
        """Store the evaluation's arrays, which include its confusion matrices."""
        self._arrays_by_split[result.split] = result.arrays

    @hookimpl
    def on_finish(self, run: Run) -> None:
        """Write the HTML report, and warn about `curves` patterns that match no metric."""
        from hooktrain_report.page import render_page

        if not run.is_chief:
            return
        html = render_page(run, self._update_files(run), self._arrays_by_split)
        with write_whole(self._output_directory / "index.html") as temporary_path:
            temporary_path.write_text(html, "utf-8", "backslashreplace")
        if self.curves and run.status != "failed":
            metric_names = list_metric_names(read_rows(self._history_path))
            for pattern in self.curves:
                if metric_names and not match_names(pattern, metric_names):
                    run.say(f'plugins.report.curves contains "{pattern}", which matches no metric.')

    def _update_files(self, run: Run) -> bytes | None:
        """Write the CSV file and the plot. Return the plot's PNG data, or None if there is no plot."""
        from hooktrain_report.curves import plot_curves  # deferred: config validation must not import matplotlib

        start_time = run.elapsed
        self._plotted_history_size, rows = self._history_path.stat().st_size, read_rows(self._history_path)
        write_history_csv(rows, self._output_directory / "metrics.csv")
        png = plot_curves(rows, self.curves, run) if run.is_training else None
        if png:
            with write_whole(self._output_directory / "curves.png") as temporary_path:
                temporary_path.write_bytes(png)
        interval = max(self._refresh_seconds, (run.elapsed - start_time) / _MAX_TIME_FRACTION)
        self._next_update_time = run.elapsed + interval
        return png

"""Shows a progress bar, or plain lines if the output is not a terminal."""

import math
from collections.abc import Mapping

import keras
import rich
from rich import box
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from core.common.console import figure, format_duration, plain, print_field
from core.execution.devices import get_device_type
from core.hooks.events import Evaluation
from core.hooks.specs import hookimpl
from core.storage.layer_paths import named_weights
from core.training.run import Run

_MAX_TABLE_ROWS = 40


class Progress:
    def __init__(self) -> None:
        # The bar is redrawn at this period. Without a period, a line is printed whenever the run logs.
        self.every = "500ms" if rich.get_console().is_interactive else None
        self._bar: Live | None = None
        self._has_warned = False
        self._phase: str | None = None

    @hookimpl
    def on_start(self, run: Run) -> None:
        self._start = run.elapsed, run.progress
        if not (run.is_training and run.is_chief):
            return
        run.say(_render_variables(run.model))
        sizes = [f"{len(split):,} {name}" for name, split in run.data.splits.items() if hasattr(split, "__len__")]
        print_field("Data", f"{', '.join(sizes) or 'streamed'}; batches of {run.batch_size}")
        threads, replicas = run.provenance["threads"], run.provenance["replicas"]
        replica_text = f", {replicas} replicas" * (replicas > 1)
        print_field("Plan", f"{run.plan} on {get_device_type()}, {threads} thread{'s' * (threads > 1)}{replica_text}")
        print_field("Command", run.command)
        if run.step:
            run.say(f"Resuming from step {run.step:,}.")
        if self.every:
            self._bar = Live(auto_refresh=False, transient=True)
            self._bar.start()

    @hookimpl
    def on_step(self, run: Run) -> None:
        self._show_phase(run)
        if self._bar:
            self._bar.update(self._render_bar(run), refresh=True)
        else:
            run.say(_format_metrics(run, "train", run.train_metrics))

    @hookimpl
    def on_evaluate(self, run: Run, result: Evaluation) -> None:
        if result.final:
            return  # the final summary reports these
        self._show_phase(run)
        if self._bar:
            self._bar.update(self._render_bar(run))
        run.say(_format_metrics(run, result.split, result.metrics).append("  best" if result.is_best else "", "green"))
        eval_seconds, train_seconds = run.seconds["evaluate"], run.seconds["train"]
        if not self._has_warned and min(eval_seconds, train_seconds) > 2 and 2 * eval_seconds > train_seconds:
            self._has_warned = True
            fraction = eval_seconds / (eval_seconds + train_seconds)
            run.say(f"Evaluation has taken {fraction:.0%} of the time. Consider a longer trainer.eval_every.")

    @hookimpl
    def on_interrupt(self, run: Run) -> None:
        if self._bar:
            self._bar.update(Text(f"Saving step {run.step:,}. Ctrl-C again quits immediately."), refresh=True)

    @hookimpl
    def on_finish(self) -> None:
        if self._bar:
            self._bar.stop()

    def _show_phase(self, run: Run) -> None:
        if run.phase != self._phase and run.is_chief:
            self._phase = run.phase
            count = sum(math.prod(weight.shape) for weight in run.model.trainable_weights)
            print_field("Phase", f"{run.phase}: {count:,} trainable weights")

    def _render_bar(self, run: Run) -> Table:
        start_time, start_progress = self._start
        progress_made = run.progress - start_progress
        speed = run.steps_per_second * run.batch_size
        parts = [f"{run.phase or ''} epoch {run.epoch:.2f}".lstrip()]
        parts.append(f"{speed / 1000:.0f}k ex/s" if speed >= 10_000 else f"{speed:.0f} ex/s")
        if progress_made > 0:
            parts.append(f"{format_duration((run.elapsed - start_time) * (1 - run.progress) / progress_made)} left")
        if (loss := run.metrics.get("train/loss")) is not None:
            parts.append(f"loss {figure(loss)}")
        if run.best and run.best.value is not None:
            parts.append(f"best {figure(run.best.value)}")
        row = Table.grid(padding=(0, 1), expand=True)
        row.add_column(ratio=1)
        row.add_column(no_wrap=True)
        row.width = rich.get_console().width - 3  # the terminal's "^C" would otherwise wrap the line
        row.add_row(ProgressBar(1, run.progress), plain("  ".join(parts)))
        return row


def _format_metrics(run: Run, split: str, metrics: Mapping[str, float]) -> Text:
    """Per-class metrics, whose names contain a slash, are only written to the files."""
    printed = {"lr" if name == "learning_rate" else name: x for name, x in metrics.items() if "/" not in name}
    values = "  ".join(f"{name} {figure(value)}" for name, value in printed.items())
    return Text.assemble((f"step {run.step:>7,}  epoch {run.epoch:>5.2f}  ", "dim"), plain(f"{split:<5}  {values}"))


def _render_variables(model: keras.Model) -> Table:
    weights = named_weights(model)
    counts = {name: math.prod(weight.shape) for name, weight in weights.items()}
    trainable_ids = {id(weight) for weight in model.trainable_weights}
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("Variable", overflow="fold")
    table.add_column("Shape")
    table.add_column("Count", justify="right")
    table.add_column(style="cyan")
    for i, (name, weight) in enumerate(weights.items()):
        if min(i, len(weights) - 1 - i) < _MAX_TABLE_ROWS // 2:
            shape = " × ".join(map(str, weight.shape))
            note = "" if id(weight) in trainable_ids else "statistic" if "moving_" in weight.name else "frozen"
            table.add_row(plain(name), shape, f"{counts[name]:,}", note)
        elif i == _MAX_TABLE_ROWS // 2:
            table.add_row(f"… {len(weights) - _MAX_TABLE_ROWS} more", style="dim")
    trainable = sum(counts[name] for name, weight in weights.items() if id(weight) in trainable_ids)
    table.add_row("Trainable", "", f"{trainable:,}", Text(f"of {sum(counts.values()):,}", "default"), style="bold")
    return table

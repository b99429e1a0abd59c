"""Prints the final summary. It is the last plugin, so that it can list the files that the others wrote."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from core.common.console import STATUS_STYLES, figure, format_best, format_duration, plain, print_field, say
from core.execution.devices import get_peak_memory
from core.hooks.events import Evaluation
from core.hooks.specs import hookimpl
from core.training.run import Run


class Summary:
    @hookimpl
    def on_start(self) -> None:
        self._examples, self._seconds = 0, 0.0

    @hookimpl
    def on_evaluate(self, result: Evaluation) -> None:
        self._examples += result.examples
        self._seconds += result.seconds

    @hookimpl(trylast=True)
    def on_finish(self, run: Run) -> None:
        if not run.is_chief:
            return
        work = {"training": (run.seconds["train"], run.examples), "evaluating": (self._seconds, self._examples)}
        speeds = ", ".join(
            f"{seconds / count * 1e6:,.1f} µs {name}" for name, (seconds, count) in work.items() if count
        )
        print_summary(run.summary(), run.dir, Example=speeds, Memory=f"{get_peak_memory() / 2**20:,.0f} MiB peak")
        if run.status == "interrupted" and run.is_training:
            print_field("Resume", run.command)


def print_summary(summary: Mapping[str, Any], run_dir: Path, **extra_fields: str) -> None:
    status, best = summary["status"], summary["best"]
    headline = status.capitalize() + (f" by {summary['stopped_by']}" if status == "stopped" else "")
    headline += f" at step {summary['step']:,}, after {format_duration(summary['elapsed'])}."
    say(plain(headline, f"bold {STATUS_STYLES[status]}"))
    if best:
        position = f"at step {best['step']:,} (epoch {best['epoch']:.2f})"
        print_field("Best", f"{format_best(best['mode'], best['metric'], best['value'])} {position}")
    for phase, phase_best in summary.get("phases", {}).items():
        print_field("", f"in {phase}: {figure(phase_best['value'])} at step {phase_best['step']:,}")
    fields: dict[str, str] = {}
    for key, value in summary["metrics"].items():
        split, _, name = key.partition("/")
        if "/" not in name and split != "train":
            fields[split] = f"{fields.get(split, '')}  {name} {figure(value)}".lstrip()
    fields["Time"] = ", ".join(f"{name} {format_duration(seconds)}" for name, seconds in summary["seconds"].items())
    for label, text in (fields | extra_fields).items():
        if text:
            print_field(label, text)
    names = [path.name + "/" * path.is_dir() for path in sorted(run_dir.glob("[!.]*"))]
    print_field("Files", f"{run_dir}/")
    print_field("", " ".join(name for name in names if name.endswith(("/", ".jsonl", ".yaml", "summary.json"))))

"""A trial: its settings, its directory, and the outcome that the directory records."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rich.text import Text

from core.cli.hydra_errors import quote_value
from core.common.console import STATUS_STYLES, plain
from core.common.settings import Mode
from core.storage.atomic import write_whole
from core.storage.run_directory import read_config, read_manifest, read_summary


@dataclass(frozen=True)
class Point:
    """One combination of settings, which has no directory yet."""

    swept_values: dict[str, str]
    overrides: list[str]
    digest: str
    """Equal for all points that give the same run."""
    config: dict[str, Any] = field(default_factory=dict)
    """The resolved config. Empty for a point that has not been checked."""

    @property
    def threads(self) -> int | None:
        return self.config.get("trainer", {}).get("threads")  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Outcome:
    status: Literal["waiting", "finished", "stopped", "pruned", "interrupted", "failed"] = "waiting"
    """A trial is "pruned" if it was stopped by a plugin that the sweep added, rather than by one of its config."""
    value: float | None = None
    """The best value of the monitored validation metric."""
    metric: str | None = None
    mode: Mode | None = None
    step: int | None = None
    """The best step, or without one, the last."""
    seconds: float | None = None
    error: str = ""

    @property
    def is_done(self) -> bool:
        return self.status in ("finished", "stopped", "pruned")

    def format_status(self) -> Text:
        return plain(self.status, STATUS_STYLES.get(self.status, "dim"))


@dataclass(eq=False)
class Trial:
    number: int
    point: Point
    dir: Path
    plugins: dict[str, object] = field(default_factory=dict)
    """Added to the run after the plugins of its config."""
    outcome: Outcome = Outcome()

    @property
    def log_path(self) -> Path:
        """Receives the trial's output, unless the trial has the terminal."""
        return self.dir / "output.log"

    def get_overrides(self, thread_count: int | None = None) -> list[str]:
        """Return the overrides of the same run alone. The config or an earlier launch overrides `thread_count`."""
        thread_count = read_manifest(self.dir).get("threads", thread_count)
        threads = [f"trainer.threads={thread_count}"] if thread_count and not self.point.threads else []
        return [*self.point.overrides, *threads, f"run_dir={quote_value(str(self.dir))}"]

    def reset_outcome(self) -> None:
        self.dir.mkdir(exist_ok=True)
        (self.dir / "error.txt").unlink(missing_ok=True)
        self.outcome = Outcome()

    def record_failure(self, report: str) -> None:
        """`report` is a one-line summary, followed by the details."""
        with write_whole(self.dir / "error.txt") as temporary:
            temporary.write_text(report.rstrip() + "\n", "utf-8", "replace")

    def read_outcome(self) -> Outcome:
        """Update `outcome` from the directory. A trial that is still running reads as interrupted."""
        summary = read_summary(self.dir)
        status, best, error = summary.get("status", "waiting"), summary.get("best") or {}, ""
        if status in ("finished", "stopped"):
            if not best and (monitor := read_manifest(self.dir).get("identity", {}).get("trainer.monitor")):
                status, error = "failed", f"{monitor} was NaN or infinite at every evaluation."
            elif status == "stopped" and summary["stopped_by"] not in read_config(self.dir)["plugins"]:
                status = "pruned"
        elif (self.dir / "error.txt").exists():
            status, error = "failed", (self.dir / "error.txt").read_text("utf-8").rstrip()
        elif summary:
            status = "interrupted"
        best = {} if error else best  # a failed trial is not ranked by its earlier values
        step, seconds = best.get("step", summary.get("step")), summary.get("elapsed")
        self.outcome = Outcome(status, best.get("value"), best.get("metric"), best.get("mode"), step, seconds, error)
        return self.outcome

    def format_settings(self) -> str:
        return " ".join(f"{key}={shorten_number(value)}" for key, value in self.point.swept_values.items())


def shorten_number(value: str) -> str:
    """Round a sampled number to five digits. Other values are returned unchanged."""
    with suppress(ValueError):
        return f"{float(value):.5g}" if "." in value and len(value) > 12 else value
    return value

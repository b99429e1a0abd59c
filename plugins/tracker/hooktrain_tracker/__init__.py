"""Measures the training time to each goal, and posts metrics to a dashboard."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, ClassVar

from core import Evaluation, JsonLog, Period, Run, UsageError, hookimpl, parse_seconds, unknown, write_json
from hooktrain_tracker.dashboard import DashboardClient, DeliveryReport, parse_url
from hooktrain_tracker.goals import Goal


@dataclass
class Tracker:
    """Timestamp each metric, measure the training time to each goal, and optionally post both to a dashboard.

    Args:
        goals: Conditions on training or validation metrics, such as "val/accuracy >= 0.9".
        stop: Whether to stop the run once every goal has been reached.
        url: The dashboard's URL. With None, nothing is sent.
        run_id: The run's id on the dashboard. Defaults to the run directory's name.
        timeout: Wall time allowed for one request, and for draining the queue when the run ends.
        retries: Number of retries after a connection error, a timeout, or status 429 or 5xx.
        queue_size: Maximum number of queued metrics. Further metrics are dropped.

    Raises:
        UsageError: A setting is malformed or out of range, or `stop` is set without `goals`.
    """

    name: ClassVar[str] = "tracker"

    goals: list[str] = field(default_factory=list)
    stop: bool = False
    url: str | None = None
    run_id: str | None = None
    timeout: Period = "5s"
    retries: int = 2
    queue_size: int = 10_000

    def __post_init__(self) -> None:
        self._goals = [Goal.parse(text) for text in self.goals]
        self._url = None if self.url is None else parse_url(self.url)
        self._timeout_seconds = parse_seconds(self.timeout, "plugins.tracker.timeout")
        if self.stop and not self.goals:
            raise UsageError("plugins.tracker.stop is true, but plugins.tracker.goals is empty. Add a goal.")
        for key, minimum in (("retries", 0), ("queue_size", 1)):
            if getattr(self, key) < minimum:
                raise UsageError(f"plugins.tracker.{key} must be at least {minimum}, got {getattr(self, key)}.")

    @hookimpl
    def on_start(self, run: Run, state: dict[str, Any] | None) -> None:
        """Restore the reached goals, truncate the history to the checkpoint, and start the dashboard client.

        Raises:
            UsageError: A goal's metric is not reported during training.
        """
        reported_metrics = [f"{split}/{name}" for split in ["train", *run.data.val] for name in run.modes]
        for goal in self._goals if run.is_training else ():
            if goal.metric not in reported_metrics:
                problem = f'plugins.tracker.goals contains "{goal}", whose metric is not reported during training.'
                raise unknown(problem, goal.metric, reported_metrics, "Reported")
        self._reached_goals: dict[str, dict[str, Any]] = state["reached"] if state else {}
        if run.is_chief:
            self._history = JsonLog(run.dir / self.name / "history.jsonl", state["size"] if state else 0)
            self._write_summary(run)
        self._run_id = self.run_id or run.dir.resolve().name
        self._client = self._url and DashboardClient(self._url, self._timeout_seconds, self.retries, self.queue_size)

    @hookimpl
    def on_step(self, run: Run) -> None:
        """Record the training metrics, and check the goals."""
        self._record_metrics(run, "train", run.step, run.train_metrics)

    @hookimpl
    def on_evaluate(self, run: Run, result: Evaluation) -> None:
        """Record the evaluation's metrics, check the goals, and post this worker's timings."""
        self._record_metrics(run, result.split, result.step, result.metrics)
        self._post_timings(run)

    @hookimpl
    def save_state(self, run: Run) -> dict[str, Any]:
        """Return the reached goals, and the history file's size in bytes."""
        return {"reached": self._reached_goals, "size": self._history.get_size() if run.is_chief else 0}

    @hookimpl
    def on_finish(self, run: Run) -> None:
        """Drain the queue, report unsent metrics and unreached goals, and write the summary."""
        self._post_timings(run)
        delivery = self._client.close() if self._client else None
        if delivery and delivery["unsent"]:
            run.say(
                f"Sent {delivery['sent']:,} metrics to the dashboard, "
                f"and failed to send {delivery['unsent']:,}: {delivery['error']}."
            )
        if run.is_training and run.status in ("finished", "stopped"):
            for goal in self._get_pending_goals():
                run.say(f"Goal {goal} was not reached.")
        self._write_summary(run, delivery)

    def _record_metrics(self, run: Run, split: str, step: int, metrics: Mapping[str, float]) -> None:
        qualified_metrics = {f"{split}/{name}": value for name, value in metrics.items()}
        position = {
            "time": _get_timestamp(),
            "elapsed": run.elapsed,
            "seconds": run.seconds,
            "step": step,
            **_get_phase_field(run),
        }
        if run.is_chief:
            self._history.append(position | {"split": split, "metrics": metrics})
            self._post_metrics(run, step, qualified_metrics)  # already aggregated over all workers
        if not run.is_training:
            return
        for goal in self._get_pending_goals():
            if goal.is_met(qualified_metrics):
                value, train_seconds = qualified_metrics[goal.metric], run.seconds["train"]
                record = position | {"epoch": run.epoch, "examples": run.examples, "value": value}
                self._reached_goals[str(goal)] = record
                run.say(f"Goal {goal} reached at step {step:,}, after {train_seconds:,.2f}s of training.")
                if run.is_chief:
                    self._post_metrics(run, step, {f"goal/{goal}": train_seconds})
                self._write_summary(run)
        if self.stop and not self._get_pending_goals() and split not in run.data.test:
            run.request_stop()

    def _get_pending_goals(self) -> list[Goal]:
        return [goal for goal in dict.fromkeys(self._goals) if str(goal) not in self._reached_goals]

    def _post_timings(self, run: Run) -> None:
        timings = {f"seconds/{activity}": seconds for activity, seconds in run.seconds.items()}
        self._post_metrics(run, run.step, timings, cumulative=True)

    def _post_metrics(self, run: Run, step: int, metrics: Mapping[str, float], *, cumulative: bool = False) -> None:
        if self._client:
            common_fields = {
                "run_id": self._run_id,
                "cumulative": cumulative,
                "date": _get_timestamp(),
                "metadata": json.dumps({"step": step, "rank": run.rank, **_get_phase_field(run)}),
            }
            for name, value in metrics.items():
                self._client.enqueue_form(common_fields | {"name": f"{name} @ {run.rank}", "value": value})

    def _write_summary(self, run: Run, delivery: DeliveryReport | None = None) -> None:
        if run.is_chief:
            summary = {
                "goals": {str(goal): self._reached_goals.get(str(goal)) for goal in self._goals},
                "best": run.summary()["best"],
                "elapsed": run.elapsed,
                "seconds": run.seconds,
                "posts": delivery,
            }
            write_json(run.dir / self.name / "summary.json", summary)


def _get_timestamp() -> str:
    return datetime.now(UTC).isoformat()


def _get_phase_field(run: Run) -> dict[str, str]:
    return {} if run.phase is None else {"phase": run.phase}

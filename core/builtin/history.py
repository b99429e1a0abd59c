"""Writes `metrics.jsonl`: one line each time the run logs, and one per evaluation."""

from collections.abc import Mapping

from core.hooks.events import Evaluation
from core.hooks.specs import hookimpl
from core.storage.append_log import JsonLog
from core.training.run import Run


class History:
    @hookimpl
    def on_start(self, run: Run, state: int | None) -> None:
        self._log = JsonLog(run.dir / "metrics.jsonl", state) if run.is_chief else None

    @hookimpl
    def on_step(self, run: Run) -> None:
        self._append_row(run, run.step, "train", run.train_metrics)

    @hookimpl
    def on_evaluate(self, run: Run, result: Evaluation) -> None:
        self._append_row(run, result.step, result.split, result.metrics)

    @hookimpl
    def save_state(self) -> int:
        return self._log.get_size() if self._log else 0

    def _append_row(self, run: Run, step: int, split: str, metrics: Mapping[str, float]) -> None:
        row: dict[str, object] = {"step": step, "split": split, **metrics}
        if step == run.step and run.is_training:
            row |= {"epoch": run.epoch, "examples": run.examples} | ({"phase": run.phase} if run.phase else {})
        if self._log:
            self._log.append(row)

"""Runs passes over validation and test splits, and delivers their outputs and results to plugins."""

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from core.common.errors import UsageError
from core.common.periods import NEVER
from core.common.signals import SignalHandler
from core.distributed.single import Cluster
from core.execution.inference import InferenceRunner
from core.hooks.events import Evaluation
from core.hooks.manager import PluginManager
from core.hooks.registration import PluginRegistration
from core.training.run import Run
from core.training.state import RunState


@dataclass(frozen=True)
class EvaluationLoop:
    """A pending signal in `signals` cancels a pass. With `signals=None`, passes cannot be interrupted."""

    run: Run
    state: RunState
    inference: InferenceRunner
    plugins: PluginManager
    cluster: Cluster
    signals: SignalHandler | None

    def evaluate_split(
        self, request: Evaluation, checkpoint_path: Path | None = None, *, only_if_requested: bool = False
    ) -> Evaluation | None:
        """Return a copy of `request` with the results, or None if a signal cancels the pass."""
        run_pass = partial(self._run_pass, request, checkpoint_path, only_if_requested)
        return self.plugins.retry_on_failure(self.run, run_pass)

    def evaluate_final_weights(self) -> bool:
        """Evaluate the best checkpoint, or else the last, on every split. Return False if a signal cancels that.

        Training has already reported the validation splits, so they run again only if a plugin requests outputs.
        """
        run = self.run
        checkpoint = run.best or run.checkpoints[-1]
        for split in [*run.data.val, *run.data.test]:
            request = Evaluation(split, "test" if split in run.data.test else "val", checkpoint.step, final=True)
            is_reported = request.kind == "test" or not run.is_training
            if (result := self.evaluate_split(request, checkpoint.path, only_if_requested=not is_reported)) is None:
                return False
            if is_reported:
                self.report_result(result)
        return True

    def report_result(self, result: Evaluation) -> None:
        self.state.latest_metrics |= {f"{result.split}/{name}": value for name, value in result.metrics.items()}
        self.plugins.call("on_evaluate", self.plugins.get_active_plugins(self.state), run=self.run, result=result)

    def _run_pass(self, request: Evaluation, checkpoint: Path | None, only_if_requested: bool) -> Evaluation | None:
        plugins, cluster, clock, metrics = self.plugins, self.cluster, self.state.clock, self.inference.forward.metrics
        if self.signals and any(cluster.all_gather(self.signals.pending)):
            return None
        result = replace(request, metrics={}, arrays={})
        requests = plugins.call("wants_outputs", plugins.get_active_plugins(self.state), run=self.run, result=result)
        example_limits = {plugin: NEVER if count is True else count for plugin, count in requests.items() if count}
        if only_if_requested and not any(cluster.all_gather(bool(example_limits))):
            return result
        seconds_before = clock.seconds["evaluate"]
        with clock.measure("evaluate"), self.inference.enter_inference(checkpoint):
            if not self._run_on_workers(partial(self._run_batches, result, example_limits)):
                return None
            cluster.all_reduce(metrics.list_variables())
            result.metrics, result.arrays = metrics.read_results()
            plugins.call("on_outputs_end", example_limits, run=self.run, result=result)
        result.metrics = cluster.broadcast_from_chief(result.metrics)
        result.seconds = clock.seconds["evaluate"] - seconds_before
        return result

    def _run_on_workers(self, run_batches: Callable[[], bool]) -> bool:
        """Return whether every worker completed the pass. One worker's `UsageError` is raised on all."""
        try:
            is_complete = run_batches()
        except UsageError as error:
            self.cluster.all_gather(str(error))
            raise
        outcomes: list[bool | str] = self.cluster.all_gather(is_complete)
        if messages := [outcome for outcome in outcomes if isinstance(outcome, str)]:
            raise UsageError(messages[0])
        return all(outcomes)

    def _run_batches(self, result: Evaluation, example_limits: dict[PluginRegistration, int]) -> bool:
        inference, iterator = self.inference, self.inference.open_split(result.split)
        ranks = itertools.cycle(range(self.cluster.worker_count))  # batches go to the workers round-robin
        while iterator.epoch < 1:
            if self.signals and self.signals.pending:
                return False
            recipients = [plugin for plugin, limit in example_limits.items() if result.examples < limit]
            is_single_batch = recipients or self.cluster.worker_count > 1
            block = iterator.peek_block(1 if is_single_batch else inference.get_max_steps(result.split))
            is_assigned = next(ranks) == self.cluster.rank
            if recipients:
                with nullcontext() if is_assigned else inference.variables.preserve_values():
                    series = inference.compute_series(block, result.examples, with_losses=True)
                self.plugins.call("on_outputs", recipients, run=self.run, result=result, series=series)
            elif is_assigned:
                inference.evaluate_block(block)
            result.examples += iterator.advance(block.step_count)
        return True

"""`Trainer`: the Python API. The command line is a thin layer over it."""

import signal
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from core.assembly import open_training, score_checkpoint
from core.builtin.summary import print_summary
from core.common.errors import UsageError
from core.common.origin import Origin
from core.common.periods import Span
from core.common.settings import DEFAULT_DURATION, PathLike, parse_settings
from core.data.splits import Data
from core.distributed.single import Cluster
from core.hooks.manager import PluginManager
from core.hooks.registration import name_plugins
from core.storage.checkpoint_format import find_checkpoint
from core.storage.run_directory import generate_run_dir, read_summary
from core.tasks.schedules import Constant, Schedule
from core.tasks.task import Task
from core.training.controller import Controller
from core.training.definition import RunDefinition
from core.training.run import Run


class Trainer:
    """Trains a task. Call `fit`, or use it as a context manager and call `train`, `evaluate` and `save`.

    Args:
        task: The model, its losses and its optimizers.
        data: The training, validation and test splits.
        run_dir: The run directory, by default a new one under `outputs/`. If it holds a run, that run resumes.
        schedule: The factor on the learning rate, by default constant.
        plugins: Plugin instances, in the order in which they are called. A mapping also names them.
        cluster: The devices or workers, by default one device.
        clock: Returns the current time in seconds.
        origin: The command and config to record, which the command line sets.
        **settings: `seed` and the `trainer.*` keys.

    Raises:
        UsageError: If an argument is invalid.
    """

    def __init__(
        self,
        task: Task,
        data: Data,
        *,
        run_dir: PathLike | None = None,
        schedule: Schedule | None = None,
        plugins: Iterable[object] | Mapping[str, object] = (),
        cluster: Cluster | None = None,
        clock: Callable[[], float] = time.monotonic,
        origin: Origin | None = None,
        **settings: Any,
    ) -> None:
        schedule, cluster, origin = schedule or Constant(), cluster or Cluster(), origin or Origin()
        for argument, expected_type in ((task, Task), (data, Data), (schedule, Schedule)):
            if not isinstance(argument, expected_type):
                raise UsageError(f"Trainer needs a core.{expected_type.__name__}, not a {type(argument).__name__}.")
        parsed = parse_settings(settings)
        if parsed.duration is None and not task.phases:
            parsed = replace(parsed, duration=DEFAULT_DURATION)
        PluginManager(registrations := name_plugins(plugins))  # validates the plugins
        with cluster.translate_errors():
            path = Path(cluster.broadcast_from_chief(str(Path(run_dir or generate_run_dir()).expanduser())))
        self._definition = RunDefinition(task, data, parsed, schedule, registrations, path, origin, cluster, clock)
        self._controller: Controller | None = None

    @property
    def run(self) -> Run:
        """The run, inside the `with` block."""
        return self._get_controller().run

    def fit(self) -> dict[str, Any]:
        """Train to the end, and leave the best weights in the model.

        Returns:
            The content of `summary.json`.

        Raises:
            UsageError: If the task does not match the data, or differs from the run in `run_dir`.
            RunError: If the loss is not finite, or a checkpoint cannot be written.
            KeyboardInterrupt: After SIGINT or SIGTERM, once the run is saved.
        """
        definition, cluster = self._definition, self._definition.cluster
        with open_training(definition, is_stepwise=False) as controller:
            if controller:
                controller.run_until_done()
            elif cluster.is_chief and not definition.settings.quiet:
                print_summary(read_summary(definition.run_dir), definition.run_dir)
        with cluster.translate_errors():
            summary = cluster.broadcast_from_chief(read_summary(definition.run_dir))
        if controller:
            controller.raise_stop_signal()
        return summary

    def score(self, source: PathLike, which: str | int = "best") -> dict[str, Any]:
        """Evaluate every validation and test split with a checkpoint of another run.

        Args:
            source: That run's directory. Results are written to this trainer's `run_dir`, which must be new.
            which: "best", "last" or a step.

        Returns:
            The content of `summary.json`.
        """
        score_checkpoint(self._definition, find_checkpoint(Path(source), which))
        return read_summary(self._definition.run_dir)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.callback(setattr, self, "_controller", None)
            self._controller = stack.enter_context(open_training(self._definition, is_stepwise=True))
            self._get_controller().scheduler.duration.end_points = []  # the caller or the last phase ends the run
            stack.push(lambda error_type, *_: self._end_run(error_type))
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._exit_stack.__exit__(*exception)

    def train(self, steps: int = 1) -> dict[str, float]:
        """Run `steps` more updates, with every event that is due on the way. Return the latest metrics."""
        if not isinstance(steps, Integral) or steps < 0:
            raise UsageError(f"`steps` must be a non-negative integer, got {steps!r}.")
        controller = self._get_controller()
        if controller.state.status == "running":
            with controller.handle_signals():
                controller.run_until_done(until_step=controller.state.step + steps)
        return controller.run.metrics

    def evaluate(self) -> dict[str, float]:
        """Evaluate the validation splits at this step. Return their metrics, as `split/name`."""
        with (controller := self._get_controller()).handle_signals():
            controller.evaluate_if_due(force=True)
        self.train(0)  # saves a new best
        return controller.state.get_step_metrics()

    def save(self) -> Path:
        """Save this step, and return the checkpoint's path once it is complete."""
        with (controller := self._get_controller()).handle_signals():
            controller.save_and_wait()
        return controller.run.checkpoints[-1].path

    def _get_controller(self) -> Controller:
        if self._controller is None:
            raise UsageError("Use the trainer as a context manager: with core.Trainer(...) as trainer.")
        return self._controller

    def _end_run(self, error_type: type[BaseException] | None) -> None:
        controller, is_alone = self._get_controller(), self._definition.cluster.worker_count == 1
        if error_type is None:
            controller.scheduler.duration.end_points = [Span(0, "step")]
            self.train(0)
        elif error_type is KeyboardInterrupt and is_alone and not controller.signals.pending:
            controller.stop_signal = signal.SIGINT  # it arrived in the caller's own code, between two steps
            controller.pause()

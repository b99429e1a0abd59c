"""`Run`: the plugins' view of a run. It owns no state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import RenderableType

from core.common.console import say
from core.common.errors import Activity, UsageError, unknown
from core.common.settings import Plan
from core.storage.checkpoint_format import Checkpoint, delete_checkpoint, rank_checkpoints
from core.tasks.series import Series

if TYPE_CHECKING:  # plugins import `Run` while the config is validated, which must not load TensorFlow
    import keras
    import tensorflow as tf

    from core.data.blocks import Block
    from core.execution.inference import InferenceRunner
    from core.execution.runner import StepRunner
    from core.hooks.manager import PluginManager
    from core.training.definition import RunDefinition
    from core.training.scheduler import RunDuration
    from core.training.state import RunState


class _StateField[T]:
    """A read-only view of the `RunState` field of the same name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, run: Run | None, owner: type) -> T:
        return self if run is None else getattr(run._state, self._name)  # type: ignore[return-value]  # noqa: SLF001

    def __set__(self, run: Run, value: T) -> None:
        raise AttributeError(f"run.{self._name} is read-only.")


class Run:
    """docs/hooks.md describes every member. `step_runner` and `duration` are None when a checkpoint is only scored."""

    step = _StateField[int]()
    epoch = _StateField[float]()
    examples = _StateField[int]()
    elapsed = _StateField[float]()
    steps_per_epoch = _StateField[float | None]()
    steps_per_second = _StateField[float]()
    best = _StateField[Checkpoint | None]()
    phase_bests = _StateField[dict[str, dict[str, float]]]()
    status = _StateField[str]()
    error = _StateField[BaseException | None]()
    stopped_by = _StateField[str | None]()

    def __init__(
        self,
        definition: RunDefinition,
        state: RunState,
        plugins: PluginManager,
        inference: InferenceRunner,
        provenance: dict[str, Any],
        list_checkpoints: Callable[[], list[Checkpoint]],
        step_runner: StepRunner | None = None,
        duration: RunDuration | None = None,
    ) -> None:
        self._state, self._plugins, self._inference = state, plugins, inference
        self._list_checkpoints, self._step_runner, self._duration = list_checkpoints, step_runner, duration
        self.dir, self.data, self.settings = definition.run_dir, definition.data, definition.settings
        self.task, self.model, self.hooks = definition.task, definition.task.model, plugins.hooks
        self.config, self.command = definition.describe_config(state.batch_size), definition.get_resume_command()
        self.monitor, self.mode, self.modes = state.monitor.name, state.monitor.mode, state.monitor.modes
        self.rank, self.is_chief = definition.cluster.rank, definition.cluster.is_chief
        self.provenance, self.batch_size, self.is_training = provenance, state.batch_size, step_runner is not None
        self.plan: Plan = provenance["plan"]

    @property
    def progress(self) -> float:
        """From 0 to 1, by the duration that will be reached first."""
        return self._duration.get_progress(self._state) if self._duration else 1.0

    @property
    def phase(self) -> str | None:
        """The name of the phase that produced the model's current weights, if the task has phases."""
        return self.task.phase.name if self.task.phase else None

    @property
    def seconds(self) -> dict[str, float]:
        """The time spent so far to `compile`, `train`, `evaluate` and `save`."""
        return dict(self._state.clock.seconds)

    @property
    def train_metrics(self) -> dict[str, float]:
        """The weighted means since the run last logged, and the last step's `learning_rate`."""
        if self._state.train_metrics is None:
            self._state.train_metrics = self._inference.forward.metrics.read_training_metrics()
        return self._state.train_metrics

    @property
    def metrics(self) -> dict[str, float]:
        """The latest value of every metric, as `split/name`."""
        return self._state.latest_metrics | {f"train/{name}": value for name, value in self.train_metrics.items()}

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The complete checkpoints on disk, oldest first."""
        return self._list_checkpoints()

    @property
    def lr_scale(self) -> float:
        """A factor on the scheduled learning rate. Only a plugin with `steers = True` may set it."""
        return self._state.lr_scale

    @lr_scale.setter
    def lr_scale(self, scale: float) -> None:
        if (plugin := self._plugins.current_plugin) and not plugin.steers:
            raise UsageError(f'The plugin "{plugin.name}" changes the learning rate, so it must set steers = True.')
        self._state.lr_scale = float(scale)

    def best_checkpoints(self) -> list[Checkpoint]:
        """Return the checkpoints that have a monitored value, best first."""
        return rank_checkpoints(self.checkpoints, self.mode)

    def summary(self) -> dict[str, Any]:
        """Return the content of `summary.json`. Validation metrics are those of the best step, like test metrics."""
        best, monitored = self.best, {"metric": self.monitor, "mode": self.mode}
        return {
            "status": self.status,
            **({"error": f"{type(self.error).__name__}: {self.error}"} if self.error else {}),
            **({"stopped_by": self.stopped_by} if self.stopped_by else {}),
            **{"step": self.step, "epoch": self.epoch, "examples": self.examples},
            "best": best and {"step": best.step, "epoch": best.epoch, **monitored, "value": best.value},
            **({"phase": self.phase, "phases": self.phase_bests} if self.phase else {}),
            "metrics": self._state.latest_metrics | (best.metrics if best else {}),
            **{"elapsed": self.elapsed, "seconds": self.seconds, **self.provenance},
        }

    def request_save(self) -> None:
        """Save at this boundary, or from `on_save`, at the next."""
        self._state.is_save_requested = True

    def request_stop(self) -> None:
        """Make this step the last."""
        plugin = self._plugins.current_plugin
        self._state.stopped_by = self.stopped_by or (plugin.name if plugin else "request")

    def hold(self, activity: Activity, examples: int) -> None:
        """From now on, process at most `examples` at once in "train" or "evaluate". The batch size is unchanged."""
        if examples < 1:
            raise ValueError(f"`examples` must be at least 1, got {examples}.")
        if activity not in ("train", "evaluate"):
            raise ValueError(f'`activity` must be "train" or "evaluate", got {activity!r}.')
        if examples < self._state.batch_size:
            self._inference.check_divisible(examples)
        setattr(self._state, "microbatch_size" if activity == "train" else "eval_batch_size", examples)

    def delete(self, checkpoint: Checkpoint) -> None:
        """Delete `checkpoint`. Raises `ValueError` if it is the newest or the best."""
        if checkpoint.step in [each.step for each in self.checkpoints[-1:] + self.best_checkpoints()[:1]]:
            raise ValueError(f"{checkpoint.path} is the run's newest or best checkpoint.")
        delete_checkpoint(checkpoint.path)

    def say(self, message: RenderableType) -> None:
        """On the chief, print a rich renderable, or a string without interpreting its markup."""
        if self.is_chief:
            say(message)

    @contextmanager
    def weights_of(self, path: Path) -> Iterator[keras.Model]:
        """Yield the model with the weights of the checkpoint at `path`, and restore the current ones afterwards."""
        with self._inference.enter_inference(path), self._inference.forward.use_run_generator():
            yield self.model

    def sample(self, split: str = "train") -> Series:
        """Return the series of the next training batch or of a split's first batch, in inference mode."""

        def compute_series() -> Series:
            block = self._peek_block(split)
            with self._inference.enter_inference():
                return self._inference.compute_series(block, with_losses=False)

        return self._plugins.retry_on_failure(self, compute_series)

    @contextmanager
    def rehearsal(self, split: str = "train") -> Iterator[Callable[[], object]]:
        """Yield a function that runs one compiled training or evaluation step on `split`. It is rolled back."""
        if split == "train":
            with self._get_step_runner().rehearse_step() as run_step:
                yield run_step
        else:
            run_step = self._inference.compile_evaluation(self._peek_block(split))
            with self._inference.enter_inference():
                yield run_step

    def graph(self, activity: Activity = "train") -> tf.Graph:
        """Return the graph of one "train" or "evaluate" step."""
        splits, forward = [*self.data.val, *self.data.test], self._inference.forward
        split = splits[0] if activity == "evaluate" and splits else self._peek_block("train").reader.split
        spec = self.data.get_spec(split).get_spec(self.batch_size)
        if activity == "train":
            return self._get_step_runner().trace_step(spec)
        return forward.trace_batch(partial(forward.run, split=split, training=False), spec).graph

    def _peek_block(self, split: str) -> Block:
        if split == "train":
            return self._get_step_runner().peek_block()
        if split not in (names := ["train", *self.data.val, *self.data.test]):
            raise unknown(f'The run has no split "{split}".', split, names, "Splits")
        return self._inference.open_split(split).peek_block(1)

    def _get_step_runner(self) -> StepRunner:
        if self._step_runner is None:
            raise UsageError("This run only scores a checkpoint, so it has no training split. Check run.is_training.")
        return self._step_runner

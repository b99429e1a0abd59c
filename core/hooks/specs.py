"""The hook specifications. An implementation declares only the parameters that it needs, by name."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from signal import Signals
from typing import TYPE_CHECKING, Any, Protocol

import pluggy

from core.common.errors import Failure
from core.common.periods import Period, Periods
from core.common.settings import Plan
from core.hooks.events import Evaluation
from core.tasks.series import Series

if TYPE_CHECKING:
    import keras

    from core.training.run import Run

PROJECT_NAME = "hooktrain"

hookimpl = pluggy.HookimplMarker(PROJECT_NAME)
hookspec = pluggy.HookspecMarker(PROJECT_NAME)


class Plugin(Protocol):
    """The optional attributes of a plugin, with their defaults. Subclassing this lets a type checker verify them."""

    name: str | None = None
    """The key of the plugin's saved state. By default the entry point's name, or the class name in lower case."""
    every: Periods | None = None
    """The period of `on_step`. With neither `every` nor `at`, it is called whenever the run logs."""
    at: Sequence[int] | None = None
    """Further steps at which `on_step` is called. 0 is before the first update."""
    start_at: Period | None = None
    """Until this point, the plugin is not called for steps, evaluations or saves."""
    steers: bool = False
    """The plugin affects the weights, so a resumed run must keep it and its settings."""
    adds_metrics: bool = False
    """`trainer.monitor` may name a metric that the plugin adds in `on_outputs_end`."""
    hookspecs: object = None
    """A class or module with `@core.hookspec` functions for other plugins. Call them through `run.hooks`."""


@hookspec
def get_trace_context(model: keras.Model, plan: Plan) -> AbstractContextManager[object] | None:
    """Return a context manager to enter while a step is traced for compilation. Can be called before `on_start`.

    Args:
        model: The task's model.
        plan: The plan that the step is traced for. It is never "eager".
    """


@hookspec
def on_start(run: Run, state: Any) -> None:
    """A launch starts.

    Args:
        run: The run, at step 0 or at the restored checkpoint.
        state: What this plugin's `save_state` returned for the restored checkpoint, or None.
    """


@hookspec
def on_step(run: Run) -> None:
    """The plugin's `every` or `at` is due, or if it has neither, the run logs. Read `run.train_metrics` here."""


@hookspec
def wants_outputs(run: Run, result: Evaluation) -> bool | int | None:
    """A pass over `result.split` starts, possibly again after a failure.

    Returns:
        True to receive all batches in `on_outputs`, or the minimum number of examples to receive.
    """


@hookspec
def on_outputs(run: Run, result: Evaluation, series: Series) -> None:
    """Receives one batch of a requested pass, in the data's order.

    Args:
        run: The run. Its model holds the weights that are evaluated.
        result: The pass. `result.examples` counts the examples before this batch.
        series: The batch's ids, inputs, targets, outputs and derived series.
    """


@hookspec
def on_outputs_end(run: Run, result: Evaluation) -> None:
    """A requested pass is complete. What the plugin adds to `result.metrics` is reported."""


@hookspec
def on_evaluate(run: Run, result: Evaluation) -> None:
    """A split has been evaluated, with the metrics in `result`."""


@hookspec
def save_state(run: Run) -> Any:
    """Return the JSON-serializable `state` that `on_start` receives if the run resumes from this step."""


@hookspec
def on_save(run: Run, path: Path) -> None:
    """The checkpoint at `path` is complete. Training may have advanced, so read weights from `path`."""


@hookspec
def on_interrupt(run: Run, signal: Signals | None) -> None:
    """The run is about to save and pause. `signal` is None if `trainer.max_time` has expired."""


@hookspec(firstresult=True)
def on_failure(run: Run, failure: Failure) -> bool | None:
    """A compiled call raised `failure.error` and was rolled back. The first plugin to return True has it retried."""


@hookspec
def on_finish(run: Run) -> None:
    """The launch ends, for the reason in `run.status`. Every started plugin is called, even if another raises."""

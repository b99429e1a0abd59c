"""Builds a task's model and metrics, and finds all their variables."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from core.common.settings import Settings
from core.data.splits import Data
from core.execution.analysis import GraphAnalysis
from core.execution.forward_pass import ForwardPass
from core.execution.freezing import LayerFreezer
from core.execution.precision import PrecisionOverride
from core.execution.probing import probe_task
from core.execution.rng import reseed_generators, seed_initializers
from core.execution.update_state import list_update_variables
from core.execution.variables import VariableStore
from core.storage.assignment import assign_source
from core.storage.checkpoint_format import read_arrays
from core.storage.weight_source import read_checkpoint_source
from core.tasks.task import Task, Update


class BuiltTask:
    """A task that is ready for forward passes, in its first phase. A task without phases has one, with index 0."""

    def __init__(self, forward: ForwardPass, analysis: GraphAnalysis, settings: Settings) -> None:
        self.task, self.forward, self.analysis, self._seed = forward.task, forward, analysis, settings.seed
        self._is_eager = settings.plan == "eager"
        self.phase_count = max(1, len(self.task.phases))
        self.freezer = LayerFreezer(self.task.model, settings.freeze)
        self.set_phase(0)

    def set_phase(self, phase_index: int) -> None:
        self.phase_index = phase_index
        self.task.phase = self.task.phases[phase_index] if self.task.phases else None
        self.freezer.apply_phase(self.task.phase)

    def initialize_variables(self, updates: Sequence[Update] = ()) -> VariableStore:
        """Collect all variables under the keys that checkpoints store, reset the metrics, and seed the generators."""
        task, metrics = self.task, self.forward.metrics
        groups = {
            "weights": task.model.weights,
            **{f"optimizer{index}": update.optimizer.variables for index, update in enumerate(updates)},
            **{f"loss/{name}": [variable] for name, variable in metrics.loss_sums.items()},
            **{f"metric/{name}": metric.variables for name, metric in task.metrics.items()},
            "learning_rate": [metrics.learning_rate],
            "seeds": [self.forward.seed_generator.state, *task.model.variables],
            "other": self.analysis.variables,
            "update": [x for each in updates for x in list_update_variables(each, self.forward, eager=self._is_eager)],
        }
        variables = VariableStore(groups)
        metrics.reset()
        reseed_generators(variables.values(), self._seed)
        return variables

    def load_weights(self, checkpoint_path: Path, variables: VariableStore) -> None:
        """Load a checkpoint's weights, and the other variables of its forward pass, such as plain `tf.Variable`s."""
        source = read_checkpoint_source(checkpoint_path, self.task.model)
        assign_source(self.task.model, source, skip="unbuilt")  # scoring does not build what only training calls
        saved = read_arrays(checkpoint_path, ("other/",))
        shapes = {key: tuple(variable.shape) for key, variable in variables.items() if key.startswith("other/")}
        if shapes == {key: array.shape for key, array in saved.items()}:  # a task that only scores may use fewer
            variables.assign(saved)


@contextmanager
def build_task(task: Task, data: Data, settings: Settings, *, overrides_pinned: bool = False) -> Iterator[BuiltTask]:
    """Build the task. On exit, restore the model's dtype policies and `trainable` flags."""
    with ExitStack() as stack:
        precision = PrecisionOverride(task.model, settings.precision, overrides_pinned=overrides_pinned)
        stack.callback(precision.restore)
        forward = ForwardPass(task)
        with seed_initializers(settings.seed):
            precision.apply()
            try:
                analysis = probe_task(forward, data, eager=settings.plan == "eager")
            finally:
                precision.apply()  # again, for the layers that building added
        built_task = BuiltTask(forward, analysis, settings)
        stack.callback(built_task.freezer.restore_flags)
        yield built_task

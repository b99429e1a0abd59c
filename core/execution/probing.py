"""The first forward passes, which build the model and validate the task against the data."""

from collections.abc import Sequence
from functools import partial

import keras
import tensorflow as tf

from core.common.errors import UsageError
from core.compat.keras_internals import get_global_seed_state
from core.data.batch import Batch
from core.data.splits import Data
from core.execution.analysis import PROBE_BATCH_SIZE, GraphAnalysis
from core.execution.forward_pass import ForwardPass
from core.execution.freezing import LayerFreezer
from core.execution.series import check_series, name_tensors
from core.execution.variables import VariableStore
from core.tasks.phases import Phase
from core.tasks.task import Task


def probe_task(forward: ForwardPass, data: Data, *, eager: bool) -> GraphAnalysis:
    """Run or trace the forward pass for each phase and its training splits. No variable changes its value."""
    task, is_training = forward.task, bool(data.training)
    traces, is_built = [], False

    def run_batch(batch: Batch, split: str, training: bool) -> None:
        nonlocal is_built
        outputs = forward.compute_outputs(batch, split, training=training)
        if not is_built:
            is_built = True
            with tf.init_scope(), forward.select_split(split):
                task.build(data, batch, outputs)
            if task.postprocess or task.evaluators:
                check_series(task, data, name_tensors(batch, forward.compute_outputs(batch, split, training=False)))
        forward.compute_losses(batch, outputs, split, training=training)

    def probe_phase(phase: Phase | None) -> None:
        task.phase = phase
        for split in (phase.passes if phase and is_training else ()) or data.training or list(data.splits)[:1]:
            if eager:
                with forward.annotate_errors():
                    run_batch(sample := data.get_sample(split, 2), split, False)
                    with VariableStore({"model": task.model.variables}).preserve_values():
                        run_batch(sample, split, is_training)
            else:
                spec = data.get_spec(split).get_spec(PROBE_BATCH_SIZE)
                traces.append(forward.trace_batch(partial(run_batch, split=split, training=is_training), spec))

    phases: Sequence[Phase | None] = task.phases or [None]
    for phase in phases:
        probe_phase(phase)
    for phase in task.phases if is_training and not eager else ():
        freezer = LayerFreezer(task.model, [])
        try:
            if freezer.apply_phase(phase):  # an unfrozen layer may change more variables, as batch norm does
                probe_phase(phase)
        finally:
            freezer.restore_flags()
    for split in () if eager else [*data.val, *data.test]:
        _check_split_shapes(forward, data, split)
    return GraphAnalysis(traces, _list_reachable_variables(task) if eager else ())


def _check_split_shapes(forward: ForwardPass, data: Data, split: str) -> None:
    """Reject an evaluation split that does not match the model now, rather than after the training."""
    if (spec := data.get_spec(split)) == data.spec:
        return
    try:
        forward.trace_batch(partial(forward.run, split=split, training=False), spec.get_spec(PROBE_BATCH_SIZE))
    except (ValueError, TypeError) as error:
        shapes = [", ".join(str(tensor.shape[1:]) for tensor in each.list_tensors()) for each in (spec, data.spec)]
        raise UsageError(
            f"The {split} split does not match the model. Its examples have the shapes {shapes[0]}, "
            f"and those of {next(iter(data.splits))} have {shapes[1]}."
        ) from error


def _list_reachable_variables(task: Task) -> list[keras.Variable | tf.Variable]:
    """Without a graph that shows which variables are used, list all that the task's attributes reach."""
    roots = [x for x in vars(task).values() if isinstance(x, keras.Layer | tf.Module | tf.Variable)]
    tracked = [x for root in roots for x in tf.train.TrackableView(root).descendants() if isinstance(x, tf.Variable)]
    owned = [variable for root in roots if isinstance(root, keras.Layer) for variable in root.variables]
    seed_states = [x.state for x in vars(task).values() if isinstance(x, keras.random.SeedGenerator)]
    return [get_global_seed_state(), *seed_states, *owned, *tracked]

"""Detects losses that couple the examples of a batch, such as contrastive losses, Dice and sums."""

import re
from collections.abc import Collection, Iterable, Sequence

import keras
import numpy as np
import tensorflow as tf

from core.common.errors import UsageError
from core.compat.tensorflow_internals import Traced
from core.data.batch import Batch
from core.data.splits import Data
from core.execution.analysis import PROBE_BATCH_SIZE
from core.execution.builder import BuiltTask
from core.execution.forward_pass import LOSS_SCOPE, LOSS_SUM_SCOPE, ForwardPass
from core.execution.metrics import LossTerm
from core.execution.precision import is_half_precision
from core.execution.variables import VariableStore
from core.storage.layer_paths import named_layers
from core.tasks.phases import Phase

_SHAPE_OPS = {"Shape", "ShapeN", "Size", "Rank"}
# These can mix the examples and keep the shape.
_REORDERING_OPS = {"Cumsum", "Cumprod", "CumulativeLogsumexp", "GatherV2", "ReverseV2", "Roll", "TopKV2", "Transpose"}
_MAX_SAMPLE_SIZE = 16
_NOISY_TRIAL_COUNT = 12


def may_couple_examples(built_task: BuiltTask) -> bool:
    """Return False only if the traces show that each example's loss is independent of the rest of its batch.

    Batch normalization is ignored, because it couples the examples in training only.
    """
    layers = named_layers(built_task.task.model).values()
    ignored_scopes = {layer.name for layer in layers if isinstance(layer, keras.layers.BatchNormalization)}
    traces = built_task.analysis.traces
    return not traces or any(_mixes_examples(x, ignored_scopes) for trace in traces for x in _list_loss_inputs(trace))


def check_divisible(built_task: BuiltTask, data: Data, microbatch_size: int) -> None:
    """Raise `UsageError` if a loss term of a sample batch differs from that of its two parts, in any phase."""
    if not may_couple_examples(built_task):
        return
    task, forward = built_task.task, built_task.forward
    current_phase, sample_size = task.phase, min(_MAX_SAMPLE_SIZE, 2 * microbatch_size + 1)
    phases: Sequence[Phase | None] = task.phases or [None]
    with VariableStore({"all": built_task.analysis.variables}).preserve_values(), forward.use_run_generator():
        try:
            for phase in phases:
                task.phase = phase
                for split in (phase.passes if phase else ()) or data.training:
                    sample = data.get_sample(split, sample_size)
                    if names := _list_coupled_terms_within_memory(forward, sample, split):
                        raise UsageError(
                            f'The loss term "{names[0]}" couples the examples of a batch, so dividing the batch among '
                            "microbatches or replicas would change it. Use one device without microbatches, with a "
                            "smaller trainer.batch_size if necessary, or return one value for each example."
                        )
        finally:
            task.phase = current_phase


def _list_loss_inputs(trace: Traced) -> Iterable[tf.Tensor]:
    """List the tensors from whose values the losses are computed."""
    summing_ops = {op for op in trace.graph.get_operations() if op.name.startswith(LOSS_SUM_SCOPE)}
    pending, visited = [x for op in summing_ops for x in op.inputs if x.op not in summing_ops], {}
    while pending:
        if (tensor := pending.pop()).name not in visited and tensor.op.type not in _SHAPE_OPS:
            visited[tensor.name] = tensor
            pending += tensor.op.inputs
    return visited.values()


def _mixes_examples(tensor: tf.Tensor, ignored_scopes: Collection[str]) -> bool:
    """Return whether the op that computes `tensor` removes, repeats or may reorder the batch dimension."""
    op = tensor.op
    if not tensor.dtype.is_numeric or not any(map(_has_batch_dimension, op.inputs)):
        return False
    is_paired = sum(size % PROBE_BATCH_SIZE == 0 for size in filter(None, _list_dimensions(tensor))) > 1
    is_reordered = op.type in _REORDERING_OPS and op.name.startswith(LOSS_SCOPE) and _has_batch_dimension(op.inputs[0])
    if _has_batch_dimension(tensor) and not is_paired and not is_reordered:
        return False
    return not any(x in ignored_scopes or re.sub(r"_\d+$", "", x) in ignored_scopes for x in op.name.split("/"))


def _list_dimensions(tensor: tf.Tensor) -> list[int | None]:
    return [None] if tensor.shape.rank is None else tensor.shape.as_list()


def _has_batch_dimension(tensor: tf.Tensor) -> bool:
    return any(size is None or (size > 0 and size % PROBE_BATCH_SIZE == 0) for size in _list_dimensions(tensor))


def _list_coupled_terms_within_memory(forward: ForwardPass, batch: Batch, split: str) -> list[str]:
    """Return the coupled terms of as much of `batch` as fits in memory."""
    try:
        return _list_coupled_terms(forward, batch, split)
    except tf.errors.ResourceExhaustedError as error:
        if (size := int(batch.get_size())) == 2:
            raise UsageError(
                "The loss may couple the examples of a batch, and two examples do not fit in memory to check it."
            ) from error
    return _list_coupled_terms_within_memory(forward, batch.gather_rows(0, max(2, size // 2)), split)


def _list_coupled_terms(forward: ForwardPass, batch: Batch, split: str) -> list[str]:
    """A model that is random in inference is sampled repeatedly, and a difference must exceed its noise."""
    if (size := int(batch.get_size())) < 2:
        return []
    first_size = max(1, size // 3)
    parts = batch.gather_rows(0, first_size), batch.gather_rows(first_size, size - first_size)

    def compute_means(*batches: Batch) -> dict[str, float]:
        sums: dict[str, np.ndarray] = {}
        for each in batches:
            outputs = forward.compute_outputs(each, split, training=False)
            for name, loss in forward.get_losses(each, outputs, split, training=False).items():
                sums[name] = sums.get(name, 0) + np.array(LossTerm.from_loss(loss, each.get_size()), "float64")
        return {name: total / weight if weight else 0.0 for name, (total, weight) in sums.items()}

    wholes = [compute_means(batch), compute_means(batch)]
    wholes += [compute_means(batch) for _ in range(0 if wholes[0] == wholes[1] else _NOISY_TRIAL_COUNT - 2)]
    trials = [(whole, compute_means(*parts)) for whole in wholes]
    is_half = any(map(is_half_precision, named_layers(forward.task.model).values()))

    def is_coupled(name: str) -> bool:
        differences = np.array([whole[name] - divided[name] for whole, divided in trials])
        rounding = (1e-2 if is_half else 1e-5) * abs(wholes[0][name]) + 1e-6
        return bool(abs(differences.mean()) > rounding + 6 * differences.std(ddof=1) / np.sqrt(len(trials)))

    return list(filter(is_coupled, wholes[0]))

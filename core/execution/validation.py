"""Checks the values that cannot be checked when the data is constructed: a stream's batches, and embedding ids."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import tensorflow as tf

from core.data.batch import Batch, Split
from core.data.blocks import Block
from core.execution.analysis import PROBE_BATCH_SIZE, list_id_limits
from core.execution.builder import BuiltTask
from core.tasks.task import Task
from core.tasks.value_checks import ValueCheck, list_weight_checks, raise_if_invalid


class StreamValidator:
    """Checks the targets and weights of a block's batches, unless they come from arrays, which are already checked.

    XLA drops assertions, so a compiled step only returns a boolean. Python then finds the invalid value in the block.
    """

    def __init__(self, task: Task, block: Block, *, training: bool) -> None:
        self._task, self._is_stream, self._training = task, block.rows is None, training

    def check_batch(self, batch: Batch) -> tf.Tensor | bool:
        """Return whether the batch is valid. This is traced into the step."""
        results = [tf.reduce_all(check.is_valid) for check in self._list_checks(batch)]
        return tf.reduce_all(results) if len(results) > 1 else next(iter(results), True)

    def raise_if_invalid(self, block: Block, indices: Iterable[int]) -> None:
        """Raise a `UsageError` if one of the block's batches at `indices` is invalid."""
        for index in indices if self._is_stream else ():
            batch = block.reader.read_batch(block.tensors, tf.constant(block.offset), tf.constant(index))
            raise_if_invalid(self._list_checks(batch), f"a batch of the {block.reader.split} split")

    def _list_checks(self, batch: Batch) -> list[ValueCheck]:
        if not self._is_stream:
            return []
        return [*list_weight_checks(batch.weights), *self._task.list_target_checks(batch.targets, self._training)]


def check_embedding_ids(task: BuiltTask, name: str, split: Split) -> None:
    """Reject an evaluation split with an input that goes directly to an embedding and is out of its range."""
    arrays = Batch(split.inputs).list_tensors()

    def list_failed_checks(id_limits: Iterable[tuple[int, int]]) -> list[ValueCheck]:
        checks = []
        for index, limit in id_limits:
            if index < len(arrays) and (ids := arrays[index]).dtype.kind in "iuf" and np.max(ids) >= limit:
                requirement = f"Ids are from 0 to {limit - 1}, as the embedding has {limit} rows."
                checks.append(ValueCheck(ids, ids < limit, "embedding id", requirement))
        return checks

    if list_failed_checks(task.analysis.id_limits):  # those of training, which inference may not share
        compute_outputs = partial(task.forward.compute_outputs, split=name, training=False)
        trace = task.forward.trace_batch(compute_outputs, split.arrays.get_spec(PROBE_BATCH_SIZE))
        raise_if_invalid(list_failed_checks(list_id_limits(trace)), f"the {name} split")

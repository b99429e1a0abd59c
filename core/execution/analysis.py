"""Static analysis of a traced forward pass, and the choice of a plan from it."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from core.common.settings import Plan
from core.compat.tensorflow_internals import Traced, list_variable_uses
from core.execution.devices import get_device_type

# The batch size of analyzed traces: a prime that layers rarely use, so it shows which tensors scale with the batch.
PROBE_BATCH_SIZE = 23

_PASS_THROUGH_OPS = ("Cast", "Identity")
_DROPPED_BY_XLA = {"Assert", "CheckNumerics"}
# On a CPU, XLA's convolutions are several times slower than oneDNN's.
_SLOW_IN_CPU_XLA = ("Conv", "DepthwiseConv", "Dilation")


class GraphAnalysis:
    """What the `traces` of a task's forward pass use. An eager task has none, and lists its `variables` instead."""

    def __init__(self, traces: Sequence[Traced], variables: Iterable[Any] = ()) -> None:
        self.traces = traces
        uses = [use for trace in traces for use in list_variable_uses(trace)]
        self.variables = [*variables, *(variable for variable, _ in uses)]
        self.mutated_ids = {id(x) for x, ops in uses if not x.trainable and ops - {"ReadVariableOp", "ResourceGather"}}
        """The ids of the variables that the pass changes, such as batch norm statistics."""

        graphs = [trace.graph.as_graph_def() for trace in traces]
        functions = [function.node_def for graph in graphs for function in graph.library.function]
        self.op_types = {node.op for nodes in [*(graph.node for graph in graphs), *functions] for node in nodes}
        self._has_unchecked_lookup = "ResourceGather" in self.op_types or any(map(_has_lookup, functions))

        self.id_limits = list_id_limits(traces[0]) if traces and "GatherV2" in self.op_types else []

        tensors = [x for trace in traces for op in trace.graph.get_operations() for x in op.outputs]
        sizes = [(x.shape.num_elements() or 0) * x.dtype.size for x in tensors if x.dtype.is_floating]
        self.example_bytes = max([0, *(size // PROBE_BATCH_SIZE for size in sizes if size % PROBE_BATCH_SIZE == 0)])
        """One example's share of the largest tensor, or 0 if that is not known."""

    def choose_plan(self, *, has_static_shapes: bool) -> Plan:
        """Return the fastest safe plan. Plans round differently, so the choice must never depend on a timing."""
        is_slow = get_device_type() == "CPU" and any(op.startswith(_SLOW_IN_CPU_XLA) for op in self.op_types)
        is_unsafe = self._has_unchecked_lookup or _DROPPED_BY_XLA & self.op_types
        return "graph" if is_slow or is_unsafe or not has_static_shapes else "xla_loop"


def create_lookup_checks() -> list[tf.Tensor]:
    """Return a range check for each embedding lookup in the current graph. XLA silently clips an invalid id."""
    checks = []
    for op in () if tf.executing_eagerly() else tf.compat.v1.get_default_graph().get_operations():
        if _is_lookup(op):
            ids = tf.cast(op.inputs[1], tf.int64)
            checks.append(tf.reduce_all((ids >= 0) & (ids < op.inputs[0].shape[0])))
    return checks


def list_id_limits(trace: Traced) -> list[tuple[int, int]]:
    """For each lookup whose ids are an input of `trace`, return that input's index and the table's row count."""
    indices, limits = {tensor.op: index for index, tensor in enumerate(trace.inputs)}, []
    for lookup in filter(_is_lookup, trace.graph.get_operations()):
        source = lookup.inputs[1].op
        if source.type == "SelectV2" and _is_negative_test(source.inputs[0].op):  # Keras wraps negative ids
            source = source.inputs[2].op
        while source.type in (*_PASS_THROUGH_OPS, "Reshape", "Squeeze", "ExpandDims"):
            source = source.inputs[0].op
        if source in indices:
            limits.append((indices[source], lookup.inputs[0].shape[0]))
    return limits


def _is_negative_test(op: tf.Operation) -> bool:
    return bool(op.type == "Less" and np.array_equal(tf.get_static_value(op.inputs[1]), 0))


def _is_lookup(op: tf.Operation) -> bool:
    return op.type == "GatherV2" and _is_variable_read(op.inputs[0].op) and tf.get_static_value(op.inputs[2]) == 0


def _is_variable_read(op: tf.Operation) -> bool:
    return _is_variable_read(op.inputs[0].op) if op.type in _PASS_THROUGH_OPS else op.type == "ReadVariableOp"


def _has_lookup(nodes: Iterable[tf.compat.v1.NodeDef]) -> bool:
    """Return whether a nested function has a lookup, which `create_lookup_checks` cannot reach."""
    by_name = {node.name: node for node in nodes}

    def reads_variable(node: tf.compat.v1.NodeDef) -> bool:
        if (source := by_name.get(node.input[0].partition(":")[0])) is None:
            return False
        return reads_variable(source) if source.op in _PASS_THROUGH_OPS else source.op == "ReadVariableOp"

    return any(node.op == "GatherV2" and reads_variable(node) for node in by_name.values())

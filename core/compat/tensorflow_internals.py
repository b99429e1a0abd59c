"""Private TensorFlow APIs and undocumented behaviour."""

import ctypes
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_callbacks, random_seed
from tensorflow.python.ops.control_flow_v2_func_graphs import CondBranchFuncGraph

type Traced = tf.types.experimental.ConcreteFunction
type RewriteRules = Mapping[str, Callable[[tf.Operation], tf.Tensor | None]]

RESHUFFLE_STATE_KEY = b"epoch_num_random_samples"
"""Occurs in an iterator's checkpoint once for each shuffle whose state the checkpoint holds."""

# Nested rewrites share one callback, because TensorFlow discards what an earlier callback returned.
_active_rules: ContextVar[tuple[RewriteRules, ...]] = ContextVar("rewrite_rules", default=())


@contextmanager
def rewrite_ops(rules: RewriteRules) -> Iterator[None]:
    """While tracing, replace the output of each new op whose type is in `rules` by `rule(op)`, unless that is None."""
    is_outermost = not _active_rules.get()
    if is_outermost:
        op_callbacks.add_op_callback(_apply_rule)
    try:
        with _active_rules.set((*_active_rules.get(), rules)):
            yield
    finally:
        if is_outermost:
            op_callbacks.remove_op_callback(_apply_rule)


class OpSeedReader:
    """Tells a random op's `seed=` from the number that TensorFlow counts up for each unseeded op of a graph."""

    def __init__(self) -> None:
        self._counts: dict[tf.Graph, int] = {}

    def read_seed(self, op: tf.Operation) -> int | None:
        """Return the `seed=` of `op`, or None. Call this for every random op, directly after its creation."""
        seeds = op.get_attr("seed"), op.get_attr("seed2")
        previous_count = self._counts.get(op.graph, 0)
        count = self._counts[op.graph] = random_seed._graph_to_seed_dict.get(op.graph, 0)
        op_seed = 0 if seeds == (0, 2**31 - 1) else int(seeds[1])  # TensorFlow's replacement for (0, 0)
        return None if seeds == (0, 0) or (count > previous_count and op_seed == count - 1) else op_seed


def list_enclosing_graphs(graph: tf.Graph) -> list[tf.Graph]:
    """Return `graph`, and while that is a branch of a `tf.cond`, the graph that contains it."""
    return [graph, *list_enclosing_graphs(graph.outer_graph)] if isinstance(graph, CondBranchFuncGraph) else [graph]


def skip_argument_checks(function: Traced) -> Callable[..., Any]:
    """Wrap `function`, which takes a list of tensors and then single ones. The checks cost more than a small step."""
    captured = function.captured_inputs
    return lambda tensors, *others: function._call_flat([*tensors, *others], captured)


def list_variable_uses(function: Traced) -> list[tuple[tf.Variable, set[str]]]:
    """Return each captured variable with the types of the ops that use it, in order of first use.

    TensorFlow orders variables by address, which differs between processes.
    """
    order = {id(handle): index for index, handle in enumerate(function.graph.external_captures)}
    uses = {id(outer): {op.type for op in inner.consumers()} for outer, inner in function.graph.captures}
    variables = sorted(function.variables, key=lambda variable: order.get(id(variable.handle), -1))
    return [(variable, uses.get(id(variable.handle), set())) for variable in variables]


def list_function_results(tensor: tf.Tensor) -> list[tf.Tensor]:
    """For an output of a function call, a conditional or a loop, return its source in each nested graph."""
    attributes = tensor.op.node_def.attr
    names = [attributes[key].func.name for key in ("f", "then_branch", "else_branch", "body") if key in attributes]
    return [tensor.graph._get_function(name).graph.outputs[tensor.value_index] for name in names]


def reference_buffer(variable: tf.Variable) -> tf.Tensor:
    """Return the variable's value without a copy. While it is referenced, updates are written to a new buffer."""
    # After a tf.gather, a read copies the variable. Nothing would then reference the buffer itself, XLA would
    # reuse it, and a failed call would leave the variable pointing at freed memory.
    tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def leak_variable(variable: tf.Variable) -> None:
    """Prevent the destruction of a variable whose buffer a failed XLA call has already freed."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(variable))


def _apply_rule(op_type: str, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None) -> Any:
    rule = next((rules[op_type] for rules in _active_rules.get() if op_type in rules), None)
    replacement = rule(outputs[0].op) if rule and graph is not None else None
    return None if replacement is None else [replacement, *outputs[1:]]

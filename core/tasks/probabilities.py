"""Determines whether an output holds probabilities, from the ops that compute it."""

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
import tensorflow as tf

from core.compat.keras_internals import get_logits
from core.compat.tensorflow_internals import list_function_results

type OutputKind = Literal["probabilities", "linear", "ambiguous", "other"]
"""An "ambiguous" output is arithmetic on probabilities that may exceed 1. A "linear" one has no activation."""

# Each value of these ops' output is within the range of their first input.
_RANGE_PRESERVING_OPS = {
    *("Identity", "Cast", "StopGradient", "EnsureShape", "CheckNumerics", "Reshape", "Squeeze", "ExpandDims"),
    *("Transpose", "ReverseV2", "Slice", "StridedSlice", "GatherV2", "GatherNd", "Unpack", "SplitV", "Tile"),
    *("BroadcastTo", "Pad", "Mean", "Max", "Min", "AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D", "DepthToSpace"),
    *("ResizeBilinear", "ResizeNearestNeighbor", "TensorListStack"),
}
# Each value of these ops' output is taken from one of the given inputs.
_SELECTING_OPS = {
    **dict.fromkeys(("Pack", "Maximum", "Minimum"), slice(None)),
    **dict.fromkeys(("Select", "SelectV2", "Split"), slice(1, None)),
    "ConcatV2": slice(-1),
    "TensorListSetItem": slice(2, None),
}
_MATRIX_PRODUCT_OPS = ("MatMul", "BatchMatMulV2", "Einsum")
# How each op combines the upper bounds of its operands.
_ARITHMETIC: dict[str, Callable[[list[float]], float]] = {
    **dict.fromkeys(("AddV2", "AddN", "Sum"), sum),
    **dict.fromkeys(("Mul", *_MATRIX_PRODUCT_OPS), math.prod),
    "RealDiv": lambda maxima: maxima[0] / maxima[1] if maxima[1] else math.inf,
    "Sub": lambda maxima: maxima[0],
}
_TOLERANCE = 0.01  # for the rounding of bfloat16


class _Bound(NamedTuple):
    """The upper bound of a tensor that is computed from probabilities and constants only."""

    maximum: float
    is_constant: bool = False


def classify_output(output: tf.Tensor) -> OutputKind:
    """Classify a graph tensor. Of an eager tensor, only a directly applied softmax or sigmoid is recognized."""
    if get_logits(output) is not None:
        return "probabilities"
    if not tf.is_symbolic_tensor(output):
        return "other"
    if (bound := _compute_bound(output)) is None or bound.is_constant:
        return "linear" if _is_linear(output) else "other"
    return "probabilities" if bound.maximum <= 1 + _TOLERANCE else "ambiguous"


def classify_sample(output: tf.Tensor, compute_output: Callable[[], tf.Tensor]) -> OutputKind:
    """Classify `output`. If it is eager and its values could be probabilities, trace `compute_output` to decide."""
    if (kind := classify_output(output)) != "other" or tf.is_symbolic_tensor(output):
        return kind
    values = np.asarray(output, "float32")
    if not ((values >= 0) & (values <= 1)).all():
        return kind
    with suppress(Exception):  # the eager plan also runs models that cannot be traced
        return classify_output(tf.function(compute_output, autograph=False).get_concrete_function().outputs[0])
    return "probabilities" if np.allclose(values.sum(-1), 1, atol=_TOLERANCE) else kind


def convert_to_logits(probabilities: tf.Tensor, *, is_binary: bool) -> tf.Tensor:
    if (logits := get_logits(probabilities)) is not None:
        return logits
    clipped = tf.clip_by_value(probabilities, 1e-7, 1 - 1e-7)
    return tf.math.log(clipped / (1 - clipped) if is_binary else clipped)


def _compute_bound(output: tf.Tensor) -> _Bound | None:
    """Return None if `output` depends on a value that is neither a probability nor a constant."""

    @functools.cache
    def visit_tensor(reference: Any) -> _Bound | None:
        tensor = _skip_layout_ops(reference.deref())
        op, inputs = tensor.op, list(tensor.op.inputs)
        if op.type in ("Softmax", "Sigmoid") or _is_normalized(op):
            return _Bound(1.0)
        if op.type in ("Const", "Fill", "ZerosLike"):
            value = 0 if op.type == "ZerosLike" else tf.get_static_value(inputs[1] if inputs else tensor)
            return (
                None
                if value is None or np.any(value < 0)
                else _Bound(float(np.max(value, initial=0)), is_constant=True)
            )
        results = list_function_results(tensor)
        combine = max if results or op.type in _SELECTING_OPS else _ARITHMETIC.get(op.type)
        if combine is None:
            return None
        bounds = []
        for operand in results or inputs[_SELECTING_OPS.get(op.type, slice(1 if op.type == "Sum" else None))]:
            if (bound := visit_tensor(operand.ref())) is None:
                return None
            bounds.append(bound)
        maximum = combine([bound.maximum for bound in bounds])
        if op.type == "Sub" and not (bounds[0].is_constant and maximum == 1):  # only `1 - p` is never negative
            return None
        if op.type == "RealDiv" and not bounds[1].is_constant:
            maximum = math.inf
        if op.type in ("Sum", *_MATRIX_PRODUCT_OPS) and not _has_softmax_weights(op):
            maximum = math.inf
        return _Bound(maximum, all(bound.is_constant for bound in bounds))

    return visit_tensor(output.ref())


def _skip_layout_ops(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type in _RANGE_PRESERVING_OPS:
        tensor = tensor.op.inputs[0]
    return tensor


def _is_normalized(op: tf.Operation) -> bool:
    """Recognize `x / sum(x)` and `exp(log_softmax(x))`."""
    if op.type == "Exp":
        return bool(_skip_layout_ops(op.inputs[0]).op.type == "LogSoftmax")
    if op.type not in ("RealDiv", "DivNoNan"):
        return False
    total = _skip_layout_ops(op.inputs[1]).op
    if total.type == "AddV2" and total.inputs[1].op.type == "Const":  # an epsilon
        total = total.inputs[0].op
    return total.type == "Sum" and _skip_layout_ops(total.inputs[0]) is _skip_layout_ops(op.inputs[0])


def _has_softmax_weights(op: tf.Operation) -> bool:
    """Return whether a sum or matrix product is a weighted average, as in a mixture of experts."""
    if op.type == "Sum" and (op := _skip_layout_ops(op.inputs[0]).op).type != "Mul":
        return False
    return any(_skip_layout_ops(factor).op.type == "Softmax" for factor in op.inputs)


def _is_linear(output: tf.Tensor) -> bool:
    op = _skip_layout_ops(output).op
    if op.type == "Pack":  # the time steps of TimeDistributed
        return _is_linear(op.inputs[0])
    return op.type in ("BiasAdd", "AddV2") and _skip_layout_ops(op.inputs[1]).op.type == "ReadVariableOp"

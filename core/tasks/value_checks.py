"""Conditions on the values of targets and weights. The same conditions apply to whole arrays and to traced batches."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from core.common.errors import UsageError


class ValueCheck(NamedTuple):
    values: Any
    """A NumPy array or a tensor whose first axis is the example."""
    is_valid: Any
    """Whether each of `values` meets the requirement."""
    subject: str
    """What a value is, such as "label"."""
    requirement: str


def raise_if_invalid(checks: Iterable[ValueCheck], location: str) -> None:
    """Raise a `UsageError` for the first invalid value. `location` is such as "the train split"."""
    for check in checks:
        if not (is_valid := np.asarray(check.is_valid)).all():
            index = np.unravel_index(is_valid.argmin(), is_valid.shape)
            value = np.format_float_positional(np.asarray(check.values)[index] * 1.0, precision=6, trim="-")
            raise UsageError(f"Row {index[0]} of {location} has the {check.subject} {value}. {check.requirement}")


def list_weight_checks(weights: Any) -> list[ValueCheck]:
    tensors = [to_comparable(x) for x in tf.nest.flatten(weights) if x is not None and x.dtype != tf.string]
    requirement = "Sample weights must be finite and not negative."
    return [ValueCheck(x, (x >= 0) & (x < np.inf), "sample weight", requirement) for x in tensors]


def to_comparable(values: Any) -> Any:
    """Cast a tensor to float32, because TensorFlow compares only equal dtypes. An array is not copied."""
    return tf.cast(values, tf.float32) if tf.is_tensor(values) else values


def is_integer(values: Any) -> Any:
    return values == (tf.floor if tf.is_tensor(values) else np.floor)(values)


def sum_last_axis(values: Any) -> Any:
    return tf.reduce_sum(values, -1) if tf.is_tensor(values) else values.sum(-1)

"""Every variable that a run's future depends on, and snapshots of their values."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from core.compat.tensorflow_internals import reference_buffer


class VariableStore(dict[str, tf.Variable]):
    """Variables under keys such as `weights/3`. Keras' own paths can repeat, and differ between builds.

    A variable that is in several `groups` belongs to the first.
    """

    def __init__(self, groups: Mapping[str, Iterable[keras.Variable | tf.Variable]]) -> None:
        seen: set[int] = set()
        for group, members in groups.items():
            variables = {id(each): each for each in map(to_tf_variable, members) if id(each) not in seen}
            self.update({f"{group}/{index}": variable for index, variable in enumerate(variables.values())})
            seen |= variables.keys()

    def take_snapshot(self) -> dict[str, tf.Tensor]:
        """Return the current values. Nothing is copied until a variable is next written."""
        return {key: reference_buffer(variable) for key, variable in self.items()}

    def assign(self, values: Mapping[str, Any]) -> None:
        """Assign tensors or arrays by key."""
        for key, value in values.items():
            dtype = self[key].dtype.as_numpy_dtype
            self[key].assign(value if tf.is_tensor(value) else value.astype(dtype), read_value=False)

    @contextmanager
    def preserve_values(self) -> Iterator[None]:
        """Roll back every change that the block makes to the variables."""
        snapshot = self.take_snapshot()
        try:
            yield
        finally:
            self.assign(snapshot)


def to_tf_variable(variable: keras.Variable | tf.Variable) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable

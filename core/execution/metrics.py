"""Accumulates the loss terms and the task's metrics inside the compiled call."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from core.common.errors import UsageError
from core.common.settings import Mode
from core.compat.keras_internals import get_metric_mode
from core.execution.variables import to_tf_variable
from core.storage.checkpoint_format import Arrays
from core.tasks.metrics import broadcast_weights
from core.tasks.task import Loss, Task

_MAX_EXPANDED_LENGTH = 100
_RESERVED_NAMES = ("step", "split", "epoch", "examples", "elapsed", "learning_rate", "phase")


class LossTerm(NamedTuple):
    """A loss term as two sums, which are additive over microbatches, replicas and batches."""

    total: tf.Tensor
    weight: tf.Tensor

    @classmethod
    def from_loss(cls, loss: Loss, batch_size: int | tf.Tensor) -> LossTerm:
        values = tf.convert_to_tensor(loss.values)
        values = values if values.dtype == tf.float64 else tf.cast(values, tf.float32)
        if values.shape.rank == 0:
            if loss.weights is not None:
                raise UsageError("A loss returns one number for the whole batch. Weights need one value per example.")
            count = tf.cast(batch_size, values.dtype)
            return cls(values * count, count)
        if loss.weights is None:
            return cls(tf.reduce_sum(values), tf.cast(tf.size(values), values.dtype))
        weights = broadcast_weights(tf.cast(loss.weights, values.dtype), values)
        return cls(tf.reduce_sum(tf.math.multiply_no_nan(values, weights)), tf.reduce_sum(weights))

    def compute_mean(self) -> tf.Tensor:
        return tf.cast(tf.math.divide_no_nan(self.total, tf.stop_gradient(self.weight)), tf.float32)


class MetricAccumulators:
    def __init__(self, task: Task) -> None:
        self._task = task
        self.loss_scales: dict[str, float] = {}
        self.loss_sums: dict[str, tf.Variable] = {}
        self.learning_rate = tf.Variable(0.0, trainable=False)

    def add_losses(self, losses: Mapping[str, Loss], batch_size: int | tf.Tensor) -> dict[str, LossTerm]:
        terms = {name: LossTerm.from_loss(loss, batch_size) for name, loss in losses.items()}
        for name, term in terms.items():
            if name not in self.loss_sums:
                with tf.init_scope():  # float64 keeps the sum of a million steps accurate
                    self.loss_sums[name] = tf.Variable(np.zeros(2), trainable=False)
            self.loss_scales[name] = losses[name].scale
            self.loss_sums[name].assign_add(tf.stop_gradient(tf.cast(tf.stack(term), tf.float64)))
        return terms

    def read_results(self) -> tuple[dict[str, float], Arrays]:
        """Return the scalar results and the array results."""
        sums = {name: variable.numpy() for name, variable in self.loss_sums.items()}
        means = {name: float(total / weight) for name, (total, weight) in sums.items() if weight}
        if not means:
            return {}, {}
        scalars = {"loss": sum(self.loss_scales[name] * mean for name, mean in means.items())}
        scalars |= {name: mean for name, mean in means.items() if name != "loss"}
        arrays = {}
        for name, _, value in self._list_results():
            if np.size(value) == 1:
                scalars[name] = float(np.asarray(value).item())
            else:
                arrays[name] = np.asarray(value)
        return scalars, arrays

    def read_training_metrics(self) -> dict[str, float]:
        scalars, _ = self.read_results()
        # Convert through the shortest decimal, so that a rate of 0.001 is not logged as 0.0010000000474974513.
        return scalars and scalars | {"learning_rate": float(str(self.learning_rate.numpy()))}

    def list_variables(self) -> list[tf.Variable]:
        metric_variables = (to_tf_variable(each) for metric in self._task.metrics.values() for each in metric.variables)
        return [*self.loss_sums.values(), *metric_variables]

    def reset(self) -> None:
        for variable in self.loss_sums.values():
            variable.assign(np.zeros(2), read_value=False)
        for metric in self._task.metrics.values():
            metric.reset_state()

    def list_modes(self) -> dict[str, Mode | None]:
        """Return each scalar that an evaluation reports, with "min", "max", or None if the direction is unknown."""
        modes: list[tuple[str, Mode | None]] = [(name, "min") for name in dict.fromkeys(["loss", *self.loss_sums])]
        modes += [(name, get_metric_mode(metric)) for name, metric, x in self._list_results() if np.size(x) == 1]
        modes += [(evaluator.name, evaluator.mode) for evaluator in self._task.evaluators]
        names = [*_RESERVED_NAMES, *(name for name, _ in modes)]
        for name, _ in modes:
            if names.count(name) > 1:
                raise UsageError(f'Two results are named "{name}". Metric names must be unique.')
        return dict(modes)

    def _list_results(self) -> list[tuple[str, keras.Metric, Any]]:
        results = []
        for name, metric in self._task.metrics.items():
            result = metric.result()
            if isinstance(result, Mapping):
                prefix = name.removesuffix(metric.name)
                results += [(prefix + key, metric, value) for key, value in result.items()]
            else:
                results.append((name, metric, result))
                if np.ndim(result) == 1 and 1 < len(result) <= _MAX_EXPANDED_LENGTH:
                    results += [(f"{name}/{i}", metric, value) for i, value in enumerate(np.asarray(result))]
        return results

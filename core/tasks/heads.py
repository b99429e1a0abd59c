"""One output of a supervised model, with its loss and its metrics."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from core.common.arguments import bind_arguments
from core.common.errors import UsageError
from core.compat.keras_internals import get_logits, get_loss_function, get_mask, set_logits
from core.tasks.masks import get_recovered_mask
from core.tasks.metrics import PerClass, broadcast_weights, update_metric
from core.tasks.names import Spec, create_keras_object, is_named, resolve_name
from core.tasks.probabilities import OutputKind, classify_output, convert_to_logits
from core.tasks.series import Derive, get_callable_name
from core.tasks.task import Loss


class Head:
    def __init__(self, loss: Spec, scale: float | None, class_weights: Any, output_kind: OutputKind) -> None:
        self.output_kind, self.has_default_loss = output_kind, loss is None
        if loss is None:
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=output_kind != "probabilities")
        loss = create_keras_object("losses", loss)
        if getattr(loss, "reduction", None) == "sum":
            raise UsageError(f'The loss {loss.name} has reduction="sum", but a loss is always a weighted mean.')
        if isinstance(loss, keras.losses.Loss) and type(loss).__call__ is not keras.losses.Loss.__call__:
            raise UsageError(f"The loss {loss.name} overrides __call__. Its `call` must return a value per example.")
        self.loss, self.scale, self.class_weights = loss, 1.0 if scale is None else scale, class_weights
        self.metrics: dict[str, keras.Metric] = {}
        self.width: int | None = None
        self.has_one_hot_targets = self.has_variable_length = False
        self._probability_metrics: set[str] = set()

        function = get_loss_function(loss)
        self.loss_name: str = getattr(function.func if isinstance(function, partial) else function, "__name__", "")
        config = loss.get_config() if isinstance(loss, keras.losses.Loss) else getattr(loss, "keywords", {})
        self.from_logits = bool(config.get("from_logits"))
        self.ignored_class: int | None = config.get("ignore_class")
        self.is_built_in = isinstance(loss, keras.losses.Loss) and type(loss).__module__.startswith("keras.")
        self.is_sparse = self.loss_name == "sparse_categorical_crossentropy"
        self.is_binary = self.loss_name.startswith("binary_")

    def set_shapes(self, target: tf.Tensor, output: tf.Tensor, *, has_variable_length: bool) -> None:
        """`has_variable_length` is whether the number of tokens per example may differ between batches."""
        self.width, self.has_variable_length = output.shape[-1] if output.shape.rank > 1 else 1, has_variable_length
        has_same_shape = target.shape.rank == output.shape.rank and target.shape[-1] == self.width
        self.has_one_hot_targets = self.width != 1 and has_same_shape

    def add_metric(self, spec: Spec, target: tf.Tensor, output: tf.Tensor, classes: Sequence[Any] | None) -> None:
        if is_named(spec):
            name, kind, arguments = resolve_name("metrics", spec)
            if kind == "accuracy":
                metric = self._create_accuracy(target, output, name=name, **arguments)
            elif kind == "per_class":
                metric = bind_arguments(PerClass, {"classes": classes} | arguments, name)()
            else:
                metric = create_keras_object("metrics", spec, name=name)
            # Keras' metrics take probabilities. Those that only rank the outputs also accept logits.
            only_ranks = "Categorical" in type(metric).__name__ and "Accuracy" in type(metric).__name__
            needs_probabilities = not only_ranks and not arguments.get("from_logits")
        else:
            is_metric = isinstance(spec, keras.metrics.Metric)
            metric = spec if is_metric else keras.metrics.MeanMetricWrapper(spec, get_callable_name(spec))
            needs_probabilities = isinstance(metric, PerClass)
        if metric.name in self.metrics:
            raise UsageError(f'Two metrics are named "{metric.name}". Metric names must be unique.')
        self.metrics[metric.name] = metric
        if needs_probabilities and self.from_logits:
            self._probability_metrics.add(metric.name)

    def compute_loss(self, target: tf.Tensor, output: tf.Tensor, weights: tf.Tensor, training: bool) -> Loss:
        weights, recovered_mask = self._combine_weights(target, output, weights), self._get_token_mask(target, output)
        if training and self.class_weights is not None:
            weights = _multiply_weights(weights, self._gather_class_weights(target))
        function = self.loss.call if isinstance(self.loss, keras.losses.Loss) else self.loss
        output = self._prepare_output(output)
        output = _add_last_axis(output) if self.is_built_in else output
        values = function(_align_target(tf.cast(target, output.dtype), output), output)
        if recovered_mask is not None and len(values.shape) != 1:  # a loss per sequence handles its own padding
            weights = _multiply_weights(weights, recovered_mask)
        return Loss(values, weights, self.scale)

    def update_metrics(self, target: tf.Tensor, output: tf.Tensor, weights: tf.Tensor) -> None:
        weights = example_weights = self._combine_weights(target, output, weights)
        if (recovered_mask := self._get_token_mask(target, output)) is not None:
            weights = _multiply_weights(weights, recovered_mask)
        needs_scaling = self.has_variable_length and weights is not None and weights.shape.rank > 1
        output = _add_last_axis(self._prepare_output(output))
        if weights is not None and weights.shape.rank < output.shape.rank - 1:
            weights = broadcast_weights(weights, output[..., 0])
        if self.ignored_class is not None:  # its weight is 0, but the metrics still need a valid class
            target = tf.where(tf.cast(target, tf.float32) == self.ignored_class, tf.zeros_like(target), target)
        for name, metric in self.metrics.items():
            activation = tf.sigmoid if self.is_binary else tf.nn.softmax
            prediction = activation(output) if name in self._probability_metrics else output
            is_mean = isinstance(metric, keras.metrics.MeanMetricWrapper)
            metric_weights = _scale_by_length(weights) if is_mean and needs_scaling else weights
            update_metric(metric, _align_target(target, output), prediction, metric_weights, example_weights)

    def create_postprocess(self, width: int, classes: Sequence[Any] | None) -> list[Derive]:
        """For a classifier, derive `prediction`, and if the classes have names, the target's name as `label`."""
        if "crossentropy" not in self.loss_name or (self.is_binary and width > 1):
            return []
        indices = list(range(max(2, width)))
        has_names = classes is not None and len(classes) == len(indices) and list(classes) != indices
        names = np.array(classes if has_names else indices)

        def predict_class(output: NDArray[Any]) -> Any:
            predicted = output.argmax(-1) if width > 1 else output[..., 0] > (0 if self.from_logits else 0.5)
            return names[predicted.astype(int)]

        def get_label(target: NDArray[Any], output: NDArray[Any]) -> Any:
            labels = target.argmax(-1) if width > 1 and target.shape == output.shape else target
            return names.take(labels.reshape(output.shape[:-1]).astype(int), mode="clip")

        return [Derive("prediction", predict_class), *[Derive("label", get_label, ["target", "output"])] * has_names]

    def _prepare_output(self, output: tf.Tensor) -> tf.Tensor:
        """Convert to float32, and to logits for a model that outputs probabilities in inference only."""
        if self.from_logits and classify_output(output) == "probabilities":
            return convert_to_logits(_to_float32(output), is_binary=self.is_binary)
        return _to_float32(output)

    def _create_accuracy(self, target: tf.Tensor, output: tf.Tensor, **arguments: Any) -> keras.Metric:
        if self.is_binary or output.shape[-1] == 1:
            return keras.metrics.BinaryAccuracy(**arguments)
        if target.shape.rank == output.shape.rank and target.shape[-1] == output.shape[-1]:
            return keras.metrics.CategoricalAccuracy(**arguments)
        return keras.metrics.SparseCategoricalAccuracy(**arguments)

    def _combine_weights(self, target: tf.Tensor, output: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        """Multiply the sample weights by the model's mask, and zero them for the class that the loss ignores."""
        is_counted = None if self.ignored_class is None else tf.cast(target, tf.float32) != self.ignored_class
        return _multiply_weights(_multiply_weights(weights, get_mask(output)), is_counted)

    def _get_token_mask(self, target: tf.Tensor, output: tf.Tensor) -> tf.Tensor | None:
        """Return the mask that Keras has dropped, if there is a target for each of its tokens."""
        if (mask := get_recovered_mask(output)) is None or self.loss_name == "ctc":
            return None
        return mask if mask.shape.is_compatible_with(target.shape[: mask.shape.rank]) else None

    def _gather_class_weights(self, target: tf.Tensor) -> tf.Tensor:
        table, class_weights = np.ones(max(2, self.width or 0), "float32"), self.class_weights
        for label, weight in class_weights.items() if isinstance(class_weights, Mapping) else enumerate(class_weights):
            if not (re.fullmatch(r"\d+(\.0)?|True|False", str(label)) and float(label) < len(table)):
                raise UsageError(f"class_weights names the class {label}, but they are 0 to {len(table) - 1}.")
            table[int(float(label))] = weight
        if not (table.min() >= 0 and np.isfinite(table.max())):
            raise UsageError(f"class_weights must be finite and not negative, got {class_weights}.")
        labels = tf.argmax(target, -1) if self.has_one_hot_targets else tf.cast(target, tf.int64)
        return tf.gather(table, tf.clip_by_value(labels, 0, len(table) - 1))


def _to_float32(output: tf.Tensor) -> tf.Tensor:
    """Losses and metrics are never computed in half precision."""
    if output.dtype not in (tf.float16, tf.bfloat16):
        return output
    converted = tf.cast(output, tf.float32)
    if (logits := get_logits(output)) is not None:
        set_logits(converted, tf.cast(logits, tf.float32))
    return converted


def _add_last_axis(output: tf.Tensor) -> tf.Tensor:
    """Keras averages over the last axis, which would be the batch axis of a rank-1 output."""
    return output[:, None] if output.shape.rank == 1 else output


def _align_target(target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    """Shape `(n,)` with `(n, 1)` would broadcast to `(n, n)`."""
    if target.shape.rank == output.shape.rank - 1 and output.shape[-1] == 1:
        return target[..., None]
    if target.shape.rank == output.shape.rank + 1 and target.shape[-1] == 1:
        return target[..., 0]
    return target


def _scale_by_length(weights: tf.Tensor) -> tf.Tensor:
    """Keras averages token weights over each example, so a token would count less the longer its batch is padded."""
    return weights * tf.cast(tf.reduce_prod(tf.shape(weights)[1:]), weights.dtype)


def _multiply_weights(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    factors = [tf.cast(factor, tf.float32) for factor in (first, second) if factor is not None]
    if len(factors) < 2:
        return factors[0] if factors else None
    coarse, fine = sorted(factors, key=lambda factor: factor.shape.rank)
    return broadcast_weights(coarse, fine) * fine

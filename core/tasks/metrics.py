"""Per-class metrics from one confusion matrix, and metric updates that count each example by its weight."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from core.common.errors import UsageError, unknown
from core.compat.keras_internals import get_mask, get_metric_function, mark_higher_is_better, override_metric_values
from core.data.batch import Nest


@keras.saving.register_keras_serializable("hooktrain")
class PerClass(keras.metrics.Metric):
    """Precision, recall and F1 (Dice) of each class, their macro means, and the `confusion` matrix.

    Labels are integers or one-hot, for each example or time step. The means exclude the classes that
    occur in no target, and those in `ignore`, by index or name. A single output is a probability.
    """

    def __init__(
        self,
        ignore: Sequence[int | str] = (),
        classes: Sequence[Any] | None = None,
        name: str = "per_class",
        dtype: str = "float64",
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        mark_higher_is_better(self)
        self.ignore = tuple(ignore)
        self.classes = None if classes is None else tuple(classes)
        self.confusion: keras.Variable | None = None

    def update_state(self, y_true: tf.Tensor, y_pred: tf.Tensor, sample_weight: tf.Tensor | None = None) -> None:
        y_true, y_pred = tf.convert_to_tensor(y_true), tf.convert_to_tensor(y_pred)
        width = y_pred.shape[-1]
        class_count = max(2, width)
        if self.confusion is None:
            self.confusion = self._create_matrix(class_count)
        predictions = tf.cast(y_pred[..., 0] > 0.5, tf.int64) if width == 1 else tf.argmax(y_pred, -1)
        if width > 1 and y_true.shape.rank == y_pred.shape.rank and y_true.shape[-1] == width:
            y_true = tf.argmax(y_true, -1)
        labels = tf.reshape(tf.cast(y_true, tf.int64), tf.shape(predictions))
        weights = tf.cast((labels >= 0) & (labels < class_count), self.dtype)
        if sample_weight is not None:
            weights *= broadcast_weights(tf.cast(sample_weight, self.dtype), weights)
        cells = tf.clip_by_value(labels, 0, class_count - 1) * class_count + predictions
        counts = tf.math.unsorted_segment_sum(weights, cells, class_count * class_count)
        self.confusion.assign_add(tf.reshape(counts, [class_count, class_count]))

    def result(self) -> dict[str, Any]:
        """`confusion[i, j]` is the weight of class `i` predicted as class `j`."""
        if self.confusion is None:
            return {}
        matrix = tf.convert_to_tensor(self.confusion)
        correct, actual, predicted = tf.linalg.diag_part(matrix), tf.reduce_sum(matrix, 1), tf.reduce_sum(matrix, 0)
        scores = {
            "precision": tf.math.divide_no_nan(correct, predicted),
            "recall": tf.math.divide_no_nan(correct, actual),
            "f1": tf.math.divide_no_nan(2 * correct, actual + predicted),
        }
        included = (actual > 0) & self._is_included
        results = {f"macro_{name}": tf.reduce_mean(values[included]) for name, values in scores.items()}
        for name, values in scores.items():
            results |= {f"{name}/{label}": x for label, x in zip(self._labels, tf.unstack(values), strict=True)}
        return results | {"confusion": matrix}

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "ignore": self.ignore, "classes": self.classes}

    def _create_matrix(self, class_count: int) -> keras.Variable:
        has_names = self.classes is not None and len(self.classes) == class_count
        self._labels = tuple(map(str, self.classes if has_names and self.classes else range(class_count)))
        for item in self.ignore:
            if isinstance(item, str) and item not in self._labels:
                raise unknown(f'There is no class "{item}" to ignore.', item, self._labels, "Classes")
        self._is_included = [i not in self.ignore and label not in self.ignore for i, label in enumerate(self._labels)]
        with tf.init_scope():
            return self.add_variable((class_count, class_count), "zeros", self.dtype, name="confusion")


def update_metric(metric: keras.Metric, target: Nest, output: Nest, weights: Nest, example_weights: Nest) -> None:
    """Call `metric.update_state`, such that a function's mean over the batch counts once for each example.

    If `weights` are per token and the function returns a value per example, `example_weights` apply instead.
    """
    if (function := get_metric_function(metric)) is None:
        metric.update_state(target, output, sample_weight=weights)
        return
    values, first_output = function(target, output), tf.nest.flatten(output)[0]
    values = values if tf.is_tensor(values) else tf.convert_to_tensor(values)
    if values.shape.rank == 0 or (values.shape.num_elements() == 1 and first_output.shape[:1] != [1]):
        if weights is not None or get_mask(output) is not None:
            raise UsageError(
                f'The metric "{metric.name}" returns one number for the whole batch. '
                "Sample weights and masks need one value per example or token, so remove the mean over the batch."
            )
        values = tf.broadcast_to(tf.reshape(values, []), tf.shape(first_output)[:1])
    elif values.shape.rank == 1 and tf.is_tensor(weights) and weights.shape.rank > 1 and weights.shape[1] != 1:
        weights = example_weights
    with override_metric_values(metric, values):
        metric.update_state(target, output, sample_weight=weights)


def broadcast_weights(weights: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Broadcast weights over `values` from the left: an example's weight applies to each of its tokens."""
    while weights.shape.rank > values.shape.rank:
        weights = tf.squeeze(weights, -1)
    while weights.shape.rank < values.shape.rank:
        weights = weights[..., None]
    return tf.broadcast_to(weights, tf.shape(values))

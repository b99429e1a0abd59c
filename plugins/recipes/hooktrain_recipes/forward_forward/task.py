"""`task=forward_forward`: each layer learns independently to distinguish true labels from negative labels."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat

import core
from hooktrain_recipes.forward_forward.network import Network

type NamedTensors = dict[str, tf.Tensor]

# The sign of the goodness margin in the loss.
_POSITIVE, _NEGATIVE = 1.0, -1.0


class ForwardForward(core.Task):
    """Trains each layer to have high goodness under the true label, and low goodness under a negative label.

    A split whose name ends in `positive` or `negative` uses only that kind of label. Other splits use both.

    Args:
        model: A `Network`.
        optimizer: The optimizer, or its name. Each layer and the head get their own copy.
        threshold: The goodness that true labels should exceed, and negative labels should not.
        hard_negatives: Fraction of negative labels sampled from the head's predictions, while the head trains.
        classify: The classifier whose result is reported as `accuracy`.
        phases: Which layers train in which phase.

    Raises:
        UsageError: `model` is not a `Network`.
    """

    def __init__(
        self,
        model: keras.Model,
        optimizer: keras.Optimizer | str | Mapping[str, Any] = "adam",
        threshold: PositiveFloat = 8.0,
        hard_negatives: Annotated[float, Field(ge=0, le=1)] = 0.7,
        classify: Literal["goodness", "head"] = "goodness",
        phases: Sequence[core.Phase | Mapping[str, Any]] = (),
    ) -> None:
        if not isinstance(model, Network):
            raise core.UsageError(f"task=forward_forward requires model=forward_forward, got {type(model).__name__}.")
        outputs_by_metric = {"goodness_accuracy": "goodness", "head_accuracy": "head", "accuracy": classify}
        evaluators = [
            core.Evaluator(accuracy, f"output.{output}", name=metric, mode="max")
            for metric, output in outputs_by_metric.items()
        ]
        super().__init__(model, optimizer, phases=phases, evaluators=evaluators)
        self.threshold = threshold
        self.hard_negatives = hard_negatives
        self.classify = classify

    def outputs(self, batch: core.Batch, training: bool) -> NamedTensors:
        """Return all class scores in evaluation. In training, return only the head's logits, if it is trainable."""
        if not training:
            scores: NamedTensors = self.model(batch.inputs)
            return scores
        return {"head": self.model.compute_head_logits(batch.inputs)} if self.model.head.trainable else {}

    def losses(self, batch: core.Batch, outputs: NamedTensors, training: bool) -> dict[str, core.Loss]:
        """Return one loss per layer and one for the head. In training, frozen layers have none."""
        labels = tf.cast(batch.targets, tf.int32)
        if training:
            layer_losses = self._compute_sampled_losses(batch.inputs, labels, outputs)
        else:
            layer_losses = self._compute_expected_losses(labels, outputs)
        if "head" in outputs:
            logits = tf.cast(outputs["head"], tf.float32)
            layer_losses["head"] = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        return {f"{name}_loss": core.Loss(values, batch.weights) for name, values in layer_losses.items()}

    def updates(self) -> list[core.Update]:
        """Return an update for each layer and for the head, each with its own optimizer and loss."""
        return [
            core.Update(self.optimizer.from_config(self.optimizer.get_config()), layer.weights, [f"{layer.name}_loss"])
            for layer in [*self.model.stack, self.model.head]
        ]

    def sample_negative_labels(self, labels: tf.Tensor, head_logits: tf.Tensor | None = None) -> tf.Tensor:
        """Sample an incorrect label for each example. This runs inside the step, so each epoch has new labels.

        Args:
            labels: The true class indices.
            head_logits: The head's logits, for hard negatives. With None, sampling is uniform.

        Returns:
            Class indices that differ from `labels`.
        """
        is_true_label = tf.one_hot(labels, self.model.classes, True, False)
        probabilities = tf.where(is_true_label, 0.0, 1 / (self.model.classes - 1))
        if head_logits is not None:
            negative_logits = tf.where(is_true_label, -np.inf, tf.cast(tf.stop_gradient(head_logits), tf.float32))
            probabilities += self.hard_negatives * (tf.nn.softmax(negative_logits) - probabilities)
        # The Gumbel-max trick in exponential form. The true label's score is negative, so it is never the maximum.
        exponential_noise = -tf.math.log(tf.random.uniform(tf.shape(probabilities)))
        return tf.argmax(tf.where(is_true_label, -1.0, probabilities / exponential_noise), -1, tf.int32)

    def _compute_sampled_losses(self, images: tf.Tensor, labels: tf.Tensor, outputs: NamedTensors) -> NamedTensors:
        """Compute the loss of each trainable layer, with one sampled negative label per image."""
        hidden_layers, signs = self.model.stack, self._get_label_signs()
        depth = max((number for number, layer in enumerate(hidden_layers, 1) if layer.trainable), default=0)
        if not depth:
            return {}
        candidate_labels = tf.stack(
            [
                labels if sign == _POSITIVE else self.sample_negative_labels(labels, outputs.get("head"))
                for sign in signs
            ]
        )
        layer_goodness = self.model.compute_layer_goodness(images, candidate_labels, depth)
        return {
            layer.name: tf.reduce_mean(self._compute_logistic_loss(goodness, tf.constant(signs)[:, None]), 0)
            for layer, goodness in zip(hidden_layers, layer_goodness, strict=False)
            if layer.trainable
        }

    def _compute_expected_losses(self, labels: tf.Tensor, outputs: NamedTensors) -> NamedTensors:
        """Compute the loss of every layer, averaged over all negative labels, which evaluation has already scored."""
        signs, one_hot_labels = self._get_label_signs(), tf.one_hot(labels, self.model.classes)[:, None]
        label_weights = {_POSITIVE: one_hot_labels, _NEGATIVE: (1 - one_hot_labels) / (self.model.classes - 1)}
        terms = [label_weights[sign] * self._compute_logistic_loss(outputs["by_layer"], sign) for sign in signs]
        losses = tf.add_n(terms) / len(signs)
        return {layer.name: tf.reduce_sum(losses[:, index], -1) for index, layer in enumerate(self.model.stack)}

    def _compute_logistic_loss(self, goodness: tf.Tensor, sign: tf.Tensor | float) -> tf.Tensor:
        return tf.nn.softplus(sign * (self.threshold - goodness))

    def _get_label_signs(self) -> list[float]:
        """Return the kinds of label that the current split uses."""
        if self.split.endswith("positive"):
            return [_POSITIVE]
        return [_NEGATIVE] if self.split.endswith("negative") else [_POSITIVE, _NEGATIVE]


def accuracy(scores: NDArray[np.floating], labels: NDArray[np.integer]) -> float:
    """Return the fraction of rows in `scores`, examples × classes, whose maximum is at the index in `labels`."""
    return float(np.mean(np.argmax(scores, -1) == labels))

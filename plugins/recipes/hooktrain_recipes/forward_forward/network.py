"""A network whose layers pass on only normalized activations, and no gradient."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import layers

LABEL_SCALE = 10.0
"""Multiplier of the one-hot label. It is one pixel among hundreds, so at unit scale the layers learn it slowly."""


def compute_goodness(activations: tf.Tensor) -> tf.Tensor:
    """Return the float32 mean square of `activations` over the last axis."""
    return tf.reduce_mean(tf.square(tf.cast(activations, tf.float32)), -1)


def normalize_and_detach(activations: tf.Tensor) -> tf.Tensor:
    """Scale each row to a goodness of 1, so that the next layer cannot reuse this goodness, and stop the gradient."""
    scale = tf.cast(tf.math.rsqrt(compute_goodness(activations) + 1e-8), activations.dtype)
    return tf.stop_gradient(activations * scale[:, None])


@keras.saving.register_keras_serializable("hooktrain_recipes")
class Overlay(keras.Layer):
    """A dense ReLU layer over an image whose first pixels are replaced by a label.

    The image's and the label's terms are computed separately, so each image is multiplied by the kernel only once,
    for any number of candidate labels.

    Args:
        units: Number of output units.
        **kwargs: Passed to `keras.Layer`.
    """

    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units

    def build(self, images_shape: Sequence[int | None], labels_shape: Sequence[int | None]) -> None:
        self.kernel = self.add_weight((images_shape[-1], self.units), "glorot_uniform", name="kernel")
        self.bias = self.add_weight((self.units,), "zeros", name="bias")

    def call(self, images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Compute the activations of each image under each candidate label.

        Args:
            images: Flattened images, examples × pixels.
            labels: Label distributions, candidates × examples × classes.

        Returns:
            Activations, (candidates · examples) × units.
        """
        class_count = labels.shape[-1]
        pixels = images[:, class_count:]
        pixels = normalize_and_detach(pixels - tf.reduce_mean(pixels, -1, keepdims=True))
        image_term = tf.matmul(tf.pad(pixels, [[0, 0], [class_count, 0]]), self.kernel) + self.bias
        label_term = tf.matmul(tf.reshape(labels, [-1, class_count]) * LABEL_SCALE, self.kernel[:class_count])
        activations = tf.nn.relu(image_term + tf.reshape(label_term, [labels.shape[0], -1, self.units]))
        return tf.reshape(activations, [-1, self.units])


@keras.saving.register_keras_serializable("hooktrain_recipes")
class Network(keras.Model):
    """Forward-Forward layers, with a softmax head over all of their activations.

    Args:
        hidden: Number of units in each hidden layer.
        classes: Number of classes.
        **kwargs: Passed to `keras.Model`.
    """

    def __init__(self, hidden: Sequence[int], classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.classes = classes
        self.flatten = layers.Flatten(name="flatten")
        # Keras stores weights under these attribute names, so renaming one would break existing weight files.
        self.stack: list[keras.Layer] = [
            Overlay(hidden[0], name="layer1"),
            *(layers.Dense(units, "relu", name=f"layer{number}") for number, units in enumerate(hidden[1:], 2)),
        ]
        self.head = layers.Dense(classes, kernel_initializer="zeros", name="head")

    def build(self, input_shape: Sequence[int | None]) -> None:
        self.flatten.build(input_shape)
        self.stack[0].build(self.flatten.compute_output_shape(input_shape), (None, None, self.classes))
        for previous_layer, layer in zip(self.stack, self.stack[1:], strict=False):
            layer.build((None, previous_layer.units))
        self.head.build((None, sum(layer.units for layer in self.stack)))

    def call(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        """Score every class for each image.

        Args:
            images: A batch of images.

        Returns:
            `by_layer`, the goodness as examples × layers × classes; `goodness`, its sum over the layers; and `head`,
            the head's logits.
        """
        all_labels = tf.tile(tf.range(self.classes)[:, None], [1, tf.shape(images)[0]])
        by_layer = tf.transpose(tf.stack(self.compute_layer_goodness(images, all_labels)), [2, 0, 1])
        return {"goodness": tf.reduce_sum(by_layer, 1), "by_layer": by_layer, "head": self.compute_head_logits(images)}

    def compute_layer_goodness(self, images: tf.Tensor, labels: tf.Tensor, depth: int | None = None) -> list[tf.Tensor]:
        """Compute each layer's goodness for each image under each candidate label.

        Args:
            images: A batch of images.
            labels: Class indices, candidates × examples.
            depth: Number of layers to compute. Defaults to all.

        Returns:
            One tensor per layer, with the shape of `labels`.
        """
        layer_activations = self._compute_activations(images, tf.one_hot(labels, self.classes), depth)
        return [tf.reshape(compute_goodness(activations), [labels.shape[0], -1]) for activations in layer_activations]

    def compute_head_logits(self, images: tf.Tensor) -> tf.Tensor:
        """Return the head's logits for `images`, from all layers' activations under a uniform label."""
        uniform_labels = tf.fill([1, tf.shape(images)[0], self.classes], 1 / self.classes)
        layer_activations = self._compute_activations(images, uniform_labels)
        return self.head(tf.concat([normalize_and_detach(activations) for activations in layer_activations], -1))

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "hidden": [layer.units for layer in self.stack], "classes": self.classes}

    def _compute_activations(self, images: tf.Tensor, labels: tf.Tensor, depth: int | None = None) -> list[tf.Tensor]:
        layer_activations = [self.stack[0](self.flatten(images), labels)]
        for layer in self.stack[1:depth]:
            layer_activations.append(layer(normalize_and_detach(layer_activations[-1])))
        return layer_activations

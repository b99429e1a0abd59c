"""A classifier made of three named blocks, which the `export` plugin writes separately."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import core


@keras.saving.register_keras_serializable("hooktrain_recipes")
class Blocks(keras.Model):
    """A multilayer perceptron with the blocks `pixels`, `features` and `head`.

    Args:
        hidden: Number of units in each hidden layer.
        dropout: Dropout rate after the last hidden layer.
        classes: Number of classes.
        **kwargs: Passed to `keras.Model`.
    """

    def __init__(self, hidden: Sequence[int], dropout: float, classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.hidden, self.dropout = tuple(hidden), dropout
        self.pixels = keras.Sequential([layers.Flatten(), layers.LayerNormalization()], name="pixels")
        hidden_layers = [layers.Dense(units, "relu") for units in hidden]
        self.features = keras.Sequential([*hidden_layers, layers.Dropout(dropout)], name="features")
        self.head = layers.Dense(classes, name="head")

    def build(self, input_shape: Sequence[int | None]) -> None:
        self.call(keras.Input(input_shape[1:]))

    def call(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Return the class logits of `images`."""
        return self.head(self.features(self.pixels(images), training=training))

    def summarize(self, split: str, series: core.Series) -> None:
        """Write a histogram of the model's confidence, and the images with the lowest confidence.

        Args:
            split: Name of the evaluated split.
            series: The split's first batch, with its `input` and `output`.
        """
        confidence = tf.reduce_max(tf.nn.softmax(series["output"]), -1)
        images = series["input"][np.argsort(confidence)]
        tf.summary.histogram("confidence", confidence)
        tf.summary.image("least_sure", images if images.ndim == 4 else np.atleast_3d(images)[..., None])

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "hidden": list(self.hidden), "dropout": self.dropout, "classes": self.head.units}

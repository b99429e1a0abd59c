"""The options of the `model` config group. Keras imports are deferred, so config validation does not wait for them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from pydantic import Field, PositiveInt

import core

if TYPE_CHECKING:  # validation evaluates annotations, and evaluating `core.Data` would import TensorFlow
    import keras

    from core import Data

type DropoutRate = Annotated[float, Field(ge=0, lt=1)]
type LayerWidths = Annotated[Sequence[PositiveInt], Field(min_length=1)]


def blocks(data: Data, hidden: LayerWidths = (128, 64), dropout: DropoutRate = 0.2) -> keras.Model:
    """Build a multilayer perceptron made of named blocks.

    Args:
        data: Provides the input shape and the number of classes.
        hidden: Number of units in each hidden layer.
        dropout: Dropout rate after the last hidden layer.

    Returns:
        A built `Blocks` model.
    """
    from hooktrain_recipes.blocks.network import Blocks

    model = Blocks(list(hidden), dropout, data.output_size, name="blocks")
    model.build(tuple(data.spec.inputs.shape))
    return model


def pronouncer(embedding: PositiveInt = 48, units: PositiveInt = 96) -> keras.Model:
    """Build the grapheme-to-phoneme model.

    Args:
        embedding: Size of the letter and phoneme embeddings.
        units: GRU units in each direction of the encoder. The decoder has twice as many.

    Returns:
        A built `Pronouncer` model.
    """
    from hooktrain_recipes.g2p.network import Pronouncer

    model = Pronouncer(embedding, units, name="pronouncer")
    model.build((None, None))
    return model


def forward_forward(data: Data, hidden: LayerWidths = (500, 500)) -> keras.Model:
    """Build the network that `task=forward_forward` trains.

    Args:
        data: Provides the input shape and the number of classes.
        hidden: Number of units in each hidden layer.

    Returns:
        A built `Network` model.
    """
    from hooktrain_recipes.forward_forward.network import Network

    model = Network(list(hidden), data.output_size, name="forward_forward")
    model.build(tuple(data.spec.inputs.shape))
    return model


def unet(data: Data, filters: LayerWidths = (16, 24, 32, 48), kernel_size: PositiveInt = 5) -> keras.Model:
    """Build a 1-D U-Net.

    Args:
        data: Provides the input shape and the number of classes.
        filters: Number of filters at each level. Each level has half the temporal resolution of the previous one.
        kernel_size: Size of every convolution kernel.

    Returns:
        A model that outputs class logits for each time step.

    Raises:
        UsageError: Examples are not time steps × channels, or their length cannot be halved at each level.
    """
    from keras import Input, Model, layers

    example_shape, total_stride = tuple(data.spec.inputs.shape[1:]), 2 ** (len(filters) - 1)
    if len(example_shape) != 2 or (example_shape[0] or 0) % total_stride:
        raise core.UsageError(
            "model=unet requires examples of time steps × channels, "
            f"with the number of time steps a multiple of {total_stride}, got shape {example_shape}."
        )

    def apply_conv_block(x: keras.KerasTensor, filter_count: int, name: str) -> keras.KerasTensor:
        x = layers.Conv1D(filter_count, kernel_size, padding="same", use_bias=False, name=name)(x)
        return layers.ReLU()(layers.BatchNormalization(momentum=0.9, name=f"{name}_norm")(x))

    x = inputs = Input((None, example_shape[1]))
    skip_connections = []
    for level, filter_count in enumerate(filters[:-1], 1):
        skip_connections.append(apply_conv_block(x, filter_count, f"down{level}"))
        x = layers.MaxPool1D()(skip_connections[-1])
    x = apply_conv_block(x, filters[-1], "bottom")
    for level, skip in reversed(list(enumerate(skip_connections, 1))):
        x = apply_conv_block(layers.Concatenate()([layers.UpSampling1D()(x), skip]), skip.shape[-1], f"up{level}")
    return Model(inputs, layers.Dense(data.output_size, name="head")(x), name="unet")


def resnet(data: Data, filters: LayerWidths = (24, 48), dropout: DropoutRate = 0.2) -> keras.Model:
    """Build a small residual network.

    Args:
        data: Provides the input shape and the number of classes.
        filters: Number of filters in each residual block. Each block has half the resolution of the previous one.
        dropout: Dropout rate before the output layer.

    Returns:
        A model that outputs class logits.

    Raises:
        UsageError: Examples are not images.
    """
    from keras import Input, Model, layers

    example_shape = tuple(data.spec.inputs.shape[1:])
    if len(example_shape) not in (2, 3):
        raise core.UsageError(
            f"model=resnet requires images of height × width (× channels), got shape {example_shape}."
        )

    def apply_conv_norm(
        x: keras.KerasTensor, filter_count: int, kernel_size: int, stride: int, name: str
    ) -> keras.KerasTensor:
        x = layers.Conv2D(filter_count, kernel_size, stride, "same", use_bias=False, name=name)(x)
        return layers.BatchNormalization(momentum=0.9, name=f"{name}_norm")(x)

    images = Input(example_shape)
    x = layers.ReLU()(apply_conv_norm(layers.Reshape((*example_shape, 1)[:3])(images), filters[0], 5, 2, "stem"))
    for index, filter_count in enumerate(filters, 1):
        shortcut = x if index == 1 else layers.Conv2D(filter_count, 2, 2, "same", name=f"block{index}_shortcut")(x)
        x = layers.ReLU()(apply_conv_norm(x, filter_count, 3, 1 if index == 1 else 2, f"block{index}_first"))
        x = layers.ReLU()(layers.Add()([apply_conv_norm(x, filter_count, 3, 1, f"block{index}_second"), shortcut]))
    x = layers.Dropout(dropout)(layers.Flatten()(x))
    return Model(images, layers.Dense(data.output_size, kernel_initializer="zeros", name="head")(x), name="resnet")

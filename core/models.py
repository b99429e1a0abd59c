"""The options of the `model` group. They infer their shapes from the data, and return logits."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from pydantic import Field, PositiveInt

from core.common.errors import UsageError

if TYPE_CHECKING:
    import keras

    from core.data.splits import Data

type Rate = Annotated[float, Field(ge=0, lt=1)]


def mlp(
    data: Data,
    hidden: Sequence[PositiveInt] = (256, 128),
    dropout: Rate = 0.2,
    activation: str = "relu",
    batch_norm: bool = False,
) -> keras.Model:
    """Dense layers over the flattened input."""
    from keras import Input, Sequential, layers

    from core.tasks.names import check_activation

    check_activation(activation)
    stack = [Input(_get_input_shape(data)), layers.Flatten(name="flatten")]
    for i, units in enumerate(hidden, 1):
        stack.append(layers.Dense(units, activation, name=f"hidden{i}"))
        stack += [layers.BatchNormalization(momentum=0.9, name=f"norm{i}")] if batch_norm else []
        stack += [layers.Dropout(dropout, name=f"dropout{i}")] if dropout else []
    return Sequential([*stack, *_create_head(data)], name="mlp")


def cnn(
    data: Data,
    filters: Sequence[PositiveInt] = (32, 64),
    kernel_size: PositiveInt = 3,
    hidden: Sequence[PositiveInt] = (128,),
    dropout: Rate = 0.3,
) -> keras.Model:
    """Convolutions, each followed by pooling, then dense layers."""
    from keras import Input, Sequential, layers

    shape = _get_input_shape(data)
    if len(shape) not in (2, 3):
        raise UsageError(f"model=cnn takes images of height × width (× channels), but examples are {shape}.")
    stack = [Input(shape), layers.Reshape((*shape, 1)[:3], name="image")]
    for i, count in enumerate(filters, 1):
        stack.append(layers.Conv2D(count, kernel_size, padding="same", name=f"conv{i}"))
        # Pooling before the ReLU gives the same result for a quarter of the work.
        stack += [layers.MaxPool2D(padding="same", name=f"pool{i}"), layers.ReLU(name=f"relu{i}")]
    stack.append(layers.Flatten(name="flatten"))
    for i, units in enumerate([*hidden, None], 1):
        stack += [layers.Dropout(dropout, name=f"dropout{i}")] if dropout else []
        stack += [layers.Dense(units, "relu", name=f"hidden{i}")] if units else []
    return Sequential([*stack, *_create_head(data)], name="cnn")


def _create_head(data: Data) -> list[keras.Layer]:
    """For regression, outputs are scaled by the targets' mean and standard deviation, so errors keep their units.

    That takes full precision: float16 ends at 65,504, and bfloat16 rounds 1990 to 1992.
    """
    from keras import config, layers

    targets = getattr(data.train, "targets", None)
    if not data.regression or targets is None:
        return [layers.Dense(data.output_size, name="head")]
    dtype = config.dtype_policy().variable_dtype
    head = layers.Dense(data.output_size, kernel_initializer="zeros", dtype=dtype, name="head")
    std, mean = (float(statistic(dtype="float64")) for statistic in (targets.std, targets.mean))
    return [head, layers.Rescaling(std or 1.0, mean, dtype=dtype, name="units")]


def _get_input_shape(data: Data) -> tuple[int, ...]:
    inputs = data.spec.inputs
    if not hasattr(inputs, "shape") or not inputs.shape[1:].is_fully_defined() or inputs.dtype == "string":
        raise UsageError("The built-in models take one numeric array with a fixed shape. Use model=custom.")
    return tuple(inputs.shape[1:])

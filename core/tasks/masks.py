"""Recovers the mask that Keras drops at an RNN, a `Bidirectional` or a `TimeDistributed` layer.

Setting their `supports_masking` would also pass the mask to later layers, so the model would compute other outputs in
the run than after it. The recovered masks are therefore kept apart, where only losses and metrics read them.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import tensorflow as tf
from keras.layers import RNN, Bidirectional, TimeDistributed

from core.compat.keras_internals import get_mask, observe_layer_calls
from core.data.batch import Nest
from core.storage.layer_paths import named_layers

_ATTRIBUTE = "hooktrain_mask"
_MASK_DROPPING_LAYERS = (RNN, Bidirectional, TimeDistributed)


def recover_masks(model: keras.Model) -> AbstractContextManager[None]:
    """Return a context in which calls of `model` record the masks that `get_recovered_mask` returns."""
    may_drop_mask = any(isinstance(layer, _MASK_DROPPING_LAYERS) for layer in named_layers(model).values())
    return observe_layer_calls(_propagate_mask) if may_drop_mask or not model.built else nullcontext()


def get_recovered_mask(tensor: Any) -> tf.Tensor | None:
    return getattr(tensor, _ATTRIBUTE, None)


def _propagate_mask(layer: keras.Layer, inputs: Nest, mask_argument: Nest, outputs: Nest) -> None:
    is_recovered = any(get_recovered_mask(tensor) is not None for tensor in keras.tree.flatten(inputs))
    drops_mask = isinstance(layer, _MASK_DROPPING_LAYERS) and not layer.supports_masking
    if not (drops_mask or (is_recovered and layer.supports_masking)):
        return
    masks = mask_argument
    if is_recovered or masks is None:
        masks = keras.tree.map_structure(_get_any_mask, inputs)
    masks = _compute_sequence_masks(layer, masks) if drops_mask else layer.compute_mask(inputs, masks)
    for output, mask in zip(keras.tree.flatten(outputs), keras.tree.flatten(masks), strict=False):
        if _is_mask_of(mask, output) and get_recovered_mask(output) is None:
            setattr(output, _ATTRIBUTE, mask)


def _get_any_mask(tensor: Any) -> tf.Tensor | None:
    return get_mask(tensor) if (mask := get_recovered_mask(tensor)) is None else mask


def _compute_sequence_masks(layer: keras.Layer, masks: Nest) -> list[tf.Tensor]:
    """Return the masks of the layer's leading outputs, which are sequences. Its states follow, and have none."""
    if (mask := keras.tree.flatten(masks)[0]) is None:
        return []
    if isinstance(layer, TimeDistributed):  # an inner mask, as of a word's characters, may be consumed
        return [mask] if len(mask.shape) == 2 or layer.layer.supports_masking else []
    if not layer.return_sequences:
        return []
    if isinstance(layer, Bidirectional):
        return [mask] if layer.merge_mode else [mask, mask]
    return [tf.reverse(mask, [1]) if layer.go_backwards else mask]


def _is_mask_of(mask: Any, output: Any) -> bool:
    """A layer that pools over time may pass its mask on, although that no longer matches its output."""
    if not (tf.is_tensor(mask) and tf.is_tensor(output)):
        return False
    return bool(mask.shape.rank < output.shape.rank and mask.shape.is_compatible_with(output.shape[: mask.shape.rank]))

"""A layer's state outside `weights`: vocabularies, bin boundaries, LoRA's scale and plain `tf.Variable`s."""

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from core.compat.keras_internals import get_idf_weights, replace_vocabulary
from core.storage.layer_paths import named_layers

type LayerState = dict[str, Any]
"""JSON-serializable values by name."""

_LOOKUP_TYPES = keras.layers.StringLookup, keras.layers.IntegerLookup  # TextVectorization contains a StringLookup


def is_adaptable(layer: keras.Layer) -> bool:
    """Return whether `adapt` gives `layer` state that its weights do not hold."""
    return isinstance(layer, (*_LOOKUP_TYPES, keras.layers.Discretization))


def get_layer_state(layer: keras.Layer) -> LayerState:
    """Return the state of `layer` itself that no variable holds, and that training does not change."""
    if isinstance(layer, _LOOKUP_TYPES):
        convert = str if isinstance(layer, keras.layers.StringLookup) else int
        tokens = layer.get_vocabulary(include_special_tokens=False) if layer.vocabulary_size() else []
        return {"vocabulary": list(map(convert, tokens)), "idf_weights": get_idf_weights(layer)} if tokens else {}
    if isinstance(layer, keras.layers.Discretization) and layer.bin_boundaries is not None:
        return {"bin_boundaries": list(map(float, layer.bin_boundaries))}
    if getattr(layer, "lora_enabled", False) and hasattr(layer, "lora_alpha"):
        return {"lora_rank": int(layer.lora_rank), "lora_alpha": float(layer.lora_alpha)}
    return {}


def collect_layer_states(model: keras.Layer) -> dict[str, LayerState]:
    return {path: state for path, layer in named_layers(model).items() if (state := get_layer_state(layer))}


def set_layer_states(model: keras.Layer, states: Mapping[str, LayerState]) -> None:
    """Assign `states`, whose keys are layer paths of `model`."""
    layers = named_layers(model)
    changed = [(layers[path], state) for path, state in states.items() if get_layer_state(layers[path]) != state]
    for layer, state in changed:
        if "vocabulary" in state and isinstance(layer, _LOOKUP_TYPES):
            replace_vocabulary(layer, state["vocabulary"], state["idf_weights"])
        elif "bin_boundaries" in state and isinstance(layer, keras.layers.Discretization):
            layer.bin_boundaries = state["bin_boundaries"]
        elif "lora_alpha" in state and getattr(layer, "lora_enabled", False):
            layer.lora_alpha = state["lora_alpha"]
    if changed and isinstance(model, keras.Model):  # their graphs hold the previous state as constants
        model.train_function = model.test_function = model.predict_function = None


def named_plain_variables(model: keras.Layer) -> dict[str, tf.Variable]:
    """Return the `tf.Variable` attributes of layers, which Keras does not list, by names such as `block/self.count`."""
    variables: dict[str, tf.Variable] = {}
    for path, layer in named_layers(model).items():
        for name, value in () if is_adaptable(layer) else vars(layer).items():
            if not name.startswith("_self_"):  # TensorFlow's own index of the attributes
                variables |= {f"{path}/{key}".lstrip("/"): x for key, x in _list_variables(f"self.{name}", value)}
    return variables


def _list_variables(name: str, value: object) -> Iterator[tuple[str, tf.Variable]]:
    if isinstance(value, tf.Variable):
        yield name.replace("/", "_"), value
    elif isinstance(value, list | tuple | dict):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _list_variables(f"{name}[{key}]", member)

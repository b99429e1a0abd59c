"""Describes models, optimizers and settings as plain values that can be compared between launches."""

import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FunctionType
from typing import Any

import keras
import numpy as np

from core.common.arguments import get_init_arguments
from core.common.fingerprints import fingerprint_function, hash_repr
from core.compat.keras_internals import get_weight_decay_pattern
from core.storage.atomic import to_strict_json
from core.storage.layer_paths import named_layers, named_weights

type Identity = dict[str, Any]

# Config keys that hold generated names or Keras' own bookkeeping.
_IGNORED_KEYS = {"name", "module", "registered_name", "shared_object_id", "build_config", "compile_config", "code"}
_MAX_LISTED_ITEMS = 64


def flatten_identity(**sections: Any) -> Identity:
    """Return plain values under dotted keys, such as `optimizer.learning_rate`."""
    return dict(_list_leaves("", sections))


def _list_leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    value = _describe_object(value)
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _list_leaves(f"{key}.{name}".lstrip("."), item)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _list_leaves(f"{key}[{index}]", item)
    elif value is not None:
        yield key, to_strict_json(value) if not isinstance(value, float) or np.isfinite(value) else str(value)


def _describe_object(value: Any) -> Any:
    """Replace an object by the settings that it was created with."""
    if isinstance(value, Mapping | str | int | float | np.generic | Path | None):
        return value
    if isinstance(value, list | tuple):
        is_long = len(value) > _MAX_LISTED_ITEMS  # such as a vocabulary
        return hash_repr([leaf for _, leaf in _list_leaves("", dict(enumerate(value)))]) if is_long else value
    if isinstance(value, set | frozenset):
        return _describe_object(sorted(value, key=repr))
    if isinstance(value, np.ndarray):
        return hash_repr(value.tolist())
    if isinstance(value, functools.partial):
        return {"function": value.func, "arguments": value.args, **value.keywords}
    if inspect.isfunction(value) and _is_user_code(value):
        return {"function": value.__name__, "bytecode": fingerprint_function(value)}
    if inspect.isroutine(value) or inspect.isclass(value):
        return value.__name__
    if isinstance(value, keras.Layer):
        return _describe_model(value)
    config = _drop_ignored_keys(_get_config(value)) if hasattr(value, "get_config") else get_init_arguments(value)
    return {"class": type(value).__name__, **config}


def _describe_model(model: keras.Layer) -> dict[str, Any]:
    """Return each layer's class and config by its path, the connections between layers, and the weights' shapes."""
    layers = named_layers(model)
    layer_names = {"", *(layer.name for layer in layers.values())}
    description: dict[str, Any] = {}
    for path, layer in layers.items():
        config = _get_config(layer)
        if isinstance(layer, keras.layers.Lambda):
            config["function"] = layer.function
        if hasattr(layer, "get_vocabulary"):  # an adapted vocabulary is in neither the config nor the weights
            config["vocabulary"] = hash_repr(list(map(str, layer.get_vocabulary())))
        if isinstance(layer, keras.Model) and isinstance(nodes := config.get("layers"), list):
            edges = [config.get("output_layers"), [node.get("inbound_nodes") for node in nodes]]
            # Operations such as `x + y` are in the config, but are not layers.
            operations = _drop_ignored_keys([node for node in nodes if node.get("name", "") not in layer_names])
            indices = {node.get("name"): str(index) for index, node in enumerate(nodes)}
            config = {"connections": hash_repr([indices.get(x, x) for _, x in _list_leaves("", [edges, operations])])}
        config = {"class": type(layer).__name__, **_drop_ignored_keys(config), "dtype": layer.dtype_policy.name}
        description[path or "itself"] = config
    shapes = {name: f"{tuple(x.shape)}{'' if x.trainable else ' frozen'}" for name, x in named_weights(model).items()}
    return description | {"weights": shapes}


def _is_user_code(function: FunctionType) -> bool:
    """A library's functions are identified by name alone, so that the library can be upgraded."""
    is_hooktrain = re.match(r"(core|hooktrain_\w+)(\.|$)", function.__module__ or "")
    return not is_hooktrain and "-packages" not in function.__code__.co_filename


def _get_config(configurable: Any) -> dict[str, Any]:
    try:
        config = dict(configurable.get_config())
    except NotImplementedError, TypeError, ValueError:
        config = get_init_arguments(configurable)
    if isinstance(configurable, keras.optimizers.Optimizer):
        config["no_weight_decay"] = get_weight_decay_pattern(configurable)
    is_layer = isinstance(configurable, keras.Layer)  # its inner layers are described separately
    return {key: value for key, value in config.items() if not (is_layer and isinstance(value, keras.Layer))}


def _drop_ignored_keys(config: Any) -> Any:
    if isinstance(config, Mapping):
        return {key: _drop_ignored_keys(value) for key, value in config.items() if key not in _IGNORED_KEYS}
    return [_drop_ignored_keys(item) for item in config] if isinstance(config, list | tuple) else config

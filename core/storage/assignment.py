"""Assigns a `WeightSource` to a model or one of its layers: completely, or not at all."""

from collections.abc import Mapping
from typing import Any, Literal

import keras

from core.common.errors import UsageError
from core.storage.checkpoint_format import Arrays
from core.storage.layer_paths import collect_layer_names, match_paths, named_layers, named_weights
from core.storage.layer_state import is_adaptable, named_plain_variables, set_layer_states
from core.storage.weight_source import WeightSource, compute_vocabulary_digest

type SkippedLayers = Literal["none", "unbuilt", "absent"]
"""The source's layers that may stay unloaded: none, those that the model has not built, or those that it lacks."""


def assign_source(layer: keras.Layer, source: WeightSource, part: str = "", skip: SkippedLayers = "none") -> None:
    """Load `layer` from the layer at the path `part` of `source`, or raise without assigning anything."""
    layers, weights = named_layers(layer), named_weights(layer)
    if not weights and not any(map(is_adaptable, layers.values())):
        raise UsageError(f'"{layer.name}" has no weights to load into. Build it first.')
    source_paths = match_paths(collect_layer_names(layer), source.layer_names, part)
    paths = {source_path: path for path, source_path in source_paths.items()}
    states = {paths[key]: state for key, state in source.layer_states.items() if key in paths}

    arrays, errors = {}, []
    for source_name, array in (source.weights | source.plain_variables).items():
        owner, _, name = source_name.rpartition("/")
        if owner in paths:
            name = f"{paths[owner]}/{name}".lstrip("/")
            if name in weights or skip == "none" or layers[paths[owner]].built:
                arrays[name] = array
        elif skip != "absent":
            errors.append(f"  {source_name}: missing in the model, {array.shape} on disk")
    _merge_adapters(arrays, weights, states)
    variables = weights | {name: x for name, x in named_plain_variables(layer).items() if name in arrays}
    errors += [
        f"  {name}: missing in the model, {x.shape} on disk" for name, x in arrays.items() if name not in variables
    ]
    errors += [
        f"  {name}: {tuple(x.shape)} in the model, {arrays[name].shape if name in arrays else 'missing'} on disk"
        for name, x in variables.items()
        if name not in arrays or arrays[name].shape != tuple(x.shape)
    ]
    for path, each in layers.items():
        digest = source.vocabulary_digests.get(source_paths[path])
        if digest and is_adaptable(each) and digest != compute_vocabulary_digest(each):
            errors.append(f"  {path or each.name}: its vocabulary differs, and Keras cannot rebuild the source's")
        limit, size = getattr(each, "max_tokens", None), len(states.get(path, {}).get("vocabulary", ()))
        if limit and size >= limit + (not each.num_oov_indices):
            errors.append(f"  {path or each.name}: max_tokens is {limit} in the model, with {size} tokens on disk")
    if errors:
        raise UsageError("\n".join([f'The weights in {source.path} do not match "{layer.name}":', *errors]))
    set_layer_states(layer, states)
    for name, variable in variables.items():
        variable.assign(arrays[name])
    refresh_cached_weights(layer)


def enable_adapters(model: keras.Model, source: WeightSource) -> None:
    """Enable LoRA where `source` has it, because the config of a custom layer may not record it."""
    source_paths = match_paths(collect_layer_names(model), source.layer_names)
    for path, layer in named_layers(model).items():
        rank = source.layer_states.get(source_paths[path], {}).get("lora_rank")
        if rank and layer.built and not getattr(layer, "lora_enabled", True):
            layer.enable_lora(rank)


def refresh_cached_weights(model: keras.Layer) -> None:
    """Call this after assigning weights, because `Normalization` computes with copies of its weights."""
    for layer in named_layers(model).values():
        if isinstance(layer, keras.layers.Normalization) and layer.built:
            layer.finalize_state()


def _merge_adapters(arrays: Arrays, weights: Mapping[str, keras.Variable], states: Mapping[str, Any]) -> None:
    """Add each LoRA adapter that `weights` lacks to the array that it adapts, unless that is quantized."""
    for path, state in states.items():
        for kind in ("kernel", "embeddings") if "lora_alpha" in state else ():
            base, left, right = (f"{path}/{name}".lstrip("/") for name in (kind, f"lora_{kind}_a", f"lora_{kind}_b"))
            if {base, left, right} <= arrays.keys() and left not in weights and arrays[base].dtype.kind == "f":
                scale = state["lora_alpha"] / state["lora_rank"]
                arrays[base] = arrays[base] + scale * (arrays.pop(left) @ arrays.pop(right))

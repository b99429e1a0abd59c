"""Reads what a checkpoint or a `.keras` file holds of a model, by layer path."""

import json
import random
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np

from core.common.fingerprints import hash_repr
from core.storage.checkpoint_format import Arrays, read_arrays, read_state, select_prefix
from core.storage.layer_paths import collect_layer_names, named_layers, named_weights
from core.storage.layer_state import LayerState, collect_layer_states, is_adaptable
from core.storage.run_directory import ARCHITECTURE_FILE, read_manifest

LAYER_STATE_PREFIX = "layer_state/"


@dataclass(frozen=True)
class WeightSource:
    path: Path
    weights: Arrays
    layer_names: dict[str, str]
    layer_states: dict[str, LayerState]
    plain_variables: Arrays = field(default_factory=dict)
    vocabulary_digests: dict[str, str] = field(default_factory=dict)
    """For the vocabularies that cannot be read, and therefore can only be compared."""


def read_weights(path: Path) -> Arrays:
    """Read a checkpoint's weights by name. Moving averages, if it has them, replace the raw weights."""
    arrays, names = read_arrays(path, ("weights/", "averaged/")), read_state(path)["weights"]
    return {name: arrays.get(f"averaged/weights/{i}", arrays[f"weights/{i}"]) for i, name in enumerate(names)}


def encode_layer_states(model: keras.Model) -> Arrays:
    states = collect_layer_states(model).items()
    return {LAYER_STATE_PREFIX + path: np.frombuffer(json.dumps(state).encode(), "uint8") for path, state in states}


def decode_layer_states(arrays: Arrays) -> dict[str, LayerState]:
    return {path: json.loads(array.tobytes()) for path, array in select_prefix(LAYER_STATE_PREFIX, arrays).items()}


def read_checkpoint_source(path: Path, model: keras.Model, part: str = "") -> WeightSource:
    """Read the checkpoint at `path`, from which `part` is to be loaded into `model`."""
    state, weights = read_state(path), read_weights(path)
    if "layer_names" not in state:
        return _read_legacy_source(path, weights, model, part)
    arrays = read_arrays(path, (LAYER_STATE_PREFIX, *state["plain_variables"].values()))
    plain_variables = {name: arrays[key] for name, key in state["plain_variables"].items()}
    return WeightSource(path, weights, state["layer_names"], decode_layer_states(arrays), plain_variables)


def read_keras_source(path: Path) -> WeightSource | None:
    """Read a `.keras` file. Return None if Keras cannot rebuild its model."""
    random_state = random.getstate()  # new layers take their seeds from it
    try:
        model = keras.saving.load_model(path, compile=False)
    except ValueError, TypeError, NotImplementedError, OSError:
        return None
    finally:
        random.setstate(random_state)
    weights = {name: weight.numpy() for name, weight in named_weights(model).items()}
    return WeightSource(path, weights, collect_layer_names(model), collect_layer_states(model))


def compute_vocabulary_digest(layer: keras.Layer) -> str:
    """Return the digest that a run's identity holds."""
    return hash_repr(list(map(str, layer.get_vocabulary())))


def _read_legacy_source(path: Path, weights: Arrays, model: keras.Model, part: str) -> WeightSource:
    """Release 0.1.0 stored layers' names and states only in the run's `untrained.keras` and `run.json`."""
    run_dir, layers = path.parent.parent, named_layers(model).values()
    settings = _group_layer_settings(read_manifest(run_dir).get("identity", {}))
    states = {layer_path: state for layer_path, each in settings.items() if (state := _extract_state(each))}
    has_numbered_name = any(
        re.search(r"_\d+(/|$)", x) for x in [part, *(layer.name for layer in layers if layer.weights)]
    )
    needs_rebuild = has_numbered_name or any(map(is_adaptable, layers))
    if needs_rebuild and (rebuilt := read_keras_source(run_dir / ARCHITECTURE_FILE)):
        return WeightSource(path, weights, rebuilt.layer_names, states | rebuilt.layer_states)
    paths = [*settings, *(name[: match.start()] for name in weights for match in re.finditer("/", name))]
    names = {layer_path: layer_path.rpartition("/")[2] for layer_path in paths}
    digests = {layer_path: each["vocabulary"] for layer_path, each in settings.items() if "vocabulary" in each}
    return WeightSource(path, weights, names, states, vocabulary_digests=digests)


def _group_layer_settings(identity: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    settings: dict[str, dict[str, Any]] = {}
    for key, value in identity.items():
        if match := re.fullmatch(r"layers\.(.+)\.(vocabulary|lora_rank|lora_alpha|bin_boundaries\[\d+])", key):
            settings.setdefault(match[1], {})[match[2]] = value
    return settings


def _extract_state(settings: Mapping[str, Any]) -> LayerState:
    if boundaries := [value for key, value in settings.items() if key.startswith("bin_boundaries")]:
        return {"bin_boundaries": boundaries}
    return {key: value for key, value in settings.items() if key.startswith("lora_")}

"""Loads stored weights into a model, for `core.load` and `trainer.init_from`."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from core.common.errors import UsageError
from core.common.settings import PathLike
from core.compat.keras_internals import list_preprocessing_layers
from core.storage.assignment import assign_source, enable_adapters, refresh_cached_weights
from core.storage.checkpoint_format import find_checkpoint
from core.storage.layer_paths import collect_layer_names, find_layer, match_paths, named_layers, resolve_path
from core.storage.layer_state import get_layer_state, is_adaptable, set_layer_states
from core.storage.run_directory import ARCHITECTURE_FILE
from core.storage.weight_source import WeightSource, read_checkpoint_source, read_keras_source


def load(
    run_dir: PathLike, which: str | int = "best", *, model: keras.Model = None, custom_objects: Any = None
) -> keras.Model:
    """Return a run's model with the weights of one checkpoint.

    Args:
        run_dir: A run directory or a checkpoint.
        which: "best", "last" or a step.
        model: A built model to load into, if Keras cannot rebuild the model from its config.
        custom_objects: Passed to `keras.saving.load_model`.

    Raises:
        UsageError: If there is no such checkpoint, or the model cannot be rebuilt or does not match.
    """
    path = find_checkpoint(Path(run_dir), which).path
    if model is None:
        try:
            model = keras.saving.load_model(path.parent.parent / ARCHITECTURE_FILE, custom_objects, compile=False)
        except (ValueError, TypeError, NotImplementedError) as error:
            raise UsageError(f"Keras cannot rebuild the model of {run_dir}. Pass a built one as model=.") from error
    source = read_checkpoint_source(path, model)
    enable_adapters(model, source)
    assign_source(model, source)
    return model


def weights_sha256(layer: keras.Layer) -> str:
    """Return the SHA-256 of the current values of `layer.weights`."""
    digest = hashlib.sha256()
    for weight in layer.weights:
        digest.update(weight.numpy().tobytes())
    return digest.hexdigest()


def initialize_weights(model: keras.Model, init_from: PathLike | Mapping[str, Any]) -> None:
    """Load the whole model from one source, or each named layer from its own."""
    loaded = []
    for name, entry in init_from.items() if isinstance(init_from, Mapping) else [("", init_from)]:
        layer_path, layer = find_layer(model, name, "trainer.init_from") if name else ("", model)
        options: dict[str, Any] = dict(entry) if isinstance(entry, Mapping) else {"path": entry}
        if "path" not in options or options.keys() - {"path", "checkpoint", "part"}:
            raise UsageError(f"trainer.init_from.{name} takes a path, or the keys path, checkpoint and part.")
        path, part, key = Path(options["path"]).expanduser(), options.get("part"), f"trainer.init_from.{name}.part"
        if not path.is_file():
            path = find_checkpoint(path, options.get("checkpoint", "best")).path
            source = read_checkpoint_source(path, model, part or "")
        elif not part:
            _load_keras_file(model, layer, path)
            continue
        elif path.suffix == ".keras" and (rebuilt := read_keras_source(path)):
            source = rebuilt
        else:
            raise UsageError(f'{key} is "{part}", but {path} is not a .keras file whose model Keras can rebuild.')
        if part is None:
            part = _find_counterpart(model, layer_path, name, source)
        elif part:
            part = resolve_path(source.layer_names, part, key, str(path))
        assign_source(layer, source, part, skip="absent")
        loaded.append((layer, source))
    for layer, source in loaded:
        _check_preprocessing(model, layer, source)


def _find_counterpart(model: keras.Model, layer_path: str, name: str, source: WeightSource) -> str:
    """Return the source's path for the layer at `layer_path`, which the user has called `name`."""
    layer_names = collect_layer_names(model)
    matches = match_paths(layer_names, source.layer_names)
    parent, own_name = matches[layer_path.rpartition("/")[0]], name.rpartition("/")[2]
    namesakes = [path for path, x in source.layer_names.items() if (path.rpartition("/")[0], x) == (parent, own_name)]
    return namesakes[0] if namesakes and own_name == layer_names[layer_path] else matches[layer_path]


def _check_preprocessing(model: keras.Model, layer: keras.Layer, source: WeightSource) -> None:
    """Reject a loaded layer, such as an embedding, whose inputs are encoded with another vocabulary than it learned."""
    upstream_ids = {id(x) for each in list_preprocessing_layers(layer) for x in named_layers(each).values()}
    matches = match_paths(collect_layer_names(model), source.layer_names)
    for path, each in named_layers(model).items():
        state = source.layer_states.get(matches[path])
        if state and id(each) in upstream_ids and state != get_layer_state(each):
            raise UsageError(
                f'trainer.init_from loads "{layer.name}", but "{path}", which encodes its inputs, '
                f'was adapted to other data in {source.path}. Load "{path}" from there too.'
            )


def _load_keras_file(model: keras.Model, layer: keras.Layer, path: Path) -> None:
    """Load `layer` from a file that holds the weights of either that layer or the whole model."""
    layer_weight_ids = {id(weight) for weight in layer.weights}
    other_weights = [(weight, weight.numpy()) for weight in model.weights if id(weight) not in layer_weight_ids]
    errors = []
    for target in dict.fromkeys([layer, model]):
        try:
            keras.saving.load_weights(target, path)
            break
        except (ValueError, OSError) as error:
            errors.append(error)
    else:
        raise UsageError(f'The weights in {path} do not match "{layer.name}":\n{errors[0]}')
    for weight, value in other_weights:
        weight.assign(value)
    refresh_cached_weights(model)
    if path.suffix == ".keras":
        _load_adapted_states(target, layer, path)


def _load_adapted_states(target: keras.Layer, layer: keras.Layer, path: Path) -> None:
    """Load the vocabularies inside `layer`, which `load_weights` omits, from a `.keras` file of `target`."""
    adaptable_ids = {id(each) for each in named_layers(layer).values() if is_adaptable(each)}
    if not (paths := [key for key, each in named_layers(target).items() if id(each) in adaptable_ids]):
        return
    states = {}
    if source := read_keras_source(path):
        matches = match_paths(collect_layer_names(target), source.layer_names)
        states = {key: source.layer_states.get(matches[key], {}) for key in paths if matches[key] in source.layer_names}
    if missing := [key for key in paths if key not in states]:
        raise UsageError(
            f"The adapted state of {', '.join(missing)} cannot be read from {path}: Keras cannot rebuild its model, "
            "or its layers have other names. To keep the current state, use a .weights.h5 file."
        )
    set_layer_states(target, states)

"""Writers for Keras' file formats."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import keras

import core
from hooktrain_export.compat import hide_compile_state

type ManifestEntry = Mapping[str, object]
type FormatWriter = Callable[[Path], ManifestEntry]
"""Writes the model, with the weights that it has at the time of the call, into an existing directory."""

_MAX_NAME_LENGTH = 50  # characters, of up to four bytes each; most file systems allow 255 bytes


class UnsupportedFormatError(Exception):
    """The model cannot be exported in a format. The message is a clause to embed in a longer sentence."""


def create_keras_writer(model: keras.Model) -> FormatWriter:
    """Create the writer of `model.keras`.

    Args:
        model: The model to export.

    Returns:
        The writer.

    Raises:
        UnsupportedFormatError: Keras cannot serialize the model's config.
    """
    with hide_compile_state(model):
        if _serialize_config(model) is None:
            raise UnsupportedFormatError(
                f'Keras cannot serialize the model "{model.name}". Implement get_config in the model and its layers.'
            )
    return _create_file_writer(model, keras.saving.save_model, "model.keras")


def create_weights_writer(model: keras.Model) -> FormatWriter:
    """Create the writer of `model.weights.h5`.

    Args:
        model: The model to export.

    Returns:
        The writer.
    """
    return _create_file_writer(model, keras.saving.save_weights, "model.weights.h5")


def create_blocks_writer(model: keras.Model, max_depth: int) -> FormatWriter:
    """Create the writer of `blocks/`, which contains each layer's config and weights.

    Args:
        model: The model to export.
        max_depth: Number of nesting levels to export. 1 selects the model's top-level layers.

    Returns:
        The writer.
    """
    blocks = {
        path: layer
        for path, layer in core.named_layers(model).items()
        if path and path.count("/") < max_depth and not isinstance(layer, keras.layers.InputLayer)
    }
    stems = make_unique_names(".".join(re.sub(r"[^\w-]", "_", part) for part in path.split("/")) for path in blocks)

    def write_blocks(output_directory: Path) -> ManifestEntry:
        (output_directory / "blocks").mkdir()
        files_by_block = {}
        with hide_compile_state(model):
            for (path, layer), stem in zip(blocks.items(), stems, strict=True):
                files_by_block[path] = files = {"config": f"blocks/{stem}.json"}
                fallback_config = json.dumps({"class_name": type(layer).__name__, "config": None})
                (output_directory / files["config"]).write_text(_serialize_config(layer) or fallback_config)
                if layer.weights and layer.built:
                    files["weights"] = f"blocks/{stem}.weights.h5"
                    keras.saving.save_weights(layer, output_directory / files["weights"])
        return files_by_block

    return write_blocks


def make_unique_names(names: Iterable[str]) -> list[str]:
    """Truncate names, and add numeric suffixes to those that collide.

    Args:
        names: The preferred names.

    Returns:
        Names in the same order that are unique even on a case-insensitive file system.
    """
    names_by_casefold: dict[str, str] = {}
    for name in names:
        base_name = name[:_MAX_NAME_LENGTH]
        candidates = itertools.chain([base_name], (f"{base_name}_{number}" for number in itertools.count(2)))
        unique_name = next(candidate for candidate in candidates if candidate.casefold() not in names_by_casefold)
        names_by_casefold[unique_name.casefold()] = unique_name
    return list(names_by_casefold.values())


def _create_file_writer(
    model: keras.Model, save: Callable[[keras.Model, Path], object], file_name: str
) -> FormatWriter:
    def write_file(output_directory: Path) -> ManifestEntry:
        with hide_compile_state(model):
            save(model, output_directory / file_name)
        return {"path": file_name}

    return write_file


def _serialize_config(layer: keras.Layer) -> str | None:
    """Return the layer's config as JSON, or None if Keras cannot serialize it."""
    try:
        # Not strict JSON: replacing an infinite setting with null would change the layer.
        return json.dumps(keras.saving.serialize_keras_object(layer), indent=2)
    except NotImplementedError, TypeError, ValueError:
        return None

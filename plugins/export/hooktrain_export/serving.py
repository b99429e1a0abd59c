"""Writer for the SavedModel, which runs the data's encoder, if any, and then the evaluation forward pass."""

import keyword
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

import core
from hooktrain_export.formats import FormatWriter, ManifestEntry, UnsupportedFormatError, make_unique_names

type Nested[Leaf] = Any
"""A `Leaf`, or dicts, tuples and lists of them."""

_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


def create_saved_model_writer(run: core.Run) -> FormatWriter:
    """Create the writer of `saved_model/`.

    Args:
        run: The run whose task and data encoder are exported.

    Returns:
        The writer.

    Raises:
        UnsupportedFormatError: The forward pass cannot be traced from the inputs alone, or calls Python functions.
    """
    task, encoder = run.task, run.data.encoder
    specs = _name_specs(_to_specs(encoder.input) if encoder else _relax_shapes(run.data.spec.inputs, run.model))

    def output(inputs: Nested[tf.Tensor]) -> Nested[tf.Tensor]:  # the SavedModel records this name and `inputs`
        encoded_inputs = encoder(inputs, training=False) if encoder else inputs
        outputs = keras.tree.map_structure(_upcast_half_precision, task.outputs(core.Batch(encoded_inputs), False))
        is_deeply_nested = any(len(path) > 1 for path, _ in keras.tree.flatten_with_path(outputs))
        return _flatten_by_path(outputs) if is_deeply_nested else outputs

    try:
        concrete_function = tf.function(output, autograph=False).get_concrete_function(specs)
    except Exception as error:  # user code can raise anything when it receives symbolic inputs and no targets
        raise UnsupportedFormatError(
            f"the model cannot be traced from its inputs alone. {type(error).__name__}: {error}"
        ) from error
    graph_def = concrete_function.graph.as_graph_def()
    nodes = [*graph_def.node, *(node for function in graph_def.library.function for node in function.node_def)]
    if any(node.op in _PYTHON_OPS for node in nodes):
        raise UnsupportedFormatError(
            "the model calls tf.py_function or tf.numpy_function, which cannot run in another process."
        )

    def write_saved_model(output_directory: Path) -> ManifestEntry:
        archive = keras.export.ExportArchive()
        for layer in filter(None, [run.model, encoder]):
            archive.track(layer)
        archive.add_endpoint("output", output, [specs])
        archive.write_out(str(output_directory / "saved_model"), verbose=False)
        inputs = {
            path: {"name": spec.name, "dtype": spec.dtype.name, "shape": spec.shape.as_list()}
            for path, spec in _flatten_by_path(specs).items()
        }
        return {"path": "saved_model", "signature": "output", "inputs": inputs}

    return write_saved_model


def _to_specs(inputs: Nested[keras.KerasTensor]) -> Nested[tf.TensorSpec]:
    return keras.tree.map_structure(lambda tensor: tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype), inputs)


def _relax_shapes(data_specs: Nested[tf.TensorSpec], model: keras.Model) -> Nested[tf.TensorSpec]:
    """Make dimensions dynamic where the model's inputs are: a model trained on padded arrays may accept any length."""

    def relax_shape(spec: tf.TensorSpec, model_input: keras.KerasTensor) -> tf.TensorSpec:
        if spec.shape.rank != len(model_input.shape):
            return spec
        return tf.TensorSpec(spec.shape.most_specific_compatible_shape(model_input.shape), spec.dtype)

    try:
        model_inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
        if isinstance(model_inputs, list):
            model_inputs = tuple(model_inputs)
        return keras.tree.map_structure(relax_shape, data_specs, model_inputs)
    except AttributeError, ValueError:  # a subclassed model declares no inputs, or the structures differ
        return data_specs


def _name_specs(specs: Nested[tf.TensorSpec]) -> Nested[tf.TensorSpec]:
    """Name each spec with a unique identifier, because a signature takes keyword arguments."""
    specs_by_path = _flatten_by_path(specs)
    names = make_unique_names(map(_to_identifier, specs_by_path))
    named_specs = [
        tf.TensorSpec(spec.shape, spec.dtype, name) for spec, name in zip(specs_by_path.values(), names, strict=True)
    ]
    return keras.tree.pack_sequence_as(dict(specs) if isinstance(specs, Mapping) else specs, named_specs)


def _to_identifier(path: str) -> str:
    """Convert `path` to a valid ASCII parameter name: `Durée (min)` becomes `Duree_min`."""
    ascii_path = unicodedata.normalize("NFKD", path).encode("ascii", "ignore").decode()
    name = re.sub(r"\W+", "_", ascii_path).strip("_")
    is_valid = name.isidentifier() and not keyword.iskeyword(name) and name != "self"
    return name if is_valid else f"input_{name}".rstrip("_")


def _flatten_by_path(structure: Nested[tf.Tensor | tf.TensorSpec]) -> dict[str, tf.Tensor | tf.TensorSpec]:
    """Map each leaf's dotted path to the leaf. A structure that is itself a leaf has the path `input`."""
    return {".".join(map(str, path)) or "input": leaf for path, leaf in keras.tree.flatten_with_path(structure)}


def _upcast_half_precision(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float32) if tensor.dtype in (tf.float16, tf.bfloat16) else tensor

"""Inspects and copies a `tf.data` pipeline through its serialized graph, without reading from it."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
import xxhash

_IGNORE_EXTERNAL_STATE, _FAIL_ON_EXTERNAL_STATE = 1, 2
_BATCH_OP = re.compile(r"(Padded|Parallel|MapAnd)?BatchDataset")
_RESHUFFLE_ATTRIBUTES = ("reshuffle_each_iteration", "rerandomize_each_iteration")


@dataclass(frozen=True)
class PipelineGraph:
    """Empty for a PyDataset, and for a pipeline that has no graph or one over 2 GiB."""

    ops: list[str] = field(default_factory=list)
    nested_ops: list[str] = field(default_factory=list)
    """The ops inside the pipeline's functions."""
    constant_digests: list[bytes] = field(default_factory=list)
    """One for each embedded array and string."""
    is_stateless: bool = False
    batch_size: int | None = None
    """The size that the last batching op was given."""
    resources: dict[str, str] = field(default_factory=dict)
    """The op of each cache and reshuffling seed generator, by the resource's name, from the source to the output."""

    @property
    def writes_variables(self) -> bool:
        return any(op.startswith(("Assign", "RngReadAndSkip")) for op in self.nested_ops)


def inspect_pipeline(source: object) -> PipelineGraph:
    for policy in (_FAIL_ON_EXTERNAL_STATE, _IGNORE_EXTERNAL_STATE) if isinstance(source, tf.data.Dataset) else ():
        try:
            graph = _serialize_pipeline(source, policy)
        except tf.errors.OpError:
            continue
        constants = {node.name: node.attr["value"].tensor for node in graph.node if node.op == "Const"}
        # Before its size, a fused map-and-batch op has the map's captured inputs.
        sizes = [node.input[-3 if "Map" in node.op else 1] for node in graph.node if _BATCH_OP.match(node.op)]
        return PipelineGraph(
            ops=[node.op for node in graph.node],
            nested_ops=[node.op for function in graph.library.function for node in function.node_def],
            constant_digests=list(filter(None, map(_hash_constant, constants.values()))),
            is_stateless=policy == _FAIL_ON_EXTERNAL_STATE,
            batch_size=int(tf.make_ndarray(constants[sizes[-1]])) if sizes else None,
            resources={
                handle.name: node.op
                for node in graph.node
                if node.op.startswith("CacheDataset") or _is_reshuffling(node)
                for handle in getattr(constants.get(node.input[-1]), "resource_handle_val", ())
            },
        )
    return PipelineGraph()


def copy_pipeline(source: tf.data.Dataset, *, bypass_caches: bool) -> tf.data.Dataset:
    """Return a copy whose iterators do not affect `source`: it has its own variables, and a fixed shuffle order."""
    graph = _serialize_pipeline(source, _IGNORE_EXTERNAL_STATE)
    nodes = {node.name: node for node in graph.node}
    for node in graph.node:
        if _is_reshuffling(node) and node.op in ("ShuffleDatasetV3", "RandomDatasetV2"):
            node.attr[next(name for name in _RESHUFFLE_ATTRIBUTES if name in node.attr)].b = False
            nodes[node.input[-1]].op = "DummySeedGenerator"
            nodes[node.input[-1]].attr.clear()
        elif bypass_caches and node.op.startswith("CacheDataset"):
            node.op = "Identity"
            del node.input[1:]
            node.attr.clear()
            node.attr["T"].type = tf.variant.as_datatype_enum
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return tf.data.experimental.from_variant(variant, source.element_spec)


def _serialize_pipeline(source: tf.data.Dataset, policy: int) -> tf.compat.v1.GraphDef:
    variant = tf.data.experimental.to_variant(source)
    serialized = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=policy)
    return tf.compat.v1.GraphDef.FromString(serialized.numpy())


def _is_reshuffling(node: tf.compat.v1.NodeDef) -> bool:
    return any(name in node.attr and node.attr[name].b for name in _RESHUFFLE_ATTRIBUTES)


def _hash_constant(proto: Any) -> bytes | None:
    """File names are hashed by the files' sizes, so that the files may move."""
    if proto.dtype == tf.string:
        strings = tf.io.parse_tensor(proto.SerializeToString(), tf.string).numpy()
        names = [strings] if isinstance(strings, bytes) else strings.ravel().tolist()
        if names and _get_file_size(names[0]) is not None:
            return xxhash.xxh3_128_digest(repr(list(map(_get_file_size, names))).encode())
    elif proto.dtype in (tf.resource, tf.variant) or not proto.tensor_shape.dim:
        return None  # scalars include the seeds, which vary if the user set none
    return xxhash.xxh3_128_digest(proto.tensor_content or proto.SerializeToString())


def _get_file_size(name: bytes) -> int | None:
    return os.path.getsize(name) if os.path.isfile(name) else None  # noqa: PTH113, PTH202

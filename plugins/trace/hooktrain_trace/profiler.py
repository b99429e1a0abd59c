"""Records and parses TensorFlow profiles, and writes graphs for TensorBoard."""

import re
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from core import write_whole
from hooktrain_trace.compat import HloProto, XEventMetadata, XPlane, XSpace, XStat
from hooktrain_trace.timeline import Event, Op

type Stats = dict[str, Any]
"""An event's attributes by name. The name determines whether the value is `str` or `bytes`."""

RECOVERABLE_ERRORS = tf.errors.ResourceExhaustedError, tf.errors.AlreadyExistsError
"""Errors that skip one trace: out of memory before `oom` has reduced the microbatch size, and an active profiler."""

# Types of ops whose duration is that of the ops they contain.
_CONTAINER_OP_TYPES = re.compile(
    r"__inference_.*|.*PartitionedCall|_?Xla(Run|Launch)|(Stateless)?(While|If)|while|call|conditional"
)
# Name scopes of the loop around the step, which prefix every op name.
_LOOP_SCOPES = re.compile(r"\b(while/(body|cond)/_\d+/|while/|StatefulPartitionedCall/)+")
_ONEDNN_PREFIX = re.compile("^_Mkl(Native)?")


def record_profile(run_step: Callable[[], object], output_directory: Path) -> Path:
    """Profile one call of `run_step`.

    Args:
        run_step: The function to profile.
        output_directory: Directory to write the profile to.

    Returns:
        The path of the `.xplane.pb` file.

    Raises:
        tf.errors.AlreadyExistsError: Another profiler is running.
    """
    profile_path = output_directory / "chief.xplane.pb"
    with tempfile.TemporaryDirectory() as log_directory:  # the profiler writes to a timestamped subdirectory
        with tf.profiler.experimental.Profile(log_directory):
            run_step()
        (recorded_path,) = Path(log_directory).rglob("*.xplane.pb")
        with write_whole(profile_path) as temporary_path:
            temporary_path.write_bytes(recorded_path.read_bytes())
    return profile_path


def write_graph(graph: tf.Graph, output_directory: Path) -> None:
    """Write a graph as an event file, without `tf.summary`, which requires TensorBoard to be installed.

    Args:
        graph: The graph to write.
        output_directory: Directory of the event file. An earlier graph there is replaced.
    """
    event = tf.compat.v1.Event(wall_time=time.time(), graph_def=graph.as_graph_def(add_shapes=True).SerializeToString())
    with (
        write_whole(output_directory / "events.out.tfevents.graph") as temporary_path,
        tf.io.TFRecordWriter(str(temporary_path)) as writer,
    ):
        writer.write(event.SerializeToString())


def read_events(profile_path: Path) -> list[Event]:
    """Parse a profile.

    Args:
        profile_path: An `.xplane.pb` file.

    Returns:
        The events that have a nonzero duration.
    """
    planes = XSpace.FromString(profile_path.read_bytes()).planes
    xla_ops = _index_xla_ops(planes)
    events = []
    for plane in planes:
        for line in plane.lines:
            for event in line.events:
                metadata = plane.event_metadata[event.metadata_id]
                op = _identify_op(metadata, _decode_stats(plane, [*metadata.stats, *event.stats]), xla_ops)
                start, duration = line.timestamp_ns / 1e3 + event.offset_ps / 1e6, event.duration_ps / 1e6
                if duration:
                    events.append(Event(plane.name, line.name, metadata.name, start, duration, op))
    return events


def _identify_op(metadata: XEventMetadata, stats: Stats, xla_ops: Mapping[tuple[str, str], Op]) -> Op | None:
    """Return the op that an event measures, or None for a runtime event or a container op."""
    if name := stats.get("hlo_op"):
        op = xla_ops.get((stats.get("hlo_module", ""), name), Op(name, name.partition(".")[0]))
    elif name := stats.get("tf_op") or (metadata.display_name and metadata.name):
        op_name, _, op_type = name.rpartition(":")
        op = Op(op_name, op_type)
    elif (name := stats.get("eager_op")) and not name.startswith("_"):
        op = Op(name, name)
    else:
        return None
    if _CONTAINER_OP_TYPES.fullmatch(op.type):
        return None
    return Op(_LOOP_SCOPES.sub("", op.name), _ONEDNN_PREFIX.sub("", op.type))


def _index_xla_ops(planes: Iterable[XPlane]) -> dict[tuple[str, str], Op]:
    """Map each XLA module name and instruction name to the instruction's source op name and its opcode."""
    modules = [
        HloProto.FromString(serialized_module).hlo_module
        for plane in planes
        for metadata in plane.event_metadata.values()
        if (serialized_module := _decode_stats(plane, metadata.stats).get("Hlo Proto"))
    ]
    return {
        (module.name, instruction.name): Op(instruction.metadata.op_name or instruction.name, instruction.opcode)
        for module in modules
        for computation in module.computations
        for instruction in computation.instructions
    }


def _decode_stats(plane: XPlane, stats: Iterable[XStat]) -> Stats:
    """Decode string and bytes values. An interned string is stored as a reference to the name of another stat."""
    metadata = plane.stat_metadata
    return {
        metadata[stat.metadata_id].name: (
            metadata[stat.ref_value].name if stat.ref_value else stat.str_value or stat.bytes_value
        )
        for stat in stats
    }

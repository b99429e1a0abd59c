"""Contract tests for the private TensorFlow APIs in `hooktrain_trace.compat`."""

import pytest
import tensorflow as tf

from hooktrain_trace.compat import HloProto, XEventMetadata, XPlane, XSpace, XStat


@pytest.fixture(scope="module")
def planes(tmp_path_factory):
    """The planes of a profile of one XLA-compiled matrix product."""
    log_directory, matrix = tmp_path_factory.mktemp("profile"), tf.ones([64, 64])
    multiply = tf.function(lambda x: tf.matmul(x, x, name="product"), jit_compile=True, autograph=False)
    multiply(matrix)
    with tf.profiler.experimental.Profile(str(log_directory)):
        multiply(matrix).numpy()
    (path,) = log_directory.rglob("*.xplane.pb")
    return XSpace.FromString(path.read_bytes()).planes


def test_xspace_parses_timed_events_from_profile(planes):
    (host,) = (plane for plane in planes if plane.name == "/host:CPU")
    assert isinstance(host, XPlane)
    events = [event for line in host.lines for event in line.events]
    assert any(event.duration_ps > 0 for event in events)
    for event in events:
        assert isinstance(host.event_metadata[event.metadata_id], XEventMetadata)
        assert all(isinstance(stat, XStat) and stat.metadata_id in host.stat_metadata for stat in event.stats)


def test_hlo_proto_maps_instructions_to_source_ops(planes):
    modules = [
        HloProto.FromString(stat.bytes_value).hlo_module
        for plane in planes
        for metadata in plane.event_metadata.values()
        for stat in metadata.stats
        if plane.stat_metadata[stat.metadata_id].name == "Hlo Proto"
    ]
    source_op_names = {
        instruction.metadata.op_name
        for module in modules
        for computation in module.computations
        for instruction in computation.instructions
    }
    assert "product" in source_op_names

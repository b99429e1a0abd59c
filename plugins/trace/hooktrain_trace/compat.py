"""The private TensorFlow APIs that this plugin uses. tests/test_trace_compat.py checks their contract.

TensorFlow has no public API for reading a profile, so these are the protocol buffer classes of its file format.
"""

from tensorflow.compiler.xla.service.hlo_pb2 import HloProto
from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XEventMetadata, XPlane, XSpace, XStat

__all__ = ["HloProto", "XEventMetadata", "XPlane", "XSpace", "XStat"]

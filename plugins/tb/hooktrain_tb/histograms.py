"""Histogram summaries, computed on the host.

`tf.summary.histogram` allocates a float64 one-hot matrix on the device, 240 bytes per element of the weight.
"""

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike, NDArray
from tensorflow.compat.v1 import Summary, SummaryMetadata

_BUCKET_COUNT = 30


def build_histogram_summary(tag: str, values: ArrayLike) -> Summary:
    """Build the summary that `tf.summary.histogram` would write.

    Args:
        tag: Name of the histogram in TensorBoard.
        values: Numbers of any shape.

    Returns:
        A summary whose tensor has a row for each bucket: left edge, right edge and count.
    """
    buckets = _compute_buckets(np.asarray(values, np.float64).ravel())
    metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="histograms"))
    return Summary(value=[Summary.Value(tag=tag, metadata=metadata, tensor=tf.make_tensor_proto(buckets))])


def _compute_buckets(values: NDArray[np.float64]) -> NDArray[np.float64]:
    if not values.size:
        return np.zeros((_BUCKET_COUNT, 3))
    minimum, maximum = values.min(), values.max()
    with np.errstate(invalid="ignore"):  # diverged weights contain NaN or infinity
        edges = np.linspace(minimum, maximum, _BUCKET_COUNT + 1)
        if minimum == maximum:
            positions = np.full(values.size, _BUCKET_COUNT - 1.0)
        else:
            positions = np.minimum((values - minimum) / ((maximum - minimum) / _BUCKET_COUNT), _BUCKET_COUNT - 1)
    counts = np.bincount(positions[~np.isnan(positions)].astype(int), minlength=_BUCKET_COUNT)
    return np.column_stack([edges[:-1], edges[1:], counts])

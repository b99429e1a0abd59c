"""Converts NumPy arrays to tensors."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike, NDArray

_LARGE_ARRAY_BYTES = 4 << 20
_ALIGNMENT = 64  # TensorFlow requires it of every tensor


def get_model_dtype(dtype: np.dtype | tf.DType) -> tf.DType:
    """Return the dtype in which data reaches the model. As in Keras, float64 becomes `floatx`."""
    if isinstance(dtype, np.dtype) and dtype.kind in "USOT":
        return tf.string
    converted = tf.as_dtype(dtype.newbyteorder("=") if isinstance(dtype, np.dtype) else dtype)
    return tf.as_dtype(keras.config.floatx()) if converted == tf.float64 else converted


def to_tensor(array: NDArray[Any]) -> tf.Tensor:
    """Return the array on the default device. On a CPU, the tensor may share the array's memory."""
    dtype = get_model_dtype(array.dtype)
    if not _is_large(array):
        return tf.constant(np.asarray(array, dtype.as_numpy_dtype), dtype)
    # tf.constant copies twice, into small pages, which is many times slower than NumPy's huge pages.
    return tf.identity(tf.experimental.dlpack.from_dlpack(align_array(array, dtype.as_numpy_dtype).__dlpack__()))


def align_array(array: NDArray[Any], dtype: DTypeLike | None = None) -> NDArray[Any]:
    """Convert the array to `dtype`, and copy a large one if TensorFlow cannot share its memory. Runs no op."""
    dtype = np.dtype(dtype or array.dtype)
    is_shareable = array.dtype == dtype and array.flags.carray and array.ctypes.data % _ALIGNMENT == 0
    if is_shareable or not _is_large(array):
        return array.astype(dtype, copy=False)
    buffer = np.empty(array.size * dtype.itemsize + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    copy: NDArray[Any] = buffer[start : start - _ALIGNMENT].view(dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _is_large(array: NDArray[Any]) -> bool:
    return array.nbytes >= _LARGE_ARRAY_BYTES and array.dtype.kind in "fiu"

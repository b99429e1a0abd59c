"""Reproducible inputs for gradient tests."""

import numpy as np
import tensorflow as tf


def sample_tensor(*shape):
    """Return a normal sample seeded by `shape`. Most values are negative, and rounding to one decimal causes ties."""
    return tf.constant(np.random.RandomState(sum(shape)).normal(-0.5, size=shape).round(1), tf.float32)

"""Uniform random numbers that XLA can vectorize on a CPU.

Its own generator takes about 40 ns per number there, which makes dropout cost more than the layers around it.
This is Threefry-2x32 (Salmon et al., 2011), written as one elementwise function of the element's index.
"""

import functools
from collections.abc import Sequence

import tensorflow as tf

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_ROUNDS = 13  # the fewest at which its authors found it to pass BigCrush


def _rewrite_uniform(op: tf.Operation) -> tf.Tensor | None:
    (output,), (_, key, counter, _) = op.outputs, op.inputs
    if output.dtype != tf.float32 or not output.shape.is_fully_defined():
        return None
    words = [*tf.unstack(key), *tf.unstack(counter)]
    return generate_uniform(output.shape, functools.reduce(tf.bitwise.bitwise_xor, words))


UNIFORM_RULES = {"StatelessRandomUniformV2": _rewrite_uniform}


def generate_uniform(shape: tf.TensorShape, key: tf.Tensor) -> tf.Tensor:
    """Return floats in [0, 1), from a 64-bit key."""
    index = tf.reshape(tf.bitcast(tf.range(shape.num_elements()), tf.uint32), shape)
    bits, _ = run_threefry(tf.unstack(tf.bitcast(key, tf.uint32)), (index, tf.zeros_like(index)))
    return tf.cast(tf.bitcast(tf.bitwise.right_shift(bits, 8), tf.int32), tf.float32) * 2.0**-24


def run_threefry(key: Sequence[tf.Tensor], counter: Sequence[tf.Tensor], rounds: int = _ROUNDS) -> tf.Tensor:
    xor, left, right = tf.bitwise.bitwise_xor, tf.bitwise.left_shift, tf.bitwise.right_shift
    keys = [*key, xor(xor(*key), _PARITY)]
    low, high = counter[0] + keys[0], counter[1] + keys[1]
    for number in range(1, rounds + 1):
        rotation = _ROTATIONS[(number - 1) % 8]
        low += high
        high = xor(tf.bitwise.bitwise_or(left(high, rotation), right(high, 32 - rotation)), low)
        if number % 4 == 0:
            injection = number // 4
            low, high = low + keys[injection % 3], high + (keys[(injection + 1) % 3] + injection)
    return low, high

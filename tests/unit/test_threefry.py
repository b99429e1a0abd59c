"""The Threefry random number generator."""

import tensorflow as tf

from core.builtin.cpu_rewrites.fast_uniform import run_threefry


def test_threefry_matches_published_test_vector():
    """The vector is from Random123's kat_vectors, for 20 rounds."""
    key, counter = tf.constant([[0x13198A2E, 0x03707344], [0x243F6A88, 0x85A308D3]], tf.uint32)
    assert [int(word) for word in run_threefry(tf.unstack(key), counter, 20)] == [0xC4923A9C, 0x483DF7A0]

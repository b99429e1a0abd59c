"""Derives all randomness from the run's seed, and keeps it in variables that a checkpoint stores."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import keras
import numpy as np
import tensorflow as tf

from core.compat.keras_internals import is_seed_state
from core.compat.tensorflow_internals import OpSeedReader, list_enclosing_graphs, rewrite_ops

# The stateless equivalent of each stateful random op, as a function of a seed, the dtype and the op's inputs.
_STATELESS_OPS: dict[str, Callable[..., tf.Tensor]] = {
    "RandomUniform": lambda seed, dtype, shape: tf.random.stateless_uniform(shape, seed, dtype=dtype),
    "RandomUniformInt": lambda seed, dtype, shape, *bounds: tf.random.stateless_uniform(shape, seed, *bounds, dtype),
    "RandomStandardNormal": lambda seed, dtype, shape: tf.random.stateless_normal(shape, seed, dtype=dtype),
    "TruncatedNormal": lambda seed, dtype, shape: tf.random.stateless_truncated_normal(shape, seed, dtype=dtype),
    "Multinomial": lambda seed, dtype, logits, count: tf.random.stateless_categorical(logits, count, seed, dtype),
    "RandomShuffle": lambda seed, _, x: tf.gather(x, tf.argsort(tf.random.stateless_uniform(tf.shape(x)[:1], seed))),
    "RandomGamma": lambda seed, dtype, shape, alpha: tf.random.stateless_gamma(
        tf.concat([shape, tf.shape(alpha)], 0), seed, alpha, dtype=dtype
    ),
    "RandomPoissonV2": lambda seed, dtype, shape, rate: tf.random.stateless_poisson(
        tf.concat([shape, tf.shape(rate)], 0), seed, rate, dtype
    ),
}


def redirect_random_ops(generator: keras.random.SeedGenerator) -> AbstractContextManager[None]:
    """While tracing, make `tf.random.normal` and similar ops draw from a Keras seed generator.

    Their own state is inside the kernel, where it cannot be saved, and XLA ignores their seed.
    Ops with one `seed=` share each draw, so they agree as they do in a `tf.function`.
    """
    seed_reader = OpSeedReader()
    shared_draws: dict[tuple[tf.Graph, str, int], tf.Tensor] = {}

    def draw_seed(op: tf.Operation) -> tf.Tensor:
        draw = tf.cast(generator.next(), tf.int32)
        if (op_seed := seed_reader.read_seed(op)) is None:
            return draw
        keys = [(graph, op.device, op_seed) for graph in list_enclosing_graphs(op.graph)]
        return shared_draws.setdefault(next((key for key in keys if key in shared_draws), keys[0]), draw)

    def make_stateless(op: tf.Operation) -> tf.Tensor:
        return _STATELESS_OPS[op.type](draw_seed(op), op.outputs[0].dtype, *op.inputs)

    return rewrite_ops(dict.fromkeys(_STATELESS_OPS, make_stateless))


@contextmanager
def seed_initializers(seed: int) -> Iterator[None]:
    """Seed Python's generator, from which Keras takes the seeds of new layers, and restore it afterwards."""
    previous_state = random.getstate()
    random.seed(f"hooktrain {seed}")  # the bare seed would repeat the initializers of a model built with it
    try:
        yield
    finally:
        random.setstate(previous_state)


def reseed_generators(variables: Iterable[tf.Variable], seed: int) -> None:
    """Seed every Keras seed generator. Equal states stay equal, as an image and its mask require."""
    source = np.random.RandomState([seed, 0xFFFFFFFF])
    new_seeds: dict[bytes, int] = {}
    for variable in filter(is_seed_state, variables):
        old_state = variable.numpy().tobytes()
        if old_state not in new_seeds:
            new_seeds[old_state] = source.randint(1, 2**31 - 1)
        variable.assign([new_seeds[old_state], 0])

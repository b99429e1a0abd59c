"""Gradient accumulation over microbatches equals the full-batch update."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import core
from core.testing import tiny_trainer
from support import PLANS, assert_weights_close, build_dense, read_history


def build_tagger():
    embedding = keras.layers.Embedding(6, 4, keras.initializers.RandomNormal(seed=1), mask_zero=True)
    return keras.Sequential([keras.Input((5,), dtype="int32"), embedding, build_dense(3, kernel_regularizer="l2")])


def generate_tagged_sequences():
    """Return 7 padded sequences of different lengths, and their tags. Two are empty and form one microbatch."""
    rng = np.random.RandomState(0)
    tokens = rng.randint(1, 6, (7, 5)) * (np.arange(5) < np.array([[5], [1], [3], [0], [0], [2], [4]]))
    return tokens, rng.randint(0, 3, (7, 5))


@pytest.mark.parametrize("plan", PLANS)
def test_microbatches_with_unequal_token_counts_match_full_batch_update(tmp_path, plan):
    tokens, tags = generate_tagged_sequences()
    expected = build_tagger()
    with tf.GradientTape() as tape:
        logits = tf.identity(expected(tokens))
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tags, logits)
        loss = tf.reduce_mean(losses[tokens > 0]) + 0.01 * tf.reduce_sum(expected.layers[-1].kernel ** 2)
    for weight, gradient in zip(expected.weights, tape.gradient(loss, expected.weights), strict=True):
        weight.assign_sub(tf.convert_to_tensor(gradient))

    task = core.Supervised(build_tagger(), keras.optimizers.SGD(1.0))
    data = core.Data((tokens, tags))
    tiny_trainer(
        tmp_path, task=task, data=data, duration=1, batch_size=7, microbatches=4, shuffle=False, plan=plan
    ).fit()
    assert_weights_close(task.model, expected, 1e-6)
    (row,) = read_history(tmp_path)
    assert row["loss"] == pytest.approx(float(loss), 1e-6)
    assert row["accuracy"] == pytest.approx((logits.numpy().argmax(-1) == tags)[tokens > 0].mean())


def test_microbatches_match_full_batches_with_adam_and_gradient_clipping(tmp_path):
    tasks = [core.Supervised(build_tagger(), keras.optimizers.Adam(0.05, global_clipnorm=0.1)) for _ in range(2)]
    for microbatch_count, task in zip([1, 3], tasks, strict=True):
        run_dir, data = tmp_path / str(microbatch_count), core.Data(generate_tagged_sequences())
        tiny_trainer(run_dir, task=task, data=data, batch_size=5, microbatches=microbatch_count).fit()
    assert_weights_close(tasks[0].model, tasks[1].model)

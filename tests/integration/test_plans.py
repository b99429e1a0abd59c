"""Selection of the execution plan."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import core
from core.testing import tiny_model, tiny_trainer
from support import build_dense, read_history


def build_conv_model():
    layers = [keras.layers.Reshape((4, 1)), keras.layers.Conv1D(2, 2), keras.layers.Flatten(), build_dense(3)]
    return keras.Sequential([keras.Input((4,)), *layers])


class NumpyFunctionLayer(keras.layers.Layer):
    def call(self, x):
        return x + tf.ensure_shape(tf.numpy_function(np.zeros_like, [x], x.dtype), x.shape)


def build_uncompilable_model():
    return keras.Sequential([keras.Input((4,)), NumpyFunctionLayer(), build_dense(3)])


@pytest.mark.parametrize(
    ("build_model", "expected_plan"),
    [(tiny_model, "xla_loop"), (build_conv_model, "graph"), (build_uncompilable_model, "graph")],
)
def test_auto_selects_fastest_supported_plan(tmp_path, build_model, expected_plan):
    task = core.Supervised(build_model(), keras.optimizers.Adam(0.05))
    assert tiny_trainer(tmp_path, task=task, plan="auto", log_every="1ep").fit()["plan"] == expected_plan
    losses = [row["loss"] for row in read_history(tmp_path, "train")]
    assert losses[-1] < losses[0]


def test_explicit_xla_plan_rejects_uncompilable_model(tmp_path):
    with pytest.raises(core.UsageError, match="XLA cannot compile"):
        tiny_trainer(tmp_path / "run", task=core.Supervised(build_uncompilable_model()), plan="xla_loop").fit()
    assert not (tmp_path / "run").exists()


class CustomLookup(keras.layers.Layer):
    def __init__(self, method):
        super().__init__()
        self.method, self.table = method, self.add_weight(shape=(5, 3))

    def call(self, ids):
        if self.method == "resource_gather":
            return tf.nn.embedding_lookup(self.table.value, ids)

        def add_rows(total):
            return [total + tf.gather(tf.identity(self.table.value), ids)]

        return tf.while_loop(lambda _: True, add_rows, [tf.zeros([ids.shape[0], 3])], maximum_iterations=2)[0]

    def compute_output_shape(self, shape):
        return (*shape, 3)


@pytest.mark.parametrize("method", ["resource_gather", "while_loop"])
def test_auto_avoids_xla_for_lookups_without_bounds_check(tmp_path, method):
    model = keras.Sequential([keras.Input((), dtype="int32"), CustomLookup(method)])
    data = core.Data((np.arange(8) % 6, np.arange(8) % 3))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"is not in \[0, 5\)"):
        tiny_trainer(tmp_path, task=core.Supervised(model), data=data, plan="auto").fit()


def test_out_of_range_embedding_index_fails_xla_training(tmp_path):
    model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(5, 3)])
    data = core.Data((np.array([0, 1, 2, 3, 4, 7]), np.zeros(6, int)))
    with pytest.raises(core.RunError, match="at step 3"):
        tiny_trainer(tmp_path, task=core.Supervised(model), data=data, batch_size=2, shuffle=False, plan="auto").fit()


def test_conv_model_with_batch_norm_matches_eager_training(tmp_path):
    def train_weights(plan):
        keras.utils.set_random_seed(0)
        conv_block = [keras.layers.Conv1D(3, 2, use_bias=False), keras.layers.BatchNormalization(momentum=0.5)]
        model = keras.Sequential(
            [keras.Input((4,)), keras.layers.Reshape((4, 1)), *conv_block, keras.layers.Flatten(), build_dense(3)]
        )
        task = core.Supervised(model, keras.optimizers.SGD(0.1))
        tiny_trainer(tmp_path / plan, task=task, plan=plan, duration="1ep", microbatches=2).fit()
        return model.get_weights()

    for actual, expected in zip(train_weights("auto"), train_weights("eager"), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)

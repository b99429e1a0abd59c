"""A loss that couples a batch is evaluated as `fit` does, and its batch is never divided."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops

import core
from core.testing import At, tiny_trainer

FEATURES = np.random.default_rng(0).uniform(size=(68, 4)).astype("float32")
TRAIN, VAL = (FEATURES[:32],) * 2, (FEATURES[32:],) * 2  # 36 validation examples: batches of 8, and one of 4


def compute_info_nce(targets, outputs):
    logits = ops.matmul(outputs, ops.transpose(targets))
    return keras.losses.sparse_categorical_crossentropy(ops.arange(ops.shape(targets)[0]), logits, from_logits=True)


class Penalty(keras.layers.Layer):
    def __init__(self, reduce, noise=0.0):
        super().__init__()
        self.reduce, self.noise, self.generator = reduce, noise, keras.random.SeedGenerator(1)

    def call(self, inputs):
        inputs += self.noise * keras.random.normal(ops.shape(inputs), seed=self.generator)
        self.add_loss(self.reduce(inputs**2))
        return inputs


COUPLED = {
    "info_nce": (compute_info_nce, []),
    "dice": ("dice", []),
    "sum": (lambda targets, outputs: ops.sum((targets - outputs) ** 2), []),
    "cumsum": (lambda targets, outputs: ops.cumsum((targets - outputs) ** 2, axis=0), []),
    "add_loss": ("mse", [lambda: Penalty(ops.sum)]),
}
INDEPENDENT = {
    "mean": (lambda targets, outputs: ops.mean((targets - outputs) ** 2), []),
    "add_loss": ("mse", [lambda: Penalty(ops.mean)]),
    "noisy": ("mse", [lambda: Penalty(ops.mean, noise=0.5)]),
    "batch_norm": ("mse", [keras.layers.BatchNormalization, lambda: Penalty(ops.mean)]),
}


def create_trainer(run_dir, loss, layers, *plugins, val=VAL, **settings):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, "sigmoid"), *(create() for create in layers)])
    model.compile("sgd", loss)
    options = {"task": core.Supervised(model), "data": core.Data(TRAIN, val=val), "batch_size": 8, "duration": 2}
    return model, tiny_trainer(run_dir, *plugins, **options | settings)


@pytest.mark.parametrize("name", COUPLED)
def test_validation_loss_is_weighted_mean_over_training_size_batches(tmp_path, name):
    val = tf.data.Dataset.from_tensor_slices(VAL) if name == "dice" else VAL
    model, trainer = create_trainer(tmp_path, *COUPLED[name], val=val)
    actual = trainer.fit()["metrics"]["val/loss"]
    batches = np.split(VAL[0], range(8, 36, 8))
    losses = [float(model.compute_loss(batch, batch, model(batch))) for batch in batches]
    assert actual == pytest.approx(np.average(losses, weights=list(map(len, batches))), rel=1e-5)


@pytest.mark.parametrize("case", [*COUPLED.values(), ("mse", [lambda: Penalty(ops.sum, noise=0.1)])])
def test_microbatches_are_refused(tmp_path, case):
    with pytest.raises(core.UsageError, match="couples the examples of a batch"):
        create_trainer(tmp_path, *case, microbatches=2)[1].fit()


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_losses_allow_microbatches(tmp_path, name):
    assert create_trainer(tmp_path, *INDEPENDENT[name], microbatches=2)[1].fit()["step"] == 2


@pytest.mark.parametrize("activity", ["train", "evaluate"])
def test_hold_is_refused(tmp_path, activity):
    plugin = At(1, lambda run: run.hold(activity, 4))
    with pytest.raises(core.UsageError, match="couples the examples of a batch"):
        create_trainer(tmp_path, *COUPLED["sum"], plugin)[1].fit()


def test_batch_norm_model_is_evaluated_in_large_batches(tmp_path):
    sizes = []

    def record_size(targets, outputs):
        sizes.append(targets.shape[0])
        return keras.losses.mean_squared_error(targets, outputs)

    create_trainer(tmp_path, record_size, [keras.layers.BatchNormalization])[1].fit()
    assert sizes[-1] not in (4, 8)

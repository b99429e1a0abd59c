"""Training and loading different kinds of Keras models."""

import keras
import numpy as np
import pytest

import core
from core.models import mlp
from core.testing import last_weights, tiny_data, tiny_trainer
from support import assert_weights_close, build_dense, read_history


class SubclassedModel(keras.Model):
    def __init__(self, widths):
        super().__init__()
        self.hidden_layers = [keras.layers.Dense(width) for width in widths]

    def build(self, shape):
        self.output_layer = keras.layers.Dense(3)

    def call(self, x):
        for layer in self.hidden_layers:
            x = layer(x)
        return self.output_layer(x)


def test_subclassed_model_trains_and_loads_into_built_instance(tmp_path):
    task = core.Supervised(SubclassedModel([5, 4]))
    tiny_trainer(tmp_path, task=task).fit()
    with pytest.raises(core.UsageError, match="model="):
        core.load(tmp_path)
    built_model = SubclassedModel([5, 4])
    built_model(np.zeros((1, 4)))
    assert_weights_close(core.load(tmp_path, model=built_model), task.model, 0)


def test_seed_determines_weights_built_by_trainer(tmp_path):
    for name in "ab":
        tiny_trainer(tmp_path / name, task=core.Supervised(SubclassedModel([])), duration=1).fit()
    assert last_weights(tmp_path / "a") == last_weights(tmp_path / "b")


@pytest.mark.slow
def test_keras_application_trains(tmp_path):
    model = keras.applications.MobileNet((32, 32, 3), alpha=0.25, weights=None, classes=3, classifier_activation=None)
    task, data = core.Supervised(model), core.Data((np.random.RandomState(0).rand(6, 32, 32, 3), np.arange(6) % 3))
    summary = tiny_trainer(tmp_path, task=task, data=data, duration=12, log_every=1, plan="auto").fit()
    assert summary["plan"] == "graph"
    assert read_history(tmp_path)[-1]["loss"] < read_history(tmp_path)[0]["loss"]


def test_keras_hub_backbone_matches_keras_fit(tmp_path):
    import keras_hub

    def build_model():
        keras.utils.set_random_seed(0)
        backbone = keras_hub.models.DistilBertBackbone(20, 1, 2, 8, 16, dropout=0.0, max_sequence_length=6)
        model = keras.Model(backbone.input, keras.layers.Dense(2)(backbone.output[:, 0]))
        model.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    token_ids = np.random.RandomState(0).randint(0, 20, (16, 6), "int32")
    inputs, labels = {"token_ids": token_ids, "padding_mask": np.ones_like(token_ids)}, token_ids[:, 0] % 2
    expected, actual = build_model(), build_model()
    expected.fit(inputs, labels, batch_size=8, epochs=3, shuffle=False, verbose=0)
    tiny_trainer(tmp_path, task=core.Supervised(actual), data=core.Data((inputs, labels)), shuffle=False).fit()
    for weight, expected_weight in zip(actual.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_allclose(weight, expected_weight, atol=1e-4)


def test_load_restores_adapted_vocabulary_and_statistics(tmp_path):
    words, numbers = np.array(["a", "b", "c", "a"] * 2), np.arange(8.0)[:, None]
    lookup, normalization = keras.layers.StringLookup(output_mode="one_hot"), keras.layers.Normalization()
    lookup.adapt(words)
    normalization.adapt(numbers)
    inputs = [keras.Input((), dtype="string"), keras.Input((1,))]
    features = keras.layers.Concatenate()([lookup(inputs[0]), normalization(inputs[1])])
    model = keras.Model(inputs, build_dense(2)(features))
    data = core.Data(([words, numbers], np.arange(8) % 2))
    tiny_trainer(tmp_path, task=core.Supervised(model), data=data, plan="auto").fit()
    batch = list(data.get_sample("train", 8).inputs)
    np.testing.assert_array_equal(core.load(tmp_path)(batch), model(batch))


def test_regression_mlp_initializes_near_target_scale(tmp_path):
    inputs = tiny_data().train.inputs
    split = inputs, 5000 + 100 * inputs[:, 0]
    data = core.Data(split, split, regression=True)
    task = core.Supervised(mlp(data, [16], 0), keras.optimizers.Adam(0.03))
    summary = tiny_trainer(tmp_path, task=task, data=data).fit()
    assert summary["metrics"]["val/mae"] < 50

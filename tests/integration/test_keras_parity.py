"""Training gives the same weights and metrics as `keras.Model.fit`."""

import keras
import pytest

import core
from core.testing import tiny_data, tiny_trainer
from support import PLANS, assert_weights_close, build_dense, build_plain_model, read_history

CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@pytest.mark.parametrize("plan", PLANS)
def test_weights_after_50_steps_match_keras_fit(tmp_path, plan):
    train = tiny_data().train
    expected = build_plain_model()
    expected.compile(keras.optimizers.Adam(0.01), CROSS_ENTROPY)
    expected.fit(train.inputs, train.targets, batch_size=11, epochs=10, shuffle=False, verbose=0)

    task = core.Supervised(build_plain_model(), keras.optimizers.Adam(0.01))
    tiny_trainer(tmp_path, task=task, data=core.Data(train), duration=50, batch_size=11, shuffle=False, plan=plan).fit()
    assert_weights_close(task.model, expected)


def test_multi_input_multi_output_model_matches_keras_fit(tmp_path):
    def build_model():
        inputs = {"left": keras.Input((2,), name="left"), "right": keras.Input((2,), name="right")}
        features = keras.layers.Concatenate()([inputs["left"], inputs["right"]])
        outputs = {"kind": build_dense(3, 1)(features), "size": build_dense(1, 2, bias_regularizer="l1")(features)}
        model = keras.Model(inputs, outputs)
        losses = {"kind": keras.losses.SparseCategoricalCrossentropy(True), "size": "mse"}
        model.compile(keras.optimizers.RMSprop(0.01), losses, {"kind": 1.0, "size": 0.3}, {"size": ["mae"]})
        return model

    train = tiny_data().train
    inputs = {"left": train.inputs[:, :2], "right": train.inputs[:, 2:]}
    targets = {"kind": train.targets, "size": train.inputs.sum(1)}
    expected, actual = build_model(), build_model()
    keras_history = expected.fit(inputs, targets, batch_size=10, epochs=2, shuffle=False, verbose=0).history

    data = core.Data((inputs, targets))
    tiny_trainer(tmp_path, task=core.Supervised(actual), data=data, duration="2ep", batch_size=10, shuffle=False).fit()
    assert_weights_close(actual, expected)
    row = read_history(tmp_path)[-1]
    for name in ("loss", "kind_loss", "size_loss", "size_mae"):
        assert row[name] == pytest.approx(keras_history[name][-1], 1e-5)


def test_ema_weights_are_evaluated_and_loaded(tmp_path):
    train, val = tiny_data().train, tiny_data().val["val"]
    expected = build_plain_model()
    expected.compile(keras.optimizers.SGD(0.2, use_ema=True, ema_momentum=0.9), CROSS_ENTROPY)
    expected.fit(train.inputs, train.targets, batch_size=8, epochs=3, shuffle=False, verbose=0)

    task = core.Supervised(build_plain_model(), keras.optimizers.SGD(0.2, use_ema=True, ema_momentum=0.9))
    tiny_trainer(tmp_path, task=task, shuffle=False).fit()
    assert_weights_close(core.load(tmp_path, "last"), expected)
    expected_loss = expected.evaluate(val.inputs, val.targets, verbose=0)
    assert read_history(tmp_path, "val")[-1]["loss"] == pytest.approx(expected_loss, 1e-5)

"""Reported losses and metrics: each example counts once, scaled by its weight."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics as sklearn_metrics

import core
from core.testing import tiny_data, tiny_trainer
from support import build_dense, build_plain_model, read_history


def build_identity_task(**options):
    """Return a task whose model outputs its input and whose learning rate is 0."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    return core.Supervised(model, keras.optimizers.SGD(0.0), **options)


def test_partial_batch_is_weighted_by_example_count(tmp_path):
    split = np.array([[10.0], [10.0], [9.0]]), np.zeros(3)
    task, data = build_identity_task(loss="mae"), core.Data(split, split)
    tiny_trainer(tmp_path, task=task, data=data, duration="1ep", batch_size=2, eval_batch_size=2).fit()
    assert [row["loss"] for row in read_history(tmp_path)] == pytest.approx([29 / 3, 29 / 3])


def test_sample_weights_apply_to_loss_and_metrics(tmp_path):
    split = np.array([[1.0], [2.0], [4.0]]), np.zeros(3), np.array([1.0, 0.0, 3.0])
    task = build_identity_task(loss="mse", metrics=["mae"])
    tiny_trainer(tmp_path, task=task, data=core.Data(split, split), duration="1ep", batch_size=2).fit()
    for row in read_history(tmp_path):
        assert (row["loss"], row["mae"]) == pytest.approx(((1 + 3 * 16) / 4, (1 + 3 * 4) / 4))


def test_class_weights_apply_to_training_loss_only(tmp_path):
    data, model = tiny_data(), build_plain_model()
    losses = keras.losses.sparse_categorical_crossentropy(data.train.targets, model(data.train.inputs), True).numpy()
    task = core.Supervised(model, keras.optimizers.SGD(0.0), class_weights={0: 5.0})
    tiny_trainer(tmp_path, task=task, data=core.Data(data.train, data.train), duration="1ep", log_every="1ep").fit()
    expected = [np.average(losses, weights=np.where(data.train.targets == 0, 5, 1)), losses.mean()]
    assert [row["loss"] for row in read_history(tmp_path)] == pytest.approx(expected, 1e-5)


def test_ignore_class_is_excluded_from_loss_and_metrics(tmp_path):
    train, model = tiny_data().train, build_plain_model()
    labels = np.where(np.arange(50) % 4, train.targets, -1)
    valid_labels, logits = labels[labels >= 0], model(train.inputs).numpy()[labels >= 0]
    loss = {"name": "sparse_categorical_crossentropy", "from_logits": True, "ignore_class": -1}
    task = core.Supervised(model, keras.optimizers.SGD(0.0), loss, ["accuracy"])
    tiny_trainer(tmp_path, task=task, data=core.Data((train.inputs, labels)), duration="1ep", log_every="1ep").fit()
    (row,) = read_history(tmp_path)
    assert row["loss"] == pytest.approx(sklearn_metrics.log_loss(valid_labels, tf.nn.softmax(logits).numpy()), 1e-5)
    assert row["accuracy"] == pytest.approx(sklearn_metrics.accuracy_score(valid_labels, logits.argmax(-1)))


def test_named_binary_metrics_receive_probabilities(tmp_path):
    inputs = tiny_data().train.inputs
    labels = (inputs[:, 0] > 0.3).astype(int)
    model = keras.Sequential([keras.Input((4,)), build_dense(1)])
    task = core.Supervised(model, "adam", {"name": "bce", "from_logits": True}, ["accuracy", "precision"])
    data = core.Data((inputs, labels), test=(inputs, labels))
    metrics = tiny_trainer(tmp_path, task=task, data=data).fit()["metrics"]
    predictions = model(inputs).numpy()[:, 0] > 0
    assert metrics["test/accuracy"] == pytest.approx(sklearn_metrics.accuracy_score(labels, predictions))
    assert metrics["test/precision"] == pytest.approx(sklearn_metrics.precision_score(labels, predictions))


class ResultRecorder:
    @core.hookimpl
    def on_evaluate(self, result):
        self.result = result


@pytest.mark.parametrize("batch_size", [1, 7, 1000])
@pytest.mark.parametrize("shape", [(60,), (12, 5)])
def test_per_class_metrics_match_scikit_learn(tmp_path, batch_size, shape):
    rng = np.random.RandomState(1)
    labels = rng.randint(0, 4, shape)  # class 4 occurs in the predictions but not in the labels
    scores = (rng.normal(size=(*shape, 5)) + np.eye(5)[labels]).astype("float32")
    model = keras.Sequential([keras.Input(scores.shape[1:]), keras.layers.Dense(5, kernel_initializer="identity")])
    task = core.Supervised(model, keras.optimizers.SGD(0.0), metrics=[{"name": "per_class", "ignore": ["a"]}])
    data, recorder = core.Data((scores, labels), (scores, labels), classes=list("abcde")), ResultRecorder()
    tiny_trainer(
        tmp_path, recorder, task=task, data=data, duration=0, eval_batch_size=batch_size, monitor="macro_f1"
    ).fit()

    y_true, y_pred, metrics = labels.ravel(), scores.argmax(-1).ravel(), recorder.result.metrics
    per_class = sklearn_metrics.precision_recall_fscore_support(y_true, y_pred, labels=range(5), zero_division=0)
    macro = sklearn_metrics.precision_recall_fscore_support(y_true, y_pred, labels=[1, 2, 3], average="macro")
    for index, name in enumerate(["precision", "recall", "f1"]):
        assert [metrics[f"{name}/{label}"] for label in "abcde"] == pytest.approx(per_class[index], abs=1e-12)
        assert metrics[f"macro_{name}"] == pytest.approx(macro[index], abs=1e-12)
    expected_confusion = sklearn_metrics.confusion_matrix(y_true, y_pred, labels=range(5))
    np.testing.assert_array_equal(recorder.result.arrays["confusion"], expected_confusion)


@pytest.mark.parametrize("precision", ["float32", "mixed_bfloat16"])
def test_final_softmax_is_not_applied_twice(tmp_path, precision):
    train = tiny_data().train
    model = keras.Sequential([keras.Input((4,)), build_dense(3, activation="softmax")])
    expected = sklearn_metrics.log_loss(train.targets, model(train.inputs).numpy())
    task = core.Supervised(model, metrics=["sparse_categorical_crossentropy"])
    tiny_trainer(tmp_path, task=task, data=core.Data(train, train), duration=0, precision=precision).fit()
    (row,) = read_history(tmp_path)
    assert [row["loss"], row["sparse_categorical_crossentropy"]] == pytest.approx([expected] * 2, 0.01)


def test_sample_weights_apply_to_rank_1_output(tmp_path):
    model = build_identity_task().model
    model.add(keras.layers.Reshape(()))
    split = np.array([[1.0], [2.0], [4.0]]), np.zeros(3), np.array([1.0, 0.0, 3.0])
    task = core.Supervised(model, loss="mse", metrics=["mae", keras.losses.MeanSquaredError(reduction=None)])
    tiny_trainer(tmp_path, task=task, data=core.Data(split, split), duration=0).fit()
    (row,) = read_history(tmp_path)
    assert (row["loss"], row["mae"], row["mean_squared_error"]) == pytest.approx((49 / 4, 13 / 4, 49 / 4))


def test_vector_metric_is_reported_per_class(tmp_path):
    train, model = tiny_data().train, build_plain_model()
    split = train.inputs, np.eye(3)[train.targets]
    task = core.Supervised(model, loss={"name": "categorical_crossentropy", "from_logits": True}, metrics=["f1_score"])
    tiny_trainer(tmp_path, task=task, data=core.Data(split, split, classes=np.int64(3)), duration=0).fit()
    expected = sklearn_metrics.f1_score(train.targets, model(train.inputs).numpy().argmax(-1), average=None)
    assert [read_history(tmp_path)[0][f"f1_score/{index}"] for index in range(3)] == pytest.approx(expected, 1e-5)


def test_metric_owned_by_layer_is_reported(tmp_path):
    class LayerWithMetric(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.level = keras.metrics.Mean(name="level")

        def call(self, x):
            self.level.update_state(x[:, 0])
            return x

    model = keras.Sequential([keras.Input((4,)), LayerWithMetric(), build_dense(3)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
    metrics = tiny_trainer(tmp_path, task=core.Supervised(model), duration=1).fit()["metrics"]
    assert metrics["val/level"] == pytest.approx(tiny_data().val["val"].inputs[:, 0].mean(), 1e-5)

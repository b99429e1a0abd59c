"""Invalid labels, sample weights and embedding ids are usage errors, in arrays and in streams."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import core
from core.testing import tiny_trainer
from output_collector import OutputCollector
from support import PLANS, build_dense, list_checkpoint_steps

INPUTS = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
LABELS, WEIGHTS = (np.arange(8) % 2).astype("float32"), np.ones(8, "float32")
BINARY_LOSS = {"name": "bce", "from_logits": True}


def replace_row(array, value):
    return np.concatenate([array[:5], np.full_like(array[:1], value), array[6:]])


def build_stream(*arrays):
    return tf.data.Dataset.from_tensor_slices(arrays).batch(2)


def build_task(width=3, **options):
    model = keras.Sequential([keras.Input((4,)), build_dense(width)])
    return core.Supervised(model, keras.optimizers.SGD(0.0), metrics=[], **options)


def run_training(run_dir, task, data, *plugins, **settings):
    return tiny_trainer(run_dir, *plugins, task=task, data=data, batch_size=2, duration=4, **settings).fit()


@pytest.mark.parametrize("plan", PLANS)
def test_out_of_range_label_in_training_stream_is_rejected(tmp_path, plan):
    with pytest.raises(core.UsageError, match=r"Row 1 of a batch of the train split has the label 3\. "):
        run_training(tmp_path, build_task(), core.Data(build_stream(INPUTS, replace_row(LABELS, 3))), plan=plan)
    assert not list_checkpoint_steps(tmp_path)


@pytest.mark.parametrize(
    ("options", "label", "weight", "message"),
    [
        ({}, 0.5, 1, "label 0.5"),
        ({}, 0, np.nan, "sample weight nan"),
        ({"width": 1, "loss": BINARY_LOSS}, -1, 1, "label -1"),
        ({"width": 1, "loss": "mse", "class_weights": [1, 2]}, 7, 1, "target 7. class_weights"),
    ],
)
def test_value_that_no_op_rejects_is_rejected_in_training_stream(tmp_path, options, label, weight, message):
    data = core.Data(build_stream(INPUTS, replace_row(LABELS, label), replace_row(WEIGHTS, weight)))
    with pytest.raises(core.UsageError, match=f"train split has the {message}"):
        run_training(tmp_path, build_task(**options), data)


@pytest.mark.parametrize(
    ("split", "label", "weight", "plugins", "message"),
    [
        ("val", 0, -1, [], "sample weight -1"),
        ("val", 0.5, 1, [OutputCollector()], "label 0.5"),
        ("test", 3, 1, [], "label 3"),
    ],
)
def test_invalid_evaluation_stream_fails_after_save(tmp_path, split, label, weight, plugins, message):
    stream = build_stream(INPUTS, replace_row(LABELS, label), replace_row(WEIGHTS, weight))
    with pytest.raises(core.UsageError, match=f"{split} split has the {message}"):
        run_training(tmp_path, build_task(), core.Data((INPUTS, LABELS), **{split: stream}), *plugins)
    assert list_checkpoint_steps(tmp_path) == [4]


def build_embedding_task(*layers):
    embedding = [keras.Input((2,), dtype="int32"), keras.layers.Embedding(5, 3)]
    return core.Supervised(keras.Sequential([*embedding, *layers, keras.layers.Flatten()]), "sgd", metrics=[])


TOKENS = np.arange(16).reshape(8, 2) % 5


def test_embedding_id_in_test_arrays_is_rejected_before_training(tmp_path):
    data = core.Data((TOKENS, LABELS), test=(replace_row(TOKENS, 5), LABELS))
    with pytest.raises(core.UsageError, match="Row 5 of the test split has the embedding id 5"):
        run_training(tmp_path / "run", build_embedding_task(), data)
    assert not (tmp_path / "run").exists()


def test_embedding_id_in_validation_stream_fails_after_save_under_xla(tmp_path):
    task = build_embedding_task(keras.layers.EinsumDense("abc,cd->abd", (2, 3)))  # evaluated with XLA
    data = core.Data((TOKENS, LABELS), build_stream(replace_row(TOKENS, 5), LABELS))
    with pytest.raises(core.UsageError, match=r"val split has the embedding id or index 5.*\n.*saved at step 4"):
        run_training(tmp_path, task, data, plan="auto")
    assert list_checkpoint_steps(tmp_path) == [4]


@pytest.mark.parametrize(
    ("targets", "loss", "class_weights", "message"),
    [
        (np.ones((8, 2)), BINARY_LOSS, [1, 2], "target sum 2. class_weights need one class"),
        (np.zeros((8, 2)), BINARY_LOSS, [1, 2], "target sum 0. class_weights need one class"),
        (np.full((8, 1), 0.25), "mse", [1, 2], "target 0.25. class_weights need one class"),
        (LABELS[:, None], BINARY_LOSS, [1, -2], "finite and not negative"),
    ],
)
def test_inapplicable_class_weights_are_rejected(tmp_path, targets, loss, class_weights, message):
    task = build_task(targets.shape[1], loss=loss, class_weights=class_weights)
    with pytest.raises(core.UsageError, match=message):
        run_training(tmp_path, task, core.Data((INPUTS, targets)))


@pytest.mark.parametrize("is_one_hot", [True, False])
def test_class_weights_apply_to_one_hot_targets_and_rank_1_output(tmp_path, is_one_hot):
    task = build_task(2 if is_one_hot else 1, loss="mse", class_weights=[1, 4])
    if not is_one_hot:
        task.model.add(keras.layers.Reshape(()))
    targets = np.eye(2)[LABELS.astype(int)] if is_one_hot else LABELS
    errors = np.square(task.model(INPUTS).numpy() - targets).reshape(8, -1).mean(1)
    metrics = run_training(tmp_path, task, core.Data((INPUTS, targets)))["metrics"]
    assert metrics["train/loss"] == pytest.approx(np.average(errors, weights=1 + 3 * LABELS), 1e-5)

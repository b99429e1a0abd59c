"""Tests of the properties that define the Forward-Forward algorithm."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import core
from core.testing import At
from hooktrain_recipes import models
from hooktrain_recipes.forward_forward import passes
from hooktrain_recipes.forward_forward.task import ForwardForward

LAYER_NAMES = ["layer1", "layer2", "layer3", "head"]


@pytest.fixture(scope="module")
def data():
    return core.digits()


@pytest.fixture
def model(data):
    keras.utils.set_random_seed(0)
    model = models.forward_forward(data, hidden=[24, 16, 12])
    model.head.kernel.assign(keras.random.normal(model.head.kernel.shape))  # a zero kernel would ignore its inputs
    return model


def compute_losses(task, batch, training=True):
    return {name: loss.values for name, loss in task.losses(batch, task.outputs(batch, training), training).items()}


def run_numpy_reference(model, images, labels):
    """Return each layer's goodness and normalized activations, with `labels` overwriting the first pixels."""
    pixels = np.reshape(images, (len(images), -1))[:, 10:].astype("float64")
    x = np.hstack([10 * labels, (pixels - pixels.mean(1, keepdims=True)) / pixels.std(1, keepdims=True)])
    layer_goodness, layer_outputs = [], []
    for layer in model.stack:
        activations = np.maximum(x @ layer.kernel.numpy() + layer.bias.numpy(), 0)
        x = activations / np.linalg.norm(activations, axis=1, keepdims=True) * np.sqrt(layer.units)
        layer_goodness.append(np.mean(activations**2, 1))
        layer_outputs.append(x)
    return np.array(layer_goodness), layer_outputs


def test_goodness_and_head_scores_match_numpy(model, data):
    images = data.get_sample("val", 5).inputs
    outputs = model(images)
    for label in range(10):
        layer_goodness, _ = run_numpy_reference(model, images, np.eye(10)[[label] * 5])
        np.testing.assert_allclose(outputs["goodness"][:, label], layer_goodness.sum(0), rtol=1e-4)
    _, layer_outputs = run_numpy_reference(model, images, np.full((5, 10), 0.1))
    np.testing.assert_allclose(outputs["head"], np.hstack(layer_outputs) @ model.head.kernel.numpy(), atol=1e-4)


def test_loss_of_each_split_is_logistic_in_goodness_minus_threshold(model, data):
    task, batch = ForwardForward(model, threshold=1.5), data.get_sample("val", 5)
    shifted_labels = [np.eye(10)[(batch.targets + shift) % 10] for shift in range(10)]
    goodness = np.array([run_numpy_reference(model, batch.inputs, labels)[0] for labels in shifted_labels])
    positive_loss, negative_losses = np.logaddexp(0, 1.5 - goodness[0]), np.logaddexp(0, goodness[1:] - 1.5)
    mixed_losses = (positive_loss + negative_losses) / 2

    def compute_layer_losses(split, training):
        task.split = split
        losses = compute_losses(task, batch, training)
        return np.array([losses[f"{name}_loss"] for name in LAYER_NAMES[:3]])

    np.testing.assert_allclose(compute_layer_losses("positive", True), positive_loss, rtol=1e-4)
    np.testing.assert_allclose(compute_layer_losses("val_positive", False), positive_loss, rtol=1e-4)
    np.testing.assert_allclose(compute_layer_losses("val_negative", False), negative_losses.mean(0), rtol=1e-4)
    np.testing.assert_allclose(compute_layer_losses("val", False), mixed_losses.mean(0), rtol=1e-4)
    # In training, all layers use the same one of each example's nine negative labels.
    assert np.isclose(compute_layer_losses("negative", True), negative_losses, rtol=1e-4).all(1).any(0).all()
    assert np.isclose(compute_layer_losses("train", True), mixed_losses, rtol=1e-4).all(1).any(0).all()


def test_gradients_do_not_propagate_between_layers(model, data):
    with tf.GradientTape(persistent=True) as tape:
        losses = compute_losses(ForwardForward(model), data.get_sample("train", 8))
    for name in LAYER_NAMES:
        gradients = tape.gradient(losses[f"{name}_loss"], core.named_weights(model))
        connected_weights = {path for path, gradient in gradients.items() if gradient is not None}
        assert connected_weights == {f"{name}/kernel", f"{name}/bias"}


def test_each_layer_has_separate_optimizer(model):
    assert len({id(update.optimizer) for update in ForwardForward(model).updates()}) == len(LAYER_NAMES)


@pytest.mark.parametrize("training", [True, False])
def test_head_logits_are_independent_of_label(model, data, training):
    task, batch = ForwardForward(model), data.get_sample("train", 8)
    other_labels = (batch.targets + 1) % 10
    overlaid_pixels = tf.concat([tf.one_hot(other_labels, 10), tf.reshape(batch.inputs, [8, 64])[:, 10:]], 1)
    overlaid_batch = core.Batch(tf.reshape(overlaid_pixels, [8, 8, 8]), other_labels)
    logits = task.outputs(batch, training)["head"]
    np.testing.assert_array_equal(task.outputs(overlaid_batch, training)["head"], logits)
    expected_loss = tf.nn.sparse_softmax_cross_entropy_with_logits(other_labels, logits)
    losses = compute_losses(task, core.Batch(batch.inputs, other_labels), training)
    np.testing.assert_array_equal(losses["head_loss"], expected_loss)


def test_negative_labels_mix_head_predictions_with_uniform_distribution(model):
    logits = tf.tile([[50.0, 20.0] + [0.0] * 8], [20_000, 1])
    samples = ForwardForward(model, hard_negatives=0.55).sample_negative_labels(tf.zeros(20_000, tf.int32), logits)
    assert np.all(samples != 0)
    np.testing.assert_allclose(np.bincount(samples) / 20_000, [0, 0.6] + [0.05] * 8, atol=0.015)


def test_negative_labels_are_resampled_for_all_examples_in_each_epoch(model, data, tmp_path):
    pair_counts = tf.Variable(tf.zeros([10, 10]))  # true label × negative label

    class CountingTask(ForwardForward):
        def sample_negative_labels(self, labels, head_logits=None):
            negative_labels = super().sample_negative_labels(labels, head_logits)
            pair_counts.assign_add(tf.matmul(tf.one_hot(labels, 10), tf.one_hot(negative_labels, 10), transpose_a=True))
            return negative_labels

    one_per_class = core.Data((data.train.inputs[:10], np.arange(10)), classes=10)
    task, cumulative_counts = CountingTask(model, hard_negatives=0), []
    with core.Trainer(task, one_per_class, batch_size=4, shuffle=False, quiet=True, run_dir=tmp_path) as trainer:
        for _ in range(4):
            trainer.train(3)
            cumulative_counts.append(pair_counts.numpy())
    counts_by_epoch = np.diff(cumulative_counts, axis=0, prepend=0)
    assert (counts_by_epoch.sum(2) == 1).all() and not np.trace(cumulative_counts[-1])
    assert len({counts.tobytes() for counts in counts_by_epoch}) == 4


def test_frozen_layers_are_bitwise_unchanged(model, data, tmp_path):
    snapshots = []

    def snapshot_weights(run=None):
        snapshots.append({path: weight.numpy().tobytes() for path, weight in core.named_weights(model).items()})

    layers_by_phase = [["layer1"], ["layer2", "layer3"], ["head"]]
    phases = [core.Phase(f"phase{index}", 3, train=names) for index, names in enumerate(layers_by_phase)]
    task = ForwardForward(model, keras.optimizers.AdamW(weight_decay=0.1), phases=phases)
    snapshot_weights()
    plugins = {f"snapshot{step}": At(step, snapshot_weights) for step in (3, 6, 9)}
    core.Trainer(task, core.Data(data.train), plan="graph", plugins=plugins, quiet=True, run_dir=tmp_path).fit()
    for names, before, after in zip(layers_by_phase, snapshots[:-1], snapshots[1:], strict=True):
        assert {path.split("/")[0] for path in before if before[path] != after[path]} == set(names)


def test_unknown_layer_error_suggests_closest_name(model, data, tmp_path):
    task = ForwardForward(model, phases=[core.Phase("last", 3, train=["hea"])])
    with pytest.raises(core.UsageError, match=r'"hea".*\n?.*"head"'):
        core.Trainer(task, data, run_dir=tmp_path).fit()


def test_learns_from_alternating_positive_and_negative_passes(idx_directory, tmp_path):
    keras.utils.set_random_seed(0)
    data = passes.load(idx_directory)
    task = ForwardForward(models.forward_forward(data, hidden=[64]), keras.optimizers.Adam(0.003))
    settings = {"epoch_steps": 1, "duration": 400, "eval_every": None, "log_every": 1000, "plan": "graph"}
    metrics = core.Trainer(task, data, quiet=True, run_dir=tmp_path, **settings).fit()["metrics"]
    assert metrics["test/goodness_accuracy"] > 0.7
    positive_loss, negative_loss = metrics["val_positive/layer1_loss"], metrics["val_negative/layer1_loss"]
    assert positive_loss != negative_loss
    assert (positive_loss + negative_loss) / 2 == pytest.approx(metrics["val/layer1_loss"])

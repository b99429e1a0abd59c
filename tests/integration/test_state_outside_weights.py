"""State that `weights` and `optimizer.variables` omit is saved and loaded, or named in an error."""

import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from legacy_checkpoints import downgrade_checkpoints

import core
from core.storage.weights import initialize_weights
from core.testing import last_weights, tiny_data, tiny_trainer
from support import build_dense, build_plain_model

WORDS = np.array(["a", "a", "a", "b", "b", "c"])
OTHER_WORDS = np.array(["c", "c", "c", "c", "b", "a"])
INPUTS = [WORDS, np.array([7, 7, 7, 8, 8, 9]), np.arange(6, dtype="float32")[:, None]]
OTHER_INPUTS = [OTHER_WORDS, np.array([9, 9, 9, 8, 8, 7]), 10 * INPUTS[2]]


def build_adapted_model(corpus):
    lookup = keras.layers.StringLookup(name="lookup")
    text = keras.layers.TextVectorization(output_mode="tf_idf", name="text")
    ids = keras.layers.IntegerLookup(vocabulary=list(dict.fromkeys(corpus[1].tolist())), output_mode="one_hot")
    bins = keras.layers.Discretization(num_bins=3, output_mode="one_hot", name="bins")
    for layer, values in [(lookup, corpus[0]), (text, corpus[0]), (bins, corpus[2])]:
        layer.adapt(values)
    inputs = [keras.Input((), dtype="string"), keras.Input((), dtype="int64"), keras.Input((1,))]
    embedding = keras.layers.Embedding(4, 2, keras.initializers.RandomNormal(seed=1), name="embedding")
    features = [embedding(lookup(inputs[0])), text(inputs[0]), ids(inputs[1]), bins(inputs[2])]
    return keras.Model(inputs, build_dense(2, name="head")(keras.layers.Concatenate()(features)))


def fit_adapted_model(run_dir, corpus, **settings):
    task, data = core.Supervised(build_adapted_model(corpus)), core.Data((INPUTS, np.arange(6) % 2))
    tiny_trainer(run_dir, task=task, data=data, plan="eager", **settings).fit()
    return task.model


def compute_outputs(model):
    return model([tf.constant(x) for x in INPUTS]).numpy()


@pytest.fixture(scope="module")
def adapted_run(tmp_path_factory):
    """The directory and the model of a run whose layers are adapted to `INPUTS`."""
    run_dir = tmp_path_factory.mktemp("adapted")
    return run_dir, fit_adapted_model(run_dir, INPUTS, duration=1)


@pytest.mark.parametrize("is_legacy", [False, True])
def test_load_restores_adapted_state(tmp_path, adapted_run, is_legacy):
    run_dir = shutil.copytree(adapted_run[0], tmp_path / "run")
    if is_legacy:
        downgrade_checkpoints(run_dir)
    model = core.load(run_dir, model=build_adapted_model(OTHER_INPUTS))
    np.testing.assert_array_equal(compute_outputs(model), compute_outputs(adapted_run[1]))


def test_unreadable_legacy_vocabulary_is_compared_by_digest(tmp_path, adapted_run):
    downgrade_checkpoints(run_dir := shutil.copytree(adapted_run[0], tmp_path / "run"))
    (run_dir / "untrained.keras").unlink()
    core.load(run_dir, model=adapted_run[1])
    with pytest.raises(core.UsageError, match="lookup: its vocabulary differs"):
        core.load(run_dir, model=build_adapted_model(OTHER_INPUTS))


def test_init_from_keras_file_restores_adapted_state(tmp_path, adapted_run):
    adapted_run[1].save(tmp_path / "model.keras")
    initialize_weights(model := build_adapted_model(OTHER_INPUTS), tmp_path / "model.keras")
    np.testing.assert_array_equal(compute_outputs(model), compute_outputs(adapted_run[1]))


def test_vocabulary_from_init_from_survives_resume(tmp_path, adapted_run):
    expected = fit_adapted_model(tmp_path / "expected", INPUTS, init_from=adapted_run[0], duration=2)
    for duration in (1, 2):
        actual = fit_adapted_model(tmp_path / "resumed", OTHER_INPUTS, init_from=adapted_run[0], duration=duration)
    np.testing.assert_array_equal(compute_outputs(actual), compute_outputs(expected))


def test_model_whose_vocabulary_init_from_replaced_can_be_fitted_again(tmp_path, adapted_run):
    task, data = core.Supervised(build_adapted_model(OTHER_INPUTS)), core.Data((INPUTS, np.arange(6) % 2))
    for duration in (1, 2):
        trainer = tiny_trainer(
            tmp_path, task=task, data=data, plan="eager", init_from=adapted_run[0], duration=duration
        )
        assert trainer.fit()["step"] == duration


def test_embedding_requires_its_vocabulary(adapted_run):
    model = build_adapted_model(OTHER_INPUTS)
    with pytest.raises(core.UsageError, match='Load "lookup"'):
        initialize_weights(model, {"embedding": adapted_run[0]})
    initialize_weights(model, {"embedding": adapted_run[0], "lookup": adapted_run[0]})
    assert model.get_layer("lookup").get_vocabulary() == ["[UNK]", "a", "b", "c"]


class RunningOffset(keras.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.offset = tf.Variable(0.0, trainable=False)

    def call(self, x, training=False):
        if training:
            self.offset.assign_add(0.5)
        return x + self.offset


def build_offset_model(**options):
    return keras.Sequential([keras.Input((4,)), RunningOffset(), build_dense(3, name="head", **options)])


def test_adapters_and_plain_variables_are_loaded(tmp_path):
    expected, inputs = build_offset_model(), tiny_data().train.inputs
    expected.get_layer("head").enable_lora(2, lora_alpha=6)
    task = core.Supervised(expected, keras.optimizers.SGD(0.1))
    tiny_trainer(tmp_path, task=task, duration=3, plan="eager").fit()
    np.testing.assert_array_equal(core.load(tmp_path, model=build_offset_model())(inputs), expected(inputs))
    initialize_weights(merged := build_offset_model(), tmp_path)
    np.testing.assert_allclose(merged(inputs), expected(inputs), atol=1e-5)
    with pytest.raises(core.UsageError, match="head/bias: missing in the model"):
        core.load(tmp_path, model=build_offset_model(use_bias=False))
    downgrade_checkpoints(tmp_path)
    legacy_head = core.load(tmp_path, model=build_offset_model()).get_layer("head")
    np.testing.assert_array_equal(legacy_head.kernel, expected.get_layer("head").kernel)


def build_closure_optimizer():
    """Return an optimizer whose state no attribute reaches."""
    factor = tf.Variable(1.0)

    class DecayingSgd(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient * factor.assign(0.9 * factor), variable, learning_rate)

    return DecayingSgd(0.1)


@pytest.mark.parametrize(
    ("build_optimizer", "plan"),
    [
        (lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Nadam()), "eager"),
        (build_closure_optimizer, "graph"),
    ],
)
def test_unlisted_optimizer_state_resumes_exactly(tmp_path, build_optimizer, plan):
    def fit(name, duration):
        task, data = core.Supervised(build_plain_model(), build_optimizer()), core.Data(tiny_data().train.arrays[:2])
        return tiny_trainer(tmp_path / name, task=task, data=data, duration=duration, plan=plan).fit()

    for name, duration in [("uninterrupted", 4), ("resumed", 2), ("resumed", 4)]:
        fit(name, duration)
    assert last_weights(tmp_path / "resumed") == last_weights(tmp_path / "uninterrupted")
    downgrade_checkpoints(tmp_path / "resumed")
    assert fit("resumed", 5)["step"] == 5

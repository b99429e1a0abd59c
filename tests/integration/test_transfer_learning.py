"""Initializing from other weights with `init_from`, and freezing layers."""

import keras
import pytest

import core
from core.testing import last_weights, tiny_data, tiny_trainer
from support import assert_weights_close, build_dense, read_history


def build_encoder_decoder(seed, width=5, names=("encoder", "decoder")):
    encoder = keras.Sequential([build_dense(width, seed), keras.layers.BatchNormalization()], name=names[0])
    return keras.Sequential([keras.Input((4,)), encoder, keras.Sequential([build_dense(3, seed + 1)], name=names[1])])


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """A directory with the runs `a` and `b`, and weight files exported from `b`."""
    directory = tmp_path_factory.mktemp("pretrained")
    for index, name in enumerate("ab"):
        tiny_trainer(directory / name, task=core.Supervised(build_encoder_decoder(10 * index)), duration="2ep").fit()
    core.load(directory / "b").save_weights(directory / "model.weights.h5")
    core.load(directory / "b").get_layer("decoder").save_weights(directory / "decoder.weights.h5")
    return directory


def fit_from(run_dir, source, model=None, **settings):
    """Fit with `init_from=source`, for 0 steps by default, and return the model."""
    model = model or build_encoder_decoder(50)
    tiny_trainer(run_dir, task=core.Supervised(model), init_from=source, **{"duration": 0} | settings).fit()
    return model


@pytest.mark.parametrize("source", ["b", "b/checkpoints/step-00000014", "model.weights.h5"])
def test_model_initializes_from_run_checkpoint_or_weights_file(tmp_path, pretrained, source):
    assert_weights_close(fit_from(tmp_path, pretrained / source), core.load(pretrained / "b", 14), 0)
    assert {row["step"] for row in read_history(tmp_path)} == {0}


@pytest.mark.parametrize("source", ["b", "model.weights.h5", "decoder.weights.h5"])
def test_submodels_initialize_from_different_sources(tmp_path, pretrained, source):
    sources = {"encoder": {"path": pretrained / "a", "checkpoint": "7"}, "decoder": pretrained / source}
    model = fit_from(tmp_path, sources)
    assert_weights_close(model.get_layer("encoder"), core.load(pretrained / "a", 7).get_layer("encoder"), 0)
    assert_weights_close(model.get_layer("decoder"), core.load(pretrained / "b").get_layer("decoder"), 0)


def test_frozen_submodel_is_unchanged_and_trainable_after_run(tmp_path, pretrained, capsys):
    model = build_encoder_decoder(50, names=("body", "top"))
    source = {"body": {"path": pretrained / "a", "part": "encoder"}}
    fit_from(tmp_path, source, model, duration=5, freeze=["body"], quiet=False)
    assert_weights_close(model.get_layer("body"), core.load(pretrained / "a").get_layer("encoder"), 0)
    assert "frozen" in capsys.readouterr().out
    assert len(model.trainable_weights) == len(core.load(tmp_path).trainable_weights) == 6


def test_error_lists_missing_weights_and_shape_mismatches(tmp_path, pretrained):
    with pytest.raises(core.UsageError) as exc_info:
        fit_from(tmp_path / "run", pretrained / "a", build_encoder_decoder(0, width=6, names=("encoder", "top")))
    assert "encoder/dense/kernel: (4, 6) in the model, (4, 5) on disk" in str(exc_info.value)
    assert "top/dense/bias: (3,) in the model, missing on disk" in str(exc_info.value)


def test_resume_does_not_read_init_from_source(tmp_path):
    tiny_trainer(tmp_path / "source", duration=1).fit()
    tiny_trainer(tmp_path / "run", init_from=tmp_path / "source", duration=2).fit()
    (tmp_path / "source").rename(tmp_path / "moved")
    assert tiny_trainer(tmp_path / "run", init_from=tmp_path / "source", duration=3).fit()["step"] == 3


def build_normalizing_task(adapt_data=None):
    normalization = keras.layers.Normalization(name="scale")
    model = keras.Sequential([keras.Input((4,)), normalization, build_dense(3, name="head")])
    if adapt_data is not None:
        normalization.adapt(adapt_data)
    return core.Supervised(model)


def test_normalization_statistics_from_init_from_survive_resume(tmp_path):
    source = tmp_path / "source"
    tiny_trainer(source, task=build_normalizing_task(100 * tiny_data().train.inputs), duration=1).fit()
    for name, duration in [("uninterrupted", 6), ("resumed", 3), ("resumed", 6)]:
        tiny_trainer(tmp_path / name, task=build_normalizing_task(), init_from=source, duration=duration).fit()
    assert last_weights(tmp_path / "resumed") == last_weights(tmp_path / "uninterrupted")


def test_second_run_of_same_task_resets_optimizer(tmp_path):
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 4))
    task = core.Supervised(build_encoder_decoder(0), optimizer)
    tiny_trainer(tmp_path / "head", task=task, freeze=["encoder"], duration=5).fit()
    tiny_trainer(tmp_path / "all", task=task, duration=1).fit()
    assert read_history(tmp_path / "all")[0]["learning_rate"] == pytest.approx(0.1)


def test_optimizer_that_copies_weights_starts_from_loaded_weights(tmp_path, pretrained):
    task = core.Supervised(build_encoder_decoder(50), keras.optimizers.ScheduleFreeAdamW(1e-7))
    tiny_trainer(tmp_path, task=task, init_from=pretrained / "a", duration=2).fit()
    assert_weights_close(task.model.get_layer("decoder"), core.load(pretrained / "a").get_layer("decoder"))

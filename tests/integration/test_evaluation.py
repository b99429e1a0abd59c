"""Evaluation of validation and test splits, and selection of the best checkpoint."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import core
from core.testing import At, FakeClock, tiny_data, tiny_trainer
from output_collector import OutputCollector
from support import build_dense, build_scripted_trainer, list_checkpoint_steps, read_history


def test_test_splits_are_evaluated_with_best_weights(tmp_path):
    summary = tiny_trainer(tmp_path, duration="12ep").fit()
    test = tiny_data().test["test"]
    assert summary["best"]["step"] < summary["step"]
    expected_loss = keras.losses.SparseCategoricalCrossentropy(True)(test.targets, core.load(tmp_path)(test.inputs))
    assert summary["metrics"]["test/loss"] == pytest.approx(float(expected_loss), 1e-5)
    assert summary["metrics"]["val/loss"] == min(row["loss"] for row in read_history(tmp_path, "val"))


def test_last_validation_split_is_monitored(tmp_path):
    source = tiny_data()
    data = core.Data(
        source.train, {"near": source.train, "far": source.val["val"]}, {"a": source.train, "b": source.test["test"]}
    )
    summary = tiny_trainer(tmp_path, data=data, duration="1ep").fit()
    assert summary["best"]["metric"] == "far/loss"
    assert [row["split"] for row in read_history(tmp_path) if row["split"] != "train"] == ["near", "far", "a", "b"]


def test_last_weights_are_tested_without_validation_split(tmp_path):
    data = tiny_data()
    summary = tiny_trainer(tmp_path, data=core.Data(data.train, test=data.test)).fit()
    assert summary["best"] is None
    assert list_checkpoint_steps(tmp_path) == [21]
    assert "test/accuracy" in summary["metrics"]


@pytest.mark.parametrize(
    ("limit", "example_count"), [({"eval_examples": 10}, 10), ({"eval_batches": 2}, 16), ({"eval_examples": 99}, 21)]
)
def test_evaluation_limit_applies_to_validation_split_only(tmp_path, limit, example_count):
    collector = OutputCollector()
    tiny_trainer(tmp_path, collector, duration=1, **limit).fit()
    assert list(collector.get_series("val", "id")) == list(range(example_count))
    assert len(collector.get_series("test", "id")) == 13


def test_plugin_receives_only_requested_outputs_and_metrics_are_unchanged(tmp_path):
    collector = OutputCollector(5)
    tiny_trainer(tmp_path / "with_plugin", collector, eval_batch_size=4).fit()
    tiny_trainer(tmp_path / "baseline", eval_batch_size=4).fit()
    assert len(collector.batches_by_split["val"]) == 2
    assert read_history(tmp_path / "with_plugin") == read_history(tmp_path / "baseline")


def test_slow_evaluation_warns_once(tmp_path, capsys):
    clock = FakeClock()

    class SlowCollector(OutputCollector):
        @core.hookimpl
        def on_outputs(self):
            clock.now += 5

    summary = tiny_trainer(tmp_path, clock, SlowCollector(), clock=clock, quiet=False).fit()
    assert capsys.readouterr().out.count("Evaluation has taken 42% of the time") == 1
    assert summary["seconds"] == {"compile": 0, "train": 21, "evaluate": 25, "save": 0}


@pytest.mark.parametrize(
    ("validation_losses", "mode", "best_step"),
    [
        ([np.nan, 0.5, np.nan, 0.7], "min", 2),
        ([0.5, 0.25, 0.25, 0.5], "min", 2),  # a tie keeps the earlier step
        ([0.5, np.inf, 0.75, 0.25], "max", 3),
        ([0.50001, 0.50002, 0.5, 0.50001], "min", 3),  # values are compared without rounding
    ],
)
def test_best_step_has_best_finite_value(tmp_path, validation_losses, mode, best_step):
    models = []
    trainer = build_scripted_trainer(
        tmp_path, validation_losses, At(0, lambda run: models.append(run.model)), mode=mode
    )
    assert trainer.fit()["best"]["step"] == best_step
    assert float(models[0].weights[0]) == best_step
    assert [row["loss"] is None for row in read_history(tmp_path, "val")] == list(~np.isfinite(validation_losses))


def test_best_value_persists_across_resume(tmp_path):
    validation_losses = [0.5, 0.1, 0.3, 0.45, 0.5]
    build_scripted_trainer(tmp_path, validation_losses, duration=3).fit()
    assert build_scripted_trainer(tmp_path, validation_losses).fit()["best"]["value"] == pytest.approx(0.1)


def test_best_checkpoint_restores_plain_tf_variables(tmp_path):
    class GrowingOffset(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.offset = tf.Variable(0.0, trainable=False)

        def call(self, x, training=False):
            self.offset.assign_add(float(training))
            return x + self.offset * tf.constant([1.0, 0, 0])

    source, model = tiny_data(), keras.Sequential([keras.Input((4,)), build_dense(3), GrowingOffset()])
    data = core.Data(source.train, source.val, source.val["val"])
    summary = tiny_trainer(tmp_path, task=core.Supervised(model), data=data).fit()
    assert summary["metrics"]["test/loss"] == summary["metrics"]["val/loss"]
    assert float(model.layers[-1].offset) == summary["best"]["step"] == 7

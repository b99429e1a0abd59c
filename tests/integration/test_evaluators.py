"""Evaluators and post-processed series."""

import keras
import pytest
from sklearn.metrics import accuracy_score, balanced_accuracy_score

import core
from core.testing import tiny_data, tiny_model, tiny_trainer
from output_collector import OutputCollector
from support import build_dense, build_plain_model, read_history


def test_metrics_evaluators_and_plugins_share_one_forward_pass(tmp_path):
    batch_sizes = []

    class BatchSizeRecorder(keras.layers.Layer):
        def call(self, x):
            batch_sizes.append(x.shape[0])
            return x

    task = core.Supervised(
        keras.Sequential([BatchSizeRecorder(), build_dense(3)]),
        evaluators=[core.Evaluator(accuracy_score, "prediction", "label", mode="max")],
    )
    plugins = OutputCollector(), OutputCollector()
    with tiny_trainer(tmp_path, *plugins, task=task, plan="eager", eval_batch_size=10) as trainer:
        batch_sizes.clear()
        trainer.evaluate()
        assert batch_sizes == [10, 10, 1]


def test_evaluators_receive_postprocessed_series_and_last_evaluator_is_monitored(tmp_path):
    def balanced(outputs, references):  # the function's name is the metric's name
        return balanced_accuracy_score(references, outputs)

    data = tiny_data()
    for split in data.splits.values():
        split.series = {"colour": [["RED", "GREEN", "BLUE"][label] for label in split.targets]}
    task = core.Supervised(
        tiny_model(),
        postprocess=[
            core.Derive("word", lambda names: [str(name) for name in names], "prediction"),
            core.Derive("uppercase", lambda words: [word.upper() for word in words], "word"),
        ],
        evaluators=[
            core.Evaluator(accuracy_score, "uppercase", "colour", name="exact", on_train=True),
            core.Evaluator(balanced, "prediction", "label", mode="max"),
        ],
    )
    summary = tiny_trainer(tmp_path, task=task, data=data, eval_batch_size=4).fit()
    assert (summary["best"]["metric"], summary["best"]["mode"]) == ("val/balanced", "max")
    for row in read_history(tmp_path, "val"):
        assert row["exact"] == pytest.approx(row["accuracy"])
    test = data.test["test"]
    expected = balanced_accuracy_score(test.targets, task.model(test.inputs).numpy().argmax(-1))
    assert summary["metrics"]["test/balanced"] == pytest.approx(expected)
    assert all(0 <= row["exact"] <= 1 and "balanced" not in row for row in read_history(tmp_path, "train"))


def return_zero(outputs, references):
    return 0.0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"postprocess": [core.Derive("a", len), core.Derive("a", len)]}, 'Two series are named "a"'),
        ({"postprocess": [core.Derive("output", len)]}, 'Two series are named "output"'),
        ({"postprocess": [core.Derive("a", len, "b"), core.Derive("b", len)]}, '"a" reads the series "b"'),
        ({"evaluators": [core.Evaluator(return_zero, name="accuracy")]}, 'Two results are named "accuracy"'),
        ({"evaluators": [core.Evaluator(return_zero, "outptu")]}, 'Did you mean "output"'),
        ({"evaluators": [return_zero]}, "Set trainer.mode"),
    ],
)
def test_invalid_series_or_evaluator_is_rejected_before_training(tmp_path, options, message):
    with pytest.raises(core.UsageError, match=message):
        tiny_trainer(tmp_path / "run", task=core.Supervised(build_plain_model(), **options)).fit()
    assert not (tmp_path / "run").exists()

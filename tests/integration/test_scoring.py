"""`Trainer.score` on the checkpoints of a finished run."""

import numpy as np
import pytest

import core
from core.testing import tiny_data, tiny_trainer
from output_collector import OutputCollector
from support import read_history, snapshot_files


def test_score_leaves_source_run_unchanged(tmp_path):
    training_summary = tiny_trainer(tmp_path / "run", duration="12ep").fit()
    files_before = snapshot_files(tmp_path / "run")
    best_summary = tiny_trainer(tmp_path / "best").score(tmp_path / "run")
    last_summary = tiny_trainer(tmp_path / "last").score(tmp_path / "run", "last")
    expected = {key: value for key, value in training_summary["metrics"].items() if not key.startswith("train/")}
    assert best_summary["metrics"] == expected
    assert last_summary["metrics"]["val/loss"] == read_history(tmp_path / "run", "val")[-1]["loss"]
    with pytest.raises(core.UsageError, match="holds a run"):
        tiny_trainer(tmp_path / "run").score(tmp_path / "run")
    assert snapshot_files(tmp_path / "run") == files_before


def test_score_predicts_on_data_without_targets(tmp_path):
    tiny_trainer(tmp_path / "run").fit()
    inputs, collector = tiny_data().train.inputs, OutputCollector()
    data = core.Data(test=core.Split(inputs, ids=[f"{index:03}" for index in range(50)]), classes=["r", "g", "b"])
    tiny_trainer(tmp_path / "scores", collector, data=data).score(tmp_path / "run")
    expected = np.array(["r", "g", "b"])[core.load(tmp_path / "run")(inputs).numpy().argmax(-1)]
    assert list(collector.get_series("test", "prediction")) == list(expected)
    assert collector.get_series("test", "id")[1] == "001"


def test_scoring_reports_the_phase_and_epoch_of_the_checkpoint(tmp_path):
    def create_trainer(name):
        phases = [core.Phase("first", duration="1ep"), core.Phase("second", duration="1ep")]
        return tiny_trainer(
            tmp_path / name, task=core.Supervised(core.testing.tiny_model(), phases=phases), duration=None
        )

    create_trainer("run").fit()
    summary = create_trainer("scores").score(tmp_path / "run", "last")
    assert (summary["phase"], summary["epoch"]) == ("second", 2.0)

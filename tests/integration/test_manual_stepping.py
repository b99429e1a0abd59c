"""`Trainer` as a context manager, with explicit calls to `train`, `evaluate` and `save`."""

import signal

import pytest

from core.testing import tiny_trainer
from support import list_checkpoint_steps, read_history, read_summary


def test_manual_train_evaluate_and_save_match_fit(tmp_path):
    with tiny_trainer(tmp_path / "manual", eval_every=None) as trainer:
        assert "train/loss" in trainer.train(3)
        metrics = trainer.evaluate()
        trainer.train(1)
        assert trainer.save().name == "step-00000004"
        trainer.train(17)
    tiny_trainer(tmp_path / "fit", eval_every=None, eval_at=[3]).fit()
    assert metrics["val/loss"] == read_history(tmp_path / "fit", "val")[0]["loss"]
    assert read_history(tmp_path / "manual") == read_history(tmp_path / "fit")
    assert read_summary(tmp_path / "manual")["status"] == "finished"


def test_sigint_between_train_calls_saves_checkpoint(tmp_path):
    with pytest.raises(KeyboardInterrupt), tiny_trainer(tmp_path) as trainer:
        trainer.train(3)
        signal.raise_signal(signal.SIGINT)
    assert (list_checkpoint_steps(tmp_path), read_summary(tmp_path)["status"]) == ([3], "interrupted")

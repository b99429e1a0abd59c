"""Locking and reuse of a run directory."""

import pytest

import core
from core.testing import At, Crash, crash, tiny_trainer


def test_run_directory_is_locked_exclusively(tmp_path):
    with tiny_trainer(tmp_path), pytest.raises(core.UsageError, match="Another process"):
        tiny_trainer(tmp_path).fit()


def test_directory_with_conflicting_files_is_rejected_and_unchanged(tmp_path):
    (tmp_path / "config.yaml").write_text("unrelated")
    with pytest.raises(core.UsageError, match="not a run directory"):
        tiny_trainer(tmp_path).fit()
    assert [path.name for path in tmp_path.iterdir()] == ["config.yaml"]


def test_directory_is_reusable_after_failure_before_first_step(tmp_path):
    with pytest.raises(Crash):
        tiny_trainer(tmp_path, At(0, crash)).fit()
    assert tiny_trainer(tmp_path, batch_size=25).fit()["step"] == 6
    assert "batch_size: 25" in (tmp_path / "config.yaml").read_text()

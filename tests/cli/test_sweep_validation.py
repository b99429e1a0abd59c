"""Validation of a sweep's configs and directory before any trial starts."""

import json
import re

import pytest

from support import run_command, snapshot_files


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trainer.batch_size=8,0"], "in the trial with trainer.batch_size=0"),
        (["optimizer=sgd,adam", "optimizer.momentum=0.9"], "optimizer.momentum is not a key"),
        (["seed=0,1", "+plugins=[tb],[]", "plugins.ckpt.keep_last=3"], "a plugin that no trial has"),
        (["seed=interval(0,1)"], "hydra/sweeper=search"),
        (["hydra/sweeper=search", "hydra.sweeper.sampler=tep", "seed=0,1"], "hydra.sweeper.sampler is 'tep'"),
        (["hydra/sweeper=search", "model.dropout=interval(0,1)"], "model.dropout is 1.0"),
        (["hydra/sweeper=basic", "hydra/launcher=fork"], "hydra/sweeper=grid"),
    ],
)
def test_invalid_trial_config_is_rejected_before_importing_tensorflow(tmp_path, arguments, message):
    result = run_command("-m", *arguments, cwd=tmp_path, exit_code=2, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert message in result.stderr
    assert not re.search(r"\| +(tensorflow|optuna)$", result.stderr, re.MULTILINE)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("sweep.json", {"format": 99}, "Upgrade"),
        ("sweep.json", [], "corrupt"),
        ("run.json", {"format": 1}, "single run"),
    ],
)
def test_incompatible_sweep_directory_is_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_text(json.dumps(content))
    files_before = snapshot_files(tmp_path)
    assert message in run_command("-m", "seed=0,1", "run_dir=.", cwd=tmp_path, exit_code=2).stderr
    assert snapshot_files(tmp_path) == files_before

"""The default job: training it, repeating its command and evaluating it."""

import re
import shlex
from pathlib import Path
from subprocess import CompletedProcess
from typing import NamedTuple

import numpy as np
import pytest

import core
from core.data import sources
from forkserver_runner import run_forked_command
from support import read_summary, run_command, snapshot_files


class FinishedJob(NamedTuple):
    working_directory: Path
    run_dir: Path
    result: CompletedProcess


@pytest.fixture(scope="module")
def default_job(tmp_path_factory):
    directory = tmp_path_factory.mktemp("default")
    result = run_command("+plugins=[tb,ckpt]", cwd=directory)
    (run_dir,) = directory.glob("outputs/*/*")
    return FinishedJob(directory, run_dir, result)


def test_default_job_reaches_target_accuracy_with_empty_stderr(default_job):
    _, run_dir, result = default_job
    summary = read_summary(run_dir)
    assert (summary["status"], summary["plan"]) == ("finished", "xla_loop")
    assert summary["metrics"]["test/accuracy"] >= 0.96
    assert result.stderr == ""
    assert "\x1b" not in result.stdout
    file_names = {path.name for path in run_dir.iterdir()}
    assert {"config.yaml", "metrics.jsonl", "summary.json", "checkpoints", "tb"} <= file_names


def test_printed_command_leaves_finished_run_unchanged(default_job):
    directory, run_dir, result = default_job
    files_before = snapshot_files(directory)
    arguments = shlex.split(re.search(r"Command +(.*)", result.stdout)[1])[3:]
    assert "Finished at step 740" in run_forked_command(*arguments, cwd=directory).stdout
    stderr = run_forked_command(*arguments, "optimizer.learning_rate=0.01", cwd=directory, exit_code=2).stderr
    assert "optimizer.learning_rate was 0.001, and is now 0.01" in stderr
    assert read_summary(run_dir)["command"] in stderr
    assert snapshot_files(directory) == files_before


def test_evaluate_scores_original_and_new_data(default_job, tmp_path):
    run_dir = default_job.run_dir
    files_before = snapshot_files(run_dir)
    run_forked_command(f"run_dir={run_dir}", "out_dir=original", module="core.evaluate", cwd=tmp_path)
    assert read_summary(tmp_path / "original")["metrics"]["test/loss"] == read_summary(run_dir)["metrics"]["test/loss"]

    split = sources.digits().val["val"]
    is_selected = split.targets < 3
    np.savez(tmp_path / "new.npz", x=split.inputs[is_selected], y=split.targets[is_selected])
    arguments = f"run_dir={run_dir}", "checkpoint=last", "data=arrays", "data.path=new.npz", "out_dir=new"
    run_forked_command(*arguments, module="core.evaluate", cwd=tmp_path)
    is_correct = core.load(run_dir, "last")(split.inputs).numpy().argmax(-1) == split.targets
    assert read_summary(tmp_path / "new")["metrics"]["test/accuracy"] == pytest.approx(is_correct[is_selected].mean())
    assert snapshot_files(run_dir) == files_before

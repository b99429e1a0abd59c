"""Loads, resumes and evaluates runs stored by release 0.1.0. That release recorded the expected values."""

import json
import shutil

import keras
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import core
import hooktrain_saveback
import hooktrain_tables
from core.data import sources
from core.testing import tiny_data, tiny_trainer
from forkserver_runner import run_forked_command
from support import TESTS_DIRECTORY, assert_same_history, read_history, read_summary, run_command, snapshot_files

FIXTURES = TESTS_DIRECTORY / "fixtures/format-1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
# The fixtures were recorded on another processor, whose kernels may round differently.
TOLERANCE = 1e-3


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "project")


def resume_fixture(project, name, runner=run_forked_command, tolerance=TOLERANCE):
    """Repeat the recorded command, compare its results with those of an uninterrupted run, and return its stdout."""
    output = runner(*EXPECTED[name]["arguments"], cwd=project).stdout
    for run_dir, expected in EXPECTED[name]["uninterrupted"].items():
        summary = read_summary(project / run_dir)
        assert (summary["status"], summary["step"]) == (expected["status"], expected["step"])
        assert summary["metrics"] == pytest.approx(expected["metrics"], tolerance)
    return output


def load_validation_split(name):
    if name == "command_line":
        return core.digits().val["val"].arrays[:2]
    if name == "table":
        return hooktrain_tables.load(FIXTURES / "blobs.csv", "kind").val["val"].arrays[:2]
    if name == "python_api":
        return tiny_data().val["val"].arrays[:2]
    if name == "pipeline":
        labels = np.arange(40) % 3
        return 0.5 * (np.random.RandomState(0).normal(size=(40, 4)) + 1.5 * np.eye(3, 4)[labels]), labels
    return sources.arrays(FIXTURES / "blobs.npz").val["val"].arrays[:2]


def get_best_loss(run_dir):
    return min(row["loss"] for row in read_history(run_dir, "val"))


@pytest.mark.parametrize("name", ["command_line", "pipeline", "table", "grid/1", "search/1", "saveback", "python_api"])
def test_loaded_model_has_recorded_validation_loss(name):
    inputs, labels = load_validation_split(name)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(labels, core.load(FIXTURES / name)(inputs))
    assert float(loss) == pytest.approx(get_best_loss(FIXTURES / name), TOLERANCE)


@pytest.mark.parametrize("name", ["command_line", "pipeline", "table", "grid/1", "search/1", "saveback"])
def test_evaluate_reproduces_recorded_validation_loss(project, name):
    run_forked_command(f"run_dir={name}", "out_dir=scores", module="core.evaluate", cwd=project)
    loss = read_summary(project / "scores")["metrics"]["val/loss"]
    assert loss == pytest.approx(get_best_loss(project / name), TOLERANCE)


def test_command_line_run_resumes_with_plugin_state(project):
    assert "Resuming from step 44" in resume_fixture(project, "command_line")
    events = EventAccumulator(str(project / "command_line/tb/val")).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(10, 71, 10))


@pytest.mark.parametrize(("name", "step"), [("pipeline", 750), ("table", 13)])
def test_run_resumes_mid_epoch(project, name, step):
    assert f"Resuming from step {step}" in resume_fixture(project, name)


def test_run_resumes_with_its_half_precision_regression_head(project):
    assert "Resuming from step 5" in resume_fixture(project, "half_precision", tolerance=10 * TOLERANCE)


@pytest.mark.parametrize(("name", "step"), [("grid", 13), ("search", 8)])
def test_sweep_resumes_and_keeps_finished_trial(project, name, step):
    finished_trial_files = snapshot_files(project / name / "0")
    assert f"Resuming from step {step}" in resume_fixture(project, name, runner=run_command)
    assert snapshot_files(project / name / "0") == finished_trial_files
    trials = {str(path.parent.relative_to(project)) for path in project.glob(f"{name}/*/run.json")}
    assert trials == EXPECTED[name]["uninterrupted"].keys()


def test_python_api_run_resumes(project, tmp_path):
    run_dir = project / "python_api"
    manifest = json.loads((run_dir / "run.json").read_text())
    # TensorFlow's thread count is fixed in this process, so the manifest has to match it.
    thread_count = tiny_trainer(tmp_path / "uninterrupted").fit()["threads"]
    (run_dir / "run.json").write_text(json.dumps(manifest | {"threads": thread_count}))
    assert tiny_trainer(run_dir).fit()["status"] == "finished"
    assert_same_history(run_dir, tmp_path / "uninterrupted")


def test_saveback_dataset_is_readable_and_trainable(project):
    table = hooktrain_saveback.read(project / "saveback/saveback")
    with np.load(FIXTURES / "blobs.npz") as source:
        row_indices = np.sort(np.random.RandomState(0).permutation(100)[10:20])
        np.testing.assert_allclose(table["input"].to_pylist(), source["x"][row_indices], rtol=1e-6)
        assert table["target"].to_pylist() == source["y"][row_indices].tolist()
    data = hooktrain_saveback.load(project / "saveback/saveback")
    assert tiny_trainer(project / "student", data=data, duration=2).fit()["status"] == "finished"


def test_finished_run_is_left_unchanged(project):
    files_before = snapshot_files(project / "saveback")
    resume_fixture(project, "saveback")
    assert snapshot_files(project / "saveback") == files_before

"""Run directory readers, model builders, assertions and subprocess launchers for core and plugin tests."""

import json
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import core
from core.cli import config_store

PLANS = ["graph", "xla_step", "xla_loop", "eager"]
TINY_OVERRIDES = [
    "data=custom",
    "data._target_=job_components.load_data",
    "model=custom",
    "model._target_=job_components.build_model",
    "trainer.plan=graph",
]
HELPERS_DIRECTORY = Path(__file__).parent
TESTS_DIRECTORY = HELPERS_DIRECTORY.parent
INSTALLED_PLUGINS = {name: entry.load() for name, entry in config_store.list_installed_plugins().items()}
COMMAND_TIMEOUT_SECONDS = 300


def read_history(run_dir, split=None):
    """Return the rows of `metrics.jsonl`, filtered by `split` if it is given."""

    def reject_constant(constant):
        raise AssertionError(f"metrics.jsonl contains {constant}, which is not valid JSON.")

    lines = (run_dir / "metrics.jsonl").read_text().splitlines()
    rows = [json.loads(line, parse_constant=reject_constant) for line in lines]
    return [row for row in rows if split in (None, row["split"])]


def read_summary(run_dir):
    return json.loads((run_dir / "summary.json").read_text())


def list_checkpoint_steps(run_dir):
    return [int(path.name.removeprefix("step-")) for path in sorted(run_dir.glob("checkpoints/step-*"))]


def read_last_state(run_dir):
    """Return the bytes of each variable in the last checkpoint: weights, optimizer slots, seeds and metric state."""
    with np.load(max(run_dir.glob("checkpoints/step-*")) / "arrays.npz") as arrays:
        return {key: arrays[key].tobytes() for key in arrays if not key.startswith("data/")}


def snapshot_files(directory):
    """Return the content and modification time of each file under `directory`, except lock files."""
    paths = [path for path in directory.rglob("*") if path.is_file() and path.name != ".lock"]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def build_dense(units, seed=0, **options):
    """Return a `Dense` layer whose initial kernel depends only on `seed`."""
    return keras.layers.Dense(units, kernel_initializer=keras.initializers.GlorotUniform(seed), **options)


def build_plain_model():
    """Return a model for `tiny_data` without dropout or batch normalization."""
    return keras.Sequential(
        [keras.Input((4,)), build_dense(8, 1, activation="tanh", name="hidden"), build_dense(3, 2, name="head")]
    )


def assert_weights_close(actual_model, expected_model, tolerance=1e-5):
    for actual, expected in zip(actual_model.get_weights(), expected_model.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


def assert_same_history(actual_run_dir, expected_run_dir, tolerance=1e-4):
    for actual, expected in zip(read_history(actual_run_dir), read_history(expected_run_dir), strict=True):
        assert actual.pop("split") == expected.pop("split")
        assert actual == pytest.approx(expected, tolerance)


def assert_identical_runs(actual_run_dir, expected_run_dir):
    assert read_last_state(actual_run_dir) == read_last_state(expected_run_dir)
    assert read_history(actual_run_dir) == read_history(expected_run_dir)
    assert read_summary(actual_run_dir)["best"] == read_summary(expected_run_dir)["best"]


class StepCounter(keras.layers.Layer):
    """Outputs its only weight, which `ScriptedTask` increments by 1 per step."""

    def build(self, shape):
        self.count = self.add_weight(shape=(), initializer="zeros", name="count")

    def call(self, inputs):
        return inputs * 0 + self.count


class ScriptedTask(core.Task):
    """A task whose validation loss after step n is `validation_losses[n - 1]`."""

    def __init__(self, validation_losses):
        super().__init__(keras.Sequential([keras.Input(()), StepCounter()]), keras.optimizers.SGD(1.0))
        self.loss_by_step = np.array([np.nan, *validation_losses], "float32")

    def losses(self, batch, outputs, training):
        return core.Loss(-outputs if training else keras.ops.take(self.loss_by_step, keras.ops.cast(outputs, "int32")))


def build_scripted_trainer(run_dir, validation_losses, *plugins, **settings):
    """Return a trainer of a `ScriptedTask` that evaluates after every step."""
    data = core.Data(train=np.zeros(4, "float32"), val=np.zeros(2, "float32"))
    defaults = {"duration": len(validation_losses), "batch_size": 4, "eval_every": 1, "plan": "graph", "quiet": True}
    return core.Trainer(ScriptedTask(validation_losses), data, run_dir=run_dir, plugins=plugins, **defaults | settings)


def format_signal_override(step, signal_number, rank=0):
    """Return the override that makes worker `rank` send itself `signal_number` at `step`."""
    settings = f"step:{step},signal:{int(signal_number)},rank:{rank}"
    return f"+plugins.signal={{_target_:job_components.SignalSender,{settings}}}"


def start_command(*arguments, cwd, module="core.train", **options):
    """Start `python -m MODULE ARGUMENTS` in a new interpreter. `env` extends the environment."""
    environment = os.environ | {"PYTHONPATH": str(HELPERS_DIRECTORY), "PYTHONUNBUFFERED": "1"} | options.pop("env", {})
    environment.pop("TF_CPP_MIN_LOG_LEVEL", None)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.Popen(command, cwd=cwd, env=environment, **pipes | options)


def run_command(*arguments, exit_code=0, **options):
    """Call `start_command`, assert that the process exits with `exit_code`, and return its captured output."""
    process = start_command(*arguments, **options)
    stdout, stderr = process.communicate(timeout=COMMAND_TIMEOUT_SECONDS)
    assert process.returncode == exit_code, stdout + stderr
    return subprocess.CompletedProcess(process.args, exit_code, stdout, stderr)

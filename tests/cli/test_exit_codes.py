"""Exit codes and error output of runs that fail or pause."""

import re

import numpy as np

from forkserver_runner import run_forked_command
from support import TINY_OVERRIDES, list_checkpoint_steps, read_summary, run_command


def test_data_error_exits_2_and_user_exception_keeps_traceback(tmp_path):
    np.savez(tmp_path / "one-hot.npz", x=np.zeros((20, 4)), y=np.eye(4)[np.arange(20) % 4])
    stderr = run_command("data=arrays", "data.path=one-hot.npz", cwd=tmp_path, exit_code=2).stderr
    assert stderr.startswith("Error: The labels look one-hot")
    arguments = "data=custom", "data._target_=job_components.load_faulty_data"
    assert "in load_faulty_data" in run_forked_command(*arguments, cwd=tmp_path, exit_code=1).stderr
    assert not (tmp_path / "outputs").exists()


def test_max_time_pauses_with_exit_code_75(tmp_path):
    arguments = *TINY_OVERRIDES, "trainer.duration=1d", "trainer.max_time=100ms", "run_dir=run"
    run_forked_command(*arguments, cwd=tmp_path, exit_code=75)
    assert read_summary(tmp_path / "run")["status"] == "interrupted"
    assert list_checkpoint_steps(tmp_path / "run")[-1] == read_summary(tmp_path / "run")["step"] > 0


def test_nan_loss_exits_1_and_reports_step(tmp_path):
    arguments = "optimizer=sgd", "optimizer.learning_rate=1e30", "trainer.plan=graph"
    result = run_forked_command(*arguments, cwd=tmp_path, exit_code=1)
    assert re.match(r"Error: .* NaN or infinite at step 2", result.stderr)

"""Signal handling, and resuming after a signal."""

import contextlib
import signal
import subprocess

import pytest

from core.testing import last_weights
from support import (
    TINY_OVERRIDES,
    format_signal_override,
    list_checkpoint_steps,
    read_history,
    read_last_state,
    read_summary,
    run_command,
    start_command,
)

# The same job as the `uninterrupted_run` fixture.
JOB_OVERRIDES = [*TINY_OVERRIDES, "trainer.duration=200", "trainer.eval_every=50", "run_dir=run"]


def wait_for_output(process, text):
    assert any(text in line for line in process.stdout), process.stderr.read()


@pytest.mark.parametrize(
    ("signal_number", "exit_code", "checkpoint_step"),
    [(signal.SIGTERM, 143, 175), (signal.SIGINT, 130, 175), (signal.SIGKILL, -9, None)],
)
def test_same_command_resumes_after_signal(tmp_path, uninterrupted_run, signal_number, exit_code, checkpoint_step):
    run_dir, arguments = tmp_path / "run", [*JOB_OVERRIDES, format_signal_override(175, signal_number)]
    result = run_command(*arguments, cwd=tmp_path, exit_code=exit_code)
    if checkpoint_step:
        assert (list_checkpoint_steps(run_dir)[-1], read_summary(run_dir)["status"]) == (checkpoint_step, "interrupted")
        assert "Resume   python -m core.train" in result.stdout
        assert result.stderr == ""
    run_command(*arguments, cwd=tmp_path)
    assert read_last_state(run_dir) == read_last_state(uninterrupted_run)
    assert read_history(run_dir) == read_history(uninterrupted_run)


@pytest.mark.slow
def test_shuffled_pipeline_resumes_bit_identically_after_mid_epoch_sigkill(tmp_path):
    arguments = [
        *TINY_OVERRIDES,
        "data._target_=job_components.load_pipeline_data",
        "trainer.batch_size=4",
        "trainer.duration=3ep",
        "+plugins=[ckpt]",
    ]
    run_command(*arguments, "run_dir=uninterrupted", cwd=tmp_path)
    arguments += ["run_dir=resumed", "plugins.ckpt.every=90", format_signal_override(777, signal.SIGKILL)]
    run_command(*arguments, cwd=tmp_path, exit_code=-9)
    assert "Resuming from step" in run_command(*arguments, cwd=tmp_path).stdout
    assert last_weights(tmp_path / "resumed") == last_weights(tmp_path / "uninterrupted")


@pytest.mark.slow
def test_sigkill_during_save_preserves_previous_checkpoint(tmp_path, uninterrupted_run):
    arguments = [
        *JOB_OVERRIDES,
        "+plugins=[ckpt]",
        "plugins.ckpt.every=60",
        "plugins.ckpt.keep_last=1",
        "+plugins.kill={_target_:job_components.KillDuringSave,step:180}",
    ]
    run_command(*arguments, cwd=tmp_path, exit_code=-9)
    assert (tmp_path / "run/checkpoints/.partial-step-00000180/arrays.npz").exists()
    last_checkpoint_step = list_checkpoint_steps(tmp_path / "run")[-1]
    assert f"Resuming from step {last_checkpoint_step}" in run_command(*arguments, cwd=tmp_path).stdout
    assert read_last_state(tmp_path / "run") == read_last_state(uninterrupted_run)
    assert not list(tmp_path.glob("run/checkpoints/.*"))


def test_signal_during_startup_exits_and_prints_resume_command(tmp_path):
    with start_command("data=custom", "data._target_=job_components.load_slow_data", cwd=tmp_path) as process:
        wait_for_output(process, "loading")
        process.terminate()
        assert "run_dir=outputs/" in process.stdout.read()
        assert process.wait() == 143


def test_second_sigint_exits_during_compiled_call(tmp_path):
    arguments = *TINY_OVERRIDES, "model._target_=job_components.build_slow_model", "+model.seconds=600"
    with start_command(*arguments, cwd=tmp_path) as process:
        wait_for_output(process, "in the call")
        try:
            for _ in range(20):  # the kernel coalesces pending signals, so two may be delivered as one
                process.send_signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.5)
            assert process.returncode == 130
        finally:
            process.kill()

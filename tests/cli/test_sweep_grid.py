"""Grid sweeps: trial isolation, signals and resuming, under each launcher."""

import os
import re
import shlex
import signal

import pytest
import yaml

from support import list_checkpoint_steps, read_history, read_last_state, read_summary, run_command, snapshot_files
from sweep_support import (
    TRIAL_OVERRIDES,
    TRIAL_STEP_COUNT,
    get_parent_pid,
    is_alive,
    read_launches,
    read_leaderboard,
    read_statuses,
    run_sweep,
    start_sweep,
    wait_until,
)

PARALLEL_FORK = ["hydra/launcher=fork", "hydra.launcher.n_jobs=2"]
SERIAL_FORK = ["hydra/launcher=fork", "hydra.launcher.n_jobs=1"]
PARALLEL_JOBLIB = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
SERIAL_JOBLIB = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=1"]


@pytest.fixture(scope="module")
def standalone_state(tmp_path_factory):
    """The final state of the same job when it runs outside a sweep."""
    directory = tmp_path_factory.mktemp("standalone")
    run_command(*TRIAL_OVERRIDES, "run_dir=run", cwd=directory)
    return read_last_state(directory / "run")


@pytest.mark.parametrize("launcher", [[], SERIAL_FORK], ids=["default", "fork"])
@pytest.mark.slow
def test_failed_trial_is_reported_immediately_and_others_finish(tmp_path, launcher, standalone_state):
    output = run_sweep(tmp_path, "+plugins.fault.mode=noop,raise,segfault,exit,noop2", *launcher, exit_code=1)

    assert output.index("ValueError: =spilt [bold]milk") < output.index("Trial 2") < output.index("Trial 4 finished")
    assert re.search(r"1 +raise .* failed", output)
    rows = read_leaderboard(tmp_path)
    assert [(row["trial"], row["status"]) for row in rows] == [
        *[("0", "finished"), ("4", "finished")],
        *[("1", "failed"), ("2", "failed"), ("3", "failed")],
    ]
    assert [row["value"] for row in rows[2:]] == ["", "", ""]
    assert "Segmentation fault" in rows[3]["error"] and "exited with code 0" in rows[4]["error"]
    assert read_last_state(tmp_path / "sweep/4") == standalone_state


@pytest.mark.parametrize("launcher", [[], SERIAL_FORK, SERIAL_JOBLIB], ids=["default", "fork", "joblib"])
def test_trial_is_isolated_from_global_state_of_previous_trial(tmp_path, launcher, standalone_state):
    run_sweep(tmp_path, "+model.modify_globals=true,false", *launcher)
    assert read_last_state(tmp_path / "sweep/0") != standalone_state
    assert read_last_state(tmp_path / "sweep/1") == standalone_state
    first_pid, second_pid = (launch.pid for launch in read_launches(tmp_path))
    assert first_pid != second_pid and not is_alive(first_pid)  # the exit also releases the trial's memory


@pytest.mark.parametrize("launcher", [[], SERIAL_FORK], ids=["default", "fork"])
@pytest.mark.slow
def test_sigint_saves_trial_and_printed_command_resumes_sweep(tmp_path, launcher, standalone_state):
    with start_sweep(tmp_path, "+plugins.fault.mode=noop,sleep,raise,noop2", *launcher) as process:
        wait_until((tmp_path / "sleeping-1").exists)
        concurrent_result = run_command("-m", *TRIAL_OVERRIDES, "run_dir=sweep", cwd=tmp_path, exit_code=2)
        assert "Another process is running" in concurrent_result.stderr
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130
    interrupt_step = read_summary(tmp_path / "sweep/1")["step"]
    assert read_statuses(tmp_path) == ["finished", "interrupted", "waiting", "waiting"]
    assert 50 <= interrupt_step < TRIAL_STEP_COUNT and list_checkpoint_steps(tmp_path / "sweep/1")[-1] == interrupt_step
    finished_trial_files = snapshot_files(tmp_path / "sweep/0")

    (tmp_path / "disable-faults").touch()
    last_line = (tmp_path / "output.log").read_text().splitlines()[-1]
    run_command(*shlex.split(last_line.removeprefix("Resume   python -m core.train")), cwd=tmp_path)
    assert read_statuses(tmp_path) == ["finished"] * 4
    launches = [(launch.trial, launch.start_step) for launch in read_launches(tmp_path)]
    assert launches == [(0, 0), (1, 0), (1, interrupt_step), (2, 0), (3, 0)]
    assert snapshot_files(tmp_path / "sweep/0") == finished_trial_files
    assert read_last_state(tmp_path / "sweep/1") == standalone_state


@pytest.mark.parametrize("launcher", [PARALLEL_FORK, PARALLEL_JOBLIB], ids=["fork", "joblib"])
@pytest.mark.slow
def test_sigterm_saves_running_trials_and_starts_no_new_trial(tmp_path, launcher):
    with start_sweep(tmp_path, "+plugins.fault.mode=raise,sleep", "seed=0,1,2", *launcher) as process:
        wait_until(lambda: len(list(tmp_path.glob("sleeping-*"))) == 2)
        wait_until(lambda: "Trial 2 failed" in (tmp_path / "output.log").read_text())
        process.terminate()
        assert process.wait(60) == 143
    assert read_statuses(tmp_path) == ["failed"] * 3 + ["interrupted", "interrupted", "waiting"]
    assert all(list_checkpoint_steps(tmp_path / f"sweep/{trial}")[-1] >= 50 for trial in (3, 4))


@pytest.mark.parametrize("launcher", [[], PARALLEL_FORK], ids=["default", "fork"])
@pytest.mark.slow
def test_killed_sweep_leaves_no_orphan_process(tmp_path, launcher):
    with start_sweep(tmp_path, f"+plugins.fault.mode={'spawn' if launcher else 'sleep'}", *launcher) as process:
        wait_until((tmp_path / "sleeping-0").exists)
        process.kill()
    pids = [read_launches(tmp_path)[0].pid, *(path.read_text() for path in tmp_path.glob("child.pid"))]
    wait_until(lambda: not any(map(is_alive, pids)))
    assert read_summary(tmp_path / "sweep/0")["status"] == "running"  # the trial was killed before it could finish


@pytest.mark.slow
def test_changed_grid_reuses_trial_directories_and_retries_failed_trials(tmp_path):
    rate_key = "optimizer.learning_rate"
    run_sweep(tmp_path, f"{rate_key}=0.001,0.03", "+plugins.fault.mode=raise,noop", *PARALLEL_FORK, exit_code=1)
    (tmp_path / "disable-faults").touch()
    changed_grid = "+plugins.fault.mode=noop,raise", f"{rate_key}=3e-2,0.0001"
    output = run_sweep(tmp_path, *changed_grid, "trainer.max_time=1h", *PARALLEL_FORK)

    new_launches = [(launch.trial, launch.start_step) for launch in read_launches(tmp_path)[4:]]
    assert sorted(new_launches) == [(2, 40), (4, 0), (5, 0)]
    rows = read_leaderboard(tmp_path)
    assert [row["trial"] for row in rows] == ["2", "3", "4", "5"]
    for row in rows:
        run_dir = tmp_path / "sweep" / row["trial"]
        config = yaml.safe_load((run_dir / "config.yaml").read_text())
        assert config["optimizer"]["learning_rate"] == float(row[rate_key])
        assert config["plugins"]["fault"]["mode"] == row["plugins.fault.mode"]
        assert float(row["value"]) == min(evaluation["loss"] for evaluation in read_history(run_dir, "val"))
    assert "Winner   trial 2" in output


@pytest.mark.slow
def test_groups_and_plugins_are_swept_and_printed_command_reproduces_best_trial(tmp_path):
    grid = ["+plugins=[ckpt],[]", "optimizer=sgd,rmsprop"]
    settings = ["plugins.ckpt.keep_last=3", "optimizer.momentum=0.5", "seed=${hydra:job.num}"]
    job = ["trainer.duration=6", "trainer.plan=graph", "model.hidden=[4]", "run_dir=my sweep é"]
    output = run_command("-m", *grid, *settings, *job, *PARALLEL_FORK, cwd=tmp_path).stdout

    run_dirs = [tmp_path / "my sweep é" / str(trial) for trial in range(4)]
    configs = [yaml.safe_load((run_dir / "config.yaml").read_text()) for run_dir in run_dirs]
    assert [config["plugins"].get("ckpt", {}).get("keep_last") for config in configs] == [3, 3, None, None]
    assert [config["optimizer"]["_target_"][-3:] for config in configs] == ["SGD", "rop"] * 2
    assert [config["seed"] for config in configs] == [0, 1, 2, 3]
    best_trial, arguments = re.search(r"Winner +trial (\d).*\n +python -m core.train (.*)", output).groups()
    run_command(*shlex.split(arguments), "run_dir=reproduced", cwd=tmp_path)
    assert read_last_state(tmp_path / "reproduced") == read_last_state(run_dirs[int(best_trial)])


@pytest.mark.slow
def test_max_time_applies_to_each_trial(tmp_path):
    run_sweep(tmp_path, "+plugins.fault.mode=sleep", "trainer.max_time=1s", "seed=0,1", exit_code=75)
    assert read_statuses(tmp_path) == ["interrupted", "interrupted"]


def test_submitit_runs_trials_and_resumes_requeued_trial(tmp_path, standalone_state):
    with start_sweep(tmp_path, "+plugins.fault.mode=raise,sleep", "hydra/launcher=submitit_local") as process:
        wait_until((tmp_path / "sleeping-1").exists)
        wait_until(lambda: "spilt" in (tmp_path / "output.log").read_text())
        trial_pid = next(launch.pid for launch in read_launches(tmp_path) if launch.trial == 1)
        os.kill(get_parent_pid(trial_pid), signal.SIGUSR2)  # SLURM sends this before a job's time limit
        wait_until(lambda: len(read_launches(tmp_path)) == 3)
        (tmp_path / "disable-faults").touch()
        assert process.wait(60) == 1
    assert read_launches(tmp_path)[2].start_step >= 50
    assert read_statuses(tmp_path) == ["failed", "finished"]
    assert read_last_state(tmp_path / "sweep/1") == standalone_state

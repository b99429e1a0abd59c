"""Starts sweeps over `sweep_components`, and inspects their files and processes."""

import csv
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from support import run_command, start_command

TRIAL_STEP_COUNT = 120
TRIAL_OVERRIDES = [
    "data=custom",
    "data._target_=sweep_components.load_data",
    "model=custom",
    "model._target_=sweep_components.build_model",
    "+plugins.fault._target_=sweep_components.FaultInjector",
    "trainer.plan=graph",
    "trainer.batch_size=8",
    "trainer.eval_every=40",
    f"trainer.duration={TRIAL_STEP_COUNT}",
    "trainer.threads=1",
]
WAIT_TIMEOUT_SECONDS = 120


class TrialLaunch(NamedTuple):
    trial: int
    start_step: int
    pid: int


def read_launches(directory):
    """Return the launches that `FaultInjector` has logged in `directory`, oldest first."""
    return [TrialLaunch(*map(int, line.split())) for line in (directory / "launches.log").read_text().splitlines()]


def read_leaderboard(directory):
    with (directory / "sweep/leaderboard.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def read_statuses(directory):
    """Return the status of each trial, ordered by trial number."""
    return [row["status"] for row in sorted(read_leaderboard(directory), key=lambda row: int(row["trial"]))]


def run_sweep(directory, *arguments, exit_code=0):
    """Run a sweep in `directory / "sweep"`, and return its stdout."""
    return run_command("-m", *TRIAL_OVERRIDES, *arguments, "run_dir=sweep", cwd=directory, exit_code=exit_code).stdout


@contextmanager
def start_sweep(directory, *arguments):
    """Yield the process of a sweep that has its own process group, as in a shell, and writes to `output.log`."""
    with (directory / "output.log").open("w") as log_file:
        options = {"cwd": directory, "start_new_session": True, "stdout": log_file, "stderr": log_file}
        with start_command("-m", *TRIAL_OVERRIDES, *arguments, "run_dir=sweep", **options) as process:
            try:
                yield process
            finally:
                process.kill()


def wait_until(condition):
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"{condition!r} is still false after {WAIT_TIMEOUT_SECONDS} seconds."
        time.sleep(0.05)


def get_parent_pid(pid):
    return int(_read_process_stat(pid)[1])


def is_alive(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return _read_process_stat(pid)[0] != "Z"
    return False


def _read_process_stat(pid):
    """Return the fields of `/proc/PID/stat` after the command name, starting with the state and the parent's PID."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()

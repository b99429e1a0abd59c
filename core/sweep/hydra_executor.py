"""Runs trials through one of Hydra's launchers, such as joblib or submitit.

Their workers may be on other machines, so they communicate with the sweep only through its directory.
"""

import functools
import itertools
import multiprocessing
import sys
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig

from core.cli.startup import preload_modules
from core.common.console import say
from core.common.errors import RunError
from core.common.signals import SignalHandler
from core.compat.hydra_internals import get_job_error
from core.sweep.leaderboard import print_trial_end
from core.sweep.process import ChildProcess
from core.sweep.trial import Trial
from core.sweep.trial_job import TrialJob

_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Lease:
    """Workers train only while the file holds this launch's token."""

    path: Path
    token: str

    def is_valid(self) -> bool:
        try:
            return self.path.read_text() == self.token
        except FileNotFoundError:
            return False


@dataclass(frozen=True)
class Worker:
    """The function that the launcher calls. Its process is reused, so each trial gets a fork of it."""

    jobs: dict[str, TrialJob]
    lease: Lease

    def __call__(self, config: DictConfig) -> float | None:
        job = self.jobs[str(config.run_dir)]
        trial = job.trial
        # A worker of an earlier launch may still be saving here.
        with filelock.FileLock(trial.dir / ".worker.lock"):
            if not self.lease.is_valid():
                return None
            sys.path[:0] = [str(path) for path in job.import_paths if str(path) not in sys.path]
            preload_modules()
            train = functools.partial(job.train, config, {})
            child = ChildProcess(lambda: job.run_as_main(train), detached=True, log_path=trial.log_path)
            try:
                while child.join(_POLL_SECONDS) is None and self.lease.is_valid():
                    pass
            finally:  # submitit requeues a job by raising SystemExit here
                child.stop()
                job.record_exit(child.join() or 0)
        return trial.outcome.value


@dataclass
class HydraExecutor:
    context: HydraContext
    config: DictConfig
    train: Callable[..., Any]
    signals: SignalHandler

    def run_trials(self, pending: Iterator[Trial], batch_size: int | None, directory: Path) -> None:
        lease = Lease(directory / ".lease", uuid.uuid4().hex)
        lease.path.write_text(lease.token)
        try:
            while not self.signals.pending and (batch := list(itertools.islice(pending, batch_size))):
                self._run_batch(batch, lease)
        finally:
            lease.path.unlink(missing_ok=True)

    def _run_batch(self, batch: list[Trial], lease: Lease) -> None:
        worker = Worker({str(trial.dir): TrialJob(trial, self.train) for trial in batch}, lease)
        say(f"Launching {len(batch)} of the sweep's trials. Each prints to output.log in its directory.")
        # In a child process, because a launcher blocks until its last trial has ended, and mishandles Ctrl-C.
        child, unreported, code = ChildProcess(lambda: self._launch_batch(worker), detached=True), batch, None
        while code is None:
            code = child.join(_POLL_SECONDS)
            if self.signals.pending:
                lease.path.unlink(missing_ok=True)
            ended = [trial for trial in unreported if trial.read_outcome().is_done or trial.outcome.error]
            unreported = [trial for trial in unreported if trial not in ended]
            for trial in ended:
                print_trial_end(trial, with_details=True)
        if code:
            raise RunError("The launcher failed, as shown above.")

    def _launch_batch(self, worker: Worker) -> None:
        launcher = Plugins.instance().instantiate_launcher(self.context, worker, self.config)
        jobs = list(worker.jobs.values())
        try:
            results = launcher.launch([job.overrides for job in jobs], jobs[0].trial.number)
        finally:
            for idle in multiprocessing.active_children():  # joblib's idle workers would delay the exit
                idle.terminate()
        for job, result in zip(jobs, results, strict=True):
            if error := get_job_error(result):
                job.trial.record_failure(f"Its worker failed: {error!r}")

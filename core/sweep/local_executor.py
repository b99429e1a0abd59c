"""Runs trials on this machine, each in a fork of the sweep's process, which has imported TensorFlow."""

import functools
import os
import shutil
import signal
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.utils import run_job
from hydra.types import HydraContext
from omegaconf import open_dict

from core.common.arguments import bind_target
from core.common.signals import SignalHandler
from core.compat.hydra_internals import get_job_error
from core.sweep.composer import Composer
from core.sweep.launchers import Launcher, Slot
from core.sweep.leaderboard import print_trial_end, print_trial_start
from core.sweep.process import ChildProcess
from core.sweep.trial import Trial
from core.sweep.trial_job import TrialJob


@dataclass
class LocalExecutor:
    launcher: Launcher
    context: HydraContext
    composer: Composer
    train: Callable[..., Any]
    signals: SignalHandler
    _shared_data: Any = None

    def run_trials(self, pending: Iterator[Trial], slots: Sequence[Slot], trials: Sequence[Trial]) -> None:
        """Take a trial from `pending` whenever a slot is free. `trials` grows as they are created."""
        running: dict[Slot, tuple[TrialJob, ChildProcess]] = {}
        cache_directory = tempfile.mkdtemp(prefix="hooktrain-xla-")
        try:
            while True:
                for slot in (slot for slot in slots if slot not in running):
                    if self.signals.pending or (trial := next(pending, None)) is None:
                        break
                    data = self._load_shared_data(trial, trials[0])
                    if not self.signals.pending:
                        running[slot] = self._start_trial(trial, slot, data, cache_directory)
                if not running:
                    return
                self.launcher.show({slot: job.trial for slot, (job, _) in running.items()}, trials)
                ChildProcess.wait_for_any(child for _, child in running.values())
                for slot, (job, child) in list(running.items()):
                    if (code := child.join(0)) is not None:
                        del running[slot]
                        self._finish_trial(job, code, slot)
                    elif self.signals.pending:
                        child.stop(self.signals.pending)
        finally:
            for _, child in running.values():
                child.stop()
            for job, child in running.values():
                job.record_exit(child.join() or 0)
            self.launcher.close()
            shutil.rmtree(cache_directory, ignore_errors=True)

    def _start_trial(self, trial: Trial, slot: Slot, data: object, cache_path: str) -> tuple[TrialJob, ChildProcess]:
        job = TrialJob(trial, self.train, slot.threads)

        def run_trial() -> None:
            os.environ.update(slot.environment)
            config = self.composer.compose_config(job.overrides)
            _enable_xla_cache(Path(cache_path, f"threads-{config.trainer.threads}"))
            with open_dict(config):
                config.hydra.job.num, config.hydra.job.id = trial.number, str(trial.number)
            train = functools.partial(job.train, plugins=dict(slot.plugins), data=data)
            if error := get_job_error(run_job(train, config, "hydra.sweep.dir", None, self.context)):
                raise error

        if slot.has_terminal:
            print_trial_start(trial)
        log_path = None if slot.has_terminal else trial.log_path
        return job, ChildProcess(lambda: job.run_as_main(run_trial), detached=not slot.has_terminal, log_path=log_path)

    def _finish_trial(self, job: TrialJob, code: int, slot: Slot) -> None:
        if code in (128 + signal.SIGINT, -signal.SIGINT) and slot.has_terminal:
            self.signals.pending = self.signals.pending or signal.SIGINT
        job.record_exit(code)
        print_trial_end(job.trial, with_details=not slot.has_terminal)

    def _load_shared_data(self, trial: Trial, first: Trial) -> object:
        """Load the first trial's data only once, if its loader is built in. Those run no op and ignore the seed."""
        node = trial.point.config.get("data", {})
        if node != first.point.config.get("data") or not node.get("_target_", "").startswith("core.data.sources."):
            return None
        if self._shared_data is None:
            with suppress(Exception):  # each trial raises the error again, and reports it
                self._shared_data = bind_target(node, "data")()
                self._shared_data.align_arrays()
        return self._shared_data


def _enable_xla_cache(directory: Path) -> None:
    """Trials that differ only in values such as the learning rate have the same step, which XLA compiles once."""
    flags = os.getenv("TF_XLA_FLAGS", "")
    if "persistent_cache" not in flags:
        os.environ["TF_XLA_FLAGS"] = f'{flags} --tf_xla_persistent_cache_directory="{directory}"'

"""`hydra/launcher=fork`: runs several trials at once, and divides the CPUs and GPUs among them."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pydantic import PositiveInt

from core import count_cpus
from core.sweep import Launcher, Slot, Trial
from hooktrain_sweep.display import Display


@dataclass
class Fork(Launcher):
    """Runs `n_jobs` trials at once: by default one per GPU, or else as many as the CPUs allow."""

    n_jobs: PositiveInt | None = None

    def slots(self, trials: int, threads: int | None) -> list[Slot]:
        cpu_count, gpus = count_cpus(), list_gpus()
        job_count = min(trials, self.n_jobs or len(gpus) or max(1, cpu_count // (threads or 1)))
        self._display = Display(trials)
        # All slots have equal numbers of threads and GPUs, so that no result depends on its slot.
        gpus_per_job = max(1, len(gpus) // job_count)
        device_lists = [
            ",".join(gpus[(i * gpus_per_job + k) % len(gpus)] for k in range(gpus_per_job)) if gpus else ""
            for i in range(job_count)
        ]
        return [
            Slot(
                max(1, cpu_count // job_count),
                {"CUDA_VISIBLE_DEVICES": devices} if devices else {},
                self._display.create_plugins(),
            )
            for devices in device_lists
        ]

    def show(self, running: Mapping[Slot, Trial], trials: Sequence[Trial]) -> None:
        self._display.show(running, trials)

    def close(self) -> None:
        self._display.close()


def list_gpus() -> list[str]:
    """Return names for CUDA_VISIBLE_DEVICES. TensorFlow is not queried, because CUDA does not survive a fork."""
    if (visible := os.getenv("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in visible.replace(",", " ").split() if name not in ("-1", "NoDevFiles")]
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.split()
    except OSError, subprocess.SubprocessError:
        return []

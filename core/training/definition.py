"""`RunDefinition`: the validated arguments of a `Trainer`, and the descriptions of them that a run stores."""

import platform
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tensorflow as tf

from core.common.arguments import get_init_arguments
from core.common.origin import Origin
from core.common.settings import Settings
from core.common.system import read_git_commit
from core.data.fingerprints import fingerprint_split
from core.data.splits import Data
from core.distributed.single import Cluster
from core.hooks.registration import PluginRegistration
from core.tasks.schedules import Schedule
from core.tasks.task import Task


@dataclass(frozen=True)
class RunDefinition:
    task: Task
    data: Data
    settings: Settings
    schedule: Schedule
    plugins: list[PluginRegistration]
    run_dir: Path
    origin: Origin
    cluster: Cluster
    read_time: Callable[[], float]

    def get_resume_command(self) -> str:
        return self.origin.command + ("" if self.origin.config else f"  # with run_dir={str(self.run_dir)!r}")

    def describe_config(self, batch_size: int) -> dict[str, Any]:
        """Return the command line's config, or for a script, an equivalent one."""
        trainer = asdict(self.settings) | {"batch_size": batch_size}
        seed = trainer.pop("seed")
        if self.origin.config is not None:
            return self.origin.config | {"trainer": trainer}
        return {
            "seed": seed,
            "run_dir": str(self.run_dir),
            "trainer": trainer,
            "optimizer": {"_target_": type(self.task.optimizer).__name__, **self.task.optimizer.get_config()},
            "schedule": {"_target_": type(self.schedule).__name__, **get_init_arguments(self.schedule)},
            "plugins": {plugin.name: plugin.get_settings() for plugin in self.plugins},
        }

    def collect_provenance(self, thread_count: int) -> dict[str, Any]:
        versions = {name: version(name) for name in ("hooktrain", "keras", "numpy")}
        return {
            "command": self.origin.command,
            "versions": versions | {"tensorflow": tf.__version__, "python": platform.python_version()},
            "git_commit": read_git_commit(),
            "data_fingerprint": {name: fingerprint_split(split) for name, split in self.data.splits.items()},
            "threads": thread_count,
            "replicas": self.cluster.replica_count,
        }

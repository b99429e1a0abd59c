"""The Hydra plugin that starts hooktrain's sweeps.

Every Hydra program imports this module at its start, so hooktrain itself is imported late.
"""

from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class HooktrainSweeper(Sweeper):
    def __init__(self, **settings: object) -> None:
        """The settings are read from the config later, where their types are checked."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._sweep_arguments = hydra_context, task_function, config

    def sweep(self, arguments: list[str]) -> None:
        from core.sweep.driver import run_sweep

        run_sweep(*self._sweep_arguments)

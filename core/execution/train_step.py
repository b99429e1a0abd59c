"""The interface between one training update and everything that runs, evaluates and saves it."""

from dataclasses import dataclass
from typing import Protocol

import keras
import tensorflow as tf

from core.common.clock import RunClock
from core.data.batch import Batch
from core.distributed.single import Cluster
from core.execution.builder import BuiltTask
from core.execution.variables import VariableStore


class TrainStep(Protocol):
    """One update, with the model, optimizers and metric accumulators that it changes."""

    built_task: BuiltTask
    variables: VariableStore
    """Every variable that `run` reads or writes. A checkpoint stores exactly these."""

    def list_optimizers(self) -> list[keras.Optimizer]:
        """Return the optimizers of the current phase."""

    def run(
        self, batch: Batch, split: str, lr_factor: tf.Tensor, microbatch_size: int | None, cluster: Cluster
    ) -> tf.Tensor:
        """Apply one update of the current phase. This is traced into a loop, so it must have no Python state.

        Args:
            batch: The examples of all replicas.
            split: The name of the batch's split.
            lr_factor: The factor on every optimizer's learning rate.
            microbatch_size: The most examples that a device may process at once, or None for no limit.
            cluster: The replicas that share the batch.

        Returns:
            A boolean scalar that is false if the loss is not finite or an embedding id is out of range.
        """

    def reset_optimizers(self) -> None:
        """Reinitialize the current phase's optimizers from the current weights, which some optimizers copy."""

    def apply_weight_averages(self) -> bool:
        """Overwrite the weights with their moving averages. Return whether any optimizer keeps averages."""


@dataclass(kw_only=True)
class StepState:
    """The part of a run's state that the runners use. `StepRunner` advances the counters."""

    clock: RunClock
    batch_size: int
    step: int = 0
    examples: int = 0
    epoch: float = 0.0
    steps_per_epoch: float | None = None
    steps_per_second: float = 0.0
    lr_scale: float = 1.0
    microbatch_size: int | None = None
    """The most examples that a device trains on at once, if that is less than its share of the batch."""
    eval_batch_size: int

    @property
    def elapsed(self) -> float:
        return self.clock.read_elapsed()

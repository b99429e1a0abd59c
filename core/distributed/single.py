"""`Cluster`: the single-device implementation, and the base class of the distributed ones."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import tensorflow as tf

    from core.data.batch import Batch


class MutatedVariables(NamedTuple):
    """The variables that a forward pass changes, grouped by how workers synchronize them."""

    seeds: list[tf.Variable]
    accumulators: list[tf.Variable]
    statistics: list[tf.Variable]


class Cluster:
    """Where a step runs. Every worker keeps one plain copy of the variables, and all copies stay equal.

    Replicas only divide a batch, as microbatches do. The update is applied once, from their summed gradients, so
    clipping, loss scaling and checkpoints do not depend on them.
    """

    rank = 0
    worker_count = 1
    replica_count = 1

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def sum_over_replicas[T](self, compute: Callable[[Batch], T], batch: Batch, mutated: MutatedVariables) -> T:
        """Give each example to one replica, and sum the tensors that `compute` returns on each."""
        return compute(batch)

    def all_reduce(self, variables: list[tf.Variable]) -> None:
        """Set each variable to the sum of its copies on all workers."""

    def all_gather[T](self, value: T) -> list[T]:
        """Return every worker's JSON-serializable `value`, by rank. Blocks until all workers have called it."""
        return [value]

    def broadcast_from_chief[T](self, value: T) -> T:
        return self.all_gather(value)[0]

    def translate_errors(self) -> AbstractContextManager[None]:
        """Return a context that converts collective communication errors to `RunError`."""
        return nullcontext()

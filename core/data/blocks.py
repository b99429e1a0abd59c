"""Blocks: consecutive batches that one compiled call can read without returning to Python."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from core.data.batch import Batch
from core.storage.checkpoint_format import Arrays


@dataclass(frozen=True, eq=False)
class BlockReader:
    """Slices batches out of a block's tensors, inside a graph. A step is compiled once per reader."""

    split: str
    read_batch: Callable[[list[tf.Tensor], tf.Tensor, tf.Tensor], Batch]
    """`read_batch(tensors, offset, index)` returns the block's batch `index`."""
    specs: list[tf.TensorSpec]
    is_regular: bool
    """True for full batches of one static shape. Only those are worth an XLA compilation."""


@dataclass(frozen=True)
class Block:
    reader: BlockReader
    tensors: list[tf.Tensor]
    offset: int
    step_count: int
    batch_size: int
    """The size of the largest batch."""
    rows: NDArray[np.intp] | None = None
    """The row numbers of the first batch's examples, if the split has rows."""


class BatchIterator(Protocol):
    """A resumable position in the endless sequence of a split's batches."""

    batch_size: int
    steps_per_epoch: float | None
    """The examples per epoch divided by the batch size, if known. A partial last batch is a fraction of a step."""
    warning: str | None
    """A message to print when the run starts."""

    @property
    def epoch(self) -> float: ...

    def peek_block(self, max_steps: int) -> Block:
        """Return the next 1 to `max_steps` batches. A block never crosses the end of an epoch."""

    def advance(self, step_count: int) -> int:
        """Move past the first `step_count` batches of the last block. Return how many examples they held."""

    def seek(self, epoch: int) -> None:
        """Start a run at `epoch`, or an evaluation at 0."""

    def get_state(self) -> Arrays: ...

    def set_state(self, state: Arrays) -> None: ...

    def close(self) -> None:
        """Stop any background threads."""

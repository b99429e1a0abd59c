"""Writes checkpoints in a background thread, one at a time and in order."""

import itertools
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from core.common.errors import RunError
from core.storage.checkpoint_format import Checkpoint, write_checkpoint

# Each pending write keeps a copy of all variables alive.
MAX_PENDING_WRITES = 2


class CheckpointWriter:
    """Only the chief writes. Other workers queue no-ops, so that all workers track the same checkpoints."""

    def __init__(self, *, is_chief: bool) -> None:
        self.pending: deque[tuple[Checkpoint, Future[None]]] = deque()
        self._write = _write_tensors if is_chief else lambda checkpoint, state, tensors: None
        self._executor = ThreadPoolExecutor(1, "hooktrain-save")

    def submit(self, checkpoint: Checkpoint, state: dict[str, Any], tensors: Mapping[str, ArrayLike]) -> None:
        if len(self.pending) >= MAX_PENDING_WRITES:
            self.pending[-MAX_PENDING_WRITES][1].result()
        self.pending.append((checkpoint, self._executor.submit(self._write, checkpoint, state, tensors)))

    def wait(self) -> None:
        wait([future for _, future in self.pending])

    def count_completed(self) -> int:
        """Return how many of the oldest pending writes are complete. Raise the exception of one that failed."""
        return len([each.result() for each in itertools.takewhile(Future.done, (future for _, future in self.pending))])

    def close(self) -> None:
        self._executor.shutdown()


def _write_tensors(checkpoint: Checkpoint, state: dict[str, Any], tensors: Mapping[str, ArrayLike]) -> None:
    try:
        write_checkpoint(checkpoint.path, state, {key: _to_array(tensor) for key, tensor in tensors.items()})
    except OSError as error:
        raise RunError(
            f"Cannot save step {checkpoint.step} in {checkpoint.path.parent}: {error.strerror or error}.\n"
            "Earlier checkpoints are intact. Free some disk space, and resume the run."
        ) from error


def _to_array(tensor: ArrayLike) -> NDArray[Any]:
    """Return a view of the tensor, or a copy if `.npz` does not support its dtype."""
    array = np.asarray(tensor)
    if array.dtype == object:
        return array.astype(bytes)
    return array.astype("float32") if array.dtype.name.startswith(("bfloat", "float8")) else array

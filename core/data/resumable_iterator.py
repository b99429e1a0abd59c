"""A `tf.data` iterator whose position can be restored in another process."""

import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import tensorflow as tf

from core.compat.tensorflow_internals import RESHUFFLE_STATE_KEY
from core.data.batch import Nest
from core.data.pipeline_graph import PipelineGraph
from core.storage.checkpoint_format import Arrays

_SHUFFLE_OPS = ("ShuffleDataset", "ShuffleAndRepeatDataset", "RandomDatasetV2")


class ResumableIterator:
    """The state is TensorFlow's checkpoint of the iterator, plus the number of elements read since.

    TensorFlow refuses to checkpoint Python code and stateful random ops. It also silently omits a shuffle whose
    input is exhausted, as happens near the end of an epoch, and the next epoch then repeats the first one's order.
    In both cases the previous checkpoint is kept, if there is one, and restoring replays from there.

    `graph` describes the user's part of the pipeline. Without it, no checkpoint is written.
    """

    def __init__(self, dataset: tf.data.Dataset, graph: PipelineGraph | None) -> None:
        self._iterator = iter(dataset)
        self._read_count = self._checkpoint_count = 0
        self._checkpoint_files: Arrays = {}
        self.shuffle_count: int | None = None
        """How many shuffles a complete checkpoint holds. None if the pipeline cannot be checkpointed."""
        if graph and graph.is_stateless and not any(op.startswith(_SHUFFLE_OPS) for op in graph.nested_ops):
            self.shuffle_count = sum(op.startswith(_SHUFFLE_OPS) for op in graph.ops)

    def get_next(self) -> Nest:
        self._read_count += 1
        return next(self._iterator, None)

    def close(self) -> None:
        self._iterator = iter(())  # the destructor cancels and joins the threads

    def get_state(self) -> Arrays:
        if self.shuffle_count is not None:
            with tempfile.TemporaryDirectory() as directory, suppress(tf.errors.OpError):
                tf.train.Checkpoint(iterator=self._iterator).write(f"{directory}/bookmark")
                files = {path.name: path.read_bytes() for path in Path(directory).iterdir()}
                if sum(content.count(RESHUFFLE_STATE_KEY) for content in files.values()) >= self.shuffle_count:
                    self._checkpoint_files = {name: np.frombuffer(content, np.uint8) for name, content in files.items()}
                    self._checkpoint_count = self._read_count
        return {"counts": np.array([self._checkpoint_count, self._read_count]), **self._checkpoint_files}

    def set_state(self, state: Arrays) -> Nest:
        """Restore a position. Return the last element that was replayed, or None."""
        self._checkpoint_count, read_count = state["counts"].tolist()
        self._checkpoint_files = {name: content for name, content in state.items() if name.startswith("bookmark")}
        if self._checkpoint_files:
            with tempfile.TemporaryDirectory() as directory:
                for name, content in self._checkpoint_files.items():
                    content.tofile(Path(directory, Path(name).name))
                tf.train.Checkpoint(iterator=self._iterator).read(f"{directory}/bookmark").assert_consumed()
            self._read_count = self._checkpoint_count
        element = None
        while self._read_count < read_count:
            element = self.get_next()
        return element

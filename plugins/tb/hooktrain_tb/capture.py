"""Captures the events that a task writes with `tf.summary`."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import tensorflow as tf
from tensorflow.compat.v1 import Event


class SummaryCapture:
    """A summary writer on a temporary file, from which events are read back.

    All splits share one writer and one step variable, because a `tf.function` keeps those that it was traced with.
    """

    def __init__(self) -> None:
        self._temporary_directory = tempfile.TemporaryDirectory()
        self._writer = tf.summary.create_file_writer(self._temporary_directory.name)
        self._step = tf.Variable(0, dtype=tf.int64)
        (path,) = Path(self._temporary_directory.name).iterdir()
        self._events = _open_event_iterator(path)

    def as_default(self, step: int) -> AbstractContextManager[object]:
        """Return a context in which `tf.summary` writes to this capture, with `step` as the default step."""
        self._step.assign(step)
        context: AbstractContextManager[object] = self._writer.as_default(self._step)
        return context

    def read_new_events(self) -> list[Event]:
        """Return the events written since the previous call, without the file header."""
        self._writer.flush()
        return [event for event in self._events if not event.file_version]

    def close(self) -> None:
        """Close and delete the temporary file."""
        self._writer.close()
        del self._events  # releases the reader's file descriptor
        self._temporary_directory.cleanup()


def _open_event_iterator(path: Path) -> Iterator[Event]:
    """Open an iterator that, once exhausted, continues with the events appended to `path` later."""
    # `summary_iterator` logs a deprecation warning about its own implementation, which users cannot act on.
    logger = tf.get_logger()
    original_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        events: Iterator[Event] = tf.compat.v1.train.summary_iterator(str(path))
    finally:
        logger.setLevel(original_level)
    return events

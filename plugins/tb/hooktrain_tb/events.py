"""Writes event files that can be truncated to a checkpoint."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import tensorflow as tf
from tensorboard.plugins.hparams.api import hparams_pb
from tensorflow.compat.v1 import Event, SessionLog, Summary

from core import truncate_log
from hooktrain_tb.capture import SummaryCapture
from hooktrain_tb.histograms import build_histogram_summary

if TYPE_CHECKING:
    import keras


class EventWriter:
    """Writes the events of each split to its own subdirectory, in one new file per launch.

    In the methods, `split` names the subdirectory and `step` is the event's position on the x axis.

    Args:
        log_directory: Parent of the splits' subdirectories. It is created on the first write.
    """

    def __init__(self, log_directory: Path) -> None:
        self._log_directory = log_directory
        self._record_writers: dict[str, tf.io.TFRecordWriter] = {}
        self._capture: SummaryCapture | None = None
        self._first_step = 0
        # TensorBoard reads a directory's files in name order. TensorFlow's file names misorder launches that start
        # within the same second or whose clocks differ, so the timestamp here is strictly increasing.
        timestamps = [int(match[1]) for name in self._find_files() if (match := re.search(r"tfevents\.(\d+)", name))]
        self._file_name = f"events.out.tfevents.{max(int(time.time()), 1 + max(timestamps, default=0))}"

    def truncate_files(self, sizes: Mapping[str, int], step: int) -> None:
        """Discard the events written after a checkpoint, so that no step appears twice.

        Args:
            sizes: The result of `get_file_sizes` at the checkpoint. Files that it does not list are deleted.
            step: The checkpoint's position on the x axis.
        """
        self._first_step = step + 1 if sizes else 0
        for name, path in self._find_files().items():
            if name in sizes:
                truncate_log(path, sizes[name])
            else:
                path.unlink()

    def get_file_sizes(self) -> dict[str, int]:
        """Return each event file's size in bytes, by its path relative to the log directory."""
        return {name: path.stat().st_size for name, path in self._find_files().items()}

    def write_scalars(self, split: str, values: Mapping[str, float], step: int) -> None:
        """Write `values` by tag in one event. One `tf.summary.scalar` call is slower than a small model's step."""
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])
        self._write_event(split, Event(step=step, summary=summary))

    def write_histograms(self, split: str, weights: Mapping[str, keras.Variable], step: int) -> None:
        """Write a histogram of each floating-point variable in `weights`, tagged with its key."""
        for name, weight in weights.items():
            if "float" in weight.dtype:
                self._write_event(split, Event(step=step, summary=build_histogram_summary(name, weight.numpy())))

    def write_graph(self, split: str, graph: tf.Graph) -> None:
        """Write `graph`, with its tensors' shapes."""
        self._write_event(split, Event(graph_def=graph.as_graph_def(add_shapes=True).SerializeToString()))

    def write_hyperparameters(self, values: Mapping[str, bool | int | float | str]) -> None:
        """Write `values` to the log directory itself, so that the HParams page groups the splits as one session."""
        summary = hparams_pb(values, trial_id=str(self._log_directory.parent))
        # TensorBoard has its own `Summary` class, which TensorFlow's `Event` does not accept.
        self._write_event("", Event(summary=Summary.FromString(summary.SerializeToString())))

    @contextmanager
    def capture_summaries(self, split: str, step: int) -> Iterator[None]:
        """Redirect the `tf.summary` calls in this context to the event file of `split`."""
        self._capture = capture = self._capture or SummaryCapture()
        with capture.as_default(step):
            yield
        for event in capture.read_new_events():
            self._write_event(split, event)

    def close(self) -> None:
        """Close all open files."""
        if self._capture:
            self._capture.close()
        while self._record_writers:
            self._record_writers.popitem()[1].close()

    def _write_event(self, split: str, event: Event) -> None:
        event.wall_time = time.time()
        if split not in self._record_writers:
            self._open_file(split)
        record_writer = self._record_writers[split]
        record_writer.write(event.SerializeToString())
        record_writer.flush()

    def _open_file(self, split: str) -> None:
        split_directory = self._log_directory / split
        split_directory.mkdir(parents=True, exist_ok=True)
        self._record_writers[split] = tf.io.TFRecordWriter(str(split_directory / self._file_name))
        self._write_event(split, Event(file_version="brain.Event:2"))
        # A running TensorBoard server discards its points from this step on when it reads a START event.
        self._write_event(split, Event(step=self._first_step, session_log=SessionLog(status=SessionLog.START)))

    def _find_files(self) -> dict[str, Path]:
        paths = self._log_directory.rglob("*tfevents*")
        return {path.relative_to(self._log_directory).as_posix(): path for path in paths}

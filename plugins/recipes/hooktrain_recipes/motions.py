"""`data=basic_motions`: smartwatch clips, concatenated and split into windows."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

import core
from hooktrain_recipes.extras import find_package_directory, read_lines

if TYPE_CHECKING:  # validation evaluates annotations, and evaluating `core.Data` would import TensorFlow
    from core import Data

type Signals = NDArray[np.float32]
type Labels = NDArray[np.int32]
type Windows = tuple[Signals, Labels, NDArray[np.float32]]
"""Inputs, targets and sample weights, each with the leading dimensions windows × time steps."""

ACTIVITIES = ["Standing", "Running", "Walking", "Badminton"]


def load(path: Path | None = None, window: PositiveInt = 256, train_windows: PositiveInt = 4096) -> Data:
    """Load BasicMotions for per-time-step classification.

    The archive's test clips are the test split, and the last fifth of each activity's other clips are the validation
    split. Each training window starts at a random offset in a new random concatenation of the training clips.
    Validation and test are one concatenation each, in which every time step counts once.

    Args:
        path: Directory with `BasicMotions_TRAIN.ts` and `BasicMotions_TEST.ts`. Defaults to the `aeon` package's.
        window: Number of time steps in an example.
        train_windows: Number of training examples to generate.

    Returns:
        The training, validation and test splits.

    Raises:
        UsageError: A file is missing or malformed, or `window` exceeds the total length of the training clips.
    """
    directory = path or find_package_directory("aeon", "segment") / "datasets/data/BasicMotions"
    clips, labels = _read_clips(directory / "BasicMotions_TRAIN.ts")
    is_val = np.zeros(len(labels), bool)
    for activity in np.unique(labels):
        indices = np.flatnonzero(labels == activity)
        is_val[indices[len(indices) * 4 // 5 :]] = True
    if window > (train_length := np.count_nonzero(~is_val) * clips.shape[1]):
        raise core.UsageError(f"data.window is {window}, but the training clips have only {train_length} time steps.")
    train = _sample_windows(clips[~is_val], labels[~is_val], window, train_windows)
    val = _split_into_windows(clips[is_val], labels[is_val], window)
    test = _split_into_windows(*_read_clips(directory / "BasicMotions_TEST.ts"), window)
    return core.Data(train, val, test, classes=ACTIVITIES)


def _concatenate_shuffled(clips: Signals, labels: Labels, rng: np.random.RandomState) -> tuple[Signals, Labels]:
    """Concatenate the clips in random order. Return the signal and the label of each time step."""
    order = rng.permutation(len(clips))
    return np.concatenate(clips[order]), np.repeat(labels[order], clips.shape[1])


def _sample_windows(clips: Signals, labels: Labels, window: int, window_count: int) -> Windows:
    rng = np.random.RandomState(0)
    inputs, targets = [], []
    for _ in range(window_count):
        signal, step_labels = _concatenate_shuffled(clips, labels, rng)
        indices = rng.randint(len(signal) - window + 1) + np.arange(window)
        inputs.append(signal[indices])
        targets.append(step_labels[indices])
    return np.stack(inputs), np.stack(targets), np.ones((window_count, window), "float32")


def _split_into_windows(clips: Signals, labels: Labels, window: int) -> Windows:
    """Split one concatenation into consecutive windows. The last is padded with zero-weight time steps."""
    signal, step_labels = _concatenate_shuffled(clips, labels, np.random.RandomState(0))
    length = len(signal)
    indices = np.arange(length + -length % window).reshape(-1, window)
    return signal[indices % length], step_labels[indices % length], (indices < length).astype("float32")


def _read_clips(path: Path) -> tuple[Signals, Labels]:
    """Parse a `.ts` file, in which each line has one clip's channels and then its label, separated by colons."""
    rows = [line.strip().split(":") for line in read_lines(path) if line.strip() and line[0] not in "#@"]
    if unknown_labels := {row[-1] for row in rows} - set(ACTIVITIES):
        raise core.UsageError(f'{path} has the label "{min(unknown_labels)[:80]}", which is not one of {ACTIVITIES}.')
    try:
        clips = np.array([[channel.split(",") for channel in row[:-1]] for row in rows], "float32")
        return clips.transpose(0, 2, 1), np.array([ACTIVITIES.index(row[-1]) for row in rows], "int32")
    except ValueError as error:
        raise core.UsageError(f"{path} must contain numeric clips of equal shape: {error}") from None

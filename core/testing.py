"""Test utilities for plugin authors: a small training run, a fake clock, and a conformance suite for pytest.

class TestHeartbeat(core.testing.Conformance):
    def plugin(self):
        return Heartbeat(every=2)
"""

import re
import signal
import threading
import unittest
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import keras
import numpy as np

import core
from core.cli.config_store import PLUGIN_GROUP, list_installed_plugins, read_plugin_defaults
from core.common.arguments import bind_arguments, get_init_arguments
from core.storage.atomic import to_strict_json
from core.storage.checkpoint_format import find_checkpoint
from core.storage.weight_source import read_weights

_CORE_FILES = {".lock", "config.yaml", "metrics.jsonl", "run.json", "summary.json", "untrained.keras"}
_THREAD_JOIN_TIMEOUT_SECONDS = 5
# `pytest.raises` would make pytest a dependency of `tiny_trainer`.
_assert_raises = unittest.TestCase().assertRaises


def tiny_data() -> core.Data:
    """Generate a fixed classification dataset with 4 features and 3 classes.

    Returns:
        Data with 50 training, 21 validation and 13 test examples.
    """
    rng = np.random.RandomState(0)
    labels = np.arange(84) % 3
    features = (rng.normal(size=(84, 4)) + 1.5 * np.eye(3, 4)[labels]).astype("float32")
    train, val, test = zip(np.split(features, [50, 71]), np.split(labels, [50, 71]), strict=True)
    return core.Data(train, val, test, classes=["red", "green", "blue"])


def tiny_model() -> keras.Model:
    """Build a classifier for `tiny_data`. Batch normalization and dropout expose state that a resume loses.

    Returns:
        A Keras model with fixed initial weights and the layers `hidden`, `norm`, `dropout` and `head`.
    """
    initializer = keras.initializers.GlorotUniform
    layers = [
        keras.layers.Dense(8, "relu", kernel_initializer=initializer(1), name="hidden"),
        keras.layers.BatchNormalization(momentum=0.8, name="norm"),
        keras.layers.Dropout(0.2, name="dropout"),
        keras.layers.Dense(3, kernel_initializer=initializer(2), name="head"),
    ]
    return keras.Sequential([keras.Input((4,)), *layers], name="tiny")


def tiny_trainer(run_dir: Path, *plugins: object, task: Any = None, data: Any = None, **settings: Any) -> core.Trainer:
    """Build a trainer that runs 3 epochs of 7 steps, logs every 5 steps and evaluates after each epoch.

    Args:
        run_dir: The run directory. If it contains a run, that run is resumed.
        *plugins: Plugin instances, in call order.
        task: The task. Defaults to `tiny_model()` with Adam at a learning rate of 0.02.
        data: The data. Defaults to `tiny_data()`.
        **settings: Keyword arguments of `core.Trainer`, which override the defaults.

    Returns:
        The trainer, not yet started.
    """
    task = task or core.Supervised(tiny_model(), keras.optimizers.Adam(0.02))
    defaults: dict[str, Any] = {"duration": "3ep", "batch_size": 8, "log_every": 5, "plan": "graph", "quiet": True}
    return core.Trainer(task, data or tiny_data(), run_dir=run_dir, plugins=plugins, **defaults | settings)


def last_weights(run_dir: Path) -> dict[str, bytes]:
    """Read the weights of a run's last checkpoint, for bitwise comparison.

    Args:
        run_dir: The run directory.

    Returns:
        The bytes of each weight, keyed by name.
    """
    return {name: array.tobytes() for name, array in read_weights(find_checkpoint(run_dir, "last").path).items()}


class FakeClock:
    """A clock to pass as `clock=`. Assign `now` to advance it.

    Args:
        now: The initial time in seconds.
        seconds_per_step: The time that each step adds, if the clock is also passed as a plugin.
    """

    every = 1

    def __init__(self, now: float = 0.0, seconds_per_step: float = 1.0) -> None:
        self.now, self.seconds_per_step = now, seconds_per_step
        self._count_steps: Callable[[], int] = lambda: 0

    def __call__(self) -> float:
        """Return the current time in seconds."""
        return self.now + self._count_steps() * self.seconds_per_step

    @core.hookimpl
    def on_start(self, run: core.Run) -> None:
        self.now, start_step = self(), run.step
        self._count_steps = lambda: run.step - start_step

    @core.hookimpl
    def on_step(self) -> None:
        """Limit compiled calls to one step, so that the trainer reads the clock after each."""


class At:
    """A plugin that calls a function at one step.

    Args:
        step: The step after which `action` is called. 0 is before the first update.
        action: A function of the run, such as `crash` or `interrupt`.
    """

    def __init__(self, step: int, action: Callable[[core.Run], object]) -> None:
        self.at = [step]
        self._action = action

    @core.hookimpl
    def on_step(self, run: core.Run) -> None:
        self._action(run)


class Crash(Exception):
    """The exception that `crash` raises."""


def crash(run: core.Run) -> None:
    """Fail the run without saving a checkpoint. An action for `At`.

    Args:
        run: The run, whose step is included in the message.

    Raises:
        Crash: Always.
    """
    raise Crash(f"at step {run.step}")


def interrupt(run: core.Run) -> None:
    """Send SIGINT to this process, so that the trainer saves and raises `KeyboardInterrupt`. An action for `At`.

    Args:
        run: Unused.
    """
    signal.raise_signal(signal.SIGINT)


class Conformance:
    """Checks that every plugin must pass. Subclass it with a name that starts with `Test`, and define `plugin`."""

    def plugin(self) -> object:
        """Create the plugin under test. Each check calls this for each launch.

        Returns:
            A new instance, configured to be active within the 21 steps of `tiny_trainer`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define plugin().")

    def outcome(self, run_dir: Path) -> object:
        """Collect the plugin's results, which must be equal for a resumed and an uninterrupted run.

        Args:
            run_dir: The directory of a finished run.

        Returns:
            A value that supports `==`. By default, the relative paths of the checkpoints' and the plugin's files.
        """
        paths = (path.relative_to(run_dir) for path in run_dir.rglob("*") if path.is_file())
        return {re.sub(r"tfevents.*", "tfevents", str(path)) for path in paths if path.parts[0] not in _CORE_FILES}

    def test_changes_weights_only_by_reproducible_steering(self, tmp_path: Path) -> None:
        """Without `steers`, the weights are unaffected. With it, they are deterministic and resuming requires it."""
        plugin, actual_dir, expected_dir = self.plugin(), tmp_path / "actual", tmp_path / "expected"
        step_count = tiny_trainer(actual_dir, plugin).fit()["step"]
        if getattr(plugin, "steers", False):
            with _assert_raises(core.UsageError, msg="The run resumed without the plugin. Set `steers` on the class."):
                tiny_trainer(actual_dir).fit()
            tiny_trainer(expected_dir, self.plugin()).fit()
            message = "The plugin is nondeterministic: two runs with the same seed ended with different weights."
        else:
            tiny_trainer(expected_dir, duration=step_count).fit()
            message = "The plugin changes the weights but does not set `steers = True`."
        assert last_weights(actual_dir) == last_weights(expected_dir), message

    def test_resumes_after_crash_and_interrupt(self, tmp_path: Path) -> None:
        """After a crash and an interrupt, the final weights and `outcome` equal those of an uninterrupted run."""
        step_count = self._measure_step_count(tmp_path)
        expected_dir, resumed_dir, interrupt_step = tmp_path / "expected", tmp_path / "resumed", 2 * step_count // 3
        # An interrupt saves a checkpoint, so the uninterrupted run saves at the same step.
        tiny_trainer(expected_dir, self.plugin(), At(interrupt_step, lambda run: run.request_save())).fit()
        with _assert_raises(Crash, msg=f"The run ended before the crash at step {step_count // 2}."):
            tiny_trainer(resumed_dir, self.plugin(), At(step_count // 2, crash)).fit()
        with _assert_raises(KeyboardInterrupt, msg=f"SIGINT at step {interrupt_step} did not interrupt the run."):
            tiny_trainer(resumed_dir, self.plugin(), At(interrupt_step, interrupt)).fit()
        tiny_trainer(resumed_dir, self.plugin()).fit()
        assert last_weights(resumed_dir) == last_weights(expected_dir), "The resumed run ended with different weights."
        actual, expected = self.outcome(resumed_dir), self.outcome(expected_dir)
        assert actual == expected, f"outcome() is {actual} after resuming, expected {expected}."

    def test_releases_threads_and_files_after_failure(self, tmp_path: Path) -> None:
        """After an exception, the plugin's threads have exited and its files in the run directory are closed."""
        initial_threads, crash_step = set(threading.enumerate()), self._measure_step_count(tmp_path) // 2
        # The reference keeps the garbage collector from closing files that the plugin leaks.
        trainer = tiny_trainer(tmp_path / "failed", self.plugin(), At(crash_step, crash))
        with _assert_raises(Crash, msg=f"The run ended before the crash at step {crash_step}."):
            trainer.fit()
        for thread in set(threading.enumerate()) - initial_threads:
            thread.join(_THREAD_JOIN_TIMEOUT_SECONDS)
            assert not thread.is_alive(), f'The thread "{thread.name}" is still running. Stop it in on_finish.'
        open_paths = [path for link in Path("/proc/self/fd").glob("*") if tmp_path in (path := link.resolve()).parents]
        assert not open_paths, f"Files are still open: {open_paths}. Close them in on_finish."

    def test_writes_files_only_on_chief(self, tmp_path: Path) -> None:
        """The plugin creates nothing in the run directory if `run.is_chief` is false."""

        class NonChiefWorker:
            @core.hookimpl(wrapper=True, tryfirst=True)  # runs before all of the plugin's hooks
            def on_start(self, run: core.Run) -> Generator[None, object, object]:
                run.is_chief = False
                return (yield)

        tiny_trainer(tmp_path, NonChiefWorker(), self.plugin()).fit()
        plugin_files = {path.name for path in tmp_path.iterdir()} - _CORE_FILES - {"checkpoints"}
        assert not plugin_files, f"The plugin wrote {plugin_files} although `run.is_chief` is false."

    def test_is_installed_with_the_defaults_of_its_constructor(self) -> None:
        """The plugin has an entry point, and the defaults in its YAML file equal those of its constructor."""
        cls = type(self.plugin())
        entries = [e for e in list_installed_plugins().values() if e.attr == cls.__name__ and e.load() is cls]
        assert entries, f"No entry point in the group {PLUGIN_GROUP} refers to {cls.__name__}."
        name, defaults = entries[0].name, read_plugin_defaults(entries[0])
        if "???" not in defaults.values():
            instances = bind_arguments(cls, defaults, f"plugins.{name}")(), cls()
            actual, expected = (to_strict_json(get_init_arguments(instance)) for instance in instances)
            assert actual == expected, f"{name}.yaml has the defaults {actual}, but {cls.__name__}() has {expected}."

    def _measure_step_count(self, directory: Path) -> int:
        """Return the length of an uninterrupted run, which the plugin may stop early."""
        return int(tiny_trainer(directory / "measured", self.plugin()).fit()["step"])

"""Each check of `core.testing.Conformance` fails for a plugin with the defect that it targets."""

import importlib
import itertools
import signal
import sys
import threading

import pytest

import core
import core.testing


def build_suite(plugin_factory):
    class Suite(core.testing.Conformance):
        def plugin(self):
            return plugin_factory()

    return Suite()


class WeightModifier:
    @core.hookimpl
    def on_evaluate(self, run):
        bias = run.model.get_layer("head").bias
        bias.assign(bias + 1)


class LateSteering:
    """Sets `steers` after the run has recorded its steering plugins."""

    @core.hookimpl
    def on_start(self):
        self.steers = True


class NondeterministicSteering:
    steers = True
    _launch_numbers = itertools.count(1)

    @core.hookimpl
    def on_start(self, run):
        run.lr_scale = 1 / next(self._launch_numbers)


@pytest.mark.parametrize(
    ("plugin_class", "message"),
    [
        (WeightModifier, "does not set `steers = True`"),
        (LateSteering, "resumed without the plugin"),
        (NondeterministicSteering, "is nondeterministic"),
    ],
)
def test_weights_check_rejects_defective_plugin(tmp_path, plugin_class, message):
    with pytest.raises(AssertionError, match=message):
        build_suite(plugin_class).test_changes_weights_only_by_reproducible_steering(tmp_path)


class StatelessSaver:
    """Requests a checkpoint at every fourth call, and loses its call count on resume."""

    every = 1
    _call_count = 0

    @core.hookimpl
    def on_step(self, run):
        self._call_count += 1
        if self._call_count % 4 == 0:
            run.request_save()


class StatefulSaver(StatelessSaver):
    @core.hookimpl
    def on_start(self, state):
        self._call_count = state or 0

    @core.hookimpl
    def save_state(self):
        return self._call_count


class StatelessDecay:
    """Decays the learning rate by its call count, which it loses on resume."""

    steers = True
    every = 1
    _call_count = 0

    @core.hookimpl
    def on_step(self, run):
        self._call_count += 1
        run.lr_scale = 1 / self._call_count


class PerLaunchFileWriter:
    @core.hookimpl
    def on_start(self, run):
        (run.dir / f"started-at-{run.step}").touch()


class SigintSuppressor:
    @core.hookimpl
    def on_start(self):
        self._previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)

    @core.hookimpl
    def on_finish(self):
        signal.signal(signal.SIGINT, self._previous_handler)


@pytest.mark.parametrize(
    ("plugin_class", "message"),
    [
        (StatelessSaver, r"outcome\(\) is .*step-00000018.* after resuming"),
        (PerLaunchFileWriter, r"outcome\(\) is .*started-at-14.* after resuming"),
        (StatelessDecay, "resumed run ended with different weights"),
        (SigintSuppressor, "SIGINT at step 14 did not interrupt"),
    ],
)
@pytest.mark.slow
def test_resume_check_rejects_defective_plugin(tmp_path, plugin_class, message):
    with pytest.raises(AssertionError, match=message):
        build_suite(plugin_class).test_resumes_after_crash_and_interrupt(tmp_path)


def test_resume_check_accepts_saver_that_restores_its_state(tmp_path):
    build_suite(StatefulSaver).test_resumes_after_crash_and_interrupt(tmp_path)


def build_stopper(step):
    return core.testing.At(step, lambda run: run.request_stop())


CRASH_CHECKS = ["test_resumes_after_crash_and_interrupt", "test_releases_threads_and_files_after_failure"]


@pytest.mark.parametrize("check_name", CRASH_CHECKS)
def test_crash_check_accepts_plugin_that_stops_early(tmp_path, check_name):
    getattr(build_suite(lambda: build_stopper(6)), check_name)(tmp_path)


@pytest.mark.parametrize("check_name", CRASH_CHECKS)
def test_crash_check_fails_if_crash_step_is_not_reached(tmp_path, check_name):
    stop_steps = itertools.chain([12], itertools.repeat(2))
    with pytest.raises(AssertionError, match="ended before the crash at step 6"):
        getattr(build_suite(lambda: build_stopper(next(stop_steps))), check_name)(tmp_path)


def test_failure_check_rejects_leaked_thread(tmp_path, monkeypatch):
    monkeypatch.setattr(core.testing, "_THREAD_JOIN_TIMEOUT_SECONDS", 0.1)
    stop_event = threading.Event()

    class ThreadLeaker:
        @core.hookimpl
        def on_finish(self, run):
            if run.status == "failed":
                threading.Thread(target=stop_event.wait, name="leaked").start()

    try:
        with pytest.raises(AssertionError, match='"leaked" is still running'):
            build_suite(ThreadLeaker).test_releases_threads_and_files_after_failure(tmp_path)
    finally:
        stop_event.set()


def test_failure_check_rejects_leaked_file(tmp_path):
    files = []

    class FileLeaker:
        @core.hookimpl
        def on_start(self, run):
            files.append((run.dir / "leaked.log").open("w"))

        @core.hookimpl
        def on_finish(self, run):
            if run.status == "finished":
                files[-1].close()

    try:
        with pytest.raises(AssertionError, match=r"still open: .*leaked\.log"):
            build_suite(FileLeaker).test_releases_threads_and_files_after_failure(tmp_path)
    finally:
        for file in files:
            file.close()


def test_chief_check_rejects_plugin_that_writes_on_every_worker(tmp_path):
    with pytest.raises(AssertionError, match=r"wrote \{'started-at-0'\}"):
        build_suite(PerLaunchFileWriter).test_writes_files_only_on_chief(tmp_path)


def test_installation_check_rejects_plugin_without_entry_point():
    with pytest.raises(AssertionError, match=r"No entry point .* refers to StatefulSaver"):
        build_suite(StatefulSaver).test_is_installed_with_the_defaults_of_its_constructor()


MISMATCHED_PLUGIN_SOURCE = """
from dataclasses import dataclass

import core

@dataclass
class Mismatched:
    every: int = 2

    @core.hookimpl
    def on_step(self):
        pass
"""


def test_installation_check_rejects_yaml_defaults_that_differ_from_constructor(tmp_path, monkeypatch):
    distribution_files = {
        "mismatched-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: mismatched\nVersion: 1.0",
        "mismatched-1.0.dist-info/entry_points.txt": "[hooktrain.plugins]\nmismatched = mismatched:Mismatched",
        "mismatched.py": MISMATCHED_PLUGIN_SOURCE,
        "mismatched.yaml": "every: 3",
    }
    for name, text in distribution_files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    suite = build_suite(importlib.import_module("mismatched").Mismatched)
    try:
        with pytest.raises(AssertionError, match=r"mismatched\.yaml has the defaults \{'every': 3\}.*\{'every': 2\}"):
            suite.test_is_installed_with_the_defaults_of_its_constructor()
    finally:
        del sys.modules["mismatched"]

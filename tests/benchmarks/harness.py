"""Timing utilities. Candidates run in separate processes in interleaved rounds, and their best times are compared."""

import itertools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent


def measure_best(candidates, round_count):
    """Call each function in `candidates` once per round, and return the minimum result for each key."""
    rounds = [{name: measure() for name, measure in candidates.items()} for _ in range(round_count)]
    return {name: min(results[name] for results in rounds) for name in candidates}


def isolate_call(function, *arguments, **options):
    """Return a callable that runs `function` in a forked process in a temporary directory and returns its result.

    Forking is safe only while the parent has not run a TensorFlow op.
    """

    def run_in_child(directory, result_queue):
        os.chdir(directory)
        os.dup2(os.open("stdout.log", os.O_WRONLY | os.O_CREAT), 1)
        result_queue.put(function(*arguments, **options))

    def run_isolated():
        context = multiprocessing.get_context("fork")
        with tempfile.TemporaryDirectory() as directory:
            process = context.Process(target=run_in_child, args=(directory, result_queue := context.SimpleQueue()))
            process.start()
            process.join()
        assert process.exitcode == 0, f"{function.__name__}{arguments} exited with code {process.exitcode}."
        return result_queue.get()

    return run_isolated


def time_command(directory, *arguments):
    """Return the wall time of `python ARGUMENTS` in seconds."""
    environment = os.environ | {"PYTHONPATH": str(BENCHMARK_DIRECTORY)}
    command, start_time = [sys.executable, *arguments], time.perf_counter()
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return time.perf_counter() - start_time


class EpochTimer:
    """Times consecutive epochs. The first is a warm-up that includes compilation."""

    def __init__(self, min_seconds=1.5):
        self._timestamps, self._min_seconds = [time.perf_counter()], min_seconds

    def record_epoch(self):
        """Record the end of an epoch. Return whether at least 2 epochs and `min_seconds` have followed the warm-up."""
        self._timestamps.append(time.perf_counter())
        return len(self._timestamps) > 3 and self._timestamps[-1] - self._timestamps[1] > self._min_seconds

    def compute_timings(self, steps_per_epoch):
        """Return the seconds per step of the fastest epoch after the warm-up, and the warm-up's excess seconds."""
        warmup_seconds, *epoch_seconds = (end - start for start, end in itertools.pairwise(self._timestamps))
        best_seconds = min(epoch_seconds)
        return best_seconds / steps_per_epoch, max(0.0, warmup_seconds - best_seconds)


def print_table_header(title, *columns):
    print(f"\n### {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)

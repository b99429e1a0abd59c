"""Wall time of complete jobs through the command line and through `Trainer`, compared with a Keras script."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import BENCHMARK_DIRECTORY, measure_best, print_row, print_table_header, time_command
from targets import check_at_least

PLUGINS_WITH_BASELINE = ("tb", "ckpt", "plateau", "trace", "report", "saveback", "export")
PLUGINS_WITHOUT_BASELINE = ("oom", "preview", "tracker")


class Job(NamedTuple):
    source: str
    epochs: int
    plugins: tuple[str, ...] = ()
    resumes: bool = False
    """Whether the timed command resumes a run that has one epoch left."""

    def build_commands(self):
        """Return the Python arguments for each interface: `cli`, `trainer`, and `keras` if it has the features."""
        arguments = [self.source, str(self.epochs), *self.plugins]
        sources = {"digits": [], "fashion": ["data=fashion_mnist", "model.hidden=[128]", "model.dropout=0"]}
        overrides = sources.get(self.source, ["data=table", f"data.path={self.source}", "data.target=kind"])
        overrides += [f"trainer.duration={self.epochs}ep", f"+plugins=[{','.join(self.plugins)}]", "run_dir=run"]
        commands = {
            "cli": ["-m", "core.train", *overrides],
            "trainer": [BENCHMARK_DIRECTORY / "trainer_job.py", *arguments],
        }
        has_baseline = set(self.plugins) <= set(PLUGINS_WITH_BASELINE)
        return {"keras": [BENCHMARK_DIRECTORY / "keras_job.py", *arguments], **commands} if has_baseline else commands


def prepare_job(job, interface, scratch_directory):
    """Run the untimed epochs of `job`, if any, and return a function that times the rest."""
    if job.resumes:
        initial_directory = tempfile.mkdtemp(dir=scratch_directory)
        time_command(initial_directory, *job._replace(epochs=job.epochs - 1).build_commands()[interface])

    def time_job():
        with tempfile.TemporaryDirectory() as directory:
            if job.resumes:
                shutil.copytree(initial_directory, directory, dirs_exist_ok=True)
            seconds = time_command(directory, *job.build_commands()[interface])
            if interface != "keras":  # keras_job.py asserts its own accuracy
                assert json.loads(Path(directory, "run/summary.json").read_text())["metrics"]["test/accuracy"] > 0.8
            return seconds

    return time_job


def write_csv(path, row_count):
    x = np.random.RandomState(0).normal(size=(row_count, 18))
    header = ",".join([*(f"x{index}" for index in range(18)), "kind"])
    np.savetxt(path, np.column_stack([x, x[:, 0] > 0]), ["%.5f"] * 18 + ["%d"], ",", header=header, comments="")
    return str(path)


def compare_jobs(title, jobs, round_count):
    """Print a row for each job, and return the speedups of the command line over Keras."""
    columns = "Job", "Keras", "Command line", "×", "`Trainer`", "×"
    print_table_header(f"{title}, in seconds from start to exit", *columns)
    speedups = []
    for name, job in jobs.items():
        with tempfile.TemporaryDirectory() as directory:
            candidates = {interface: prepare_job(job, interface, directory) for interface in job.build_commands()}
            timings = measure_best(candidates, round_count)
        keras_seconds = timings.pop("keras", None)
        cells = [f"{keras_seconds:.1f}" if keras_seconds else ""]
        for seconds in timings.values():
            cells += [f"{seconds:.1f}", f"{keras_seconds / seconds:.2f}" if keras_seconds else ""]
        print_row(name, *cells)
        speedups.append(keras_seconds and keras_seconds / timings["cli"])
    return speedups


def benchmark_jobs(round_count):
    plugins = ("tb", "ckpt")
    jobs = {"The default job": Job("digits", 20, plugins), "Five epochs of `mlp128`": Job("fashion", 5, plugins)}
    digits_speedup, fashion_speedup = compare_jobs("Whole jobs with `tb` and `ckpt`", jobs, round_count)
    return {
        "default job": [check_at_least(digits_speedup, 1.5, "× Keras")],
        "five epochs": [check_at_least(fashion_speedup, 2, "× Keras")],
    }


def benchmark_features(round_count):
    with tempfile.TemporaryDirectory() as directory:
        small_csv, large_csv = (write_csv(Path(directory, f"{count}.csv"), count) for count in (1000, 500_000))
        plugin_names = PLUGINS_WITH_BASELINE + PLUGINS_WITHOUT_BASELINE
        jobs = {
            "Digits, no plugin": Job("digits", 20),
            **{f"Digits, `{name}`": Job("digits", 20, (name,)) for name in plugin_names},
            "Digits, continued for an epoch": Job("digits", 21, ("ckpt",), resumes=True),
            "Fashion-MNIST, continued for an epoch": Job("fashion", 2, ("ckpt",), resumes=True),
            "Fashion-MNIST, an epoch, `saveback` and `export`": Job("fashion", 1, ("saveback", "export")),
            "A CSV file of 1,000 rows, 20 epochs": Job(small_csv, 20),
            "A CSV file of 500,000 rows, an epoch": Job(large_csv, 1),
        }
        compare_jobs("Each feature", jobs, round_count)

"""Wall time of a grid sweep and a search, compared with the same grid in a tuned Keras script under Hydra."""

import csv
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from harness import BENCHMARK_DIRECTORY, measure_best, print_row, print_table_header, time_command
from targets import check_at_least, check_at_most

from hooktrain_sweep.fork import count_cores

LEARNING_RATES = (3e-4, 1e-3, 3e-3, 1e-2)
BATCH_SIZES = (32, 64, 128, 256)
SEARCH_TRIAL_COUNT = 12
SEARCH_SEEDS = (0, 1, 2)


class SweepResult(NamedTuple):
    seconds: float
    accuracy: float


def format_choices(values):
    return ",".join(map(str, values))


def run_keras_sweep(learning_rates, batch_sizes, epoch_count, *overrides):
    grid = [f"learning_rate={format_choices(learning_rates)}", f"batch_size={format_choices(batch_sizes)}"]
    with tempfile.TemporaryDirectory() as directory:
        script = BENCHMARK_DIRECTORY / "keras_sweep.py"
        seconds = time_command(directory, script, "-m", *grid, f"epochs={epoch_count}", *overrides)
        return SweepResult(seconds, max(float(path.read_text()) for path in Path(directory).rglob("accuracy")))


def run_hooktrain_sweep(learning_rates, batch_sizes, epoch_count, *overrides):
    arguments = [
        "data=fashion_mnist",
        "model=custom",
        "model._target_=models.build_mlp128",
        "trainer.monitor=accuracy",
        f"optimizer.learning_rate={format_choices(learning_rates)}",
        f"trainer.batch_size={format_choices(batch_sizes)}",
        f"trainer.duration={epoch_count}ep",
        "hydra/launcher=fork",
        "run_dir=sweep",
    ]
    with tempfile.TemporaryDirectory() as directory:
        seconds = time_command(directory, "-m", "core.train", "-m", *arguments, *overrides)
        with Path(directory, "sweep/leaderboard.csv").open() as file:
            return SweepResult(seconds, float(next(csv.DictReader(file))["value"]))


def benchmark_sweeps(round_count, learning_rates=LEARNING_RATES, batch_sizes=BATCH_SIZES, epoch_count=5):
    grid, core_count = (learning_rates, batch_sizes, epoch_count), count_cores()
    jit_override = min(
        ("jit_compile=true", "jit_compile=false"),
        key=partial(run_keras_sweep, learning_rates[:1], batch_sizes, epoch_count),
    )
    joblib_overrides = ["hydra/launcher=joblib", f"hydra.launcher.n_jobs={core_count}", "threads=1"]
    candidates = {
        "Keras, basic launcher": partial(run_keras_sweep, *grid, jit_override),
        "Keras, joblib launcher": partial(run_keras_sweep, *grid, jit_override, *joblib_overrides),
        "hooktrain grid": partial(run_hooktrain_sweep, *grid),
    }
    search_overrides = ["hydra/sweeper=search", f"hydra.sweeper.n_trials={SEARCH_TRIAL_COUNT}"]
    for seed in SEARCH_SEEDS:
        run_search = partial(run_hooktrain_sweep, *grid, *search_overrides, f"hydra.sweeper.seed={seed}")
        candidates[f"hooktrain search, seed {seed}"] = run_search

    results = measure_best(candidates, round_count)
    keras_seconds = min(result.seconds for name, result in results.items() if name.startswith("Keras"))
    title = (
        f"{len(learning_rates) * len(batch_sizes)} trials of `mlp128`, {epoch_count} epochs each, "
        f"on {core_count} cores; Keras with `{jit_override}`"
    )
    print_table_header(title, "Sweep", "Seconds", "× Keras' best", "Best validation accuracy")
    for name, result in results.items():
        print_row(name, f"{result.seconds:.1f}", f"{keras_seconds / result.seconds:.2f}", f"{result.accuracy:.4f}")
    search_results = [result for name, result in results.items() if "search" in name]
    search_seconds, search_accuracy = map(statistics.median, zip(*search_results, strict=True))
    accuracy_gap = 100 * (results["hooktrain grid"].accuracy - search_accuracy)
    return {
        "grid": [check_at_least(keras_seconds / results["hooktrain grid"].seconds, 2, "× Keras")],
        "search": [
            check_at_least(keras_seconds / search_seconds, 4, "× Keras"),
            check_at_most(accuracy_gap, 0.3, " points of accuracy behind the grid"),
        ],
    }

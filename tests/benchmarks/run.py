"""Run the named benchmarks, or all of them. They need Debian's dataset-fashion-mnist package and an idle machine."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import end_to_end
import overheads
import replicas
import sweeps
import targets
import throughput

PLUGINS_DIRECTORY = Path(__file__).resolve().parents[2] / "plugins"


def wrap_script(title, path):
    """Return a benchmark that runs the script at `path`, which is relative to `plugins/`."""

    def run_script(round_count):
        print(f"\n### {title}\n", flush=True)
        subprocess.run([sys.executable, PLUGINS_DIRECTORY / path], check=True)

    return run_script


BENCHMARKS = {
    "steps": throughput.benchmark_standard_models,
    "unseen": throughput.benchmark_unseen_models,
    "normalized": throughput.benchmark_normalized_cnn,
    "pipeline": throughput.benchmark_pipeline,
    "evaluation": throughput.benchmark_evaluation,
    "plugins": overheads.benchmark_plugins,
    "jobs": end_to_end.benchmark_jobs,
    "features": end_to_end.benchmark_features,
    "saving": overheads.benchmark_saving,
    "sweeps": sweeps.benchmark_sweeps,
    "replicas": replicas.benchmark_replicas,
    "tables": wrap_script("Large tables", "tables/tests/bench_large.py"),
    "saveback": wrap_script("The memory of saving back", "saveback/tests/bench_memory.py"),
    "forward_forward": wrap_script("Forward-Forward", "recipes/tests/bench_forward_forward.py"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown_names := set(arguments.names) - set(BENCHMARKS):
        parser.error(f'Unknown benchmark "{unknown_names.pop()}". Choose from {", ".join(BENCHMARKS)}.')
    results = {}
    try:
        for name in arguments.names or BENCHMARKS:
            results |= BENCHMARKS[name](arguments.rounds) or {}
    finally:
        if results:
            targets.print_results(results)

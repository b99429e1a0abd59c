"""Measures startup time and added memory for large tables: `python plugins/tables/tests/bench_large.py`.

Each measurement uses a fresh `core.train` process, imports included. Added memory is the peak after the first
steps, minus that of the same command on 1,000 rows. Linux only. The files take 1 GB in the temporary directory.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

COLUMN_COUNT = 20
BLOCK_ROWS = 100_000


def generate_blocks(row_count, unique_strings):
    rng = np.random.default_rng(0)
    for start in range(0, row_count, BLOCK_ROWS):
        ids = np.arange(start, min(row_count, start + BLOCK_ROWS))
        x = rng.normal(size=(COLUMN_COUNT - 2, len(ids))).round(5)
        columns = {
            "id": ids,
            **{f"x{i}": values for i, values in enumerate(x)},
            "kind": np.where(x[0] > 0, "up", "down"),
        }
        yield pa.table(columns | ({"x1": np.char.add("name-", ids.astype(str))} if unique_strings else {}))


def write_table_file(path, row_count, unique_strings=False):
    writer = pyarrow.parquet.ParquetWriter if path.suffix == ".parquet" else pyarrow.csv.CSVWriter
    with writer(path, next(generate_blocks(1, unique_strings)).schema) as file:
        for block in generate_blocks(row_count, unique_strings):
            file.write_table(block)
    return path


def build_train_command(path, run_dir):
    data_overrides = ["data=table", f"data.path={path}", "data.target=kind", "data.id=id"]
    # The long duration keeps the process running until its memory is read.
    trainer_overrides = ["trainer.log_every=1", "trainer.duration=1h"]
    return [sys.executable, "-m", "core.train", *data_overrides, *trainer_overrides, f"run_dir={run_dir}"]


def has_logged_train_step(run_dir):
    metrics_path = run_dir / "metrics.jsonl"
    lines = metrics_path.read_text().split("\n")[:-1] if metrics_path.exists() else []
    return any(json.loads(line)["split"] == "train" for line in lines)


def measure_startup(path):
    """Return the seconds until the first step is logged, and the peak memory in MB one second later."""
    run_dir = path.with_suffix("")
    start_time = time.perf_counter()
    with subprocess.Popen(build_train_command(path, run_dir), stdout=subprocess.DEVNULL) as process:
        while not has_logged_train_step(run_dir):
            if process.poll() is not None:
                sys.exit(f"Training on {path} exited with code {process.returncode}.")
            time.sleep(0.05)
        seconds = time.perf_counter() - start_time
        time.sleep(1)
        status = Path(f"/proc/{process.pid}/status").read_text()
        process.kill()
    return seconds, int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[500_000, 5_000_000])
    parser.add_argument("--format", choices=["csv", "parquet"], default="csv")
    arguments = parser.parse_args()
    print(f"{arguments.format}, {COLUMN_COUNT} columns, {len(os.sched_getaffinity(0))} cores")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        baseline_seconds, baseline_memory = measure_startup(
            write_table_file(directory / f"small.{arguments.format}", 1000)
        )
        print(f"{1000:>9,} rows: starts in {baseline_seconds:4.1f} s, with {baseline_memory:.0f} MB")
        for row_count in arguments.rows:
            seconds, memory = measure_startup(
                write_table_file(directory / f"{row_count}.{arguments.format}", row_count)
            )
            added_mb, float32_mb = memory - baseline_memory, 4 * row_count * COLUMN_COUNT / 1e6
            print(
                f"{row_count:>9,} rows: starts in {seconds:4.1f} s, "
                f"adds {added_mb:.0f} MB, {added_mb / float32_mb:.2f}× float32"
            )
        path = write_table_file(directory / f"distinct.{arguments.format}", 1_000_000, unique_strings=True)
        start_time = time.perf_counter()
        result = subprocess.run(build_train_command(path, directory / "rejected"), capture_output=True, text=True)
        print(f"A million distinct strings: exit {result.returncode} after {time.perf_counter() - start_time:.1f} s")
        print(result.stderr)


if __name__ == "__main__":
    main()

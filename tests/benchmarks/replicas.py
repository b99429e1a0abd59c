"""Step time on two logical CPU devices compared with Keras, and on two workers compared with one."""

import json
import tempfile
from functools import partial
from pathlib import Path

import models
import tensorflow as tf
import throughput
from harness import isolate_call, measure_best, print_row, print_table_header, time_command

import core


def time_keras_mirrored(model_name, **options):
    core.Mirrored(devices=2)  # creates the logical CPU devices
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        return throughput.time_keras_fit(model_name, **options)


def time_hooktrain_mirrored(model_name):
    return throughput.time_hooktrain_fit(model_name, cluster=core.Mirrored(devices=2))


def time_workers(model_name, worker_count):
    """Return the seconds per step on `worker_count` single-threaded workers."""
    overrides = [
        "data=fashion_mnist",
        "model=custom",
        f"model._target_=models.build_{model_name}",
        "trainer.threads=1",
        f"trainer.batch_size={models.BATCH_SIZES[model_name]}",
        "trainer.duration=400",
        "trainer.plan=graph",
    ]
    with tempfile.TemporaryDirectory() as directory:
        program = ["core.workers", str(worker_count)] if worker_count > 1 else ["core.train"]
        time_command(directory, "-m", *program, *overrides, "run_dir=run")
        summary = json.loads(Path(directory, "run/summary.json").read_text())
    return summary["seconds"]["train"] / summary["step"]


def benchmark_replicas(round_count):
    throughput.load_dataset()
    columns = "Model", "Keras, mirrored", "hooktrain, mirrored", "× Keras", "One worker", "Two workers"
    print_table_header("Replicas, in ms a step", *columns)
    for name in ("cnn", "mlp512x2"):
        candidates = {
            "keras": isolate_call(time_keras_mirrored, name),
            "hooktrain": isolate_call(time_hooktrain_mirrored, name),
        }
        (keras_seconds, _), (hooktrain_seconds, _) = measure_best(candidates, round_count).values()
        candidates = {worker_count: partial(time_workers, name, worker_count) for worker_count in (1, 2)}
        worker_seconds = measure_best(candidates, round_count).values()
        print_row(
            name,
            f"{keras_seconds * 1e3:.2f}",
            f"{hooktrain_seconds * 1e3:.2f}",
            f"{keras_seconds / hooktrain_seconds:.2f}",
            *(f"{seconds * 1e3:.2f}" for seconds in worker_seconds),
        )

"""The overhead of plugins, long runs and checkpoints."""

import gc
import math
import resource
import statistics
import time
import timeit
from functools import partial

import keras
import numpy as np
import rich
import throughput
from harness import isolate_call, measure_best, print_row, print_table_header
from targets import check_at_least, check_at_most

import core
from hooktrain_ckpt import Checkpoints
from hooktrain_tb import TensorBoard


class LossReader:
    every = 1

    @core.hookimpl
    def on_step(self, run):
        self.loss = run.metrics["train/loss"]


def build_trainer(*plugins, monitored, **settings):
    """Return a trainer of `mlp128`. If `monitored`, it has `tb`, `ckpt` and the progress bar."""
    if monitored:
        rich.reconfigure(force_terminal=True)
    model, (x, y), batch_size, _ = throughput.build_workload("mlp128")
    plugins = [TensorBoard(), Checkpoints(), *plugins] if monitored else plugins
    task, data = core.Supervised(model), core.Data((x[6000:], y[6000:]), (x[:6000], y[:6000]))
    return core.Trainer(task, data, batch_size=batch_size, plugins=plugins, quiet=not monitored, **settings)


def measure_monitoring_overhead():
    """Return the time ratio, and the seconds per step without and with monitoring.

    The two runs alternate by epoch in one process, because the 3% target is below the variance between processes.
    """
    with build_trainer(monitored=True) as monitored, build_trainer(monitored=False) as baseline:
        steps_per_epoch, epoch_seconds = math.ceil(baseline.run.steps_per_epoch), []
        train_calls = [partial(trainer.train, steps_per_epoch) for trainer in (monitored, baseline)]
        while np.sum(epoch_seconds[1:]) < 60:
            epoch_seconds.append([timeit.timeit(train_epoch, gc.enable, number=1) for train_epoch in train_calls])
    monitored_seconds, baseline_seconds = np.mean(epoch_seconds[1:], 0) / steps_per_epoch
    return monitored_seconds / baseline_seconds, baseline_seconds, monitored_seconds


def measure_long_run(step_count):
    """Return the seconds per step of the fastest epoch in the last 30,000 steps, and the peak memory in MiB."""
    epoch_ends = []

    class EpochEndRecorder:
        @core.hookimpl
        def on_evaluate(self, run, result):
            if result.scheduled and run.step > step_count - 30_000:
                epoch_ends.append((time.perf_counter(), run.step))

    build_trainer(EpochEndRecorder(), monitored=True, duration=step_count).fit()
    epoch_seconds, epoch_steps = np.diff(epoch_ends, axis=0).T
    return min(epoch_seconds / epoch_steps), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def report_ratio(title, baseline, measured, unit="µs a step", scale=1e6):
    """Print a table row, and return `measured / baseline`."""
    ratio = measured / baseline
    print_row(title, f"{baseline * scale:,.1f} {unit}", f"{measured * scale:,.1f} {unit}", f"{ratio:.2f}")
    return ratio


def benchmark_plugins(round_count):
    throughput.load_dataset()
    print_table_header("Plugins and long runs, on mlp128", "Comparison", "Peer", "hooktrain", "Ratio")

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: logs["loss"])
    candidates = {
        "keras": isolate_call(throughput.time_keras_fit, "mlp128", callbacks=[callback]),
        "hooktrain": isolate_call(throughput.time_hooktrain_fit, "mlp128", plugins=[LossReader()]),
    }
    (keras_seconds, _), (hooktrain_seconds, _) = measure_best(candidates, round_count).values()
    title = "Reading the loss at every step, against a Keras callback"
    per_step_ratio = report_ratio(title, keras_seconds, hooktrain_seconds)

    measurements = [isolate_call(measure_monitoring_overhead)() for _ in range(round_count)]
    _, baseline_seconds, monitored_seconds = statistics.median_high(measurements)
    title = "`tb`, `ckpt` and the terminal over 30 s, against none"
    monitoring_ratio = report_ratio(title, baseline_seconds, monitored_seconds)

    candidates = {step_count: isolate_call(measure_long_run, step_count) for step_count in (30_000, 300_000)}
    (short_seconds, short_memory), (long_seconds, long_memory) = measure_best(candidates, round_count).values()
    step_time_ratio = report_ratio("300,000 steps against 30,000", short_seconds, long_seconds)
    memory_ratio = report_ratio("The same, peak memory", short_memory, long_memory, "MiB", 1)
    return {
        "every step": [check_at_least(1 / per_step_ratio, 1, "× `fit` with a callback")],
        "monitoring": [check_at_most(monitoring_ratio, 1.03, " of the time without")],
        "long run": [
            check_at_most(memory_ratio, 1.05, " of the peak memory"),
            check_at_most(step_time_ratio, 1.05, " of the time a step"),
        ],
    }


def build_large_workload():
    """Return a model with 25 million weights, and 256 examples."""
    layers = [keras.layers.Dense(3500, "relu"), keras.layers.Dense(3500, "relu"), keras.layers.Dense(10)]
    model = keras.Sequential([keras.Input((3650,)), *layers])
    return model, (np.random.RandomState(0).rand(256, 3650).astype("float32"), np.arange(256) % 10)


def measure_keras_save_stall():
    model, data = build_large_workload()
    throughput.compile_for_keras(model)
    save_seconds = []

    class TimedCheckpoint(keras.callbacks.ModelCheckpoint):
        def on_epoch_end(self, epoch, logs=None):
            start_time = time.perf_counter()
            super().on_epoch_end(epoch, logs)
            save_seconds.append(time.perf_counter() - start_time)

    callback = TimedCheckpoint("{epoch}.weights.h5", save_weights_only=True)
    model.fit(*data, 128, epochs=5, verbose=0, callbacks=[callback])
    return statistics.median(save_seconds)


def measure_hooktrain_save_stall():
    """Return the seconds that a save adds to the next step (the snapshot) and to the next 16 (the background write)."""
    model, data = build_large_workload()
    timings = {True: [], False: []}
    with core.Trainer(core.Supervised(model), core.Data(data), batch_size=32, quiet=True) as trainer:
        trainer.train(16)
        for should_save in [True, False] * 5:
            start_time = time.perf_counter()
            if should_save:
                trainer.run.request_save()
            trainer.train(1)
            first_step_seconds = time.perf_counter() - start_time
            trainer.train(15)
            timings[should_save].append((first_step_seconds, time.perf_counter() - start_time))
        assert len(trainer.run.checkpoints) == 5
    return tuple(np.median(timings[True], 0) - np.median(timings[False], 0))


def benchmark_saving(round_count):
    candidates = {
        "keras": isolate_call(measure_keras_save_stall),
        "hooktrain": isolate_call(measure_hooktrain_save_stall),
    }
    keras_seconds, hooktrain_timings = measure_best(candidates, round_count).values()
    columns = "ModelCheckpoint's stall", "hooktrain's stall", "Ratio", "With the writer's use of the cores", "Ratio"
    print_table_header("One save of 25 million weights with Adam, in ms", *columns)
    cells = [
        cell for seconds in hooktrain_timings for cell in (f"{seconds * 1e3:.0f}", f"{seconds / keras_seconds:.2f}")
    ]
    print_row(f"{keras_seconds * 1e3:.0f}", *cells)

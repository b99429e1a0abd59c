"""Steps per second of `Trainer` with default settings, compared with Keras."""

import statistics
from functools import cache, partial
from typing import Any, NamedTuple

import keras
import models
import numpy as np
import tensorflow as tf
from harness import EpochTimer, isolate_call, measure_best, print_row, print_table_header
from targets import check_at_least

import core

TUNED_KERAS_OPTIONS = {"plain": {"steps_per_execution": 128}, "XLA": {"steps_per_execution": 128, "jit_compile": True}}


class Workload(NamedTuple):
    model: keras.Model
    data: Any
    batch_size: int
    steps_per_epoch: int


@cache
def load_dataset():
    """Return Fashion-MNIST. Call this before forking, so that the child processes share the cached arrays."""
    return models.load_fashion_mnist()


def build_workload(model_name, source="arrays"):
    """Return a workload whose epoch length is a multiple of tuned Keras' `steps_per_execution`."""
    keras.utils.set_random_seed(0)
    model, batch_size = getattr(models, f"build_{model_name}")(), models.BATCH_SIZES[model_name]
    steps_per_epoch = 1792 if batch_size == 32 else 384
    x, y = (array[: steps_per_epoch * batch_size] for array in load_dataset())
    data = x, (y, y) if len(model.outputs) > 1 else y
    if source == "tf.data":
        data = tf.data.Dataset.from_tensor_slices(data).shuffle(4096).batch(batch_size).prefetch(tf.data.AUTOTUNE)
    return Workload(model, data, batch_size, steps_per_epoch)


def compile_for_keras(model, **options):
    loss, output_count = keras.losses.SparseCategoricalCrossentropy(from_logits=True), len(model.outputs)
    metrics = [["accuracy"]] * output_count if output_count > 1 else ["accuracy"]
    model.compile("adam", [loss] * output_count, metrics=metrics, **options)


def assert_min_accuracy(metrics):
    assert all(value > 0.5 for name, value in metrics.items() if name.endswith("accuracy")), metrics


def time_keras_fit(model_name, source="arrays", callbacks=(), **options):
    model, data, batch_size, steps_per_epoch = build_workload(model_name, source)
    compile_for_keras(model, **options)
    timer = EpochTimer()
    timer_callback = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: setattr(model, "stop_training", timer.record_epoch())
    )
    arguments = (*data, batch_size) if source == "arrays" else (data,)
    history = model.fit(
        *arguments, epochs=10**6, verbose=0, shuffle=source == "arrays", callbacks=[timer_callback, *callbacks]
    )
    assert_min_accuracy({key: values[-1] for key, values in history.history.items()})
    return timer.compute_timings(steps_per_epoch)


class EpochTimerPlugin:
    every = "1ep"

    def __init__(self):
        self.timer = EpochTimer()

    @core.hookimpl
    def on_step(self, run):
        if self.timer.record_epoch():
            run.request_stop()


def time_hooktrain_fit(model_name, source="arrays", plugins=(), **options):
    model, data, batch_size, steps_per_epoch = build_workload(model_name, source)
    timer_plugin = EpochTimerPlugin()
    settings = {"batch_size": batch_size, "duration": "1d", "plugins": [timer_plugin, *plugins]}
    trainer = core.Trainer(core.Supervised(model), core.Data(data), **settings, **options)
    assert_min_accuracy(trainer.fit()["metrics"])
    return timer_plugin.timer.compute_timings(steps_per_epoch)


def time_repeated_calls(function, steps_per_call):
    timer = EpochTimer(0.6)
    function()
    while not timer.record_epoch():
        function()
    return timer.compute_timings(steps_per_call)


def time_keras_evaluation(model_name, source, tuned=False, **options):
    """If `tuned`, return the better timing of the batch sizes 256 and 1,024."""
    model, data, batch_size, steps_per_epoch = build_workload(model_name)
    compile_for_keras(model, **options | ({"steps_per_execution": 16} if tuned else {}))
    run_pass = partial(model.predict, data[0]) if source == "prediction" else partial(model.evaluate, *data)
    batch_sizes = (256, 1024) if tuned else (batch_size,)
    return min(time_repeated_calls(partial(run_pass, size, verbose=0), steps_per_epoch) for size in batch_sizes)


class OutputCollector:
    @core.hookimpl
    def wants_outputs(self):
        self.batches = []
        return True

    @core.hookimpl
    def on_outputs(self, series):
        self.batches.append(series["output"])

    @core.hookimpl
    def on_outputs_end(self):
        self.outputs = np.concatenate(self.batches)


def time_hooktrain_evaluation(model_name, source):
    """The timing includes the one training step that triggers each evaluation. hooktrain selects the batch size."""
    model, data, batch_size, steps_per_epoch = build_workload(model_name)
    task = core.Supervised(model, keras.optimizers.Adam(0.0))
    splits = core.Data(tuple(array[:batch_size] for array in data), data)
    plugins = [OutputCollector()] if source == "prediction" else []
    with core.Trainer(task, splits, batch_size=batch_size, plugins=plugins) as trainer:
        return time_repeated_calls(lambda: trainer.train(1), steps_per_epoch)


def compare_models(title, model_names, round_count, source, target_over_default, target_over_tuned=None):
    """Print a row for each model, and return the speedups checked against their targets."""
    load_dataset()
    is_training = source in ("arrays", "tf.data")
    time_keras = time_keras_fit if is_training else time_keras_evaluation
    time_hooktrain = time_hooktrain_fit if is_training else time_hooktrain_evaluation
    columns = "Default Keras", "Tuned Keras", "hooktrain", "× default", "× tuned", "Compiling: Keras, ours"
    print_table_header(f"{title}, in batches a second", "Model", "Batch", *columns)
    speedups = {}
    for name in model_names:
        candidates = {
            "default": isolate_call(time_keras, name, source),
            "hooktrain": isolate_call(time_hooktrain, name, source),
        }
        for key, options in TUNED_KERAS_OPTIONS.items():
            # On a CPU, training convolutions under XLA is several times slower.
            if not (key == "XLA" and name.startswith("cnn") and is_training):
                evaluation_options = {} if is_training else {"tuned": True}
                candidates[key] = isolate_call(time_keras, name, source, **options, **evaluation_options)
        timings = measure_best(candidates, round_count)
        default_seconds, _ = timings.pop("default")
        hooktrain_seconds, hooktrain_warmup = timings.pop("hooktrain")
        tuned_seconds, tuned_warmup = min(timings.values())
        speedups[name] = default_seconds / hooktrain_seconds, tuned_seconds / hooktrain_seconds
        cells = [f"{1 / seconds:,.0f}" for seconds in (default_seconds, tuned_seconds, hooktrain_seconds)]
        cells += [f"{speedup:.2f}" for speedup in speedups[name]]
        print_row(name, models.BATCH_SIZES[name], *cells, f"{tuned_warmup:.1f} s, {hooktrain_warmup:.1f} s")
    mean_over_default, mean_over_tuned = map(statistics.geometric_mean, zip(*speedups.values(), strict=True))
    if len(model_names) > 1:
        print_row("Geometric mean", *[""] * 4, f"**{mean_over_default:.2f}**", f"**{mean_over_tuned:.2f}**", "")
    worst_model = min(speedups, key=lambda name: speedups[name][1])
    return [
        check_at_least(mean_over_default, target_over_default, "× default"),
        *([check_at_least(mean_over_tuned, target_over_tuned, "× tuned")] if target_over_tuned else []),
        check_at_least(speedups[worst_model][1], 1, f"× tuned at worst, on `{worst_model}`"),
    ]


def benchmark_standard_models(round_count):
    return {"steps": compare_models("Training on arrays", models.STANDARD_MODELS, round_count, "arrays", 3, 1.6)}


def benchmark_unseen_models(round_count):
    title = "Training models that nothing was tuned on"
    return {"unseen": compare_models(title, models.UNSEEN_MODELS, round_count, "arrays", 3, 1.5)}


def benchmark_normalized_cnn(round_count):
    compare_models("Training convolutions with batch norm", ["cnn_normalized"], round_count, "arrays", 3)


def benchmark_pipeline(round_count):
    return {"pipeline": compare_models("Training from `tf.data`", models.STANDARD_MODELS, round_count, "tf.data", 2)}


def benchmark_evaluation(round_count):
    return {
        source: compare_models(source.title(), models.STANDARD_MODELS, round_count, source, 2)
        for source in ("evaluation", "prediction")
    }

"""Times a Forward-Forward step against the same computation in one `tf.function`, and against its matmuls alone."""

import statistics
import tempfile
import time

import keras
import numpy as np
import tensorflow as tf

import core
from hooktrain_recipes import models
from hooktrain_recipes.forward_forward.task import ForwardForward

BATCH_SIZE, STEP_COUNT, ROUND_COUNT = 128, 200, 7
PIXEL_COUNT, HIDDEN_UNITS, CLASS_COUNT = 784, (500, 500), 10


def build_tf_function_baseline(data):
    """Return a function that trains one epoch of the recipe in a `tf.function` that iterates over `tf.data`."""
    task = ForwardForward(models.forward_forward(data, HIDDEN_UNITS))
    updates = task.updates()
    for update in updates:
        update.optimizer.build(update.variables)
    examples = tf.data.Dataset.from_tensor_slices((data.train.inputs, data.train.targets))
    batches = examples.shuffle(len(data.train)).batch(BATCH_SIZE, drop_remainder=True).prefetch(2)

    def train_step(batch):
        with tf.GradientTape() as tape:
            losses = task.losses(batch, task.outputs(batch, True), True)
            loss = tf.add_n([tf.reduce_mean(term.values) for term in losses.values()])
        gradients_by_update = tape.gradient(loss, [update.variables for update in updates])
        for update, gradients in zip(updates, gradients_by_update, strict=True):
            update.optimizer.apply(gradients, update.variables)
        return loss

    @tf.function
    def train_epoch():
        total_loss = 0.0
        for inputs, targets in batches:
            total_loss += train_step(core.Batch(inputs, targets))
        return total_loss

    return lambda: float(train_epoch())


def build_matmul_baseline():
    """Return a function that does one epoch's multiplications as large square matmuls, at peak throughput."""
    first_units, second_units = HIDDEN_UNITS
    # The first layer multiplies each image once. The second runs on three labels, and has gradients for two.
    multiplications_per_example = (
        2 * PIXEL_COUNT * first_units
        + (3 + 2) * first_units * second_units
        + 2 * (first_units + second_units) * CLASS_COUNT
    )
    matrix = tf.random.normal([1024, 1024])
    matmul_count = round(multiplications_per_example * BATCH_SIZE * STEP_COUNT / 1024**3)
    return lambda: [tf.matmul(matrix, matrix)[0, 0].numpy() for _ in range(matmul_count)]


def main():
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    example_count = BATCH_SIZE * STEP_COUNT
    images, labels = rng.random((example_count, 28, 28), "float32"), rng.integers(CLASS_COUNT, size=example_count)
    data = core.Data((images, labels), classes=CLASS_COUNT)
    task = ForwardForward(models.forward_forward(data, HIDDEN_UNITS))
    with (
        tempfile.TemporaryDirectory() as run_dir,
        core.Trainer(task, data, batch_size=BATCH_SIZE, quiet=True, run_dir=run_dir) as trainer,
    ):
        benchmarks = {
            "hooktrain": lambda: trainer.train(STEP_COUNT),
            "tf.function": build_tf_function_baseline(data),
            "matmul": build_matmul_baseline(),
        }
        step_times_ms = {name: [] for name in benchmarks}
        # Interleaved, so that background load affects all benchmarks equally. The first round is a warm-up.
        for _ in range(1 + ROUND_COUNT):
            for name, run_benchmark in benchmarks.items():
                start_time = time.perf_counter()
                run_benchmark()
                step_times_ms[name].append((time.perf_counter() - start_time) / STEP_COUNT * 1000)
    hooktrain_ms, function_ms, matmul_ms = (statistics.median(times[1:]) for times in step_times_ms.values())
    speedup, overhead = function_ms / hooktrain_ms, hooktrain_ms / matmul_ms
    layer_sizes = "-".join(map(str, [PIXEL_COUNT, *HIDDEN_UNITS]))
    print(f"Forward-Forward, {layer_sizes} and a head, batch size {BATCH_SIZE}: ms per step")
    print(f"hooktrain              {hooktrain_ms:6.2f}")
    print(f"one plain tf.function  {function_ms:6.2f}   hooktrain is {speedup:.2f}× as fast (goal: 1.5×)")
    print(f"matrix products alone  {matmul_ms:6.2f}   hooktrain takes {overhead:.2f}× as long (or this goal: 1.2×)")


if __name__ == "__main__":
    main()

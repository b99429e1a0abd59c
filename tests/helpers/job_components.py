"""Data loaders, models and plugins that command-line tests name in `_target_` overrides."""

import os
import signal
import time

import keras
import numpy as np
import tensorflow as tf

import core
from core.testing import tiny_data, tiny_model
from support import build_plain_model


def load_data():
    return tiny_data()


def load_slow_data():
    print("loading", flush=True)
    time.sleep(60)


def load_faulty_data():
    return {}["missing"]


def load_pipeline_data():
    """Return an augmented `tf.data` pipeline whose shuffle has no op-level seed."""
    train = tiny_data().train
    examples = tf.data.Dataset.from_tensor_slices((np.tile(train.inputs, (40, 1)), np.tile(train.targets, 40)))

    def add_noise(seed, example):
        return example[0] + tf.random.stateless_normal([4], [seed, 0], stddev=0.1), example[1]

    seeds = tf.data.Dataset.random(rerandomize_each_iteration=True)
    augmented = tf.data.Dataset.zip(seeds, examples.shuffle(500)).map(add_noise, num_parallel_calls=2)
    return core.Data(augmented, tiny_data().val)


def build_model():
    return tiny_model()


def build_deterministic_model():
    return build_plain_model()


class DropoutMaskPrinter(keras.layers.Layer):
    """Prints a 32-unit dropout mask in each training step."""

    def __init__(self):
        super().__init__()
        self.dropout = keras.layers.Dropout(0.5)

    def call(self, x, training=False):
        if training:
            mask = tf.strings.as_string(tf.cast(self.dropout(tf.ones([32]), training=True) > 0, tf.int32))
            tf.print(tf.strings.reduce_join(["mask ", tf.strings.reduce_join(mask), "\n"]), end="")
        return x


def build_mask_printing_model():
    return keras.Sequential([keras.Input((4,)), DropoutMaskPrinter(), keras.layers.Dense(3)])


def build_slow_model(seconds: float):
    """Return a model that prints a line and then blocks for `seconds` inside the compiled call."""

    def block_call(x):
        print("in the call", flush=True)
        time.sleep(seconds)
        return x

    delay = keras.layers.Lambda(lambda x: tf.ensure_shape(tf.numpy_function(block_call, [x], x.dtype), x.shape), (4,))
    return keras.Sequential([keras.Input((4,)), delay, keras.layers.Dense(3)])


def scaled_error(y_true, y_pred, factor=1.0):
    """Named as a noun, like Keras' metric functions, because the name is the key in the history."""
    return factor * keras.losses.mean_absolute_error(y_true, y_pred)


class SignalSender:
    """Sends `signal` to its own process the first time that worker `rank` reaches `step`."""

    def __init__(self, step: int, signal: int, rank: int = 0):
        self.at, self._signal, self._rank = [step], signal, rank

    @core.hookimpl
    def on_step(self, run):
        if run.rank == self._rank and not (marker_path := run.dir / "signalled").exists():
            marker_path.touch()
            os.kill(os.getpid(), self._signal)


class KillDuringSave:
    """Sends SIGKILL to its own process once, between writing `arrays.npz` and `state.json` for `step`."""

    def __init__(self, step: int):
        self._checkpoint_name = f"step-{step:08}"

    @core.hookimpl
    def on_start(self, run):
        original_savez, marker_path = np.savez, run.dir / "signalled"

        def save_and_kill(path, **arrays):
            original_savez(path, **arrays)
            if path.parent.name.endswith(self._checkpoint_name) and not marker_path.exists():
                marker_path.touch()
                os.kill(os.getpid(), signal.SIGKILL)

        np.savez = save_and_kill

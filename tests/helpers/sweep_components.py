"""The data loader, model and fault-injection plugin of sweep tests.

Keras is imported lazily, so that a sweep validates its configs without loading TensorFlow.
"""

import ctypes
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import core

# Determines the model's width, so module state that leaks between trials changes the weights.
_build_count = 0


def load_data():
    from core.testing import tiny_data

    return tiny_data()


def build_model(modify_globals=False):
    import keras

    global _build_count
    _build_count += 1
    if modify_globals:
        keras.mixed_precision.set_global_policy("mixed_bfloat16")
        keras.config.set_epsilon(0.1)
    layers = [keras.layers.Dense(8 * _build_count, "relu"), keras.layers.Dropout(0.2), keras.layers.Dense(3)]
    return keras.Sequential([keras.Input((4,)), *layers])


@dataclass
class FaultInjector:
    """Logs each launch, and injects a fault from step 50 unless the working directory contains `disable-faults`.

    `mode` is `raise`, `segfault`, `exit`, `sleep` or `spawn`. Any other value injects no fault.
    """

    mode: str = "noop"
    every = 1

    @core.hookimpl
    def on_start(self, run):
        with Path("launches.log").open("a") as file:
            print(run.dir.name, run.step, os.getpid(), file=file)

    @core.hookimpl
    def on_step(self, run):
        if run.step < 50 or Path("disable-faults").exists():
            return
        if self.mode == "raise":
            raise ValueError("=spilt [bold]milk")  # contains a spreadsheet formula prefix and rich markup
        if self.mode == "segfault":
            ctypes.string_at(0)
        if self.mode == "exit":
            sys.exit(0)
        if self.mode == "spawn" and run.step == 50:
            Path("child.pid").write_text(str(subprocess.Popen(["sleep", "200"]).pid))
        if self.mode in ("sleep", "spawn"):
            Path(f"sleeping-{run.dir.name}").touch()
            time.sleep(0.4)

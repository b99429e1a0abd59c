"""The baseline of the sweep benchmark: a tuned Keras script under Hydra. Each trial writes its best accuracy."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig


@dataclass
class Config:
    learning_rate: float = 1e-3
    batch_size: int = 32
    epochs: int = 5
    jit_compile: bool = True
    threads: int = 0


@functools.cache
def initialize_process(thread_count):
    """Set the thread count and return the training and validation tensors. Cached across the trials of a process."""
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
    import tensorflow as tf

    from core.data import sources

    tf.config.threading.set_intra_op_parallelism_threads(thread_count)
    data = sources.fashion_mnist()
    return [(tf.constant(split.inputs), tf.constant(split.targets)) for split in (data.train, data.val["val"])]


def run_trial(config):
    train_data, validation_data = initialize_process(config.threads)
    import keras
    from models import build_mlp128

    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    model = build_mlp128()
    model.compile(
        keras.optimizers.Adam(config.learning_rate),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        steps_per_execution=128,
        jit_compile=config.jit_compile,
    )
    history = model.fit(
        *train_data,
        batch_size=config.batch_size,
        epochs=config.epochs,
        validation_data=validation_data,
        validation_batch_size=1000,
        verbose=0,
    )
    Path(HydraConfig.get().runtime.output_dir, "accuracy").write_text(str(max(history.history["val_accuracy"])))


if __name__ == "__main__":
    import keras_sweep  # joblib pickles a function of __main__ by value, which would discard the cache

    ConfigStore.instance().store("config", Config)
    hydra.main(None, "config", version_base="1.3")(lambda config: keras_sweep.run_trial(config))()

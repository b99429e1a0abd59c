"""Invalid data, tasks and settings are rejected before anything is trained or written."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import core
from core.testing import tiny_trainer
from support import build_dense, build_plain_model

X, Y = np.zeros((6, 4), "float32"), np.array([0, 1, 2, 0, 1, 2])


class CustomTrainStepModel(keras.Sequential):
    def train_step(self, data):
        return {}


def build_scalar_model():
    return keras.Sequential([keras.Input((4,)), build_dense(1)])


# Maps a substring of the expected error message to a factory for the trainer's arguments.
INVALID_ARGUMENTS = {
    "The train split is empty": lambda: {"data": core.Data((X[:0], Y[:0]))},
    "The val split is empty": lambda: {"data": core.Data((X, Y), tf.data.Dataset.from_tensor_slices((X, Y)).take(0))},
    "differ in length: 6 inputs, 5 targets": lambda: {"data": core.Data((X, Y[:5]))},
    "Row 2 of the train split has the label 3": lambda: {"data": core.Data((X, Y + 1))},
    "Row 0 of the test split has the label -1": lambda: {"data": core.Data((X, Y), test=(X, Y - 1))},
    "has the label 0.5": lambda: {"data": core.Data((X, Y / 2))},
    "look one-hot": lambda: {"data": core.Data((X, np.eye(3)[Y]))},
    "targets are text": lambda: {"data": core.Data((X, list("abcabc")))},
    "The test split does not match the model": lambda: {"data": core.Data((X, Y), test=(X[:, :3], Y))},
    "Is that a batch of 4, or one example": lambda: {
        "task": core.Supervised(keras.Sequential([build_dense(4)]), loss="mse"),
        "data": core.Data(tf.data.Dataset.from_tensor_slices((X, X))),
    },
    "has no targets": lambda: {"data": core.Data(X)},
    "finite and not negative": lambda: {"data": core.Data((X, Y, -Y))},
    "read only once": lambda: {"data": core.Data(iter([(X, Y)]))},
    'Two splits are named "a"': lambda: {"data": core.Data((X, Y), {"a": (X, Y)}, {"a": (X, Y)})},
    'A split is named "../a"': lambda: {"data": core.Data((X, Y), {"../a": (X, Y)})},
    "task=regression": lambda: {"task": core.Supervised(build_scalar_model())},
    "cannot compare targets and outputs": lambda: {"task": core.Supervised(build_plain_model(), loss="mse")},
    "Labels are from 0 to 1": lambda: {
        "task": core.Supervised(build_scalar_model(), loss={"name": "bce", "from_logits": True})
    },
    "ends in a softmax": lambda: {
        "task": core.Supervised(
            keras.Sequential([build_dense(3), keras.layers.Softmax()]),
            loss=keras.losses.SparseCategoricalCrossentropy(True),
        )
    },
    "one number for the whole batch": lambda: {
        "task": core.Supervised(build_scalar_model(), loss=lambda target, output: tf.reduce_mean(output - target)),
        "data": core.Data((X, Y, Y)),
    },
    "takes probabilities": lambda: {
        "task": core.Supervised(build_plain_model(), loss="sparse_categorical_crossentropy")
    },
    'no metric "acuracy".\nDid you mean "accuracy"': lambda: {
        "task": core.Supervised(build_plain_model(), metrics=["acuracy"])
    },
    'no optimizer "adamm"': lambda: {"task": core.Supervised(build_plain_model(), "adamm")},
    'Cannot create "huber"': lambda: {
        "task": core.Supervised(build_scalar_model(), loss={"name": "huber", "detla": 1})
    },
    "overrides train_step": lambda: {"task": core.Supervised(CustomTrainStepModel([build_dense(3)]))},
    "names the class 3": lambda: {"task": core.Supervised(build_plain_model(), class_weights={3: 2})},
    "trainer.microbatches": lambda: {
        "task": core.Supervised(build_plain_model(), keras.optimizers.SGD(gradient_accumulation_steps=2))
    },
    'Did you mean "val/accuracy"? Reported: val/loss, val/accuracy.': lambda: {"monitor": "val/acuracy"},
    '"test/loss", which no evaluation reports': lambda: {"monitor": "test/loss"},
    "no validation split": lambda: {"monitor": "val/loss", "data": core.Data((X, Y))},
    'Did you mean "batch_size"': lambda: {"batchsize": 3},
    "trainer.batch_size is 0": lambda: {"batch_size": 0},
    "trainer.batch_size is true": lambda: {"batch_size": True},
    "trainer.plan is 'fast'": lambda: {"plan": "fast"},
    'Did you mean "hidden"': lambda: {"freeze": ["hiden"]},
    "nothing to train": lambda: {"freeze": ["hidden", "norm", "head"]},
    "neither a checkpoint nor a run": lambda: {"init_from": "nowhere"},
}


@pytest.mark.parametrize("message", INVALID_ARGUMENTS)
def test_invalid_argument_raises_usage_error_and_creates_no_run_directory(tmp_path, message):
    with pytest.raises(core.UsageError) as exc_info:
        tiny_trainer(tmp_path / "run", **INVALID_ARGUMENTS[message]()).fit()
    assert message in str(exc_info.value)
    assert not (tmp_path / "run").exists()


def test_model_exception_propagates_with_model_name(tmp_path):
    class FaultyModel(keras.Model):
        def call(self, x):
            return 1 / 0

    with pytest.raises(ZeroDivisionError) as exc_info:
        tiny_trainer(tmp_path, task=core.Supervised(FaultyModel(name="mine"))).fit()
    assert 'the model "mine"' in exc_info.value.__notes__[0]

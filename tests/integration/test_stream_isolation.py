"""Training gets from a stream exactly what a plain loop over it would, whatever else the run reads."""

import subprocess
import sys
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

import core
from core.testing import At, Crash, crash, interrupt, tiny_trainer

VALUES = np.arange(24, dtype="float32")[:, None]


class RecordingTask(core.Task):
    """Appends each training batch's inputs to `batches`."""

    def __init__(self):
        super().__init__(keras.Sequential([keras.layers.Dense(1)]), keras.optimizers.SGD(0.0))
        self.batches = []

    def outputs(self, batch, training):
        if training:
            tf.numpy_function(lambda inputs: self.batches.append(inputs.tolist()), [batch.inputs], [])
        return self.model(tf.reduce_mean(batch.inputs, 1, keepdims=True))

    def losses(self, batch, outputs, training):
        return core.Loss(outputs**2)


def record_batches(run_dir, data, *plugins, **settings):
    task = RecordingTask()
    tiny_trainer(run_dir, *plugins, task=task, data=data, **{"batch_size": None, "shuffle": False} | settings).fit()
    return task.batches


def list_epochs(dataset, epoch_count=3):
    return [batch.numpy().tolist() for _ in range(epoch_count) for batch in dataset]


def build_shuffled():
    return tf.data.Dataset.from_tensor_slices(VALUES).shuffle(24, seed=1).batch(4)


def build_augmented():
    noise = keras.layers.GaussianNoise(1.0, seed=1)
    return tf.data.Dataset.from_tensor_slices(VALUES).batch(4).map(lambda x: noise(x, training=True)).prefetch(2)


def build_generated():
    rng = np.random.RandomState(0)
    signature = tf.TensorSpec([4, 1])
    return tf.data.Dataset.from_generator(lambda: (rng.rand(4, 1) for _ in range(6)), output_signature=signature)


@pytest.mark.parametrize("build_dataset", [build_shuffled, build_augmented, lambda: build_shuffled().cache()])
def test_splits_of_one_pipeline_do_not_affect_each_other(tmp_path, capsys, build_dataset):
    keras.utils.set_random_seed(0)
    dataset, observer = build_dataset(), At(2, lambda run: run.sample("val"))
    data = core.Data(dataset.skip(1), dataset.take(1), batched=True)
    assert record_batches(tmp_path, data, observer, eval_every=2) == list_epochs(build_dataset().skip(1))
    assert ("examples overlap" in capsys.readouterr().out) == (build_dataset is build_shuffled)


def test_generator_is_not_probed(tmp_path):
    assert record_batches(tmp_path, core.Data(build_generated(), batched=True)) == list_epochs(build_generated())


@pytest.mark.parametrize("split", ["train", "val"])
def test_pass_that_contradicts_known_length_fails(tmp_path, split):
    complete = tf.data.Dataset.from_tensor_slices(VALUES).batch(4)
    truncated = complete.take(2).apply(tf.data.experimental.assert_cardinality(6))
    with pytest.raises(core.RunError, match=f"The {split} split .* known length"):
        record_batches(tmp_path, core.Data(**{"train": complete, split: truncated}))


class ChangingDataset(keras.utils.PyDataset):
    """Epoch `e` has `lengths[e]` batches. From batch 1 of epoch 1 on, the examples are wider."""

    def __init__(self, lengths):
        super().__init__()
        self.lengths, self.epoch, self.calls = lengths, 0, []

    def __len__(self):
        return self.lengths[min(self.epoch, len(self.lengths) - 1)]

    def __getitem__(self, index):
        self.calls.append(index)
        return self.create_batch(self.epoch, index)

    def create_batch(self, epoch, index):
        return np.full((2, 1 + epoch * index), 100 * epoch + index, "float32")

    def on_epoch_begin(self):
        self.calls.append("begin")

    def on_epoch_end(self):
        self.calls.append("end")
        self.epoch += 1


@pytest.mark.parametrize("lengths", [[2, 5, 3], [5, 1, 4]])
def test_py_dataset_may_change_length_and_shapes(tmp_path, lengths):
    dataset = ChangingDataset(lengths)
    expected = [dataset.create_batch(epoch, i).tolist() for epoch, count in enumerate(lengths) for i in range(count)]
    assert record_batches(tmp_path / "uninterrupted", core.Data(dataset)) == expected
    assert dataset.calls == [call for count in lengths for call in ["begin", *range(count), "end"]]

    with pytest.raises(KeyboardInterrupt):
        record_batches(tmp_path / "resumed", core.Data(ChangingDataset(lengths)), At(6, interrupt))
    assert record_batches(tmp_path / "resumed", core.Data(ChangingDataset(lengths))) == expected[6:]


def test_evaluating_the_training_py_dataset_calls_no_epoch_hook(tmp_path):
    dataset = ChangingDataset([3])
    record_batches(tmp_path, core.Data(dataset, dataset), eval_every=2, duration="2ep")
    assert dataset.epoch == 2


def test_py_dataset_validation_is_limited_and_divided(tmp_path):
    task = RecordingTask()
    data = core.Data(VALUES, ChangingDataset([9]))
    summary = tiny_trainer(tmp_path, task=task, data=data, duration=1, eval_examples=5, eval_batch_size=1).fit()
    expected = np.mean(task.model(np.array([[0.0], [0], [1], [1], [2]])) ** 2)
    assert summary["metrics"]["val/loss"] == pytest.approx(expected)


def test_failed_run_stops_its_data_threads(tmp_path):
    threads = set(threading.enumerate())
    with pytest.raises(Crash):
        record_batches(tmp_path, core.Data(ChangingDataset([99]), ChangingDataset([99])), At(3, crash))
    assert set(threading.enumerate()) == threads


def test_script_exits_after_failure_while_generator_is_running(tmp_path):
    script = """
import time, numpy as np, tensorflow as tf, core
from core.testing import At, crash, tiny_trainer

def generate():
    while True:
        time.sleep(0.02)
        yield np.zeros((8, 4), "float32"), np.zeros(8, "int32")

signature = tf.TensorSpec([None, 4]), tf.TensorSpec([None], tf.int32)
data = core.Data(tf.data.Dataset.from_generator(generate, output_signature=signature))
tiny_trainer("run", At(9, crash), data=data, duration=99).fit()
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (result.returncode, "Crash: at step 9" in result.stderr) == (1, True)

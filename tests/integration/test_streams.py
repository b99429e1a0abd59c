"""Streamed input: datasets, and arrays that exceed the device memory limit."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import core
from core.data import array_iterator, chunks
from core.testing import At, Crash, crash, interrupt, tiny_data, tiny_trainer
from support import (
    assert_same_history,
    assert_weights_close,
    build_dense,
    build_plain_model,
    read_history,
    read_last_state,
)

TRAIN, VAL = tiny_data().train, tiny_data().val["val"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_STEPS", 3)


def build_dataset(split=TRAIN):
    return tf.data.Dataset.from_tensor_slices((split.inputs, split.targets))


class BatchedPyDataset(keras.utils.PyDataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        rows = slice(8 * index, 8 * index + 8)
        return TRAIN.inputs[rows], TRAIN.targets[rows]


def build_generator_dataset():
    signature = tf.TensorSpec([4]), tf.TensorSpec([], tf.int64)
    return tf.data.Dataset.from_generator(
        lambda: zip(TRAIN.inputs, TRAIN.targets, strict=True), output_signature=signature
    )


def build_tfrecord_dataset(directory):
    path = str(directory / "train.tfrecord")
    with tf.io.TFRecordWriter(path) as writer:
        for inputs, target in zip(TRAIN.inputs, TRAIN.targets, strict=True):
            writer.write(np.append(inputs, target).astype("float32").tobytes())
    rows = tf.data.TFRecordDataset(path).map(lambda record: tf.reshape(tf.io.decode_raw(record, tf.float32), [5]))
    return rows.map(lambda row: (row[:4], tf.cast(row[4], tf.int32)))


DATASET_FACTORIES = {
    "examples": lambda directory: build_dataset(),
    "batches": lambda directory: build_dataset().batch(8),
    "unknown length": lambda directory: build_dataset().filter(lambda x, y: True),
    "generator": lambda directory: build_generator_dataset(),
    "PyDataset": lambda directory: BatchedPyDataset(),
    "TFRecord": build_tfrecord_dataset,
}


@pytest.fixture(scope="module")
def array_run(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("arrays")
    tiny_trainer(run_dir, task=core.Supervised(build_plain_model()), data=core.Data(TRAIN, VAL), shuffle=False).fit()
    return run_dir


@pytest.mark.parametrize("source", DATASET_FACTORIES)
def test_resumed_stream_matches_training_on_arrays(tmp_path, array_run, source):
    def build_trainer(*plugins):
        task = core.Supervised(build_plain_model())
        data = core.Data(DATASET_FACTORIES[source](tmp_path), build_dataset(VAL).batch(5))
        return tiny_trainer(tmp_path / "run", *plugins, task=task, data=data, shuffle=False)

    with pytest.raises(KeyboardInterrupt):
        build_trainer(At(11, interrupt)).fit()
    assert build_trainer().fit()["examples"] == 150
    assert_weights_close(core.load(tmp_path / "run", "last"), core.load(array_run, "last"), 1e-6)
    for row, expected in zip(read_history(tmp_path / "run"), read_history(array_run), strict=True):
        assert (row["step"], row["loss"]) == pytest.approx((expected["step"], expected["loss"]), 1e-5)


def build_augmented_dataset():
    def add_noise(seed, example):
        return example[0] + tf.random.stateless_normal([4], [seed, 0], stddev=0.1), example[1]

    seeds = tf.data.Dataset.random(seed=1, rerandomize_each_iteration=True)
    augmented = tf.data.Dataset.zip(seeds, build_dataset().shuffle(20, seed=2)).map(add_noise, num_parallel_calls=2)
    return augmented.batch(8).prefetch(2)


def build_stateful_noise_dataset():
    return build_dataset().shuffle(20, seed=1).map(lambda x, y: (x + tf.random.normal([4], seed=1), y))


def build_variable_length_dataset():
    sequences = build_dataset().shuffle(20, seed=3).map(lambda x, y: (x[: 1 + y, None], y))
    return sequences.bucket_by_sequence_length(lambda x, y: tf.shape(x)[0], [2, 3], [7, 5, 3])


def build_sequence_model():
    layers = [build_dense(4), keras.layers.GlobalAveragePooling1D(), build_dense(3, 1)]
    return keras.Sequential([keras.Input((None, 1)), *layers])


@pytest.mark.parametrize(
    ("dataset_factory", "model_factory", "settings"),
    [
        (build_augmented_dataset, build_plain_model, {"plan": "xla_loop", "duration": "4ep"}),
        (lambda: build_augmented_dataset().repeat(), build_plain_model, {"duration": 25}),
        (
            lambda: build_dataset().shuffle(20, seed=1).repeat(),
            build_plain_model,
            {"epoch_examples": 32, "duration": "6ep"},
        ),
        (lambda: build_generator_dataset().shuffle(20, seed=1), build_plain_model, {"duration": "4ep"}),
        (build_stateful_noise_dataset, build_plain_model, {}),
        (BatchedPyDataset, build_plain_model, {}),
        (build_variable_length_dataset, build_sequence_model, {"batch_size": None, "plan": "auto", "microbatches": 2}),
    ],
)
def test_shuffled_stream_resumes_bit_identically(tmp_path, dataset_factory, model_factory, settings):
    def build_trainer(name, *plugins):
        task, data = core.Supervised(model_factory()), core.Data(dataset_factory())
        return tiny_trainer(tmp_path / name, *plugins, task=task, data=data, **settings)

    build_trainer("uninterrupted").fit()
    with pytest.raises(KeyboardInterrupt):
        build_trainer("resumed", At(7, interrupt)).fit()
    with pytest.raises(Crash):
        build_trainer("resumed", At(10, lambda run: run.request_save()), At(17, crash)).fit()
    build_trainer("resumed").fit()
    assert read_last_state(tmp_path / "resumed") == read_last_state(tmp_path / "uninterrupted")
    assert read_history(tmp_path / "resumed") == read_history(tmp_path / "uninterrupted")


@pytest.mark.parametrize(
    ("dataset_factory", "expects_warning"), [(build_generator_dataset, True), (build_augmented_dataset, False)]
)
def test_stream_without_serializable_iterator_warns_at_start(tmp_path, capsys, dataset_factory, expects_warning):
    tiny_trainer(tmp_path, data=core.Data(dataset_factory()), duration=1).fit()
    assert ("position cannot be saved" in capsys.readouterr().out) == expects_warning


def test_resume_warns_if_replayed_batches_differ(tmp_path, capsys):
    for duration in (4, 5):
        data = core.Data(build_generator_dataset().shuffle(20, seed=duration))
        tiny_trainer(tmp_path, data=data, duration=duration).fit()
    assert "yields different batches than before" in capsys.readouterr().out


def test_resume_rejects_changed_pipeline_data(tmp_path):
    tiny_trainer(tmp_path, data=core.Data(build_dataset().shuffle(9)), duration=1).fit()
    tiny_trainer(tmp_path, data=core.Data(build_dataset().shuffle(9)), duration=2).fit()
    changed_split = core.Split(-TRAIN.inputs, TRAIN.targets)
    with pytest.raises(core.UsageError, match=r"data\.fingerprint"):
        tiny_trainer(tmp_path, data=core.Data(build_dataset(changed_split).shuffle(9))).fit()


@pytest.mark.parametrize(
    ("data_factory", "message"),
    [
        (lambda: core.Data(build_dataset().repeat()), "no epoch ever ends"),
        (lambda: core.Data(build_dataset(), build_dataset().repeat()), "The val split is infinite"),
        (lambda: core.Data(build_dataset().batch(5)), "yields batches of 5"),
        (lambda: core.Data(build_dataset().take(0).repeat()), "empty"),
    ],
)
def test_invalid_stream_is_rejected(tmp_path, data_factory, message):
    with pytest.raises(core.UsageError, match=message):
        tiny_trainer(tmp_path, data=data_factory()).fit()


def test_infinite_validation_stream_is_limited_to_exactly_eval_examples(tmp_path):
    for name, val in {"stream": build_dataset(VAL).repeat().batch(4), "arrays": VAL}.items():
        tiny_trainer(tmp_path / name, data=core.Data(TRAIN, val), duration=1, eval_examples=10, eval_batch_size=3).fit()
    assert_same_history(tmp_path / "stream", tmp_path / "arrays")


@pytest.mark.parametrize("plan", ["graph", "xla_loop"])
@pytest.mark.slow
def test_arrays_exceeding_device_limit_are_streamed_in_same_order(tmp_path, monkeypatch, plan):
    tiny_trainer(tmp_path / "resident", plan=plan).fit()
    monkeypatch.setattr(array_iterator, "MAX_RESIDENT_BYTES", 100)
    monkeypatch.setattr(array_iterator, "CHUNK_BYTES", 500)
    data = tiny_data()
    np.save(tmp_path / "inputs.npy", data.train.inputs)
    data = core.Data((np.load(tmp_path / "inputs.npy", mmap_mode="r"), data.train.targets), data.val, data.test)
    with pytest.raises(KeyboardInterrupt):
        tiny_trainer(tmp_path / "streamed", At(10, interrupt), data=data, plan=plan).fit()
    tiny_trainer(tmp_path / "streamed", data=data, plan=plan).fit()
    assert read_last_state(tmp_path / "streamed") == read_last_state(tmp_path / "resident")
    assert read_history(tmp_path / "streamed") == read_history(tmp_path / "resident")

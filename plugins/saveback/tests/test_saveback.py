import csv
import gzip
import hashlib
import json
import signal
import subprocess
import sys
from datetime import date

import keras
import numpy as np
import pytest
import tensorflow as tf
from pyarrow import parquet

import core
from core.testing import At, Conformance, interrupt, tiny_data, tiny_model, tiny_trainer
from hooktrain_saveback import SaveBack, load, read, writer

LOADABLE_FORMATS = ["parquet", "jsonl", "csv", "npz"]
EDGE_CASE_STRINGS = ["=1+1", "'=1", "-x", " +1", "@a", "\tb", "'plain", 'a,"b"\r\nc', "", "001", "NaN", "é→\\n", "null"]


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_parts(run_dir):
    return {name: content for name, content in read_files(run_dir / "saveback").items() if "part-" in name}


def find_single_path(run_dir, pattern):
    (path,) = run_dir.glob(f"saveback/{pattern}")
    return path


def read_manifest(run_dir, split="test"):
    return json.loads(find_single_path(run_dir, f"{split}/*/_manifest.json").read_text())


def make_test_data(**fields):
    data = tiny_data()
    test = core.Split(data.test["test"].inputs, data.test["test"].targets, **fields)
    return core.Data(data.train, test=test, classes=data.classes)


class TestConformance(Conformance):
    def plugin(self):
        return SaveBack(on_evaluation=True, part_rows=10)

    def outcome(self, run_dir):
        return read_parts(run_dir)


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    """The directory and summary of a run whose best step is not its last."""
    run_dir = tmp_path_factory.mktemp("trained")
    summary = tiny_trainer(run_dir, SaveBack(part_rows=5), monitor="loss", mode="max", eval_batch_size=4).fit()
    assert summary["best"]["step"] == 7
    return run_dir, summary


@pytest.fixture
def run_scoring(trained_run, tmp_path):
    """A function that evaluates the trained weights with the given plugins, and returns the new run directory."""

    def run_scoring(*plugins, **settings):
        run_dir = tmp_path / str(len(list(tmp_path.iterdir())))
        tiny_trainer(run_dir, *plugins, **{"eval_batch_size": 4} | settings).score(trained_run[0])
        return run_dir

    return run_scoring


def test_writes_test_split_in_order_with_best_weights(trained_run):
    run_dir, _ = trained_run
    assert set(read_parts(run_dir)) == {f"test/step-00000007/part-0000{i}.parquet" for i in range(3)}
    rows, test = parquet.read_table(find_single_path(run_dir, "*/*")).to_pydict(), tiny_data().test["test"]
    assert rows["id"] == list(range(13))
    assert rows["input"] == test.inputs.tolist()
    assert rows["target"] == test.targets.tolist()
    np.testing.assert_allclose(rows["output"], core.load(run_dir)(test.inputs), atol=1e-6)


def test_accuracy_of_saved_rows_matches_summary(trained_run):
    run_dir, summary = trained_run
    rows = parquet.read_table(find_single_path(run_dir, "*/*")).to_pydict()
    expected = pytest.approx(summary["metrics"]["test/accuracy"])
    assert np.mean(np.argmax(rows["output"], 1) == rows["target"]) == expected
    assert np.mean(np.equal(rows["prediction"], rows["label"])) == expected


def test_manifest_records_counts_checksums_checkpoint_and_provenance(trained_run):
    run_dir, summary = trained_run
    manifest = read_manifest(run_dir)
    assert (manifest["format_version"], manifest["rows"]) == (1, 13)
    assert [part["rows"] for part in manifest["parts"]] == [5, 5, 3]
    for part in manifest["parts"]:
        assert (
            part["sha256"] == hashlib.sha256(find_single_path(run_dir, f"*/*/{part['file']}").read_bytes()).hexdigest()
        )
    assert manifest["checkpoint"] == str(run_dir / "checkpoints/step-00000007")
    assert manifest["source"]["data_fingerprint"] == summary["data_fingerprint"]["test"]
    assert manifest["provenance"]["versions"] == summary["versions"]


def test_defaults_to_validation_splits_without_test_split(tmp_path):
    data = tiny_data()
    data = core.Data(data.train, {"a": data.val["val"], "b": data.test["test"]})
    step = tiny_trainer(tmp_path, SaveBack(), data=data).fit()["best"]["step"]
    assert set(read_parts(tmp_path)) == {f"{split}/step-{step:08}/part-00000.parquet" for split in "ab"}


def test_on_evaluation_uses_weights_of_each_step(tmp_path):
    tiny_trainer(tmp_path, SaveBack(["val"], on_evaluation=True), eval_at=[0]).fit()
    history = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    accuracies = {f"step-{row['step']:08}": row["accuracy"] for row in history if row["split"] == "val"}
    assert {path.name for path in tmp_path.glob("saveback/val/*")} == set(accuracies)
    for name, accuracy in accuracies.items():
        rows = read(tmp_path / "saveback/val" / name).to_pydict()
        assert np.mean(np.equal(rows["prediction"], rows["label"])) == pytest.approx(accuracy)
    with pytest.raises(core.UsageError, match="contains 4 datasets"):
        read(tmp_path)


@pytest.mark.parametrize("format", LOADABLE_FORMATS)
def test_values_round_trip(run_scoring, format):
    series = {
        "text": EDGE_CASE_STRINGS,
        "tokens": [[] if i < 6 else EDGE_CASE_STRINGS[:i] for i in range(13)],  # the first part has only empty lists
        "matrix": [np.full((i % 3, 2), i, "float32") for i in range(13)],
        "number": [*range(9), 0.1, -np.inf, np.inf, np.nan],
        "file": np.arange(13) % 2 == 0,
        "hash": np.full(13, 2**64 - 1, "uint64"),
        "day": [date(2020, 1, i + 1) for i in range(13)] if format != "npz" else EDGE_CASE_STRINGS,
    }
    data = make_test_data(ids=[f"{i:03}" for i in range(13)], series=series)
    rows = read(run_scoring(SaveBack(format=format, part_rows=5), data=data)).to_pydict()
    assert rows["id"][:2] == ["000", "001"]
    assert rows["input"] == data.test["test"].inputs.tolist()
    for name, values in series.items():
        np.testing.assert_equal(rows[name], [x.tolist() if isinstance(x, np.ndarray) else x for x in values])


def test_jsonl_writes_non_finite_numbers_as_strings(run_scoring):
    run_dir = run_scoring(
        SaveBack(format="jsonl", series=["x"]), data=make_test_data(series={"x": np.full((13, 1), -np.inf)})
    )
    lines = gzip.decompress(find_single_path(run_dir, "*/*/part-00000.jsonl.gz").read_bytes()).splitlines()
    assert [json.loads(line) for line in lines] == [{"id": i, "x": ["-Infinity"]} for i in range(13)]


def test_csv_escapes_formulas_but_not_negative_numbers(run_scoring):
    data = make_test_data(series={"=name": EDGE_CASE_STRINGS, "number": np.full(13, -1.5)})
    run_dir = run_scoring(SaveBack(format="csv", series=["=name", "number"]), data=data)
    with find_single_path(run_dir, "*/*/*.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["id", "'=name", "number"]
    assert [row[1] for row in rows] == ["'=1+1", "''=1", "'-x", "' +1", "'@a", "'\tb", *EDGE_CASE_STRINGS[6:]]
    assert {row[2] for row in rows} == {"-1.5"}


def test_text_format_defaults_to_last_derived_series(run_scoring):
    words = core.Derive("words", lambda targets: [["a\nb"] * target for target in targets], "target")
    run_dir = run_scoring(SaveBack(format="text"), task=core.Supervised(tiny_model(), postprocess=[words]))
    expected = [["", r"a\nb", r"a\nb a\nb"][target] for target in tiny_data().test["test"].targets]
    assert find_single_path(run_dir, "*/*/*.txt").read_text().splitlines() == expected
    with pytest.raises(core.UsageError, match="plain text"):
        read(run_dir)


def test_text_format_preserves_series_order(run_scoring):
    run_dir = run_scoring(SaveBack(format="text", series=["label", "id"]))
    assert find_single_path(run_dir, "*/*/*.txt").read_text().startswith("blue\t0\nred\t1\n")


def test_npz_stores_dense_arrays_and_ragged_row_splits(run_scoring):
    tokens = [list(range(i % 3)) for i in range(13)]
    run_dir = run_scoring(SaveBack(format="npz"), data=make_test_data(series={"tokens": tokens}))
    with np.load(find_single_path(run_dir, "*/*/*.npz"), allow_pickle=False) as arrays:
        assert (arrays["output"].shape, arrays["output"].dtype) == ((13, 3), "float32")
        assert tf.RaggedTensor.from_row_splits(arrays["tokens"], arrays["tokens.row_splits0"]).to_list() == tokens


@pytest.mark.parametrize("format", ["parquet", "jsonl", "csv"])
def test_converter_transforms_drops_and_expands_records(run_scoring, format):
    def convert_record(record):
        if record["id"] == 12:
            return [{"late": {"word": word}} for word in "ab"]
        return {"kind": record["label"].upper()} if record["id"] < 2 else None

    run_dir = run_scoring(SaveBack(format=format, converter=convert_record, part_rows=1))
    assert read(run_dir).to_pydict() == {
        "id": [0, 1, 12, 12],
        "kind": ["BLUE", "RED", None, None],
        "late": [None, None, {"word": "a"}, {"word": "b"}],
    }
    assert (read_manifest(run_dir)["rows"], read_manifest(run_dir)["examples"]) == (4, 13)
    if format == "parquet":
        assert parquet.read_table(find_single_path(run_dir, "*/*")).column_names == ["id", "kind", "late"]


def test_converter_may_drop_every_record(run_scoring):
    assert len(read(run_scoring(SaveBack(converter=lambda record: None)))) == 0


@pytest.mark.parametrize(
    ("format", "converter", "message"),
    [
        ("parquet", lambda record: 3, "returned a value of type int"),
        ("parquet", lambda record: {"x": object()}, 'cannot write "x"'),
        ("parquet", lambda record: {"x": 1 if record["id"] < 8 else "one"}, "one value type per column"),
        ("jsonl", lambda record: {"x": b"\xff"}, "only with format=parquet"),
        ("npz", lambda record: {"x": {"a": 1}}, '"x" cannot be converted to an array'),
    ],
)
def test_unsupported_value_is_rejected_without_partial_output(run_scoring, tmp_path, format, converter, message):
    with pytest.raises(core.UsageError, match=message):
        run_scoring(SaveBack(format=format, converter=converter, part_rows=2))
    assert not list(tmp_path.glob("*/saveback/test/*"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"splits": ["tset"]}, 'Did you mean "test"'),
        ({"series": ["predicton"]}, 'Did you mean "prediction"'),
        ({"converter": "json.missing_function"}, 'json has no "missing_function"'),
    ],
)
def test_configuration_error_is_raised_before_training(tmp_path, settings, message):
    with pytest.raises(core.UsageError, match=message):
        tiny_trainer(tmp_path, SaveBack(**settings)).fit()
    assert json.loads((tmp_path / "summary.json").read_text())["step"] == 0


def test_part_size_is_limited_by_bytes(run_scoring, monkeypatch):
    monkeypatch.setattr(writer, "PART_BYTES", 7 * 8_000)
    run_dir = run_scoring(SaveBack(), data=make_test_data(series={"wide": np.zeros((13, 1000))}))
    assert [part["rows"] for part in read_manifest(run_dir)["parts"]] == [8, 5]


def test_buffer_merging_preserves_row_order(run_scoring):
    data = core.Data(test=np.zeros((600, 4), "float32"))
    assert read(run_scoring(SaveBack(), data=data, eval_batch_size=1))["id"].to_pylist() == list(range(600))


def test_existing_dataset_is_reused_and_never_overwritten(tmp_path):
    def train_and_list_datasets(duration, **settings):
        tiny_trainer(tmp_path, SaveBack(**settings), monitor="loss", mode="max", duration=duration).fit()
        return sorted(path.name.removeprefix("step-0000000") for path in tmp_path.glob("saveback/test/*"))

    assert train_and_list_datasets(14) == ["7"]
    part = find_single_path(tmp_path, "*/*/part-*")
    original = part.stat().st_mtime_ns, part.read_bytes()
    assert train_and_list_datasets(15) == ["7"]
    assert train_and_list_datasets(16, series=["output"]) == ["7", "7-2"]
    assert (part.stat().st_mtime_ns, part.read_bytes()) == original

    part.write_bytes(original[1][:-1])
    with pytest.raises(core.UsageError, match="checksum"):
        read(part.parent)
    assert train_and_list_datasets(17) == ["7", "7-2", "7-3"]
    assert find_single_path(tmp_path, "test/*-3/part-*").read_bytes() == original[1]


def test_dataset_from_different_weights_is_not_reused(trained_run, tmp_path):
    original_directory = find_single_path(trained_run[0], "test/*")
    copied_directory = tmp_path / original_directory.relative_to(trained_run[0])
    copied_directory.mkdir(parents=True)
    for name, content in read_files(original_directory).items():
        (copied_directory / name).write_bytes(content)
    tiny_trainer(tmp_path, SaveBack(), duration=7, seed=1).fit()
    assert read_files(copied_directory) == read_files(original_directory)
    assert read(f"{copied_directory}-2")["output"] != read(copied_directory)["output"]


def test_interrupted_write_is_discarded_and_repeated_on_resume(trained_run, tmp_path):
    class InterruptDuringTest:
        @core.hookimpl
        def wants_outputs(self, result):
            return result.kind == "test"

        @core.hookimpl
        def on_outputs(self, run, result):
            if result.examples == 8:
                interrupt(run)

    settings = {"monitor": "loss", "mode": "max", "eval_batch_size": 4}
    with pytest.raises(KeyboardInterrupt):
        tiny_trainer(tmp_path, SaveBack(part_rows=5), InterruptDuringTest(), **settings).fit()
    assert not list(tmp_path.glob("saveback/test/*"))
    tiny_trainer(tmp_path, SaveBack(part_rows=5), **settings).fit()
    assert read_parts(tmp_path) == read_parts(trained_run[0])


def test_interrupt_writes_test_split_with_test_on_interrupt(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        tiny_trainer(tmp_path, SaveBack(), At(10, interrupt), test_on_interrupt=True).fit()
    assert read_manifest(tmp_path)["source"]["step"] == 7


def test_retried_evaluation_writes_each_row_once(run_scoring):
    failures = [tf.errors.ResourceExhaustedError(None, None, "full")]

    def fail_once(inputs):
        if len(inputs) == 1 and failures:
            raise failures.pop()
        return inputs

    class FailingTask(core.Supervised):
        def outputs(self, batch, training):
            inputs = tf.ensure_shape(tf.numpy_function(fail_once, [batch.inputs], "float32"), batch.inputs.shape)
            return self.model(inputs, training=training)

    class RetryOnFailure:
        @core.hookimpl
        def on_failure(self):
            return True

    run_dir = run_scoring(
        SaveBack(part_rows=5), RetryOnFailure(), task=FailingTask(tiny_model()), data=make_test_data()
    )
    assert not failures
    assert read(run_dir)["id"].to_pylist() == list(range(13))


SIGKILL_SCRIPT = """
import os, signal, sys
import core, core.testing, hooktrain_saveback

class KillDuringTest:
    @core.hookimpl
    def wants_outputs(self, result):
        return result.kind == "test"

    @core.hookimpl
    def on_outputs(self, result):
        if result.examples == 8:
            os.kill(os.getpid(), signal.SIGKILL)

plugins = hooktrain_saveback.SaveBack(part_rows=5), KillDuringTest()
core.testing.tiny_trainer(sys.argv[1], *plugins, monitor="loss", mode="max", eval_batch_size=4).fit()
"""


def test_resume_after_sigkill_during_write_produces_same_parts(trained_run, tmp_path):
    assert subprocess.run([sys.executable, "-c", SIGKILL_SCRIPT, tmp_path]).returncode == -signal.SIGKILL
    assert len(read_parts(tmp_path)) == 2
    with pytest.raises(core.UsageError, match="no complete saveback dataset"):
        read(tmp_path)
    tiny_trainer(tmp_path, SaveBack(part_rows=5), monitor="loss", mode="max", eval_batch_size=4).fit()
    assert read_parts(tmp_path) == read_parts(trained_run[0])


def test_newer_format_version_is_rejected(run_scoring):
    run_dir = run_scoring(SaveBack())
    find_single_path(run_dir, "*/*/_manifest.json").write_text('{"format_version": 2}')
    with pytest.raises(core.UsageError, match="Upgrade"):
        read(run_dir)


@pytest.mark.parametrize("format", LOADABLE_FORMATS)
def test_load_restores_original_data(run_scoring, format):
    original = make_test_data(weights=np.arange(13, dtype="float32"), series={"note": EDGE_CASE_STRINGS})
    data = load(run_scoring(SaveBack(format=format), data=original), series=["note"])
    assert [len(split) for split in data.splits.values()] == [11, 1, 1]
    assert sorted(np.concatenate([split.ids for split in data.splits.values()])) == list(range(13))
    assert data.classes == ["red", "green", "blue"]
    for loaded, expected in zip(data.train.arrays, original.test["test"].arrays, strict=True):
        np.testing.assert_array_equal(loaded, expected[data.train.ids], strict=True)
    assert data.train.series["note"] == [EDGE_CASE_STRINGS[row] for row in data.train.ids]


def test_load_maps_numeric_class_names_to_indices(run_scoring):
    run_dir = run_scoring(SaveBack(), data=core.Data(test=tiny_data().test, classes=[2, 0, 1]))
    data = load(run_dir, targets="prediction", val_fraction=0, test_fraction=0)
    assert data.train.targets.tolist() == np.argmax(read(run_dir)["output"].to_pylist(), 1).tolist()


def test_load_pads_variable_length_input_group(tmp_path):
    def make_example(length):
        return {"tokens": tf.range(1, length + 1), "size": tf.cast([length], "float32")}, length % 2

    inputs = {"tokens": keras.Input((None,), dtype="int64", name="tokens"), "size": keras.Input((1,), name="size")}
    pooled = keras.ops.mean(keras.layers.Embedding(9, 2)(inputs["tokens"]), 1)
    model = keras.Model(inputs, pooled * inputs["size"])
    stream = tf.data.Dataset.range(1, 5).map(make_example).padded_batch(2)
    data = core.Data(stream, test=stream, classes=2)
    core.Trainer(core.Supervised(model), data, run_dir=tmp_path, plugins=[SaveBack()], duration=1, quiet=True).fit()
    with pytest.raises(core.UsageError, match=r"data\.pad"):
        load(tmp_path)
    loaded = load(tmp_path, pad=-1, val_fraction=0, test_fraction=0).train.inputs
    assert loaded["tokens"].tolist() == [[1, 0, -1, -1], [1, 2, -1, -1], [1, 2, 3, 0], [1, 2, 3, 4]]
    assert loaded["size"].tolist() == [[1], [2], [3], [4]]


@pytest.mark.slow
def test_cli_trains_on_saved_dataset_and_predicts_without_targets(trained_run, tmp_path):
    def run_module(module, *arguments):
        subprocess.run([sys.executable, "-m", module, *arguments], cwd=tmp_path, check=True)

    inputs = tiny_data().val["val"].inputs
    np.savez(tmp_path / "new.npz", x=inputs)
    (tmp_path / "mine.py").write_text("def convert(record):\n    return {'predicted': record['prediction']}\n")
    run_module("core.train", "run_dir=run", "data=saveback", f"data.path={trained_run[0]}", "trainer.duration=5")
    overrides = "+plugins=[saveback]", "plugins.saveback.converter=mine.convert"
    run_module("core.evaluate", "run_dir=run", "data=arrays", "data.path=new.npz", "out_dir=out", *overrides)
    expected = np.array(["red", "green", "blue"])[np.argmax(core.load(tmp_path / "run")(inputs), 1)]
    assert read(tmp_path / "out").to_pydict() == {"id": list(range(21)), "predicted": expected.tolist()}

import json
import signal
import subprocess
import sys
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf

import core
from core.testing import At, Conformance, interrupt, last_weights, tiny_data, tiny_model, tiny_trainer
from hooktrain_export import Export

INPUTS = tiny_data().test["test"].inputs
FIRST_IS_BEST = {"monitor": "loss", "mode": "max"}


def read_manifest(export_directory):
    return json.loads((export_directory / "manifest.json").read_text())


def read_exported_steps(run_dir):
    return {path.name: read_manifest(path)["source"]["step"] for path in (run_dir / "export").iterdir()}


def get_weight_bytes(model):
    return [weight.numpy().tobytes() for weight in model.weights]


def load_saved_model(export_directory):
    return tf.saved_model.load(str(export_directory / "saved_model"))


def snapshot_exports(run_dir):
    """Return all exported paths, the outputs of each SavedModel, and the weights in each `.keras` file."""
    directories = sorted((run_dir / "export").iterdir())
    saved_models = [load_saved_model(directory) for directory in directories]
    return (
        sorted(str(path.relative_to(run_dir)) for path in run_dir.glob("export/**/*")),
        [saved_model.output(INPUTS).numpy().tobytes() for saved_model in saved_models],
        [get_weight_bytes(keras.saving.load_model(directory / "model.keras")) for directory in directories],
    )


@pytest.mark.slow
class TestConformance(Conformance):
    def plugin(self):
        return Export(["best", "last", "every"])

    def outcome(self, run_dir):
        return snapshot_exports(run_dir)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("finished_run")
    tiny_trainer(run_dir, Export(["best", "last", "every"]), **FIRST_IS_BEST).fit()
    return run_dir


def test_each_export_contains_checkpoint_weights(finished_run):
    exported_steps = read_exported_steps(finished_run)
    assert exported_steps == {"best": 7, "last": 21, "step-00000007": 7, "step-00000021": 21}
    for name, step in exported_steps.items():
        directory, expected = finished_run / "export" / name, get_weight_bytes(core.load(finished_run, step))
        model = tiny_model()
        model.load_weights(directory / "model.weights.h5")
        assert get_weight_bytes(model) == expected
        assert get_weight_bytes(keras.saving.load_model(directory / "model.keras")) == expected
        assert json.loads((directory / "classes.json").read_text()) == ["red", "green", "blue"]


INFERENCE_SCRIPT = """
import json, sys
sys.modules["core"] = sys.modules["hooktrain_export"] = None  # makes importing either fail
import tensorflow as tf

inputs = tf.constant(json.load(sys.stdin))
models = [tf.saved_model.load(path) for path in sys.argv[1:]]
print(json.dumps([model.signatures["output"](input=inputs)["output_0"].numpy().tolist() for model in models]))
"""


def test_saved_model_outputs_match_in_process_without_hooktrain(finished_run):
    command = [sys.executable, "-c", INFERENCE_SCRIPT, "best/saved_model", "last/saved_model"]
    stdout = subprocess.check_output(command, input=json.dumps(INPUTS.tolist()), text=True, cwd=finished_run / "export")
    for outputs, checkpoint in zip(json.loads(stdout), ["best", "last"], strict=True):
        np.testing.assert_allclose(outputs, core.load(finished_run, checkpoint)(INPUTS), atol=1e-6)


KILL_DURING_EXPORT_SCRIPT = """
import os, signal, sys
import core.testing, hooktrain_export, keras

keras.saving.save_weights = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
core.testing.tiny_trainer(sys.argv[1], hooktrain_export.Export(["every"]), monitor="loss", mode="max").fit()
"""


@pytest.mark.slow
def test_resume_completes_exports_after_kill_during_export(finished_run, tmp_path):
    assert subprocess.run([sys.executable, "-c", KILL_DURING_EXPORT_SCRIPT, tmp_path]).returncode == -signal.SIGKILL
    assert [path.name[0] for path in (tmp_path / "export").iterdir()] == ["."]
    tiny_trainer(tmp_path, Export(["best", "last", "every"]), **FIRST_IS_BEST).fit()
    assert snapshot_exports(tmp_path) == snapshot_exports(finished_run)


@pytest.mark.slow
def test_interrupt_exports_nothing_and_extended_run_replaces_only_changed_exports(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        tiny_trainer(tmp_path, Export(formats=["weights"]), At(10, interrupt), **FIRST_IS_BEST).fit()
    assert not (tmp_path / "export").exists()
    tiny_trainer(tmp_path, Export(formats=["weights"]), duration=14, **FIRST_IS_BEST).fit()
    original_mtime = (tmp_path / "export/best/model.weights.h5").stat().st_mtime_ns
    tiny_trainer(tmp_path, Export(formats=["weights"]), **FIRST_IS_BEST).fit()
    assert read_exported_steps(tmp_path) == {"best": 7, "last": 21}
    assert (tmp_path / "export/best/model.weights.h5").stat().st_mtime_ns == original_mtime


def test_standalone_evaluation_exports_evaluated_checkpoint(finished_run, tmp_path):
    tiny_trainer(tmp_path, Export(formats=["keras"])).score(finished_run, "last")
    assert read_exported_steps(tmp_path) == {"step-00000021": 21}
    exported_model = keras.saving.load_model(tmp_path / "export/step-00000021/model.keras")
    assert get_weight_bytes(exported_model) == get_weight_bytes(core.load(finished_run, "last"))


def test_compiled_model_is_exported_with_ema_weights_and_without_optimizer(tmp_path):
    def run_training(run_dir, *plugins):
        model, optimizer = tiny_model(), keras.optimizers.Adam(0.02, use_ema=True)
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        tiny_trainer(run_dir, *plugins, task=core.Supervised(model)).fit()
        assert model.compiled and model.optimizer is optimizer

    run_training(tmp_path / "exported", Export(["every"], ["keras"]))
    run_training(tmp_path / "baseline")
    assert last_weights(tmp_path / "exported") == last_weights(tmp_path / "baseline")
    model_path = tmp_path / "exported/export/step-00000007/model.keras"
    exported_model = keras.saving.load_model(model_path)
    assert not exported_model.compiled
    assert get_weight_bytes(exported_model) == get_weight_bytes(core.load(tmp_path / "exported", 7))
    with zipfile.ZipFile(model_path) as archive:
        assert b"optimizer" not in archive.read("model.weights.h5")


class ModelWithUnsafeNames(keras.Model):
    NAMES = ("block", "block", "Block", "..", "a.json", "x" * 300)

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.blocks = [keras.layers.Dense(3 + i, name=name) for i, name in enumerate(reversed(self.NAMES))][::-1]

    def call(self, inputs):
        for block in self.blocks:
            inputs = block(inputs)
        return inputs


def test_blocks_with_colliding_or_unsafe_names_get_unique_files(tmp_path):
    model = ModelWithUnsafeNames()
    tiny_trainer(tmp_path, Export(["last"], ["blocks"]), task=core.Supervised(model), duration=1).fit()
    directory = tmp_path / "export/last"
    expected_stems = ["block", "block_1", "Block_2", "__", "a_json", "x" * 50]
    assert {path.name for path in (directory / "blocks").iterdir()} == {
        stem + suffix for stem in expected_stems for suffix in (".json", ".weights.h5")
    }
    for block, files in zip(model.blocks, read_manifest(directory)["blocks"].values(), strict=True):
        loaded_block = keras.saving.deserialize_keras_object(json.loads((directory / files["config"]).read_text()))
        keras.saving.load_weights(loaded_block, directory / files["weights"])
        assert (loaded_block.name, get_weight_bytes(loaded_block)) == (block.name, get_weight_bytes(block))


def test_block_weights_initialize_same_layer_in_another_run(tmp_path):
    def build_model():
        body = keras.Sequential([keras.layers.Dense(5, name="first"), keras.layers.BatchNormalization()], name="body")
        return keras.Sequential([keras.Input((4,)), body, keras.layers.Dense(3, name="head")])

    source = build_model()
    tiny_trainer(tmp_path / "source", Export(["best"], ["blocks"], block_depth=2), task=core.Supervised(source)).fit()
    for path, stem in [("body", "body"), ("body/first", "body.first")]:
        target, init_from = build_model(), {path: tmp_path / f"source/export/best/blocks/{stem}.weights.h5"}
        tiny_trainer(tmp_path / stem, task=core.Supervised(target), init_from=init_from, duration=0).fit()
        assert get_weight_bytes(core.named_layers(target)[path]) == get_weight_bytes(core.named_layers(source)[path])
        assert get_weight_bytes(target.get_layer("head")) != get_weight_bytes(source.get_layer("head"))


@pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict")  # these keys are not valid tensor names
def test_signature_takes_raw_columns_if_data_has_encoder(tmp_path):
    raw_columns = {"Durée (min)": [1.0, 2.0], "duree min": [3.0, 4.0], "class": ["b", "a"]}
    inputs = {name: keras.Input((), dtype="string" if name == "class" else "float32") for name in raw_columns}
    lookup = keras.layers.StringLookup(vocabulary=["a", "b"], num_oov_indices=0, output_mode="one_hot")
    numeric_features = keras.ops.stack([inputs["Durée (min)"], inputs["duree min"]], -1)
    data = tiny_data()
    data.encoder = keras.Model(inputs, keras.ops.concatenate([numeric_features / 2, lookup(inputs["class"])], -1))
    tiny_trainer(tmp_path, Export(["last"], ["saved_model"]), data=data, duration=3).fit()

    expected = core.load(tmp_path, "last")(np.array([[0.5, 1.5, 0, 1], [1, 2, 1, 0]]))
    saved_model, manifest = load_saved_model(tmp_path / "export/last"), read_manifest(tmp_path / "export/last")
    keywords = {column: spec["name"] for column, spec in manifest["saved_model"]["inputs"].items()}
    assert keywords == {"Durée (min)": "Duree_min", "duree min": "duree_min_2", "class": "input_class"}
    tensors = {column: tf.constant(values) for column, values in raw_columns.items()}
    outputs = saved_model.signatures["output"](**{keywords[column]: tensor for column, tensor in tensors.items()})
    np.testing.assert_allclose(outputs["output_0"], expected, atol=1e-6)
    np.testing.assert_allclose(saved_model.output(tensors), expected, atol=1e-6)


def test_saved_model_supports_multiple_inputs_and_outputs_with_dynamic_length_and_mixed_precision(tmp_path):
    tokens, scale = keras.Input((None,), dtype="int32"), keras.Input((1,))
    pooled = keras.layers.GlobalAveragePooling1D()(keras.layers.Embedding(5, 4)(tokens))
    pooled = keras.layers.Multiply()([pooled, scale])
    model = keras.Model([tokens, scale], {name: keras.layers.Dense(1)(pooled) for name in ("low", "high")})
    ones = np.ones((8, 1), "float32")
    data = core.Data(((np.ones((8, 3), "int32"), ones), {"low": ones, "high": ones}))
    task, export = core.Supervised(model, loss="mse"), Export(["last"], ["saved_model"])
    tiny_trainer(tmp_path, export, task=task, data=data, duration=1, precision="mixed_bfloat16").fit()
    longer_inputs = [tf.constant([[1, 2, 3, 4, 0]]), tf.constant([[2.0]])]
    saved_model = load_saved_model(tmp_path / "export/last")
    outputs = saved_model.signatures["output"](input_0=longer_inputs[0], input_1=longer_inputs[1])
    for name, expected in model(longer_inputs).items():
        assert outputs[name].dtype == tf.float32
        np.testing.assert_allclose(outputs[name], tf.cast(expected, "float32"), atol=1e-3)


def test_stochastic_model_is_exported_without_affecting_training(tmp_path):
    class Noise(keras.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.seed = keras.random.SeedGenerator(1)

        def call(self, inputs):
            shape = tf.shape(inputs)
            return inputs + tf.random.normal(shape) + keras.random.normal(shape, seed=self.seed)

    def run_training(run_dir, *plugins):
        tiny_trainer(run_dir, *plugins, task=core.Supervised(keras.Sequential([Noise(), tiny_model()]))).fit()

    run_training(tmp_path / "exported", Export(["every", "last"], ["saved_model"]))
    run_training(tmp_path / "baseline")
    assert last_weights(tmp_path / "exported") == last_weights(tmp_path / "baseline")
    saved_model = load_saved_model(tmp_path / "exported/export/last")
    assert np.all(saved_model.output(INPUTS) != saved_model.output(INPUTS))


class UnserializableModel(keras.Model):
    """A model that has no config and calls a Python function."""

    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(3)

    def get_config(self):
        raise NotImplementedError

    def call(self, inputs):
        return self.dense(tf.ensure_shape(tf.numpy_function(np.abs, [inputs], "float32"), inputs.shape))


def test_unsupported_default_formats_are_skipped_with_warning(tmp_path, capsys):
    tiny_trainer(tmp_path, Export(["last"]), task=core.Supervised(UnserializableModel()), duration=1).fit()
    assert read_manifest(tmp_path / "export/last")["source"]["formats"] == ["blocks", "weights"]
    output = capsys.readouterr().out
    assert 'Skipping the export format "saved_model"' in output and 'Skipping the export format "keras"' in output


@pytest.mark.parametrize(("format_name", "reason"), [("saved_model", "numpy_function"), ("keras", "get_config")])
def test_unsupported_requested_format_fails_before_training(tmp_path, format_name, reason):
    with pytest.raises(core.UsageError, match=reason):
        tiny_trainer(tmp_path, Export(formats=[format_name]), task=core.Supervised(UnserializableModel())).fit()
    assert json.loads((tmp_path / "summary.json").read_text())["step"] == 0


def test_unknown_format_error_suggests_closest_name():
    with pytest.raises(core.UsageError, match='Did you mean "saved_model"'):
        Export(formats=["savedmodel"])

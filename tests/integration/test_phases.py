"""Phases, passes, and tasks with multiple optimizers."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import core
from core.testing import At, Crash, crash, interrupt, tiny_data, tiny_model, tiny_trainer
from hooktrain_ckpt import Checkpoints
from support import assert_weights_close, build_dense, build_plain_model, read_history, read_last_state

FINE_TUNING_PHASES = [
    {"name": "head", "duration": 9, "train": ["head"]},
    {"name": "all", "duration": "1ep", "optimizer": "sgd", "learning_rate": 0.1},
]


def test_frozen_phase_then_fine_tuning_matches_two_keras_fits(tmp_path):
    train, expected = tiny_data().train, build_plain_model()
    for is_frozen, optimizer in [(True, keras.optimizers.Adam(0.02)), (False, keras.optimizers.Adam(0.001))]:
        expected.get_layer("hidden").trainable = not is_frozen
        expected.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(True))
        expected.fit(train.inputs, train.targets, batch_size=8, epochs=2, shuffle=False, verbose=0)

    phases = [core.Phase("head", "2ep", freeze=["hidden"]), core.Phase("all", "2ep", learning_rate=0.001)]
    task = core.Supervised(build_plain_model(), keras.optimizers.Adam(0.02), phases=phases)
    tiny_trainer(tmp_path, task=task, data=core.Data(train), duration=None, shuffle=False).fit()
    assert_weights_close(task.model, expected)


def test_history_and_summary_record_phases_and_frozen_layers_are_unchanged(tmp_path, capsys):
    task = core.Supervised(tiny_model(), keras.optimizers.Adam(0.02), phases=FINE_TUNING_PHASES)
    plugin = Checkpoints(on_evaluation=True, keep_last=None)
    summary = tiny_trainer(tmp_path, plugin, task=task, duration=None, quiet=False).fit()
    train_rows, val_rows = read_history(tmp_path, "train"), read_history(tmp_path, "val")
    assert [(row["step"], row["phase"]) for row in val_rows] == [(7, "head"), (9, "head"), (14, "all"), (16, "all")]
    assert [(row["step"], row["learning_rate"]) for row in train_rows][1:3] == [(9, 0.02), (10, 0.1)]
    for phase, best in summary["phases"].items():
        assert best["value"] == min(row["loss"] for row in val_rows if row["phase"] == phase)
    for layer_name in ("hidden", "norm"):
        assert_weights_close(core.load(tmp_path, 9).get_layer(layer_name), tiny_model().get_layer(layer_name), 0)
    assert "all: 83 trainable weights" in capsys.readouterr().out


def test_run_resumes_within_and_between_phases(tmp_path):
    def build_trainer(name, *plugins):
        task = core.Supervised(tiny_model(), phases=FINE_TUNING_PHASES)
        return tiny_trainer(tmp_path / name, *plugins, task=task, duration=None, microbatches=2, schedule=core.Cosine())

    build_trainer("uninterrupted").fit()
    for step, action in [(4, interrupt), (9, interrupt), (11, crash), (12, interrupt)]:
        with pytest.raises((KeyboardInterrupt, Crash)):
            build_trainer("resumed", At(step, action)).fit()
    build_trainer("resumed").fit()
    assert read_last_state(tmp_path / "resumed") == read_last_state(tmp_path / "uninterrupted")
    assert read_history(tmp_path / "resumed") == read_history(tmp_path / "uninterrupted")


def test_epoch_iterates_over_passes_of_phase_and_traces_each_once(tmp_path):
    trace_calls, progress = [], []

    class SignedLossTask(core.Task):
        def losses(self, batch, outputs, training):
            trace_calls.append((self.phase.name, self.split, batch.get_size()))
            return core.Loss(tf.nn.softplus(outputs if self.split == "negative" else -outputs))

    class ProgressRecorder:
        every = 1

        @core.hookimpl
        def on_step(self, run):
            progress.append((run.examples, round(run.epoch, 2)))

    def build_trainer(*plugins):
        phases = [core.Phase("both", "2ep"), core.Phase("one", "1ep", passes=["negative"])]
        data = core.Data({"positive": (np.ones((8, 4)),), "negative": (-np.ones((12, 4)),)})
        task = SignedLossTask(keras.Sequential([keras.Input((4,)), build_dense(1)]), phases=phases)
        return tiny_trainer(tmp_path, ProgressRecorder(), *plugins, task=task, data=data, duration=None, batch_size=4)

    with pytest.raises(KeyboardInterrupt):
        build_trainer(At(3, interrupt)).fit()
    trace_calls.clear()
    build_trainer().fit()
    expected_epochs = [0.2, 0.4, 0.6, 0.8, 1, 1.2, 1.4, 1.6, 1.8, 2, 2.33, 2.67, 3]
    assert progress == [(4 * step, epoch) for step, epoch in enumerate(expected_epochs, 1)]
    assert [(phase, split) for phase, split, batch_size in trace_calls if batch_size == 4] == [
        ("both", "negative"),
        ("both", "positive"),
        ("one", "negative"),
    ]


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ([{"name": "a", "duration": 1}, {"name": "b", "duration": 1, "train": ["hea"]}], 'Did you mean "head"'),
        ([{"name": "a", "duration": 1, "passes": ["trian"]}], 'Did you mean "train"'),
        ([{"name": "a", "duration": 1, "layers": []}], "layers is not a setting"),
        ([{"name": "a", "duration": 1, "train": ["dropout"]}], '"a" has nothing to train'),
        ([{"name": "a", "duration": 1}] * 2, "Two phases"),
    ],
)
def test_invalid_phase_is_rejected(tmp_path, phases, message):
    with pytest.raises(core.UsageError, match=message):
        tiny_trainer(tmp_path, task=core.Supervised(tiny_model(), phases=phases)).fit()


@pytest.mark.parametrize("microbatches", [1, 3])
def test_each_update_minimizes_only_its_own_losses(tmp_path, microbatches):
    class AdversarialTask(core.Task):
        """The first layer maximizes the output, and the second minimizes it."""

        def losses(self, batch, outputs, training):
            return {"up": core.Loss(-outputs), "down": core.Loss(outputs, scale=2.0)}

        def updates(self):
            first_layer, second_layer = self.model.layers
            return [
                core.Update(self.optimizer, first_layer.trainable_variables, ["up"]),
                core.Update(self.second_optimizer, second_layer.trainable_variables, ["down"]),
            ]

    layers = [keras.layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(w)) for w in (2, 3)]
    task = AdversarialTask(keras.Sequential([keras.Input((1,)), *layers]), keras.optimizers.SGD(0.1))
    task.second_optimizer = keras.optimizers.SGD(0.01)
    tiny_trainer(tmp_path, task=task, data=core.Data(np.ones((8, 1))), duration=1, microbatches=microbatches).fit()
    assert [weight.item() for weight in task.model.get_weights()] == pytest.approx([2 + 0.1 * 3, 3 - 0.01 * 2 * 2])

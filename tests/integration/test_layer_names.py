"""A layer's name selects that layer in `freeze`, phases and `init_from`, and a phase trains what it lists."""

import keras
import pytest
from legacy_checkpoints import downgrade_checkpoints

import core
from core.common.settings import Settings
from core.execution.builder import build_task
from core.execution.freezing import LayerFreezer
from core.storage.layer_paths import find_layer
from core.storage.weights import initialize_weights
from core.testing import tiny_data, tiny_trainer
from support import assert_weights_close, build_dense


def build_named_model(*names, seed=0):
    layers = [build_dense(4, seed + index, name=name) for index, name in enumerate(names)]
    return keras.Sequential([keras.Input((4,)), *layers])


def build_frozen_base_model():
    layers = [build_dense(4, 1, name="inner", trainable=False), keras.layers.BatchNormalization(name="norm")]
    base = keras.Sequential([keras.Input((4,)), *layers], name="base")
    base.trainable = False
    return keras.Sequential([keras.Input((4,)), base, build_dense(3, 2, name="head")])


def list_trainable_names(model):
    return [name for name, weight in core.named_weights(model).items() if weight.trainable]


def test_own_name_takes_precedence_over_renumbered_path():
    block = keras.Sequential(build_named_model("dense_1", "dense_2").layers, name="sequential_9")
    model = keras.Sequential([keras.Input((4,)), block, *build_named_model("dense_7", "dense_8").layers])
    for name in ("dense_1", "sequential/dense_1", "sequential_9/dense_1", "sequential/dense"):
        assert find_layer(model, name, "trainer.freeze")[1] is block.get_layer("dense_1")
    assert find_layer(model, "dense", "trainer.freeze")[1] is model.get_layer("dense_7")


@pytest.fixture(scope="module", params=["current", "legacy"])
def source(request, tmp_path_factory):
    """The directory and model of a run with the layers `dense_1`, `dense_2` and `dense_3`."""
    run_dir, model = tmp_path_factory.mktemp("source"), build_named_model("dense_1", "dense_2", "dense_3")
    tiny_trainer(run_dir, task=core.Supervised(model), duration=0, plan="eager").fit()
    if request.param == "legacy":
        downgrade_checkpoints(run_dir)
    return run_dir, model


def test_init_from_matches_layers_by_name(source):
    run_dir, expected = source
    for init_from in (run_dir, {"dense_2": run_dir}):
        initialize_weights(model := build_named_model("dense_2", "dense_1", seed=10), init_from)
        assert_weights_close(model.get_layer("dense_2"), expected.get_layer("dense_2"), 0)


def test_part_selects_source_layer_by_name(source, tmp_path):
    run_dir, expected = source
    expected.save(tmp_path / "model.keras")
    for path in (run_dir, tmp_path / "model.keras"):
        initialize_weights(model := build_named_model("top", seed=10), {"top": {"path": path, "part": "dense_1"}})
        assert_weights_close(model, expected.get_layer("dense_1"), 0)


def test_phase_that_lists_frozen_base_matches_keras_fit(tmp_path):
    expected, actual, train = build_frozen_base_model(), build_frozen_base_model(), tiny_data().train
    expected.get_layer("base").trainable, expected.get_layer("head").trainable = True, False
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    expected.compile(keras.optimizers.SGD(0.1), loss, run_eagerly=True)
    expected.fit(train.inputs, train.targets, batch_size=25, shuffle=False, verbose=0)
    task = core.Supervised(actual, keras.optimizers.SGD(0.1), phases=[core.Phase("base", "1ep", train=["base"])])
    tiny_trainer(tmp_path, task=task, duration=None, batch_size=25, shuffle=False).fit()
    assert_weights_close(actual, expected)
    assert list_trainable_names(actual) == ["head/kernel", "head/bias"]


def test_statistics_of_unfrozen_batch_norm_are_synchronized_between_workers():
    task = core.Supervised(model := build_frozen_base_model(), phases=[core.Phase("base", 1, train=["base"])])
    with build_task(task, tiny_data(), Settings()) as built_task:
        assert id(model.get_layer("base").get_layer("norm").moving_mean.value) in built_task.analysis.mutated_ids


def test_phase_trains_layer_inside_frozen_base():
    LayerFreezer(model := build_frozen_base_model(), []).apply_phase(core.Phase("a", 1, train=["inner"]))
    assert len(model.get_layer("base").trainable_weights) == 2
    assert list_trainable_names(model) == ["base/inner/kernel", "base/inner/bias"]


def test_partly_frozen_layer_keeps_its_flags():
    model = build_frozen_base_model()
    model.get_layer("base").trainable = True
    model.get_layer("base").get_layer("norm").trainable = False
    LayerFreezer(model, []).apply_phase(core.Phase("a", 1, train=["base"]))
    assert list_trainable_names(model) == ["base/inner/kernel", "base/inner/bias"]


def test_phase_trains_layer_shared_with_unlisted_parent():
    shared, inputs = build_dense(4, name="shared"), keras.Input((4,))
    left, right = (keras.Sequential([shared], name=name) for name in ("left", "right"))
    model = keras.Model(inputs, right(left(inputs)))
    LayerFreezer(model, []).apply_phase(core.Phase("a", 1, train=["left"]))
    assert len(model.trainable_weights) == 2


def test_layer_listed_in_train_and_freeze_is_rejected():
    with pytest.raises(core.UsageError, match='nothing to train in "inner"'):
        LayerFreezer(build_frozen_base_model(), ["base"]).apply_phase(core.Phase("a", 1, train=["inner", "head"]))


@pytest.mark.parametrize("trainable", [False, True])
def test_listed_layer_overrides_inner_flags_that_differ_from_its_own(trainable):
    base = (model := build_frozen_base_model()).get_layer("base")
    base.trainable = trainable
    for layer in base.layers:
        layer.trainable = not trainable
    LayerFreezer(model, []).apply_phase(core.Phase("a", 1, **{"train" if trainable else "freeze": ["base"]}))
    assert [layer.trainable for layer in base.layers] == [trainable] * 2
    assert sum(weight.trainable for weight in base.weights) == 4 * trainable

"""The private Keras behaviour that `core.compat.keras_internals` relies on."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from core.compat import keras_internals as internals


class MeasuredLayer(keras.Layer):
    def __init__(self):
        super().__init__()
        self.activity = keras.metrics.Mean(name="activity")
        self.inner = keras.Sequential([keras.layers.Dense(1)])

    def call(self, x):
        return self.inner(x)


def test_child_layers_are_direct_children_only():
    layer = MeasuredLayer()
    assert internals.list_child_layers(layer) == [layer.inner]


@pytest.mark.parametrize("layer", [keras.layers.ReLU(), keras.layers.MaxPool2D(), keras.Sequential()])
def test_generated_names_are_known(layer):
    assert layer.name.rstrip("0123456789").rstrip("_") in internals.list_default_layer_names()


def test_layer_metrics_exclude_those_of_compile():
    model = keras.Sequential([keras.Input((2,)), layer := MeasuredLayer()])
    model.compile(loss="mse", metrics=["mae"])
    assert internals.list_layer_metrics(layer) == [layer.activity]
    assert internals.list_layer_metrics(model) == []


def test_call_override_is_used_and_removed():
    layer = keras.layers.Identity()
    with internals.override_call(layer, lambda inputs: inputs + 1):
        assert layer(tf.zeros([1])) == 1
    assert layer(tf.zeros([1])) == 0


def test_compile_arguments_are_the_original_objects():
    model, loss, metric = keras.Sequential(), keras.losses.Huber(), keras.metrics.AUC()
    assert internals.get_compile_arguments(model) == {}
    model.compile(loss=loss, weighted_metrics=[metric], loss_weights=2.0)
    arguments = internals.get_compile_arguments(model)
    assert (arguments["loss"], arguments["weighted_metrics"], arguments["loss_weights"]) == (loss, [metric], 2.0)


def test_built_in_loss_exposes_its_function():
    assert internals.get_loss_function(keras.losses.BinaryCrossentropy()) is keras.losses.binary_crossentropy


def test_metric_directions():
    metrics = [keras.metrics.AUC(), keras.metrics.MeanSquaredError(), keras.metrics.Sum()]
    assert list(map(internals.get_metric_mode, metrics)) == ["max", "min", None]
    internals.mark_higher_is_better(metrics[2])
    assert internals.get_metric_mode(metrics[2]) == "max"


def test_mask_is_attached_to_output():
    output = keras.layers.Embedding(3, 2, mask_zero=True)(np.array([[2, 0]]))
    assert internals.get_mask(output).numpy().tolist() == [[True, False]]


def test_cross_entropy_uses_attached_logits():
    logits = tf.constant([[0.0, 200.0]])
    probabilities = keras.activations.softmax(logits)
    assert internals.get_logits(probabilities) is logits
    internals.set_logits(copy := tf.identity(probabilities), logits)
    assert keras.losses.sparse_categorical_crossentropy(np.array([0]), copy) == 200  # probabilities would be clipped


@pytest.mark.parametrize("rate", [0.5, keras.optimizers.schedules.ExponentialDecay(0.5, 10, 1.0)])
def test_learning_rate_override_applies_to_one_update(rate):
    optimizer, variable = keras.optimizers.SGD(rate), keras.Variable(0.0)
    assert internals.get_learning_rate_schedule(optimizer) is (None if rate == 0.5 else rate)
    with internals.override_learning_rate(optimizer, tf.constant(4.0)):
        optimizer.apply([tf.constant(-1.0)], [variable])
    optimizer.apply([tf.constant(-1.0)], [variable])
    assert variable.numpy() == 4.5
    assert internals.list_optimized_variables(optimizer) == [variable]


def test_weight_decay_exclusions_are_copied():
    source, target = (keras.optimizers.SGD(1.0, weight_decay=0.5) for _ in range(2))
    variables = [keras.Variable(1.0, name=name) for name in ("kernel", "bias", "gamma")]
    source.exclude_from_weight_decay(var_list=variables[2:], var_names=["bias"])
    internals.copy_weight_decay_exclusions(source, target)
    target.apply([tf.constant(0.0)] * 3, variables)
    assert [variable.numpy() for variable in variables] == [0.5, 1, 1]
    assert internals.get_weight_decay_pattern(target) == "bias"


def test_backing_variable_is_replaced():
    variable = keras.Variable(1.0)
    internals.replace_backing_variable(variable, tf.Variable(2.0))
    assert variable.numpy() == 2


def test_seed_states_are_recognized_and_determine_unseeded_draws():
    state = internals.get_global_seed_state()
    assert internals.is_seed_state(state.value)
    assert not internals.is_seed_state(keras.Variable(1.0).value)
    initial, expected = state.numpy(), keras.random.normal([3])
    state.assign(initial)
    np.testing.assert_array_equal(keras.random.normal([3]), expected)


def test_preprocessing_layers_end_at_layer_with_weights():
    layers = [
        keras.layers.ReLU(),
        keras.layers.Dense(1),
        keras.layers.ReLU(),
        keras.layers.ReLU(),
        keras.layers.Dense(1),
    ]
    keras.Sequential([keras.Input((1,)), *layers])
    assert internals.list_preprocessing_layers(layers[4]) == [layers[3], layers[2]]


def test_layer_from_config_is_distinguished_from_layer_with_explicit_dtype():
    pinned = keras.layers.Dense(1, dtype="float32")
    assert internals.is_created_from_config(pinned) is False
    assert internals.is_created_from_config(keras.layers.Dense.from_config(pinned.get_config())) is True
    assert internals.is_created_from_config(keras.layers.TimeDistributed(pinned)) is None
    assert keras.layers.Dense(1).dtype_policy is keras.config.dtype_policy() is not pinned.dtype_policy


def test_replaced_vocabulary_and_idf_weights_enter_config():
    lookup = keras.layers.StringLookup(vocabulary=["a", "b"], idf_weights=[1.0, 2.0], output_mode="tf_idf")
    internals.replace_vocabulary(lookup, ["b", "a"], [3.0, 4.0, 5.0])
    for each in (lookup, keras.layers.StringLookup.from_config(lookup.get_config())):
        assert (each.get_vocabulary(), internals.get_idf_weights(each)) == (["[UNK]", "b", "a"], [3.0, 4.0, 5.0])


def test_redirected_apply_reaches_apply_gradients():
    class NegatingSgd(keras.optimizers.SGD):
        def apply_gradients(self, grads_and_vars):
            return super().apply_gradients([(-gradient, variable) for gradient, variable in grads_and_vars])

    variable, optimizer = keras.Variable(0.0), keras.optimizers.LossScaleOptimizer(NegatingSgd(1.0), 2.0)
    with internals.redirect_apply(optimizer.inner_optimizer):
        optimizer.apply([tf.constant(2.0)], [variable])
    assert variable.numpy() == 1.0


def test_layer_observer_receives_uncast_inputs_and_is_removed():
    layer, inputs, calls = keras.layers.ReLU(dtype="float16"), tf.ones([1, 2]), []
    original_call = keras.Layer.__call__
    with internals.observe_layer_calls(lambda *arguments: calls.append(arguments)):
        with internals.observe_layer_calls(lambda *arguments: None):
            layer(inputs)
        outputs = layer(inputs)
    assert [list(map(id, call)) for call in calls] == [list(map(id, (layer, inputs, None, outputs)))]
    assert keras.Layer.__call__ is original_call


def test_recurrent_layer_drops_mask():
    embeddings = keras.layers.Embedding(3, 2, mask_zero=True)(np.array([[2, 0]]))
    with pytest.warns(UserWarning, match="does not support masking"):
        assert internals.get_mask(keras.layers.SimpleRNN(1, return_sequences=True)(embeddings)) is None


def test_metric_function_is_exposed_and_overridden():
    metric = keras.metrics.MeanMetricWrapper(lambda target, output, scale: scale * output, scale=3)
    assert internals.get_metric_function(metric)(0, 2) == 6
    assert internals.get_metric_function(keras.metrics.AUC()) is None
    with internals.override_metric_values(metric, tf.constant([1.0, 2.0])):
        metric.update_state(tf.zeros(2), tf.zeros(2))
    assert metric.result() == 1.5

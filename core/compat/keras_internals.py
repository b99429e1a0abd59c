"""Private Keras APIs."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import keras
import tensorflow as tf
from keras.src.random.seed_generator import global_seed_generator
from keras.src.utils.naming import to_snake_case

from core.common.settings import Mode

_MODES: dict[str | None, Mode] = {"up": "max", "down": "min"}

type LayerObserver = Callable[[keras.Layer, Any, Any, Any], None]

_layer_observer: ContextVar[LayerObserver | None] = ContextVar("layer_observer", default=None)
_layer_call_lock = threading.Lock()
_unobserved_calls: list[Callable[..., Any]] = []
"""The original `Layer.__call__`, once for each open `observe_layer_calls` of any thread."""


def list_child_layers(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


@functools.cache
def list_default_layer_names() -> frozenset[str]:
    """Return the names that Keras generates for its own layers, without their numeric suffixes."""
    return frozenset(map(to_snake_case, [*dir(keras.layers), "Sequential", "Functional"]))


def list_layer_metrics(layer: keras.Layer) -> list[keras.Metric]:
    """Return the metrics that `layer` itself updates, without those that `compile` adds for `fit`."""
    return [metric for metric in layer._metrics if metric.name not in ("loss", "compile_metrics")]


def list_preprocessing_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Return the layers without weights whose outputs reach `layer` in a functional graph through no weights."""
    found: dict[int, keras.Operation] = {}
    pending = [layer]
    while pending:
        for node in pending.pop()._inbound_nodes:
            parents = [parent.operation for parent in node.parent_nodes if not getattr(parent.operation, "weights", ())]
            pending += [parent for parent in parents if id(parent) not in found]
            found |= {id(parent): parent for parent in parents}
    return [operation for operation in found.values() if isinstance(operation, keras.Layer)]


def is_created_from_config(layer: keras.Layer) -> bool | None:
    """Return whether the constructor got `trainable` and `dtype`, as from a config. None if Keras has no record."""
    arguments = getattr(layer, "_auto_config", None)
    return None if arguments is None else {"trainable", "dtype"} <= arguments.config.keys()


def get_idf_weights(lookup: keras.Layer) -> list[float] | None:
    return lookup.idf_weights_const.numpy().tolist() if lookup.output_mode == "tf_idf" else None


def replace_vocabulary(lookup: keras.Layer, tokens: list[Any], idf_weights: list[float] | None) -> None:
    """Also replace a constructor's vocabulary, which Keras would save instead. `tokens` has no special tokens."""
    if idf_weights is not None:
        tokens = [*[lookup.oov_token] * lookup.num_oov_indices, *tokens]
        idf_weights = idf_weights[: len(tokens)]
    lookup.set_vocabulary(tokens, idf_weights=idf_weights)
    if lookup.input_vocabulary is not None:
        vars(lookup).update(input_vocabulary=tokens, input_idf_weights=idf_weights)


def override_call(layer: keras.Layer, call: Callable[..., Any]) -> AbstractContextManager[None]:
    return _override_attribute(layer, "call", call)


@contextmanager
def observe_layer_calls(observer: LayerObserver) -> Iterator[None]:
    """After each layer call in this thread, call `observer(layer, first_argument, mask_argument, outputs)`.

    An override of `call` would not do, because it receives copies of the inputs if Keras casts them.
    """

    def call_layer(layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
        outputs = original(layer, *args, **kwargs)
        if active_observer := _layer_observer.get():
            active_observer(layer, next(iter([*args, *kwargs.values()]), None), kwargs.get("mask"), outputs)
        return outputs

    with _layer_call_lock:
        original = _unobserved_calls[0] if _unobserved_calls else keras.Layer.__call__
        _unobserved_calls.append(original)
        keras.Layer.__call__ = call_layer
    try:
        with _layer_observer.set(observer):
            yield
    finally:
        with _layer_call_lock:
            _unobserved_calls.pop()
            if not _unobserved_calls:
                keras.Layer.__call__ = original


def get_compile_arguments(model: keras.Model) -> dict[str, Any]:
    """Return the objects that were passed to `compile`. The public `get_compile_config` serializes them."""
    return model._compile_config.config if model.compiled else {}


def get_loss_function(loss: Any) -> Any:
    """Return the function that a built-in loss object wraps, or else `loss` itself."""
    return getattr(loss, "fn", loss)


def get_metric_function(metric: keras.Metric) -> Callable[..., Any] | None:
    """Return the function that a `MeanMetricWrapper` averages, or None for a metric with its own `update_state`."""
    is_wrapper = type(metric).update_state is keras.metrics.MeanMetricWrapper.update_state
    return functools.partial(metric._fn, **metric._fn_kwargs) if is_wrapper else None


def override_metric_values(metric: keras.metrics.MeanMetricWrapper, values: tf.Tensor) -> AbstractContextManager[None]:
    """Make `update_state` use `values` instead of calling the metric's function."""
    return _override_attribute(metric, "_fn", lambda *args, **kwargs: values)


def get_metric_mode(metric: keras.Metric) -> Mode | None:
    return _MODES.get(getattr(metric, "_direction", None))


def mark_higher_is_better(metric: keras.Metric) -> None:
    metric._direction = "up"


def get_mask(output: tf.Tensor) -> tf.Tensor | None:
    return getattr(output, "_keras_mask", None)


def get_logits(output: tf.Tensor) -> tf.Tensor | None:
    """Return the input of the softmax or sigmoid that produced `output`, which Keras' cross-entropies use."""
    return getattr(output, "_keras_logits", None)


def set_logits(output: tf.Tensor, logits: tf.Tensor) -> None:
    output._keras_logits = logits


def get_learning_rate_schedule(optimizer: keras.Optimizer) -> Any:
    """Return the optimizer's schedule or callable, or None if its learning rate is a number."""
    rate = vars(optimizer).get("_learning_rate")
    return rate if callable(rate) else None


def override_learning_rate(optimizer: keras.Optimizer, rate: tf.Tensor) -> AbstractContextManager[None]:
    """The public setter raises if the optimizer has a schedule, and otherwise overwrites the base rate."""
    return _override_attribute(optimizer, "_learning_rate", rate)


def redirect_apply(optimizer: keras.Optimizer) -> AbstractContextManager[None]:
    """Make a wrapper, which calls the `apply` of its inner `optimizer`, reach `apply_gradients` instead."""
    original_apply = optimizer.apply

    def apply(grads: list[Any], trainable_variables: list[keras.Variable]) -> None:
        with _override_attribute(optimizer, "apply", original_apply):
            optimizer.apply_gradients(list(zip(grads, trainable_variables, strict=True)))

    return _override_attribute(optimizer, "apply", apply)


def get_weight_decay_pattern(optimizer: keras.Optimizer) -> str | None:
    """Return the regex for the variable names that were passed to `exclude_from_weight_decay`."""
    return getattr(getattr(optimizer, "_exclude_from_weight_decay_pattern", None), "pattern", None)


def copy_weight_decay_exclusions(source: keras.Optimizer, target: keras.Optimizer) -> None:
    vars(target).update({key: value for key, value in vars(source).items() if key.startswith("_exclude_from_")})


def list_optimized_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return list(optimizer._trainable_variables)


def replace_backing_variable(variable: keras.Variable, backing: tf.Variable) -> None:
    variable._value = backing


def is_seed_state(variable: tf.Variable) -> bool:
    return "seed_generator_state" in variable.name


def get_global_seed_state() -> keras.Variable:
    """Return the state that `keras.random` uses when it is given no seed."""
    return global_seed_generator().state


@contextmanager
def _override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Write to `__dict__`, because Keras' `__setattr__` would track the value."""
    attributes = vars(owner)
    original = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(original)

"""Builds and copies Keras optimizers, and scales their learning rates."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from core.common.errors import UsageError
from core.compat import keras_internals
from core.storage.layer_paths import named_layers
from core.tasks.names import create_keras_object
from core.tasks.task import Task, Update


def build_updates(task: Task) -> list[Update]:
    """Build the optimizers of the task's current phase, each over its trainable variables."""
    phase, updates = task.phase, []
    for update in task.updates():
        optimizer = update.optimizer
        if phase:
            changes = {} if phase.learning_rate is None else {"learning_rate": float(phase.learning_rate)}
            optimizer = copy_optimizer(create_keras_object("optimizers", phase.optimizer or optimizer), **changes)
        if variables := [variable for variable in update.variables if variable.trainable]:
            updates.append(Update(optimizer, variables, update.losses))
    if not updates:
        subject = f'The phase "{phase.name}"' if phase else "The model"
        raise UsageError(f"{subject} has nothing to train: there are no weights, or all are frozen.")
    if len({id(update.optimizer) for update in updates}) < len(updates):
        raise UsageError("Two updates share an optimizer. Each needs its own.")
    scale_loss = any(layer.compute_dtype == "float16" for layer in named_layers(task.model).values())
    return [replace(update, optimizer=_build_optimizer(update, scale_loss=scale_loss)) for update in updates]


def apply_gradients(update: Update, gradients: Sequence[tf.Tensor | None]) -> None:
    """Call `apply_gradients`, as `Model.fit` does. An override also runs inside a wrapper such as loss scaling."""
    with ExitStack() as stack:
        for inner in list_inner_optimizers([update.optimizer]):
            if inner is not update.optimizer and type(inner).apply_gradients is not keras.Optimizer.apply_gradients:
                stack.enter_context(keras_internals.redirect_apply(inner))
        update.optimizer.apply_gradients(list(zip(gradients, update.variables, strict=True)))


def copy_optimizer(optimizer: keras.Optimizer, **changes: Any) -> keras.Optimizer:
    """Return an unbuilt optimizer with the same settings, apart from `changes`."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        inner = copy_optimizer(optimizer.inner_optimizer, **changes)
        return type(optimizer)(inner, optimizer.initial_scale, optimizer.dynamic_growth_steps)
    # Keras cannot deserialize a user's schedule, so it is assigned afterwards.
    schedule = keras_internals.get_learning_rate_schedule(optimizer)
    placeholder = {} if schedule is None else {"learning_rate": 0.0}
    copy = type(optimizer).from_config(optimizer.get_config() | placeholder | changes)
    if schedule is not None and not changes:
        copy.learning_rate = schedule
    keras_internals.copy_weight_decay_exclusions(optimizer, copy)
    return copy


def list_inner_optimizers(optimizers: Sequence[keras.Optimizer]) -> Iterator[keras.Optimizer]:
    """Yield the optimizers that apply updates, unwrapping those that only delegate."""
    for optimizer in optimizers:
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            yield from list_inner_optimizers([optimizer.inner_optimizer])
        elif isinstance(optimizer, keras.optimizers.MultiOptimizer):
            yield from list_inner_optimizers(optimizer.optimizers)
        else:
            yield optimizer


@contextmanager
def scale_learning_rate(optimizer: keras.Optimizer, factor: tf.Tensor) -> Iterator[tf.Tensor]:
    """Temporarily multiply the learning rate, whether it is a number or a Keras schedule. Yield the scaled rate."""
    rates = {inner: tf.cast(inner.learning_rate, tf.float32) * factor for inner in list_inner_optimizers([optimizer])}
    with ExitStack() as stack:
        for inner, rate in rates.items():
            stack.enter_context(keras_internals.override_learning_rate(inner, rate))
        yield next(iter(rates.values()))


def _build_optimizer(update: Update, *, scale_loss: bool) -> keras.Optimizer:
    # A used optimizer is copied: its schedule has advanced, and its slots may belong to other variables.
    optimizer = copy_optimizer(update.optimizer) if update.optimizer.built else update.optimizer
    if any(inner.gradient_accumulation_steps for inner in list_inner_optimizers([optimizer])):
        raise UsageError("Use trainer.microbatches, not the optimizer's gradient_accumulation_steps.")
    if scale_loss and not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    optimizer.build(list(update.variables))
    return optimizer

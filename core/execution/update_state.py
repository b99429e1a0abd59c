"""Finds and resets the variables of an update that `optimizer.variables` omits."""

from collections.abc import Iterator

import keras
import tensorflow as tf

from core.compat.keras_internals import get_learning_rate_schedule, is_seed_state
from core.compat.tensorflow_internals import list_variable_uses
from core.execution.forward_pass import ForwardPass
from core.execution.optimizers import apply_gradients, copy_optimizer, list_inner_optimizers
from core.tasks.task import Update

type Variable = keras.Variable | tf.Variable

_STATEFUL_TYPES = (
    keras.Optimizer,
    keras.optimizers.schedules.LearningRateSchedule,
    keras.random.SeedGenerator,
    tf.Module,
)


def list_update_variables(update: Update, forward: ForwardPass, *, eager: bool) -> list[Variable]:
    """Return the variables that applying `update` may touch, in an order that is the same in every process.

    Keras' own classes keep all their state in attributes, so only an update that runs other code is traced.
    """
    variables = [variable for _, variable in _walk_attributes(update.optimizer)]
    if eager or not _runs_user_code(update):
        return variables
    specs = [tf.TensorSpec(variable.shape, variable.dtype) for variable in update.variables]
    trace = forward.trace(lambda *gradients: apply_gradients(update, gradients), specs)
    return [*variables, *(variable for variable, _ in list_variable_uses(trace))]


def reset_optimizer(update: Update) -> None:
    """Give the optimizer's variables the values of a new one's, which may be copies of the current weights."""
    (unused := copy_optimizer(update.optimizer)).build(list(update.variables))
    for variable, value in zip(update.optimizer.variables, unused.variables, strict=True):
        variable.assign(value)
    listed_ids, initial_values = set(map(id, update.optimizer.variables)), dict(_walk_attributes(unused))
    for path, variable in _walk_attributes(update.optimizer):
        value = initial_values.get(path, variable)
        if id(variable) not in listed_ids and value is not variable and not is_seed_state(variable):
            variable.assign(value)


def _walk_attributes(
    owner: object, path: str = "", visited_ids: set[int] | None = None
) -> Iterator[tuple[str, Variable]]:
    """Yield the variables that `owner` reaches through attributes and containers, each with its attribute path."""
    visited_ids = set() if visited_ids is None else visited_ids
    if id(owner) in visited_ids:
        return
    visited_ids.add(id(owner))
    if isinstance(owner, keras.Variable | tf.Variable):
        yield path, owner
    elif isinstance(owner, (list, tuple, dict, *_STATEFUL_TYPES)):
        members = vars(owner) if isinstance(owner, _STATEFUL_TYPES) else owner
        for key, member in members.items() if isinstance(members, dict) else enumerate(members):
            yield from _walk_attributes(member, f"{path}/{key}", visited_ids)


def _runs_user_code(update: Update) -> bool:
    optimizers = [update.optimizer, *list_inner_optimizers([update.optimizer])]
    parts = [*optimizers, *map(get_learning_rate_schedule, optimizers)]
    parts += [getattr(variable, "constraint", None) for variable in update.variables]
    return any(part is not None and not type(part).__module__.startswith("keras.") for part in parts)

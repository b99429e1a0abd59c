"""Creates Keras losses, metrics and optimizers from their names."""

import functools
import re
from collections.abc import Mapping
from typing import Any, Literal

import keras

from core.common.errors import UsageError, unknown

type Kind = Literal["losses", "metrics", "optimizers"]
type Spec = Any
"""A name, a dict of `name` and arguments, a Keras object or a function."""

_ABBREVIATIONS = {
    "mse": "MeanSquaredError",
    "mae": "MeanAbsoluteError",
    "mape": "MeanAbsolutePercentageError",
    "msle": "MeanSquaredLogarithmicError",
    "rmse": "RootMeanSquaredError",
    "bce": "BinaryCrossentropy",
    "kld": "KLDivergence",
}
# `Head` creates these itself, because their class depends on the outputs or is not in Keras.
_HEAD_METRICS = {"accuracy": "accuracy", "acc": "accuracy", "per_class": "per_class"}
_SINGULAR = {"losses": "loss", "metrics": "metric", "optimizers": "optimizer"}


def is_named(spec: Spec) -> bool:
    """Return whether `spec` is a name, or a dict of `name` and arguments."""
    return isinstance(spec, str) or (isinstance(spec, Mapping) and "name" in spec and "_target_" not in spec)


def resolve_name(kind: Kind, spec: Spec) -> tuple[str, str, dict[str, Any]]:
    """Return the name as given, the name of its class, and the arguments."""
    arguments = {"name": spec} if isinstance(spec, str) else dict(spec)
    name, class_names = str(arguments.pop("name")), _list_class_names(kind)
    for known_name, class_name in class_names.items():
        if known_name.replace("_", "") == name.replace("_", "").lower():
            return name, class_name, arguments
    raise unknown(f'There is no {_SINGULAR[kind]} "{name}".', name, class_names)


def create_keras_object(kind: Kind, spec: Spec, **defaults: Any) -> Any:
    """Create the Keras object that `spec` names. Any other `spec` is returned as it is."""
    if not is_named(spec):
        return spec
    name, class_name, arguments = resolve_name(kind, spec)
    try:
        return getattr(getattr(keras, kind), class_name)(**defaults | arguments)
    except (TypeError, ValueError) as error:
        raise UsageError(f'Cannot create "{name}" with {arguments}: {error}') from None


def check_names(kind: Kind, specs: Spec) -> None:
    """Check every name in a spec, or in lists and dicts of specs."""
    if is_named(specs):
        resolve_name(kind, specs)
    elif isinstance(specs, list | tuple) or (isinstance(specs, Mapping) and "_target_" not in specs):
        for spec in specs.values() if isinstance(specs, Mapping) else specs:
            check_names(kind, spec)


def check_activation(name: str) -> None:
    choices = [each for each in dir(keras.activations) if not re.fullmatch("_.*|get|(de)?serialize", each)]
    if name not in choices:
        raise unknown(f'There is no activation "{name}".', name, choices)


@functools.cache
def _list_class_names(kind: Kind) -> dict[str, str]:
    exported = [name for name in dir(getattr(keras, kind)) if name[0].isupper() and name.lower() != _SINGULAR[kind]]
    class_names = {re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])", "_", name).lower(): name for name in exported}
    class_names |= {short: name for short, name in _ABBREVIATIONS.items() if name in exported}
    return class_names | (_HEAD_METRICS if kind == "metrics" else {})

"""Resolves `_target_` names, and validates config values against the signature of the callable that takes them."""

import annotationlib
import functools
import inspect
import pkgutil
import traceback
from collections.abc import Callable, Collection, Mapping
from typing import Any

import pydantic

from core.common.errors import UsageError, unknown

_PYDANTIC_CONFIG = pydantic.ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)


def import_object(name: object, key: str) -> Any:
    """Import a function or class by its dotted name.

    Args:
        name: For example `"mine.build"`.
        key: The setting that holds `name`, for the error message.

    Raises:
        UsageError: If there is no such object. An exception inside the imported module propagates.
    """
    if not isinstance(name, str):
        raise UsageError(f"{key} must name a function or a class, such as mine.build.")
    module, _, attribute = name.replace(":", ".").rpartition(".")
    try:
        owner = pkgutil.resolve_name(module)
    except (ModuleNotFoundError, AttributeError, ValueError) as error:
        if any(frame.f_code.co_name == "<module>" for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise
        raise UsageError(f'{key} is "{name}", which cannot be imported: {error}.') from None
    if not hasattr(owner, attribute):
        public_names = [each for each in dir(owner) if not each.startswith("_")]
        raise unknown(f'{key} is "{name}", but {module} has no "{attribute}".', attribute, public_names)
    return getattr(owner, attribute)


def bind_target(node: Mapping[str, Any], key: str, deferred: Collection[str] = ()) -> functools.partial[Any]:
    """Import the `_target_` of the config node at `key`, and bind the node's other keys as its arguments."""
    target = import_object(node.get("_target_"), f"{key}._target_")
    return bind_arguments(target, _instantiate_children(node, key), key, deferred)


def bind_arguments[T](
    target: Callable[..., T], arguments: Mapping[str, Any], key: str, deferred: Collection[str] = ()
) -> functools.partial[T]:
    """Validate `arguments` by name and type, and bind them. Required parameters in `deferred` may be missing."""
    parameters = get_keyword_parameters(target)
    has_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in _get_parameters(target).values())
    validated = dict(arguments)
    for name, value in arguments.items():
        if name in parameters:
            validated[name] = _validate_value(value, parameters[name].annotation, f"{key}.{name}")
        elif not has_kwargs:
            choices = [choice for choice in parameters if choice not in deferred]
            raise unknown(f"{key}.{name} is not a setting.", name, choices, "Settings")
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in arguments and name not in deferred:
            raise UsageError(f"{key}.{name} is required.")
    return functools.partial(target, **validated)


def get_keyword_parameters(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    return {name: parameter for name, parameter in _get_parameters(target).items() if parameter.kind in kinds}


def get_init_arguments(instance: object) -> dict[str, Any]:
    """Return the constructor arguments that `instance` keeps as attributes of the same name."""
    return {name: getattr(instance, name) for name in get_keyword_parameters(type(instance)) if hasattr(instance, name)}


def _get_parameters(target: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(target, eval_str=True).parameters
    except NameError:  # an annotation is imported for type checkers only
        return inspect.signature(target, annotation_format=annotationlib.Format.FORWARDREF).parameters
    except ValueError:  # written in C
        return {}


def _instantiate_children(node: Mapping[str, Any], key: str) -> dict[str, Any]:
    return {name: _instantiate_value(value, f"{key}.{name}") for name, value in node.items() if name != "_target_"}


def _instantiate_value(value: Any, key: str) -> Any:
    """Instantiate a nested `_target_` that names a class. One that names a function is bound, but not called."""
    if isinstance(value, list):
        return [_instantiate_value(item, key) for item in value]
    if not isinstance(value, Mapping):
        return value
    if "_target_" not in value:
        return _instantiate_children(value, key)
    target = import_object(value["_target_"], f"{key}._target_")
    if inspect.isclass(target):
        return bind_target(value, key)()
    arguments = _instantiate_children(value, key)
    return functools.update_wrapper(functools.partial(target, **arguments), target) if arguments else target


def _validate_value(value: Any, annotation: Any, key: str) -> Any:
    if annotation is inspect.Parameter.empty or isinstance(annotation, str):
        return value
    try:
        (converted,) = pydantic.TypeAdapter(tuple[annotation], config=_PYDANTIC_CONFIG).validate_python((value,))
    except pydantic.PydanticUserError:  # the annotation names a type that is not defined at run time
        return value
    except pydantic.ValidationError as error:
        reason = error.errors()[0]["msg"].replace("Input", "it", 1)
        raise UsageError(f"{key} is {value!r}, but {reason}.") from None
    if isinstance(value, bool) and not isinstance(converted, bool):
        raise UsageError(f"{key} is {str(value).lower()}, but it does not take a boolean.")
    return converted

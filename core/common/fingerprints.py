"""Fingerprints of plain values and of Python code."""

import functools
import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

import xxhash


def hash_repr(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())


def fingerprint_function(function: Callable[..., Any]) -> str:
    """Return a hash of a callable's bytecode, bound arguments, and scalar defaults and closure variables.

    Comments, formatting and the position in the file do not affect it. The Python minor version does.
    """
    if isinstance(function, functools.partial):
        return hash_repr([fingerprint_function(function.func), function.args, function.keywords])
    function = inspect.unwrap(function)
    routine = getattr(function, "__func__", function) if inspect.isroutine(function) else type(function).__call__
    if not inspect.isfunction(routine):
        return hash_repr(getattr(function, "__name__", type(function).__name__))
    values = [cell.cell_contents for cell in routine.__closure__ or ()]
    values += [*(routine.__defaults__ or ()), *(routine.__kwdefaults__ or {}).values()]
    return hash_repr([_describe_constant(routine.__code__), [x for x in values if isinstance(x, int | float | str)]])


def _describe_constant(constant: object) -> object:
    if isinstance(constant, CodeType):
        return [constant.co_code, constant.co_names, list(map(_describe_constant, constant.co_consts))]
    return sorted(constant, key=repr) if isinstance(constant, frozenset) else constant

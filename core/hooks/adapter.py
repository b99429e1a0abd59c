"""Connects one method of one plugin to pluggy."""

import functools
import inspect
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from typing import Any

import pluggy

from core.common.errors import RunError, UsageError
from core.hooks.registration import PluginRegistration
from core.hooks.specs import hookimpl

_NO_YIELD = object()


class PerPlugin(dict[str, object]):
    """A hook argument by plugin name. Each plugin receives its own entry, or None."""


class HookAdapter:
    """The object that pluggy calls in place of a plugin's method.

    pluggy passes all plugins the same arguments and returns anonymous results. The adapter resolves `PerPlugin`
    arguments, records the result, and runs the method inside `scope(self)`, so that its requests and errors can be
    attributed to the plugin.
    """

    def __init__(
        self,
        plugin: PluginRegistration,
        method_name: str,
        options: pluggy.HookimplOpts,
        scope: Callable[[HookAdapter], AbstractContextManager[None]],
    ) -> None:
        self.plugin, self.hook, self.trylast = plugin, options["specname"] or method_name, options["trylast"]
        self.result: Any = None
        self.has_run = False
        method = getattr(plugin.plugin, method_name)  # not an attribute, or pluggy would register it as well
        self.is_wrapper = inspect.isgeneratorfunction(method)
        if self.is_wrapper != (options["wrapper"] or options["hookwrapper"]):
            raise UsageError(
                f'The plugin "{plugin.name}" must make {method_name} a generator if, and only if, it has wrapper=True.'
            )

        def invoke(*arguments: object, **keywords: object) -> Any:
            return method(*map(self._resolve, arguments), **{name: self._resolve(x) for name, x in keywords.items()})

        def call_method(*arguments: object, **keywords: object) -> object:
            with scope(self):
                self.result, self.has_run = invoke(*arguments, **keywords), True
            return (self.result or None) if self.hook == "on_failure" else self.result  # False must not end the call

        def call_wrapper(*arguments: object, **keywords: object) -> Generator[None, object, object]:
            result, generator, has_yielded = None, invoke(*arguments, **keywords), False
            with scope(self):
                if not (has_yielded := next(generator, _NO_YIELD) is not _NO_YIELD):
                    raise RunError(f'The wrapper {method_name} of the plugin "{plugin.name}" did not yield.')
                result, self.has_run = (yield from _resume_generator(generator)), True
            # If `scope` has suppressed an error from before the yield, the other plugins are still called.
            return result if has_yielded else (yield)

        function = functools.wraps(method)(call_wrapper if self.is_wrapper else call_method)
        setattr(self, method_name, hookimpl(function, **options))

    def _resolve(self, argument: object) -> object:
        return argument.get(self.plugin.name) if isinstance(argument, PerPlugin) else argument


def _resume_generator(generator: Generator[None, object, object]) -> Generator[None, object, object]:
    """Yield once, and pass the value or the error that comes back to `generator`, which has already yielded."""
    try:
        resume = functools.partial(generator.send, (yield))
    except BaseException as error:
        resume = functools.partial(generator.throw, error)
    try:
        resume()
    except StopIteration as stop:
        return stop.value
    raise RunError("A wrapper must yield only once.")

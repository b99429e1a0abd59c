"""Calls a run's plugins through one pluggy manager."""

import itertools
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import pluggy

from core.common.errors import CompiledCallError, RunError, UsageError, unknown
from core.common.periods import NEVER, PeriodicTrigger, Position, PositionWithRates
from core.common.settings import Plan
from core.hooks import specs
from core.hooks.adapter import HookAdapter, PerPlugin
from core.hooks.registration import PluginRegistration

if TYPE_CHECKING:
    import keras

    from core.training.run import Run

HOOK_NAMES = [name for name, value in vars(specs).items() if hasattr(value, f"{specs.PROJECT_NAME}_spec")]
type Plugins = Collection[PluginRegistration]

_ERROR_NOTE = "Raised by the plugin"


class PluginManager:
    """Owns the plugins' triggers and saved states.

    Plugins are called in the listed order, unless pluggy's `tryfirst`, `trylast` or `wrapper` options change it.

    Raises:
        UsageError: If a plugin has no hooks, or an implementation does not match a specification.
    """

    def __init__(self, plugins: Sequence[PluginRegistration]) -> None:
        self.plugins = plugins
        self.current_plugin: PluginRegistration | None = None
        self._saved_states: dict[str, object] = {}
        self._triggers: dict[PluginRegistration, PeriodicTrigger] = {}
        self._pluggy = pluggy.PluginManager(specs.PROJECT_NAME)
        self.hooks = self._pluggy.hook
        try:
            for namespace in dict.fromkeys([specs, *(plugin.hookspecs for plugin in plugins if plugin.hookspecs)]):
                self._pluggy.add_hookspecs(namespace)
            self._adapters = [adapter for plugin in plugins for adapter in self._create_adapters(plugin)]
            # pluggy calls the last registered implementation first, except among those with `trylast`.
            for index, adapter in sorted(enumerate(self._adapters), key=lambda x: x[0] if x[1].trylast else -x[0]):
                self._pluggy.register(adapter, f"{adapter.plugin.name} ({index})")
        except (pluggy.PluginValidationError, ValueError) as error:
            raise UsageError(str(error)) from None

    def list_implementers(self, hook: str) -> list[PluginRegistration]:
        return [adapter.plugin for adapter in self._adapters if adapter.hook == hook]

    def get_active_plugins(self, position: Position) -> list[PluginRegistration]:
        """Return the plugins whose `start_at` has been reached."""
        return [plugin for plugin in self.plugins if plugin.start_at.is_reached(position)]

    def call(self, hook: str, recipients: Plugins, **arguments: Any) -> dict[PluginRegistration, Any]:
        """Call `hook` on `recipients`. Return each plugin's result, except for wrappers."""
        adapters = [adapter for adapter in self._adapters if adapter.hook == hook]
        self._pluggy.subset_hook_caller(hook, [x for x in adapters if x.plugin not in recipients])(**arguments)
        return {x.plugin: x.result for x in adapters if x.plugin in recipients and not x.is_wrapper}

    def start_plugins(self, run: Run, saved_states: Mapping[str, object], *, is_resumed: bool) -> None:
        """The states of plugins that this launch lacks are kept, and saved again."""
        self._saved_states = dict(saved_states)
        for plugin in self.list_implementers("on_step"):
            if plugin.has_trigger:
                self._triggers[plugin] = PeriodicTrigger(plugin.periods, plugin.steps, run, is_resumed=is_resumed)
        self.call("on_start", self.plugins, run=run, state=PerPlugin(saved_states))

    def finish_plugins(self, run: Run, on_error: Callable[[PluginRegistration, Exception], None]) -> None:
        """Call `on_finish` on the started plugins, and pass their errors to `on_error`.

        A plugin without `on_start` counts as started if all the plugins before it are.
        """
        has_started = {x.plugin: x.has_run for x in self._adapters if x.hook == "on_start"}
        leading = list(itertools.takewhile(lambda plugin: has_started.get(plugin, True), self.plugins))
        self._on_finish_error = on_error
        self.call("on_finish", [x for x in self.plugins if has_started.get(x, x in leading)], run=run)

    def call_on_step(self, run: Run, *, is_logging: bool) -> None:
        """Call `on_step` on each plugin whose trigger is due, and if the run logs, on those without a trigger."""
        due = [plugin for plugin, trigger in self._triggers.items() if trigger.is_due(run)]
        active = self.get_active_plugins(run)
        self.call("on_step", [x for x in active if x in due or (is_logging and not x.has_trigger)], run=run)
        for plugin in due:
            self._triggers[plugin].mark_fired(run)

    def get_steps_until_trigger(self, position: PositionWithRates) -> int:
        return min((trigger.get_steps_until_due(position) for trigger in self._triggers.values()), default=NEVER)

    def collect_states(self, run: Run) -> dict[str, object]:
        for plugin, state in self.call("save_state", self.plugins, run=run).items():
            try:
                self._saved_states[plugin.name] = json.loads(json.dumps(state, default=lambda x: x.tolist()))
            except (TypeError, AttributeError) as error:
                raise RunError(f'The state of the plugin "{plugin.name}" cannot be stored as JSON: {error}') from None
        return self._saved_states

    def retry_on_failure[T](self, run: Run, function: Callable[[], T]) -> T:
        """Call `function`, and repeat the call as long as a plugin handles the failure of a compiled call."""
        while True:
            try:
                return function()
            except CompiledCallError as error:
                (failure,) = error.args
                if not self.hooks.on_failure(run=run, failure=failure):
                    raise failure.error from None

    @contextmanager
    def enter_trace_contexts(self, model: keras.Model, plan: Plan) -> Iterator[None]:
        with ExitStack() as stack:
            for context in self.hooks.get_trace_context(model=model, plan=plan):
                stack.enter_context(context)
            yield

    def _create_adapters(self, plugin: PluginRegistration) -> list[HookAdapter]:
        options = {name: self._pluggy.parse_hookimpl_opts(plugin.plugin, name) for name in dir(plugin.plugin)}
        hooks = [name for name, caller in vars(self.hooks).items() if caller.has_spec()]
        for name, marker in options.items():
            if marker and (hook := marker["specname"] or name) not in hooks and not marker["optionalhook"]:
                raise unknown(f'The plugin "{plugin.name}" implements {hook}, which is not a hook.', hook, hooks)
            if not marker and name in hooks and callable(getattr(plugin.plugin, name)):
                raise UsageError(f'The plugin "{plugin.name}" has a method {name} without @core.hookimpl.')
        if not any(options.values()) and not plugin.hookspecs:
            raise UsageError(f'The plugin "{plugin.name}" has no method that is marked with @core.hookimpl.')
        return [HookAdapter(plugin, name, marker, self._attribute_to) for name, marker in options.items() if marker]

    @contextmanager
    def _attribute_to(self, adapter: HookAdapter) -> Iterator[None]:
        previous, self.current_plugin = self.current_plugin, adapter.plugin
        try:
            yield
        except Exception as error:
            if not any(note.startswith(_ERROR_NOTE) for note in getattr(error, "__notes__", ())):
                error.add_note(f'{_ERROR_NOTE} "{adapter.plugin.name}" in {adapter.hook}.')
            if adapter.hook != "on_finish":
                raise
            self._on_finish_error(adapter.plugin, error)
        finally:
            self.current_plugin = previous

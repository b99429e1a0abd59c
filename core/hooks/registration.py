"""A plugin as one run sees it: its name, its attributes and its hook implementations."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from core.common.arguments import get_init_arguments
from core.common.errors import UsageError
from core.common.periods import parse_period, parse_periods
from core.hooks.specs import Plugin


class PluginRegistration:
    def __init__(self, name: str, plugin: object) -> None:
        if isinstance(plugin, type | str):
            raise UsageError(f"plugins takes instances of plugins, not {plugin!r}.")
        self.name, self.plugin = name, plugin
        self.periods = parse_periods(self._get_attribute("every"), f"plugins.{name}.every")
        self.steps: Iterable[int] = self._get_attribute("at") or ()
        self.start_at = parse_period(self._get_attribute("start_at") or 0, f"plugins.{name}.start_at", zero=True)
        self.steers, self.adds_metrics = bool(self._get_attribute("steers")), bool(self._get_attribute("adds_metrics"))
        self.hookspecs = self._get_attribute("hookspecs")
        self.has_trigger = bool(self.periods or self.steps)

    def get_settings(self) -> dict[str, Any]:
        start_at = {"start_at": self._get_attribute("start_at")} if self.start_at.amount else {}
        return get_init_arguments(self.plugin) | start_at

    def _get_attribute(self, name: str) -> Any:
        return getattr(self.plugin, name, getattr(Plugin, name))


def name_plugins(plugins: Iterable[object] | Mapping[str, object]) -> list[PluginRegistration]:
    """Name each plugin by its key, its `name` attribute or its class. Repeated names get a numeric suffix."""
    if isinstance(plugins, Mapping):
        return [PluginRegistration(name, plugin) for name, plugin in plugins.items()]
    counts: Counter[str] = Counter()
    registrations = []
    for plugin in plugins:
        counts[name := getattr(plugin, "name", None) or type(plugin).__name__.lower()] += 1
        registrations.append(PluginRegistration(name if counts[name] == 1 else f"{name}-{counts[name]}", plugin))
    return registrations

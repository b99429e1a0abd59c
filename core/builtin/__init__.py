"""The core's features that are ordinary plugins."""

from core.builtin.cpu_rewrites import CpuRewrites
from core.builtin.evaluators import Evaluators
from core.builtin.history import History
from core.builtin.progress import Progress
from core.builtin.summary import Summary
from core.execution.devices import get_device_type
from core.hooks.registration import PluginRegistration, name_plugins


def create_builtin_plugins(*, quiet: bool) -> tuple[list[PluginRegistration], list[PluginRegistration]]:
    """Return the plugins to list before the user's, and those to list after."""
    first: dict[str, object] = {"core.evaluators": Evaluators(), "core.history": History()}
    first |= {"core.cpu_rewrites": CpuRewrites()} if get_device_type() == "CPU" else {}
    first |= {} if quiet else {"core.progress": Progress()}
    return name_plugins(first), name_plugins({} if quiet else {"core.summary": Summary()})

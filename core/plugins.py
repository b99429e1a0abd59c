"""List the installed plugins, with their versions, hooks and settings: `python -m core.plugins`."""

import inspect
from importlib.metadata import EntryPoint, entry_points

from core.cli import config_store
from core.common.arguments import get_keyword_parameters
from core.common.console import plain, print_field, say
from core.hooks.manager import HOOK_NAMES


def describe_plugin(entry: EntryPoint) -> dict[str, str]:
    try:
        plugin, defaults = entry.load(), config_store.read_plugin_defaults(entry)
    except Exception as error:  # one broken plugin must not hide the others
        return {"Broken": f"{type(error).__name__}: {error}"}
    settings = {name: parameter.default for name, parameter in get_keyword_parameters(plugin).items()} | defaults
    values = {name: "???" if value is inspect.Parameter.empty else value for name, value in settings.items()}
    return {
        "Summary": (plugin.__doc__ or "").strip().split("\n")[0],
        "Hooks": ", ".join(hook for hook in HOOK_NAMES if hasattr(plugin, hook)),
        "Settings": " ".join(f"{name}={_format_value(value)}" for name, value in values.items()),
    }


def main() -> None:
    plugins = config_store.list_installed_plugins()
    for name, entry in plugins.items():
        say(plain(f"{name} ({_format_distribution(entry)})", "bold cyan"))
        for label, text in describe_plugin(entry).items():
            if text:
                print_field(f"  {label:<8}", text)
    for entry in entry_points(group=config_store.OPTION_GROUP):
        say(plain(f"{entry.name} ({_format_distribution(entry)})", "bold cyan"))
        print_field("  Options ", " ".join(config_store.list_distribution_options(entry)))
    if not plugins:
        say("No plugin is installed.")


def _format_distribution(entry: EntryPoint) -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else "unknown version"


def _format_value(value: object) -> str:
    """Format a value in the syntax of an override."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_format_value, value))}]"
    return {"None": "null", "True": "true", "False": "false"}.get(str(value), str(value))


if __name__ == "__main__":
    main()

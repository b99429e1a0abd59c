"""Finds the installed plugins and config options without importing them, and registers them with Hydra."""

import importlib.util
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from core.common.errors import UsageError
from core.common.settings import Settings
from core.compat.hydra_internals import disable_store_copies

PLUGIN_GROUP = "hooktrain.plugins"
OPTION_GROUP = "hooktrain.conf"
USER_CONFIG_OVERRIDE = "+own=config"
"""Merges the user's `config.yaml` into the defaults, after the plugins' defaults and before an experiment."""

_PACKAGE = Path(__file__).parents[1]
# A wheel has the directory inside the package, and a checkout has it beside the package.
CONF_DIRECTORY = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def list_installed_plugins() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in sorted(entry_points(group=PLUGIN_GROUP), key=lambda entry: entry.name)}


def read_plugin_defaults(entry: EntryPoint) -> dict[Any, Any]:
    """Read the settings in the `NAME.yaml` beside the plugin's module."""
    file = _find_module_directory(entry.module) / f"{entry.name}.yaml"
    return _read_yaml(file) if file.exists() else {}


def register_options(user_directories: Sequence[Path] = ()) -> None:
    """Store every option, except those that a file in one of `user_directories` replaces."""
    disable_store_copies()
    for path, node, package in _read_options():
        if not any((directory / f"{path}.yaml").exists() for directory in user_directories):
            group, _, name = path.rpartition("/")
            ConfigStore.instance().store(name, node, group or None, package, replace=True)
    if any((directory / "config.yaml").exists() for directory in user_directories):
        ConfigStore.instance().store("config", {"defaults": ["/config"]}, "own", "_global_")


def _read_options() -> Iterator[tuple[str, dict[Any, Any], str | None]]:
    """Yield each option's path, content and Hydra package."""
    trainer = asdict(Settings())
    yield "settings", {"seed": trainer.pop("seed"), "trainer": trainer}, None
    for directory in filter(None, [CONF_DIRECTORY, *map(_find_conf_directory, entry_points(group=OPTION_GROUP))]):
        for file in sorted(directory.rglob("*.yaml")):
            header = re.match(r"#\s*@package\s+(\S+)", file.read_text("utf-8", "replace"))
            try:
                node = _read_yaml(file)
            except UsageError as error:
                node = _create_broken_option(error)
            yield file.relative_to(directory).with_suffix("").as_posix(), node, header[1] if header else None
    for name, entry in list_installed_plugins().items():
        try:
            node = {"_target_": f"{entry.module}.{entry.attr}", **read_plugin_defaults(entry), "start_at": None}
        except UsageError as error:
            node = _create_broken_option(error)
        yield f"plugins/{name}", node, f"plugins.{name}"


def register_saved_config(config: dict[str, Any], **extra_keys: Any) -> str:
    """Store a run's config, without its plugins, so that `data` can be overridden. Return its name."""
    store, config = ConfigStore.instance(), _escape_interpolations(config)
    store.store("saved", config.pop("data"), "data")
    hydra = _read_yaml(CONF_DIRECTORY / "hooktrain.yaml")["hydra"]
    defaults = [{"data": "saved"}, "_self_", *({f"override hydra/{name}_logging": "none"} for name in ("job", "hydra"))]
    store.store("saved_run", {"defaults": defaults, **config, **extra_keys, "plugins": {}, "hydra": hydra})
    return "saved_run"


def _escape_interpolations(value: Any) -> Any:
    """Prevent resolved strings from being parsed as interpolations again."""
    if isinstance(value, dict):
        return {key: _escape_interpolations(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape_interpolations(item) for item in value]
    return value.replace("${", "\\${") if isinstance(value, str) else value


def list_options(group: str) -> list[str]:
    return sorted(name for parent, _, name in (path.rpartition("/") for path, *_ in _read_options()) if parent == group)


def list_distribution_options(entry: EntryPoint) -> list[str]:
    """Return the options that a distribution adds, as `group=option`."""
    directory = _find_conf_directory(entry)
    files = sorted(directory.glob("*/**/*.yaml")) if directory else []
    return [f"{file.parent.relative_to(directory or '').as_posix()}={file.stem}" for file in files]


def _find_conf_directory(entry: EntryPoint) -> Path | None:
    try:
        return _find_module_directory(entry.module) / "conf"
    except UsageError:  # the distribution's package is missing
        return None


def _create_broken_option(error: UsageError) -> dict[str, str]:
    """Return an option that fails only the runs that select it."""
    return {"_broken_": _escape_interpolations(str(error))}


def _read_yaml(file: Path) -> dict[Any, Any]:
    try:
        loaded = OmegaConf.load(file)
    except (yaml.YAMLError, OSError, ValueError) as error:
        raise UsageError(f"{file} cannot be read: {error}") from None
    if not isinstance(loaded, DictConfig):
        raise UsageError(f"{file} must contain a mapping.")
    return dict(OmegaConf.to_container(loaded))  # type: ignore[arg-type]


def _find_module_directory(module: str) -> Path:
    package, *submodules = module.split(".")
    spec = importlib.util.find_spec(package)  # for a dotted name, this would import its parent packages
    if spec is None:
        raise UsageError(f"There is no module {package}.")
    if not spec.submodule_search_locations:
        return Path(spec.origin or "").parent
    directory = Path(next(iter(spec.submodule_search_locations)), *submodules)
    return directory if directory.is_dir() else directory.parent

"""Runs a command under Hydra."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from core.cli import config_store
from core.cli.builder import GROUPS, TOP_LEVEL_KEYS, TrainerBuilder
from core.cli.exit_codes import PROGRAM_VARIABLE, ResumeHint, RunPaused, map_exit_codes
from core.cli.hydra_errors import quote_value, repair_override, translate_hydra_errors
from core.common.errors import unknown
from core.common.origin import Origin
from core.compat.hydra_internals import parse_command_line


class UserCommand:
    """The overrides as the user gave them. For a sweep, Hydra receives modified ones."""

    overrides: Sequence[str] = ()


def run_command(function: Callable[..., Any], register_primary: Callable[[], str] | None = None) -> None:
    """Compose the training config, or the one that `register_primary` names, and call `function` for each trial."""
    with map_exit_codes(), translate_hydra_errors():
        arguments, local_conf = parse_command_line(), _find_local_conf()
        flags = [argument for argument in sys.argv[1:] if argument not in arguments.overrides]
        directories = [Path(directory) for directory in (local_conf, arguments.config_dir) if directory]
        config_store.register_options(directories)
        UserCommand.overrides = overrides = list(map(repair_override, arguments.overrides))
        if not (register_primary or arguments.config_name) and any((x / "config.yaml").exists() for x in directories):
            overrides.insert(0, config_store.USER_CONFIG_OVERRIDE)
        sys.argv[1:] = [*_prepare_overrides(sort_plugins_first(overrides), is_sweep=arguments.multirun), *flags]
        sys.path[:0] = map(str, list_import_paths())
        os.environ["HYDRA_FULL_ERROR"] = "1"  # raise errors, rather than print them and exit with code 1
        errors: list[Exception] = []

        @hydra.main(local_conf, register_primary() if register_primary else "hooktrain")
        def run_job(config: DictConfig, *sweep_arguments: Any) -> Any:
            try:
                return function(config, *sweep_arguments)
            except Exception as error:
                if sweep_arguments or HydraConfig.get().mode == RunMode.MULTIRUN:
                    raise
                errors.append(error)  # raised outside Hydra, which would print its own message first

        run_job()
        if errors:
            raise errors[0]


def train_job(config: DictConfig, origin: Origin | None = None, data: Any = None, plugins: Any = None) -> float | None:
    """Run the job that `config` describes, and return its best monitored value, which sweepers read.

    A sweep passes the other arguments: the trial's origin, data that is already loaded, and additional plugins.
    """
    builder = TrainerBuilder(origin or create_origin(config))
    builder.start_tensorflow()
    summary = builder.build_trainer(data or builder.load_data(), plugins=plugins).fit()
    if summary["status"] == "interrupted":
        raise RunPaused
    return float(summary["best"]["value"]) if summary["best"] else None


def sort_plugins_first(overrides: Iterable[str]) -> list[str]:
    """Otherwise the plugins' defaults would replace the values that an experiment sets for them."""
    return sorted(overrides, key=lambda override: not override.startswith("+plugins="))


def list_import_paths() -> tuple[Path, ...]:
    """The user's modules are in the working directory, or beside the config directory."""
    config_dir = parse_command_line().config_dir
    return (Path.cwd(), *([Path(config_dir).resolve().parent] if config_dir else []))


def get_override_value(key: str) -> str | None:
    """Return the value that the command line gives `key`, before any config is composed."""
    overrides = OverridesParser.create().parse_overrides(parse_command_line().overrides)
    return next((str(each.value()) for each in reversed(overrides) if each.key_or_group == key), None)


def create_origin(config: DictConfig) -> Origin:
    """Return the resolved config of this run or trial, and the command that resumes it."""
    job, values = HydraConfig.get(), resolve_config(config)
    values["run_dir"] = job.runtime.output_dir if job.mode == RunMode.MULTIRUN else str(values["run_dir"])
    command = format_command([*job.overrides.task, f"run_dir={quote_value(values['run_dir'])}"])
    ResumeHint.text = f"Resume   {command}\n"
    return Origin(command, values, Path.cwd(), list_import_paths())


def resolve_config(config: DictConfig) -> dict[str, Any]:
    """Return the config as plain values. An unknown top-level key is an error, unless an interpolation uses it."""
    unresolved = OmegaConf.to_yaml(config)
    for key in map(str, config):
        if key not in TOP_LEVEL_KEYS and f"${{{key}" not in unresolved:
            raise unknown(f"{key} is not a key of the config.", key, [*TOP_LEVEL_KEYS, "experiment"], "Keys")
    values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return dict(values)


def format_command(overrides: Iterable[str]) -> str:
    """Return this program's command with `overrides`, keeping only the last `run_dir`."""
    overrides = [override for override in overrides if override != config_store.USER_CONFIG_OVERRIDE]
    run_dirs = [override for override in overrides if override.lstrip("+").startswith("run_dir=")]
    arguments = parse_command_line()
    flags = {"--config-dir": arguments.config_dir, "--config-name": arguments.config_name}
    program = "hooktrain" if Path(sys.argv[0]).stem == "hooktrain" else "python -m core.train"
    program = os.getenv(PROGRAM_VARIABLE, program)
    overrides = [override for override in overrides if override not in run_dirs] + run_dirs[-1:]
    return shlex.join([*program.split(), *(f"{flag}={value}" for flag, value in flags.items() if value), *overrides])


def _prepare_overrides(overrides: list[str], *, is_sweep: bool) -> list[str]:
    """Hydra first composes a sweep's config without its swept groups, and would reject those groups' keys."""
    parsed = OverridesParser.create().parse_overrides(overrides) if is_sweep else []
    if not any(each.is_sweep_override() and each.key_or_group in (*GROUPS, "plugins", "experiment") for each in parsed):
        return overrides
    return [re.sub(r"^\+?(?!hydra\.|trainer\.)(?=\w+\.[^=]*=)", "++", override) for override in overrides]


def _find_local_conf() -> str | None:
    """A `conf` directory in the working directory is searched without any flag."""
    directory = Path("conf").resolve()
    return str(directory) if directory.is_dir() and directory != config_store.CONF_DIRECTORY.resolve() else None

"""Composes each trial's config from its swept values, and validates it before any trial starts."""

import json
import multiprocessing
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import xxhash
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from core.cli.builder import TrainerBuilder, check_keras_names
from core.cli.hydra_errors import quote_value, translate_hydra_errors
from core.cli.main import UserCommand, resolve_config, sort_plugins_first
from core.cli.startup import preload_modules
from core.common.errors import RunError, UsageError
from core.common.origin import Origin
from core.sweep.process import ChildProcess
from core.sweep.trial import Point

# These settings affect only one launch, so a trial keeps its directory when they change.
_LAUNCH_SETTINGS = ("max_time", "quiet", "test_on_interrupt")


class Composer:
    def __init__(self, context: HydraContext, config: DictConfig) -> None:
        self._context, self._sweep_config = context, config
        self._is_first_check = True
        params = [f"{key}={value}" for key, value in (config.hydra.sweeper.get("params") or {}).items()]
        parsed = OverridesParser.create(context.config_loader).parse_overrides([*params, *UserCommand.overrides])
        self._overrides = {each.get_key_element(): each for each in parsed if not each.is_hydra_override()}
        self.swept = {key.lstrip("+"): each for key, each in self._overrides.items() if each.is_sweep_override()}
        if "run_dir" in self.swept:
            raise UsageError("run_dir is the sweep's directory, and cannot be swept. Quote a name that has a comma.")

    def compose_config(self, overrides: Sequence[str]) -> DictConfig:
        return self._context.config_loader.load_sweep_config(self._sweep_config, list(overrides))

    def check_choices(self, choices: Sequence[Mapping[str, str]], first_number: int) -> list[Point]:
        """Return a validated point for each choice. `first_number` is the first one's `hydra.job.num`."""
        # In a child process, because validation imports the user's modules, whose side effects must not reach trials.
        receiver, sender = multiprocessing.Pipe(duplex=False)
        with receiver:
            with sender:
                child = ChildProcess(lambda: sender.send_bytes(self._validate(choices, first_number).encode()))
            try:
                response = json.loads(receiver.recv_bytes())
            except EOFError:
                raise RunError("Checking the trials' configs failed, as shown above.") from None
            finally:
                child.join()
        self._is_first_check = False
        if isinstance(response, str):
            raise UsageError(response)
        preload_modules()
        for point in (points := [Point(**fields) for fields in response]):
            with _name_trial(point.swept_values):
                check_keras_names(point.config)
        return points

    def create_unchecked_point(self, choice: Mapping[str, str]) -> Point:
        overrides = self._list_overrides(choice)
        return Point(dict(choice), overrides, _hash_config(overrides))

    def _validate(self, choices: Sequence[Mapping[str, str]], first_number: int) -> str:
        """Return JSON: a list of points, or an error message."""
        points = []
        try:
            for number, choice in enumerate(choices, first_number):
                with _name_trial(choice), translate_hydra_errors():
                    points.append(self._create_point(choice, number))
            used = {_get_key(each) for point in points for each in point.overrides}
            keys = map(_get_key, self._list_overrides(choices[0])) if self._is_first_check else ()
            for key in (key for key in keys if key not in used):
                raise UsageError(f"{key} is for a plugin that no trial has. Add '+plugins=[{_get_plugin_name(key)}]'.")
        except UsageError as error:
            return json.dumps(str(error))
        return json.dumps(list(map(asdict, points)), default=str)

    def _create_point(self, choice: Mapping[str, str], number: int) -> Point:
        overrides = self._drop_unused_plugin_settings(self._list_overrides(choice))
        config = self.compose_config(overrides)
        with open_dict(config):
            config.hydra.job.num, config.hydra.job.id = number, str(number)
            config.hydra.runtime.output_dir = str(self._sweep_config.hydra.sweep.dir)
            HydraConfig.instance().set_config(config)
            del config["hydra"]
        values = resolve_config(config)
        TrainerBuilder(Origin(config=values))
        trainer = {k: x for k, x in values["trainer"].items() if k not in _LAUNCH_SETTINGS or f"trainer.{k}" in choice}
        digest = _hash_config([values | {"run_dir": None, "trainer": trainer}, list(values["plugins"])])
        # A trial that runs alone, or in a resumed sweep, has no such job number, so resolve what depends on it.
        for key in _list_job_dependent_keys(OmegaConf.to_container(config)):
            value = OmegaConf.select(config, key)
            overrides = [each for each in overrides if _get_key(each) != key]
            overrides.append(f"++{key}={quote_value(value) if isinstance(value, str) else value}")
        return Point(dict(choice), overrides, digest, values)

    def _list_overrides(self, choice: Mapping[str, str]) -> list[str]:
        overrides = [
            f"{key}={choice[key.lstrip('+')]}" if override.is_sweep_override() else str(override.input_line)
            for key, override in self._overrides.items()
            if _get_key(key) != "run_dir"
        ]
        if "hydra.mode=MULTIRUN" not in self._sweep_config.hydra.overrides.hydra:
            overrides.append("hydra.mode=RUN")  # the primary config would otherwise start a sweep for each trial
        return sort_plugins_first(overrides)

    def _drop_unused_plugin_settings(self, overrides: list[str]) -> list[str]:
        """`plugins.ckpt.keep_last=3` applies only to the trials that have `ckpt`."""
        if not any(map(_get_plugin_name, overrides)):
            return overrides
        enabled = {None, *self.compose_config([each for each in overrides if not _get_plugin_name(each)]).plugins}
        enabled |= {_get_plugin_name(each) for each in overrides if "_target_" in each}
        return [each for each in overrides if _get_plugin_name(each) in enabled]


@contextmanager
def _name_trial(choice: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        settings = " ".join(f"{key}={value}" for key, value in choice.items())
        raise UsageError(f"{error}\nThat is in the trial with {settings}." if choice else str(error)) from None


def _get_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _get_plugin_name(override: str) -> str | None:
    match = re.match(r"plugins\.([^.]+)", _get_key(override))
    return match[1] if match else None


def _list_job_dependent_keys(node: Any, key: str = "") -> Iterator[str]:
    """Yield the keys whose values refer to Hydra's job."""
    if isinstance(node, dict):
        for name, value in node.items():
            yield from _list_job_dependent_keys(value, f"{key}.{name}".lstrip("."))
    elif "${hydra:job." in str(node):
        yield key


def _hash_config(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())

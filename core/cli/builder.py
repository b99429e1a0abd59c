"""Builds a `Trainer` from a config."""

import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import core
from core.cli.startup import filter_stderr, import_tensorflow
from core.common.arguments import bind_target, get_keyword_parameters, import_object
from core.common.errors import UsageError
from core.common.origin import Origin
from core.common.settings import parse_settings
from core.hooks.manager import PluginManager
from core.hooks.registration import name_plugins
from core.storage.run_directory import read_manifest
from core.tasks.phases import parse_phases

if TYPE_CHECKING:
    import keras

GROUPS = ("data", "model", "task", "optimizer", "schedule", "cluster")
TOP_LEVEL_KEYS = (*GROUPS, "plugins", "trainer", "seed", "run_dir")


class TrainerBuilder:
    """The constructor validates everything in `origin.config` that can be validated without TensorFlow."""

    def __init__(self, origin: Origin) -> None:
        self._origin, self._config = origin, (config := origin.config or {})
        _reject_broken_options(config, "")
        for key in (*GROUPS, "plugins", "trainer"):
            if not isinstance(config.get(key, {}), Mapping):
                raise UsageError(f"{key} is {config[key]!r}, but it is a group: choose an option, or set {key}.KEY.")
        self._run_dir = Path(config["run_dir"]).expanduser()
        self._keywords = {**config["trainer"], "seed": config["seed"]}
        self._settings = parse_settings(self._keywords)
        parse_phases([phase for phase in config["task"].get("phases") or () if "_target_" not in phase])
        _check_optimizer(config["optimizer"])
        self._schedule = self.bind_group("schedule")()
        self._create_cluster = bind_target(config.get("cluster", {"_target_": "core.Cluster"}), "cluster")
        with filter_stderr():
            self._plugins = {name: _create_plugin(name, node) for name, node in config["plugins"].items()}
        PluginManager(name_plugins(self._plugins))
        for group in ("data", "model"):  # a user's module may import TensorFlow, so it is checked later
            if str(config[group].get("_target_")).startswith(("core.", "hooktrain_")):
                self.bind_group(group)

    def start_tensorflow(self) -> None:
        import_tensorflow(read_manifest(self._run_dir).get("threads", self._settings.threads))
        import keras

        check_keras_names(self._config)
        self._cluster = self._create_cluster()
        keras.backend.clear_session(free_memory=False)  # resets an earlier trial's names, dtype policy and seeds
        keras.utils.set_random_seed(self._settings.seed)

    def bind_group(self, group: str) -> functools.partial[Any]:
        return bind_target(self._config[group], group, deferred=("data", "model", "optimizer"))

    def load_data(self, **overrides: Any) -> core.Data:
        """`overrides` replace the config's values, if the loader has parameters of those names."""
        if not isinstance(data := self._call_group("data", **overrides), core.Data):
            raise UsageError(f"{self._config['data']['_target_']} returned a {type(data).__name__}, not a core.Data.")
        return data

    def build_trainer(
        self, data: core.Data, model: keras.Model | None = None, plugins: Mapping[str, object] | None = None
    ) -> core.Trainer:
        """`plugins` are added to those of the config, but are not recorded in it."""
        model = self._call_group("model", data=data) if model is None else model
        node = {key: value for key, value in self._config["optimizer"].items() if value is not None}
        if isinstance(node.get("learning_rate"), int):
            node["learning_rate"] = float(node["learning_rate"])
        try:
            optimizer = bind_target(node, "optimizer")()
        except (ValueError, TypeError) as error:
            raise UsageError(f"Cannot create the optimizer: {error}") from None
        return core.Trainer(
            self._call_group("task", model=model, optimizer=optimizer, data=data),
            data,
            run_dir=self._run_dir,
            schedule=self._schedule,
            plugins=self._plugins | dict(plugins or {}),
            cluster=self._cluster,
            origin=self._origin,
            **self._keywords,
        )

    def _call_group(self, group: str, **candidates: Any) -> Any:
        """Call the group's `_target_`, with those of `candidates` that it has parameters for."""
        parameters = get_keyword_parameters((function := self.bind_group(group)).func)
        return function(**{name: value for name, value in candidates.items() if name in parameters})


def check_keras_names(config: Mapping[str, Any]) -> None:
    """Check the names of losses, metrics and activations before the data is loaded. This imports Keras."""
    from core.tasks.names import check_activation, check_names

    check_names("losses", config["task"].get("loss"))
    check_names("metrics", config["task"].get("metrics"))
    if config["model"].get("_target_") == "core.models.mlp":
        check_activation(config["model"]["activation"])


def _create_plugin(name: str, node: object) -> object:
    if not isinstance(node, Mapping) or "_target_" not in node:
        raise UsageError(f"plugins.{name} has settings, but is not enabled. Add it to '+plugins=[{name}]'.")
    try:
        import_object(node["_target_"], f"plugins.{name}._target_")
    except Exception as error:
        raise UsageError(f'The plugin "{name}" cannot be loaded: {type(error).__name__}: {error}') from None
    plugin = bind_target({key: value for key, value in node.items() if key != "start_at"}, f"plugins.{name}")()
    if node.get("start_at") is not None:
        object.__setattr__(plugin, "start_at", node["start_at"])
    return plugin


def _check_optimizer(node: Mapping[str, Any]) -> None:
    if str(node.get("_target_")).startswith("keras."):
        for key, value in node.items():
            if isinstance(value, str) and key not in ("_target_", "name"):
                raise UsageError(f"optimizer.{key} is {value!r}, but it takes a number or a boolean.")
        rate = node.get("learning_rate")
        if isinstance(rate, bool) or (isinstance(rate, int | float) and not 0 <= rate < math.inf):
            raise UsageError(f"optimizer.learning_rate is {rate}, but it must be a finite number, 0 or more.")


def _reject_broken_options(node: object, key: str) -> None:
    if isinstance(node, Mapping):
        if "_broken_" in node:
            raise UsageError(f"{key.lstrip('.') or 'An option'} is broken. {node['_broken_']}")
        for name, value in node.items():
            _reject_broken_options(value, f"{key}.{name}")

"""A run's identity: everything that determines its weights, and that a resumed run therefore may not change."""

import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from core.common.errors import UsageError
from core.hooks.manager import PluginManager
from core.training.definition import RunDefinition
from core.training.identity import Identity, flatten_identity
from core.training.state import RunState

_FIXED_SETTINGS = (
    *("microbatches", "precision", "init_from", "freeze", "eval_batches", "eval_examples"),
    *("shuffle", "epoch_steps", "epoch_examples", "start_epoch", "skip_examples"),
)
_KERAS_SECTIONS = ("optimizer", "layers", "task", "metrics")
_ADAPTED_STATE_PATTERN = re.compile(r"\.(vocabulary|idf_weights|bin_boundaries)")
_MAX_LISTED_CHANGES = 8


def compute_identity(
    definition: RunDefinition, state: RunState, fingerprints: Mapping[str, str], plugins: PluginManager
) -> Identity:
    task, data, settings, config = definition.task, definition.data, definition.settings, definition.origin.config or {}
    trainer = {key: getattr(settings, key) for key in _FIXED_SETTINGS}
    trainer |= {"batch_size": state.batch_size, "monitor": state.monitor.name, "mode": state.monitor.mode}
    if steering := [plugin for plugin in definition.plugins if plugin.steers]:  # they depend on when they are called
        trainer |= {"eval_every": settings.eval_every, "eval_at": settings.eval_at}
        if any(plugin in plugins.list_implementers("on_step") and not plugin.has_trigger for plugin in steering):
            trainer["log_every"] = settings.log_every
    optimizers = [update.optimizer for update in task.updates()]
    phases = [vars(phase) for phase in task.phases]
    if phases:  # the last phase may be extended
        phases[-1] = phases[-1] | {"duration": None}
    data_config = _drop_paths(config.get("data", {}))
    fitted = _drop_paths(data.fitted if isinstance(data.fitted, Mapping) else {"": data.fitted})
    # Test data does not affect the weights. If it changes, it is evaluated again.
    fingerprints = {name: fingerprint for name, fingerprint in fingerprints.items() if name not in data.test}
    return flatten_identity(
        seed=settings.seed,
        trainer=trainer,
        optimizer=optimizers[0] if len(optimizers) == 1 else optimizers,
        schedule=definition.schedule,
        data=data_config | {"fingerprint": fingerprints, "classes": data.classes, "fitted": fitted},
        model=config.get("model"),
        layers=task.model,
        task=task,
        phases=phases,
        metrics=task.metrics,
        plugins={plugin.name: {"steers": True, **plugin.get_settings()} for plugin in steering},
    )


def check_identity(manifest: Mapping[str, Any], identity: Identity, run_dir: Path) -> None:
    """Raise a `UsageError` that names the differences between `identity` and the stored one."""
    stored = manifest["identity"]
    changed = [key for key in identity | stored if stored.get(key) != identity.get(key)]
    if manifest["versions"]["keras"] != keras.__version__:  # its configs gain and lose keys between versions
        comparable = {key for key in stored.keys() & identity.keys() if not key.endswith(".connections")}
        changed = [key for key in changed if key in comparable or not key.startswith(_KERAS_SECTIONS)]
    if manifest["versions"]["python"].split(".")[:2] != list(platform.python_version_tuple()[:2]):
        changed = [key for key in changed if not key.endswith(".bytecode")]
    if any(key.startswith("trainer.init_from") for key in stored):
        # `init_from` replaces adapted state after the identity is computed, and the checkpoint restores it.
        changed = [key for key in changed if not (key.startswith("layers.") and _ADAPTED_STATE_PATTERN.search(key))]
    if not changed:
        return
    lines = [f"  {x} was {_format_value(stored.get(x))}, and is now {_format_value(identity.get(x))}" for x in changed]
    if (omitted_count := len(lines) - _MAX_LISTED_CHANGES) > 0:
        lines[_MAX_LISTED_CHANGES:] = [f"  and {omitted_count} more"]
    raise UsageError(
        f"The run in {run_dir} cannot resume, because settings that affect its weights have changed:\n"
        f"{'\n'.join(lines)}\nIt was started with: {manifest['command']}\n"
        "To start a new run, choose another run_dir. trainer.init_from loads this run's weights into it."
    )


def _drop_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Files may move, because the fingerprints identify their content."""
    return {key: value for key, value in settings.items() if not key.endswith("path")}


def _format_value(value: object) -> str:
    if isinstance(value, float) and np.float32(value) == value:
        return str(np.float32(value))  # Keras reports a rate of 0.001 as 0.0010000000474974513
    return "not set" if value is None else str(value)

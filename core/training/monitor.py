"""The metric that selects the best checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass

from core.common.errors import UsageError, unknown
from core.common.settings import Mode
from core.training.definition import RunDefinition


@dataclass(frozen=True)
class Monitor:
    modes: Mapping[str, Mode | None]
    """Each scalar that an evaluation reports, with its direction if that is known."""
    name: str | None = None
    """The monitored metric as `split/name`, or None without validation data."""
    mode: Mode = "min"


def choose_monitor(definition: RunDefinition, modes: Mapping[str, Mode | None]) -> Monitor:
    task, data, settings = definition.task, definition.data, definition.settings
    if not data.val or not data.training:
        if settings.monitor and data.training:
            raise UsageError(f'trainer.monitor is "{settings.monitor}", but the data has no validation split.')
        return Monitor(modes)
    name = settings.monitor or (task.evaluators[-1].name if task.evaluators else "loss")
    name = name if "/" in name and name not in modes else f"{list(data.val)[-1]}/{name}"
    if not any(plugin.adds_metrics for plugin in definition.plugins):  # otherwise the first evaluation checks it
        check_monitor(name, [f"{split}/{metric}" for split in data.val for metric in modes])
    if (mode := settings.mode or modes.get(name.partition("/")[2])) is None:
        raise UsageError(f'It is not known whether a higher "{name}" is better. Set trainer.mode to max or min.')
    return Monitor(modes, name, mode)


def check_monitor(name: str, reported: list[str]) -> None:
    if name not in reported:
        raise unknown(f'trainer.monitor is "{name}", which no evaluation reports.', name, reported, "Reported")

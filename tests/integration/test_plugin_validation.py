"""Validation of a plugin's hooks and settings."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pytest

import core
from core.common.arguments import bind_arguments
from core.testing import tiny_trainer

if TYPE_CHECKING:
    from decimal import Decimal

    from core import Run


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"on_evalute": core.hookimpl(lambda self, run: None)}, 'Did you mean "on_evaluate"'),
        ({"on_step": lambda self, run: None}, "without @core.hookimpl"),
        ({"on_step": core.hookimpl(lambda self, runn: None)}, "runn"),
        ({"every": "often"}, "plugins.odd.every"),
    ],
)
def test_invalid_plugin_is_rejected_by_trainer_constructor(tmp_path, attributes, message):
    plugin_class = type("Odd", (), {"on_start": core.hookimpl(lambda self: None)} | attributes)
    with pytest.raises(core.UsageError, match=message):
        tiny_trainer(tmp_path, plugin_class())


@dataclass
class DeferredAnnotations:
    every: int = 2
    budget: Decimal | None = None

    @core.hookimpl
    def on_step(self, run: Run) -> None:
        self.last_step = run.step


def test_plugin_with_type_checking_only_annotations_is_validated_and_called(tmp_path):
    with pytest.raises(core.UsageError, match=r"plugins\.deferred\.every is 'often'"):
        bind_arguments(DeferredAnnotations, {"every": "often"}, "plugins.deferred")
    plugin = bind_arguments(DeferredAnnotations, {"every": 3, "budget": 1}, "plugins.deferred")()
    tiny_trainer(tmp_path, plugin, duration=4).fit()
    assert plugin.last_step == 3

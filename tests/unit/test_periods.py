"""Parsing periods, and the steps at which they trigger."""

import math
from fractions import Fraction
from types import SimpleNamespace

import pytest
from hypothesis import given, strategies as st

import core
from core.common.periods import PeriodicTrigger


@pytest.mark.parametrize(
    ("text", "amount", "unit"),
    [
        (500, 500, "step"),
        ("500", 500, "step"),
        (1e3, 1000, "step"),
        ("2ep", 2, "epoch"),
        ("0.5 epochs", 0.5, "epoch"),
        ("3s", 3, "elapsed"),
        ("500ms", 0.5, "elapsed"),
        ("4m", 240, "elapsed"),
        ("4minutes", 240, "elapsed"),
        ("3m15s", 195, "elapsed"),
        ("1h 30m", 5400, "elapsed"),
        ("6h", 21600, "elapsed"),
        ("1d", 86400, "elapsed"),
        ("1days", 86400, "elapsed"),
    ],
)
def test_period_parses_to_amount_and_unit(text, amount, unit):
    assert core.parse_period(text) == core.Span(amount, unit)


@pytest.mark.parametrize("text", ["", "0", 0, -5, "3x", "ep", "1.5", 2.5, "1m30", "1:30", True, "2ep3s", "0s"])
def test_invalid_period_error_names_config_key(text):
    with pytest.raises(core.UsageError, match=r"trainer\.log_every"):
        core.parse_period(text, "trainer.log_every")


def list_trigger_steps(period, example_count, batch_size, step_count):
    """Simulate the training loop, which advances directly to the next trigger step or epoch boundary."""
    steps_per_epoch = math.ceil(example_count / batch_size)

    def get_progress(step):
        epoch = step // steps_per_epoch + step % steps_per_epoch * batch_size / example_count
        return SimpleNamespace(
            step=step, epoch=epoch, elapsed=0, steps_per_epoch=example_count / batch_size, steps_per_second=0
        )

    trigger, step, trigger_steps = (
        PeriodicTrigger([core.parse_period(period)], (), get_progress(0), is_resumed=False),
        0,
        [],
    )
    while step < step_count:
        step += min(
            trigger.get_steps_until_due(get_progress(step)), steps_per_epoch - step % steps_per_epoch, step_count - step
        )
        if trigger.is_due(get_progress(step)):
            trigger_steps.append(step)
            trigger.mark_fired(get_progress(step))
    return trigger_steps


@given(st.integers(1, 40), st.integers(1, 90), st.integers(1, 20))
def test_step_period_triggers_at_multiples(period, example_count, batch_size):
    assert list_trigger_steps(period, example_count, batch_size, 100) == list(range(period, 101, period))


@given(st.integers(1, 35), st.integers(1, 90), st.integers(1, 20))
def test_epoch_period_triggers_at_first_step_that_completes_it(epoch_tenths, example_count, batch_size):
    batch_sizes = [min(batch_size, example_count - start) for start in range(0, example_count, batch_size)] * 100
    period = Fraction(epoch_tenths, 10)
    completed_periods = [Fraction(sum(batch_sizes[:step]), example_count) // period for step in range(101)]
    expected = [step for step in range(1, 101) if completed_periods[step] > completed_periods[step - 1]]
    assert list_trigger_steps(f"{epoch_tenths / 10}ep", example_count, batch_size, 100) == expected

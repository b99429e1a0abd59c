"""Learning rate schedules."""

import numpy as np
import pytest

import core
from core.tasks.schedules import Horizon


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (core.Constant(), [1] * 8),
        (core.Constant(warmup=4), [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]),
        (core.Constant(warmup="2ep", per="epoch"), [0.5, 0.5, 1, 1, 1, 1, 1, 1]),
        (core.Piecewise(milestones=["1ep", 5], factor=0.5), [1, 1, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25]),
        (core.Cosine(length=4), [1, 0.85355, 0.5, 0.14645, 0, 0, 0, 0]),
        (core.Cosine(per="epoch"), [1, 1, 0.85355, 0.85355, 0.5, 0.5, 0.14645, 0.14645]),
        (core.Cosine(warmup=2, length=4, floor=0.2), [0.5, 1, 1, 0.6, 0.2, 0.2, 0.2, 0.2]),
    ],
)
def test_schedule_returns_expected_factors(schedule, expected):
    compute_factors = schedule.create_factors(Horizon(length=8, steps_per_epoch=1.5))
    np.testing.assert_allclose(compute_factors(np.arange(8)), expected, atol=1e-5)


def test_cosine_requires_length_if_run_length_is_unknown():
    with pytest.raises(core.UsageError, match=r"schedule\.length"):
        core.Cosine().create_factors(Horizon(None, 10))

"""Chooses how many steps a compiled call runs. That number never affects the results."""

from collections.abc import Iterator
from contextlib import contextmanager

from core.common.clock import RunClock
from core.execution.compiler import MAX_STEPS_PER_CALL

TARGET_CALL_SECONDS = 0.5


class Throughput:
    """Sizes the next call by the speed of the last, so that signals and the progress bar are handled promptly."""

    def __init__(self, clock: RunClock, activity: str) -> None:
        self._clock, self._activity = clock, activity
        self.steps_per_second, self.max_steps = 0.0, 1

    @contextmanager
    def measure(self, step_count: int) -> Iterator[None]:
        start = self._clock.read_local_elapsed()
        with self._clock.measure(self._activity):
            yield
        self.steps_per_second = step_count / max(self._clock.read_local_elapsed() - start, 1e-9)
        # Grow gradually, because one fast step does not predict the time of a thousand.
        target = int(self.steps_per_second * TARGET_CALL_SECONDS)
        self.max_steps = max(1, min(MAX_STEPS_PER_CALL, 16 * self.max_steps, target))

"""Measures a run's wall time, in total and by activity."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager


class RunClock:
    """A clock that `is_shared` reports `shared_elapsed`: the chief's time at the workers' last synchronization."""

    def __init__(self, read_time: Callable[[], float], *, is_shared: bool) -> None:
        self._read_time, self._is_shared = read_time, is_shared
        self._activities: list[str] = []
        self.restore(0.0, dict.fromkeys(["compile", "train", "evaluate", "save"], 0.0))

    def restore(self, elapsed: float, seconds: Mapping[str, float]) -> None:
        """Continue from the total time and the time per activity of earlier launches."""
        self.seconds, self._origin = dict(seconds), self._read_time() - elapsed
        self.elapsed_at_launch = self.shared_elapsed = elapsed

    def read_elapsed(self) -> float:
        return self.shared_elapsed if self._is_shared else self.read_local_elapsed()

    def read_local_elapsed(self) -> float:
        return self._read_time() - self._origin

    @contextmanager
    def measure(self, activity: str) -> Iterator[None]:
        """Add the block's duration to `activity`, and exclude it from the enclosing activity."""
        start = self._read_time()
        self._activities.append(activity)
        try:
            yield
        finally:
            duration = self._read_time() - start
            self.seconds[self._activities.pop()] += duration
            if self._activities:
                self.seconds[self._activities[-1]] -= duration

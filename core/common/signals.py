"""Defers SIGINT and SIGTERM until the training loop reaches a boundary."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Terminated(SystemExit, KeyboardInterrupt):
    """Raised for SIGTERM once the run is saved. It is caught like Ctrl-C, and uncaught it exits with code 143."""


class SignalHandler:
    """Records the first stop signal that arrives inside `defer_signals`. A second SIGINT raises immediately."""

    def __init__(self) -> None:
        self.pending: signal.Signals | None = None

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        is_main_thread = threading.current_thread() is threading.main_thread()  # only that one receives signals
        previous = {number: signal.signal(number, self._record_signal) for number in STOP_SIGNALS if is_main_thread}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def raise_pending(self) -> None:
        """Raise the exception for the deferred signal, if there is one."""
        if self.pending:
            raise KeyboardInterrupt if self.pending == signal.SIGINT else Terminated(128 + signal.SIGTERM)

    def _record_signal(self, number: int, frame: FrameType | None) -> None:
        if self.pending == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.pending = self.pending or signal.Signals(number)

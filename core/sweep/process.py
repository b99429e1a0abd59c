"""Forked processes that never outlive their parent."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing import connection
from pathlib import Path

import rich

from core.common.signals import STOP_SIGNALS

POLL_SECONDS = 0.1


class ChildProcess:
    """Calls `function` in a fork of this process, in which TensorFlow must not have run any op.

    A `detached` child leads a process group. The terminal's Ctrl-C does not reach it, and the processes that it
    has started end with it.
    """

    def __init__(self, function: Callable[[], object], *, detached: bool = False, log_path: Path | None = None) -> None:
        self._is_detached, self._is_stopping = detached, False
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=self._run, args=(os.getpid(), function, log_path))
        # Until the child has handlers of its own, it would run the parent's.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._process.start()
            self.sentinel = self._process.sentinel
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def stop(self, number: signal.Signals = signal.SIGTERM) -> None:
        """Signal the child to save and exit. Only the first call has an effect."""
        if not self._is_stopping and self._process.is_alive():
            assert self._process.pid is not None
            # A child that shares the terminal may already have received SIGINT, and a second would abort its save.
            os.kill(self._process.pid, number if self._is_detached else signal.SIGTERM)
        self._is_stopping = True

    def join(self, timeout: float | None = None) -> int | None:
        """Return the exit code, negative for a signal, or None if the child is still running."""
        self._process.join(timeout)
        if (code := self._process.exitcode) is not None and self._is_detached:
            assert self._process.pid is not None
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        return code

    @staticmethod
    def wait_for_any(children: Iterable[ChildProcess]) -> None:
        """Return when any child has exited, or after the poll interval."""
        connection.wait([child.sentinel for child in children], POLL_SECONDS)

    def _run(self, parent_pid: int, function: Callable[[], object], log_path: Path | None) -> None:
        if self._is_detached:
            os.setsid()
        threading.Thread(target=self._exit_with_parent, args=(parent_pid,), daemon=True).start()
        signal.set_wakeup_fd(-1)  # otherwise the parent would count the child's SIGINT as its second
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        for number in (signal.SIGUSR1, signal.SIGUSR2):  # submitit uses these to requeue the parent
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        if log_path:
            with log_path.open("ab") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
            # A live display in the parent has replaced both streams.
            sys.stdout, sys.stderr = (open(n, "w", 1, "utf-8", "replace", closefd=False) for n in (1, 2))  # noqa: SIM115
            rich.reconfigure(force_terminal=False, width=120)
        faulthandler.enable(2)
        function()

    def _exit_with_parent(self, parent_pid: int) -> None:
        while os.getppid() == parent_pid:
            time.sleep(POLL_SECONDS)
        os.kill(0 if self._is_detached else os.getpid(), signal.SIGKILL)

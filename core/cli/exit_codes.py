"""Exit codes, and the handling of signals while no run is active."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NoReturn

from core.common.console import plain
from core.common.errors import RunError, UsageError
from core.common.signals import STOP_SIGNALS, Terminated

EXIT_FAILED, EXIT_USAGE, EXIT_PAUSED = 1, 2, 75
PROGRAM_VARIABLE = "HOOKTRAIN_PROGRAM"
"""The environment variable in which a parent program passes its own command, for resume hints."""
_EXIT_LOCK = threading.RLock()  # the handler and the watcher thread must not both print


class RunPaused(Exception):
    """`trainer.max_time` has expired, and the run is saved."""


class ResumeHint:
    """Printed if a signal arrives before the run has started."""

    text = ""


@contextmanager
def map_exit_codes() -> Iterator[None]:
    """Convert expected exceptions to exit codes. Any other exception keeps its traceback."""
    _watch_signals()
    try:
        yield
    except (UsageError, RunError) as error:
        print("Error:", plain(error), *getattr(error, "__notes__", ()), file=sys.stderr)
        sys.exit(EXIT_USAGE if isinstance(error, UsageError) else EXIT_FAILED)
    except RunPaused:
        sys.exit(EXIT_PAUSED)
    except KeyboardInterrupt as interrupt:
        sys.exit(128 + (signal.SIGTERM if isinstance(interrupt, Terminated) else signal.SIGINT))
    finally:
        for number in STOP_SIGNALS:  # a late signal must not change the exit code
            signal.signal(number, signal.SIG_IGN)


def _watch_signals() -> None:
    """Python's handlers wait for a blocking call to return, so a thread watches for signals that must exit now."""
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, False)
    signal.set_wakeup_fd(write_descriptor)

    def read_signals() -> None:
        sigint_count = 0
        while number := os.read(read_descriptor, 1)[0]:
            sigint_count += number == signal.SIGINT
            if sigint_count == 2 or signal.getsignal(number) is _exit_immediately:
                _exit_immediately(number, None)

    threading.Thread(target=read_signals, name="hooktrain-signals", daemon=True).start()
    exit_on_signals()


def exit_on_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, _exit_immediately)


def _exit_immediately(number: int, frame: FrameType | None) -> NoReturn:
    """Exit immediately. That is safe, because files are written atomically."""
    _EXIT_LOCK.acquire()
    with suppress(OSError):
        show_cursor = "\x1b[?25h\n" if os.isatty(1) else ""
        os.write(1, f"{show_cursor}Interrupted.\n{ResumeHint.text}".encode(errors="replace"))
    os._exit(128 + number)

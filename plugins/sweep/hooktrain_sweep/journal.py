"""Optuna's journal file, which stays usable after a `kill -9` at any moment."""

from pathlib import Path

import filelock
import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

from core import truncate_log

STUDY_NAME = "search"


class _JournalLock:
    """Optuna's own locks are files, which a killed process leaves behind. The kernel releases this one."""

    def __init__(self, journal: Path) -> None:
        self._journal = journal
        self._lock = filelock.FileLock(journal.with_name(f".{journal.name}.lock"))

    def acquire(self) -> bool:
        self._lock.acquire()
        truncate_log(self._journal, terminator=b"\n")  # an incomplete line would corrupt the next one too
        return True

    def release(self) -> None:
        self._lock.release()


def open_study(path: Path) -> optuna.Study:
    """Load or create the study in the journal at `path`.

    It always minimizes, because its direction is fixed before the first trial reveals the metric's mode.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    storage = JournalStorage(JournalFileBackend(str(path), _JournalLock(path)))  # type: ignore[arg-type]
    if optuna.get_all_study_names(storage):
        return optuna.load_study(study_name=STUDY_NAME, storage=storage)
    return optuna.create_study(study_name=STUDY_NAME, storage=storage)

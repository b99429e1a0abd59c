"""One launch of a trial: what its process runs, and how its exit code is interpreted."""

import signal
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from core.cli.exit_codes import EXIT_PAUSED, ResumeHint, RunPaused, map_exit_codes
from core.cli.hydra_errors import translate_hydra_errors
from core.cli.main import format_command, list_import_paths, resolve_config
from core.common.errors import RunError, UsageError
from core.common.origin import Origin
from core.common.signals import STOP_SIGNALS
from core.sweep.trial import Trial

_INTERRUPTED_CODES = (EXIT_PAUSED, *(code for number in STOP_SIGNALS for code in (128 + number, -number)))
_HYDRA_OVERRIDES = ("hydra.sweep.dir='${run_dir}'", "hydra.sweep.subdir='.'", "hydra.job.chdir=false")


class TrialJob:
    """Self-contained, because it may run on another machine, where the sweep's command line is not available."""

    def __init__(self, trial: Trial, train: Callable[..., Any], thread_count: int | None = None) -> None:
        self.trial, self._train, overrides = trial, train, trial.get_overrides(thread_count)
        self.overrides = [*overrides, *_HYDRA_OVERRIDES]
        self._command, self.import_paths = format_command(overrides), list_import_paths()

    def train(self, config: DictConfig, plugins: dict[str, object], data: object = None) -> Any:
        origin = Origin(self._command, resolve_config(config), Path.cwd(), self.import_paths)
        return self._train(config, origin, data, self.trial.plugins | plugins)

    def run_as_main(self, function: Callable[[], object]) -> None:
        """Run `function` as the main function of the trial's process, and record a failure in its directory."""
        ResumeHint.text = ""
        with map_exit_codes():
            try:
                with translate_hydra_errors():
                    function()
            except RunPaused:
                raise
            except (UsageError, RunError) as error:
                self.trial.record_failure("\n".join([str(error), *getattr(error, "__notes__", ())]))
                raise
            except Exception as error:
                headline = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
                self.trial.record_failure(f"{headline}\n{traceback.format_exc()}")
                raise

    def record_exit(self, code: int) -> None:
        """Update the trial's outcome, and record a failure if the process exited without doing so."""
        outcome = self.trial.read_outcome()
        if code not in _INTERRUPTED_CODES and not outcome.is_done and not outcome.error:
            cause = f"got signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
            self.trial.record_failure(f"Its process {cause}.")
            self.trial.read_outcome()

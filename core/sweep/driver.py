"""Runs a sweep from its start to its leaderboard. A strategy chooses the trials, and a launcher where they run."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from core.cli.exit_codes import ResumeHint, RunPaused
from core.cli.hydra_errors import quote_value
from core.cli.main import UserCommand, format_command
from core.common.arguments import bind_target
from core.common.console import print_field, say
from core.common.errors import RunError, UsageError
from core.common.signals import SignalHandler
from core.sweep import leaderboard
from core.sweep.composer import Composer
from core.sweep.hydra_executor import HydraExecutor
from core.sweep.launchers import Launcher
from core.sweep.local_executor import LocalExecutor
from core.sweep.registry import TrialRegistry
from core.sweep.trial import Point, Trial


def run_sweep(context: HydraContext, train: Callable[..., Any], config: DictConfig) -> None:
    strategy = _instantiate_node(config.hydra.sweeper, "strategy", "hydra.sweeper")
    with ExitStack() as stack:
        strategy(Sweep(context, train, config, stack))


class Sweep:
    """A strategy's interface: it checks points, admits them as trials, and runs those."""

    def __init__(self, context: HydraContext, train: Callable[..., Any], config: DictConfig, stack: ExitStack) -> None:
        self._context, self._train, self._config, self._stack = context, train, config, stack
        if OmegaConf.to_container(config.hydra.sweep)["subdir"] != "${hydra.job.num}":  # type: ignore[call-overload, index]
            raise UsageError("hydra.sweep.subdir cannot be set: trials are numbered, and leaderboard.csv lists them.")
        self._composer, self._launcher = Composer(context, config), _create_launcher(config.hydra.launcher)
        self._trials: list[Trial] = []
        self._max_threads: int | None = None
        self.dir = Path(str(config.hydra.sweep.dir)).expanduser()
        self.command = format_command(["-m", *UserCommand.overrides, f"run_dir={quote_value(str(self.dir))}"])
        self.swept: dict[str, Override] = self._composer.swept
        """The keys that vary, each with its values as Hydra has parsed them."""

    def check(self, choices: Sequence[Mapping[str, str]]) -> list[Point]:
        """Validate the config of each choice, without writing anything.

        Args:
            choices: For each trial, the value of every swept key, in the syntax of an override.

        Raises:
            UsageError: If any config is invalid.
        """
        points = self._composer.check_choices(choices, len(self._trials))
        self._max_threads = max([self._max_threads or 0, *(point.threads or 0 for point in points)]) or None
        return points

    def create_unchecked_point(self, choice: Mapping[str, str]) -> Point:
        """Return a point for a choice that `check` rejects, so that only its own trial fails."""
        return self._composer.create_unchecked_point(choice)

    def lock_directory(self) -> Path:
        """Create and lock the sweep's directory, and return it."""
        return self._registry.directory

    def admit(self, points: Sequence[Point]) -> list[Trial]:
        """Return each point's trial, in its existing directory or in a new one. Equal points share a trial."""
        trials, numbers = {trial.number: trial for trial in self._trials}, self._registry.assign_numbers(points)
        for number, point in zip(numbers, points, strict=True):
            if number not in trials:
                trials[number] = Trial(number, point, self.dir / str(number))
                trials[number].read_outcome()
                self._trials.append(trials[number])
        return [trials[number] for number in dict.fromkeys(numbers)]

    def run(self, trials: Iterable[Trial], count: int, batch_size: int | None = None) -> None:
        """Run the trials that are not done, and print the leaderboard.

        Args:
            trials: A trial is taken only when it can start, so a generator may choose it by the outcomes so far.
            count: The total number of trials.
            batch_size: How many trials a Hydra launcher gets at a time, by default all.

        Raises:
            RunError: If any trial failed.
        """
        print_field("Sweep", f"{count} {'trial' if count == 1 else 'trials'} in {self.dir}/")
        print_field("Command", self.command)
        if done_count := sum(trial.outcome.is_done for trial in self._trials):
            say(f"Skipping {done_count} that {'is' if done_count == 1 else 'are'} done.")
        ResumeHint.text = f"Resume   {self.command}\n"
        signals, pending = SignalHandler(), _filter_pending(trials)
        try:
            with signals.defer_signals():
                if self._launcher:
                    executor = LocalExecutor(self._launcher, self._context, self._composer, self._train, signals)
                    executor.run_trials(pending, self._launcher.slots(count, self._max_threads), self._trials)
                else:
                    hydra_executor = HydraExecutor(self._context, self._config, self._train, signals)
                    hydra_executor.run_trials(pending, batch_size, self.dir)
        finally:
            leaderboard.report_leaderboard(self._trials, self.dir / "leaderboard.csv")
        statuses = [trial.outcome.status for trial in self._trials]
        if signals.pending or not all(trial.outcome.is_done for trial in self._trials):
            print_field("Resume", self.command)
        signals.raise_pending()
        if "failed" in statuses:
            raise RunError(f"{statuses.count('failed')} of {len(statuses)} trials failed.")
        if {"interrupted", "waiting"} & set(statuses):
            raise RunPaused

    @functools.cached_property
    def _registry(self) -> TrialRegistry:
        return self._stack.enter_context(closing(TrialRegistry(self.dir)))


def _filter_pending(trials: Iterable[Trial]) -> Iterator[Trial]:
    seen = set()
    for trial in trials:
        if trial not in seen and not trial.outcome.is_done:
            seen.add(trial)
            trial.reset_outcome()
            yield trial


def _create_launcher(node: DictConfig) -> Launcher | None:
    """Return None for a Hydra launcher plugin."""
    if (target := node["_target_"]).endswith(".BasicLauncher"):
        return Launcher()
    return None if target.startswith("hydra_plugins.") else _instantiate_node(node, "_target_", "hydra.launcher")


def _instantiate_node(node: DictConfig, class_key: str, key: str) -> Any:
    arguments = {str(name): node[name] for name in node if name not in (class_key, "params")}
    return bind_target(arguments | {"_target_": node[class_key]}, key)()

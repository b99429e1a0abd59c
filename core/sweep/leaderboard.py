"""Reports each trial as it starts and ends, and finally the ranking."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from core.cli.main import format_command
from core.common.console import figure, format_best, format_duration, plain, print_field, say
from core.common.settings import to_sort_key
from core.storage.atomic import write_csv
from core.sweep.trial import Trial, shorten_number

_STATUS_ORDER = {"interrupted": 1, "waiting": 2, "failed": 3}


def print_trial_start(trial: Trial) -> None:
    say(plain(f"\nTrial {trial.number}  ", "bold cyan") + plain(trial.format_settings()))


def print_trial_end(trial: Trial, *, with_details: bool) -> None:
    outcome, parts = trial.outcome, [trial.format_settings()]
    parts += [] if outcome.value is None else [f"{outcome.metric} {figure(outcome.value)}"]
    parts += [] if outcome.seconds is None else [format_duration(outcome.seconds)]
    say(Text.assemble((f"Trial {trial.number} ", "bold"), outcome.format_status(), "  ", plain("  ".join(parts))))
    headline, _, details = outcome.error.partition("\n")
    if headline and with_details:
        say(details if details.startswith("Traceback") else outcome.error)
        print_field("Output", str(trial.log_path))
    elif headline:
        say(headline)


def report_leaderboard(trials: Sequence[Trial], path: Path) -> None:
    for trial in trials:
        trial.read_outcome()
    if ranking := rank_trials(trials):
        write_leaderboard(path, ranking)
        print_leaderboard(ranking)
        print_field("Files", str(path))


def rank_trials(trials: Sequence[Trial]) -> list[Trial]:
    """Sort best first and failed last. Trials are grouped by metric, since different metrics are not comparable."""
    objectives = list(dict.fromkeys(map(_get_objective, trials)))

    def get_sort_key(trial: Trial) -> tuple[float, ...]:
        outcome, group = trial.outcome, objectives.index(_get_objective(trial))
        value = to_sort_key(outcome.value or 0.0, outcome.mode)
        return _STATUS_ORDER.get(outcome.status, 0), outcome.value is None, group, value, trial.number

    return sorted(trials, key=get_sort_key)


def write_leaderboard(path: Path, ranking: Sequence[Trial]) -> None:
    rows = []
    header = ["trial", "status", "value", "metric", "step", "seconds", *ranking[0].point.swept_values, "error"]
    for trial in ranking:
        outcome, seconds = trial.outcome, trial.outcome.seconds and round(trial.outcome.seconds, 2)
        results = [trial.number, outcome.status, outcome.value, outcome.metric, outcome.step, seconds]
        rows.append([*results, *trial.point.swept_values.values(), outcome.error.partition("\n")[0]])
    write_csv(path, [header, *rows])


def print_leaderboard(ranking: Sequence[Trial]) -> None:
    objectives = {_get_objective(trial) for trial in ranking if trial.outcome.metric}
    winners: dict[object, Trial] = {}
    for trial in ranking:
        if trial.outcome.is_done and trial.outcome.value is not None:
            winners.setdefault(_get_objective(trial), trial)

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("Trial", justify="right", no_wrap=True)
    for key in ranking[0].point.swept_values:
        table.add_column(plain(key.replace(".", ".\n")), overflow="fold")
    for title in (str(next(iter(objectives))[0]) if len(objectives) == 1 else "Best", "Step", "Time"):
        table.add_column(plain(title), justify="right", no_wrap=True)
    table.add_column("Status", no_wrap=True)
    for trial in ranking:
        outcome = trial.outcome
        cells = [
            trial.number,
            *map(shorten_number, trial.point.swept_values.values()),
            "" if outcome.value is None else f"{outcome.metric} " * (len(objectives) > 1) + figure(outcome.value),
            "" if outcome.step is None else f"{outcome.step:,}",
            "" if outcome.seconds is None else format_duration(outcome.seconds),
        ]
        table.add_row(*map(plain, cells), outcome.format_status(), style="bold" if trial in winners.values() else None)
    for renderable in ("", table, ""):
        say(renderable)

    counts = Counter(trial.outcome.status for trial in ranking)
    print_field("Trials", ", ".join(f"{count} {status}" for status, count in counts.items()))
    for trial in (trial for trial in ranking if trial.outcome.error):
        print_field("Failed", f"trial {trial.number}: {trial.outcome.error.splitlines()[0]}")
    for trial in winners.values():
        outcome = trial.outcome
        print_field("Winner", f"trial {trial.number}, {format_best(outcome.mode, outcome.metric, outcome.value)}")
        print_field("", format_command(trial.get_overrides()))
    if not winners and any(trial.outcome.is_done for trial in ranking):
        print_field("Winner", "none: trials are ranked by validation, and the data has no validation split")


def _get_objective(trial: Trial) -> tuple[str | None, str | None]:
    return trial.outcome.metric, trial.outcome.mode

"""Hyperparameter search with `hydra/sweeper=search`."""

import pytest
from optuna.trial import TrialState

from hooktrain_sweep.journal import open_study
from support import read_history, read_summary
from sweep_support import (
    TRIAL_STEP_COUNT,
    is_alive,
    read_launches,
    read_leaderboard,
    read_statuses,
    run_sweep,
    start_sweep,
    wait_until,
)

SEARCH_OVERRIDES = ["hydra/sweeper=search", "optimizer=sgd", "trainer.monitor=loss"]


def read_leaderboard_without_timings(directory):
    return [row | {"seconds": None} for row in read_leaderboard(directory)]


@pytest.mark.slow
def test_search_resumed_after_sigkill_matches_uninterrupted_search(tmp_path):
    arguments = [
        *SEARCH_OVERRIDES,
        "optimizer.learning_rate=tag(log,interval(1e-4,0.3))",
        "+plugins.fault.mode=sleep",
        "hydra.sweeper.n_trials=6",
        "hydra.sweeper.startup_trials=2",
    ]
    uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "resumed"
    for directory in (uninterrupted, resumed):
        directory.mkdir()
        (directory / "disable-faults").touch()
    run_sweep(uninterrupted, *arguments)
    assert {"finished", "pruned"} == set(read_statuses(uninterrupted))
    unpruned_trial = read_statuses(uninterrupted).index("finished", 1)

    with start_sweep(resumed, *arguments) as process:
        wait_until((resumed / f"sweep/{unpruned_trial}").exists)
        (resumed / "disable-faults").unlink()
        wait_until((resumed / f"sleeping-{unpruned_trial}").exists)
        process.kill()
    wait_until(lambda: not is_alive(read_launches(resumed)[-1].pid))
    with (resumed / "sweep/search.jsonl").open("a") as journal:
        journal.write('{"op_code":4,"wor')  # a record truncated by the kill
    (resumed / "disable-faults").touch()
    run_sweep(resumed, *arguments)

    assert read_leaderboard_without_timings(resumed) == read_leaderboard_without_timings(uninterrupted)
    assert [launch.trial for launch in read_launches(resumed)] == sorted([*range(6), unpruned_trial])
    for trial in open_study(resumed / "sweep/search.jsonl").trials:
        run_dir = resumed / f"sweep/{trial.number}"
        assert trial.value == min(row["loss"] for row in read_history(run_dir, "val"))
        assert (read_summary(run_dir)["step"] < TRIAL_STEP_COUNT) == (trial.state == TrialState.PRUNED)

    run_sweep(resumed, *arguments, "seed=1", exit_code=2)


def test_small_search_space_is_enumerated_once_and_nan_trial_fails(tmp_path):
    arguments = ["optimizer.learning_rate=choice(0.1,1e38,0)", "hydra/launcher=fork", "hydra.sweeper.pruner=null"]
    run_sweep(tmp_path, *SEARCH_OVERRIDES, *arguments, "trainer.monitor=accuracy", exit_code=1)

    rows = read_leaderboard(tmp_path)
    assert [(row["optimizer.learning_rate"], row["status"]) for row in rows] == [
        ("0.1", "finished"),
        ("0", "finished"),
        ("1e+38", "failed"),
    ]
    study = open_study(tmp_path / "sweep/search.jsonl")
    assert sorted(trial.state.name for trial in study.trials) == ["COMPLETE", "COMPLETE", "FAIL"]
    assert study.best_params == {"optimizer.learning_rate": "0.1"}

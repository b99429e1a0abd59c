"""Ranking trials from the directories of real runs."""

from core.sweep import Point, Trial, leaderboard
from core.testing import tiny_data, tiny_trainer
from support import build_scripted_trainer


def load_trial(sweep_directory, number):
    trial = Trial(number, Point({"key": "x"}, [], str(number)), sweep_directory / str(number))
    trial.read_outcome()
    return trial


def test_trials_are_ranked_per_metric_with_failures_last(tmp_path):
    runs = [([float("nan")], "min"), ([0.5], "min"), ([0.1], "max"), ([0.2], "min"), ([0.9], "max")]
    for number, (validation_losses, mode) in enumerate(runs):
        build_scripted_trainer(tmp_path / str(number), validation_losses, mode=mode).fit()
    data = tiny_data()
    data.val = {}
    tiny_trainer(tmp_path / "5", data=data, duration=1).fit()

    ranking = leaderboard.rank_trials([load_trial(tmp_path, number) for number in range(7)])

    assert [trial.number for trial in ranking] == [3, 1, 4, 2, 5, 6, 0]
    assert [trial.outcome.status for trial in ranking[-3:]] == ["finished", "waiting", "failed"]
    assert ranking[-3].outcome.value is None  # test metrics do not substitute for a validation metric

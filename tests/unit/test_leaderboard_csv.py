"""The CSV file of a sweep's leaderboard."""

import csv

from core.sweep import Point, Trial, leaderboard


def test_csv_escapes_spreadsheet_formulas(tmp_path):
    values = ["=1+1", "@SUM(A1)", "+cmd", "-2+3", "-1e-3", "[1,2]"]
    trials = [
        Trial(number, Point({"key": value}, [], str(number)), tmp_path / str(number))
        for number, value in enumerate(values)
    ]
    for trial in trials:
        trial.read_outcome()
    leaderboard.write_leaderboard(tmp_path / "leaderboard.csv", trials)
    with (tmp_path / "leaderboard.csv").open(newline="") as file:
        cells = [row["key"] for row in csv.DictReader(file)]
    assert cells == ["'=1+1", "'@SUM(A1)", "'+cmd", "'-2+3", "-1e-3", "[1,2]"]

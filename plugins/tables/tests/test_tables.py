"""Command-line tests of the installed distribution. They need only the core, tables and pytest."""

import json
import subprocess
import sys

import pytest


def run_module(directory, module, *arguments):
    return subprocess.run([sys.executable, "-m", module, *arguments], cwd=directory, capture_output=True, text=True)


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text())


def write_csv(path, header, rows):
    path.write_text("\n".join(",".join(map(str, row)) for row in [header, *rows]) + "\n")


def make_fruit_rows(indices):
    return [(f"{i:03}", 100 + 50 * (i % 2) + i % 7, "ab"[i % 3 > 0], ["plum", "pear"][i % 2]) for i in indices]


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")
    write_csv(directory / "fruit.csv", ["id", "grams", "farm", "kind"], make_fruit_rows(range(60)))
    write_csv(directory / "test.csv", ["id", "grams", "farm", "kind"], make_fruit_rows(range(60, 70)))
    arguments = ["data=table", "data.path=fruit.csv", "data.target=kind", "data.test_path=test.csv", "run_dir=run"]
    result = run_module(directory, "core.train", *arguments, "trainer.duration=10ep")
    assert result.returncode == 0, result.stderr
    return directory, result.stdout


class TestConformance:
    def test_plugin_list_includes_table_option(self, tmp_path):
        assert "data=table" in run_module(tmp_path, "core.plugins").stdout

    def test_train_on_csv_file(self, trained_run):
        directory, output = trained_run
        assert 'Classification of "kind" into 2 classes: pear, plum' in output
        assert read_summary(directory / "run")["metrics"]["test/accuracy"] == 1

    def test_evaluate_scores_all_new_rows_with_stored_encoding(self, trained_run):
        directory, _ = trained_run
        # Every row has a pear's weight. If the scaling were refitted, half would be classified as plums.
        rows = [(kind, "a", 150 + i) for i, kind in enumerate(["pear", "pear", "pear", "plum"])]
        write_csv(directory / "new.csv", ["Kind", "FARM", " grams"], rows)
        result = run_module(directory, "core.evaluate", "run_dir=run", "data.path=new.csv", "out_dir=scored")
        assert result.returncode == 0, result.stderr
        assert read_summary(directory / "scored")["metrics"]["test/accuracy"] == 0.75

    def test_invalid_setting_exits_without_traceback(self, tmp_path):
        result = run_module(
            tmp_path, "core.train", "data=table", "data.path=a.csv", "data.target=y", "data.kind=cluster"
        )
        assert result.returncode == 2
        assert "data.kind" in result.stderr and "Traceback" not in result.stderr


def test_regression_task_treats_integer_target_as_continuous(tmp_path):
    write_csv(tmp_path / "stars.csv", ["x", "stars"], [(i % 5, 1 + i % 5) for i in range(40)])
    arguments = ["data=table", "data.path=stars.csv", "data.target=stars", "trainer.duration=1ep", "run_dir=run"]
    result = run_module(tmp_path, "core.train", *arguments, "task=regression")
    assert 'Regression of "stars"' in result.stdout, result.stderr
    assert "test/mae" in read_summary(tmp_path / "run")["metrics"]

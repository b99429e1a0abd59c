import base64
import csv
import json
import re
from html.parser import HTMLParser

import keras
import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

import core
from core.testing import At, Conformance, Crash, FakeClock, crash, interrupt, tiny_data, tiny_model, tiny_trainer
from hooktrain_report import Report


class TestConformance(Conformance):
    def plugin(self):
        return Report()

    def outcome(self, run_dir):
        file_contents = [(run_dir / "report" / name).read_bytes() for name in ("metrics.csv", "curves.png")]
        return super().outcome(run_dir), file_contents


class ParsedPage(HTMLParser):
    """The tags and text of a run's report, and its tables' cells by the tables' CSS class."""

    def __init__(self, run_dir):
        super().__init__()
        self.tags, self.text, self.tables, self._row = [], "", {}, None
        self.feed((run_dir / "report/index.html").read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if tag == "table":
            self._table = []
            self.tables.setdefault(dict(attrs).get("class"), []).append(self._table)
        elif tag == "tr":
            self._row = []
            self._table.append(self._row)

    def handle_endtag(self, tag):
        if tag == "tr":
            self._row = None

    def handle_data(self, data):
        self.text += data
        if self._row is not None and data.strip():
            self._row.append(data)


@pytest.fixture
def saved_figures(monkeypatch):
    """The matplotlib figures saved during the test, in order."""
    from matplotlib.figure import Figure

    figures, original_savefig = [], Figure.savefig

    def record_and_save(figure, *args, **kwargs):
        figures.append(figure)
        original_savefig(figure, *args, **kwargs)

    monkeypatch.setattr(Figure, "savefig", record_and_save)
    return figures


def get_subplots(figure):
    return {axes.get_title("left"): axes for axes in figure.axes}


def build_per_class_task(**options):
    return core.Supervised(tiny_model(), keras.optimizers.Adam(0.02), metrics=["accuracy", "per_class"], **options)


def read_history(run_dir):
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def read_csv(run_dir):
    with (run_dir / "report/metrics.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_curves_and_csv_match_history(tmp_path, saved_figures):
    best_step = tiny_trainer(tmp_path, Report()).fit()["best"]["step"]
    rows = read_history(tmp_path)
    assert [{column: value for column, value in row.items() if value} for row in read_csv(tmp_path)] == [
        {column: str(value) for column, value in row.items()} for row in rows
    ]
    assert list(get_subplots(saved_figures[-1])) == ["loss", "accuracy"]
    *lines, best_step_line = get_subplots(saved_figures[-1])["loss"].lines
    for line, split in zip(lines, ["train", "val", "test"], strict=True):
        assert line.get_xydata().tolist() == [[row["step"], row["loss"]] for row in rows if row["split"] == split]
    assert list(best_step_line.get_xdata()) == [best_step, best_step]


def test_plots_selected_curves(tmp_path, saved_figures):
    tiny_trainer(tmp_path, Report(["f1/*", "learning_rate"]), task=build_per_class_task(), duration=2).fit()
    assert list(get_subplots(saved_figures[-1])) == ["f1/red", "f1/green", "f1/blue", "learning_rate"]


def test_marks_phases(tmp_path, saved_figures):
    task = core.Supervised(tiny_model(), phases=[core.Phase("head $^$", 6, ["head"]), core.Phase("all", 4)])
    tiny_trainer(tmp_path, Report(), task=task).fit()
    axes = get_subplots(saved_figures[-1])["loss"]
    assert [(text.get_text(), text.xy[0]) for text in axes.texts] == [("head $^$", 0), ("all", 6)]
    assert read_csv(tmp_path)[0]["phase"] == "head $^$"


def test_updates_at_refresh_interval_not_at_every_evaluation(tmp_path, saved_figures):
    clock = FakeClock()
    tiny_trainer(tmp_path, clock, Report(refresh="10s"), clock=clock, eval_every=1, log_every=1, duration=25).fit()
    assert [get_subplots(figure)["loss"].lines[0].get_xdata()[-1] for figure in saved_figures] == [10, 20, 25]


def test_slow_update_delays_next_update(tmp_path, monkeypatch):
    clock, plotted_steps = FakeClock(), []

    def plot_slowly(rows, *_):
        plotted_steps.append(rows[-1]["step"])
        clock.now += 0.59  # 3% of just under 20 one-second steps

    monkeypatch.setattr("hooktrain_report.curves.plot_curves", plot_slowly)
    tiny_trainer(tmp_path, clock, Report(refresh="1s"), clock=clock, log_every=1, duration=30).fit()
    assert plotted_steps[:-1] == [1, 21]


def test_per_class_tables_describe_best_step_after_resume(tmp_path):
    settings = {"monitor": "loss", "mode": "max"}  # makes the first evaluation the best
    with pytest.raises(KeyboardInterrupt):
        tiny_trainer(tmp_path, Report(), At(16, interrupt), task=build_per_class_task(), **settings).fit()
    assert "Interrupted" in ParsedPage(tmp_path).text
    assert tiny_trainer(tmp_path, Report(), task=build_per_class_task(), **settings).fit()["best"]["step"] == 7
    page, model, data = ParsedPage(tmp_path), core.load(tmp_path), tiny_data()
    for split_index, split in enumerate([data.val["val"], data.test["test"]]):
        predictions = np.argmax(model(split.inputs), -1)
        matrix, class_metrics = (
            np.array([row[1:] for row in page.tables[css_class][split_index][1:4]], float)
            for css_class in ("matrix", "classes")
        )
        assert matrix.tolist() == confusion_matrix(split.targets, predictions).tolist()
        expected = precision_recall_fscore_support(split.targets, predictions, zero_division=0)
        np.testing.assert_allclose(class_metrics, np.transpose(expected), atol=1e-4)


def test_misclassification_list_replaces_large_confusion_matrix(tmp_path):
    labels = np.array([0, 1, 1, 1, 2, 2])
    split = 50 * np.eye(50, dtype="float32")[[0, 7, 7, 1, 9, 2]], labels
    model = keras.Sequential([keras.Input((50,)), keras.layers.Dense(50, kernel_initializer="identity")])
    task = core.Supervised(model, metrics=["per_class"])
    tiny_trainer(tmp_path, Report(), task=task, data=core.Data(split, split), duration=1).fit()
    assert ParsedPage(tmp_path).tables["mistakes"][0][1:] == [["1", "7", "2"], ["2", "9", "1"]]


def test_user_text_is_escaped_and_page_is_self_contained(tmp_path):
    class_names, metric_name = ["<script>alert(1)</script>", r"$\nosuch$", '"><img src=x>'], r"=1+$\nosuch$<b>"
    base_data = tiny_data()
    data = core.Data(base_data.train, base_data.val, classes=class_names)
    task = build_per_class_task(evaluators=[core.Evaluator(lambda *_: -1.0, name=metric_name, mode="max")])
    tiny_trainer(tmp_path, Report(["*"]), task=task, data=data, duration=1).fit()
    page = ParsedPage(tmp_path)
    assert page.tables["matrix"][0][0] == class_names
    assert metric_name in page.text
    assert not {"script", "b", "link"} & {tag for tag, _ in page.tags}
    curves_base64 = base64.b64encode((tmp_path / "report/curves.png").read_bytes()).decode()
    links = [attrs[key] for _, attrs in page.tags for key in ("src", "href") if key in attrs]
    assert links == [f"data:image/png;base64,{curves_base64}"]
    assert read_csv(tmp_path)[-1][f"'{metric_name}"] == "-1.0"


def test_resume_discards_report_of_failed_launch(tmp_path):
    with pytest.raises(Crash):
        tiny_trainer(tmp_path, Report(), At(11, crash)).fit()
    assert re.search(r"Failed\s+at step 11.*Crash: at step 11", ParsedPage(tmp_path).text, re.DOTALL)
    observed = {}

    def inspect_files(run):
        observed["page_exists"] = (tmp_path / "report/index.html").exists()
        observed["last_csv_step"] = read_csv(tmp_path)[-1]["step"]

    tiny_trainer(tmp_path, Report(), At(8, inspect_files)).fit()
    assert observed == {"page_exists": False, "last_csv_step": "7"}


def test_reports_run_without_validation_and_standalone_evaluation(tmp_path):
    tiny_trainer(tmp_path / "run", Report(), data=core.Data(tiny_data().train), duration=2).fit()
    assert (tmp_path / "run/report/curves.png").read_bytes().startswith(b"\x89PNG")
    tiny_trainer(tmp_path / "evaluation", Report(), task=build_per_class_task()).score(tmp_path / "run")
    assert len(ParsedPage(tmp_path / "evaluation").tables["matrix"]) == 2


def test_non_finite_metric_is_plotted_as_gap(tmp_path, saved_figures):
    task = core.Supervised(tiny_model(), evaluators=[core.Evaluator(lambda *_: np.nan, name="undefined", mode="min")])
    tiny_trainer(tmp_path, Report(), task=task, monitor="loss", duration=1).fit()
    assert np.isnan(get_subplots(saved_figures[-1])["undefined"].lines[0].get_ydata()).all()
    assert ["undefined", "nan", "nan"] in ParsedPage(tmp_path).tables[None][0]


def test_warns_about_unmatched_curve_pattern(tmp_path, capsys):
    tiny_trainer(tmp_path, Report(["loss", "acuracy"]), duration=1).fit()
    assert '"acuracy"' in capsys.readouterr().out


def test_refresh_must_be_wall_time():
    with pytest.raises(core.UsageError, match=r"plugins\.report\.refresh"):
        Report(refresh="1ep")

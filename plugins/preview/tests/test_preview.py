import io
import re

import keras
import numpy as np
import pytest
from rich.console import Console

import core
from core.testing import Conformance, FakeClock, tiny_data, tiny_model, tiny_trainer
from hooktrain_preview import Preview
from hooktrain_preview.formatting import format_value
from hooktrain_preview.layout import ExampleTable


class TestConformance(Conformance):
    def plugin(self):
        return Preview(every=1)


def render_lines(columns, **console_options):
    file = io.StringIO()
    Console(file=file, width=80, **{"color_system": None} | console_options).print(ExampleTable("title", columns, 200))
    return [line.rstrip() for line in file.getvalue().rstrip().splitlines()[1:]]


def read_titles(capsys):
    return re.findall(r"^\w+ at step .*", capsys.readouterr().out, re.MULTILINE)


def test_prints_first_examples_with_predictions_of_best_weights(tmp_path, capsys):
    tiny_trainer(tmp_path, Preview(every=None), eval_batch_size=4).fit()
    _, header, _, *rows = capsys.readouterr().out.strip().splitlines()
    val, class_names = tiny_data().val["val"], ["red", "green", "blue"]
    predictions = np.argmax(core.load(tmp_path)(val.inputs), -1)
    expected = [
        [str(i), class_names[target], class_names[prediction], *["✗"] * (prediction != target)]
        for i, (target, prediction) in enumerate(zip(val.targets[:15].tolist(), predictions.tolist(), strict=False))
    ]
    assert header.split() == ["id", "input", "label", "prediction"]
    assert [[row.split()[0], *row.split()[5:]] for row in rows] == expected


def test_prints_selected_series_and_splits(tmp_path, capsys):
    task = core.Supervised(tiny_model(), postprocess=[core.Derive("double", lambda target: 2 * target, "target")])
    tiny_trainer(tmp_path, Preview(99, ["double", "id"], ["test"]), task=task, duration=1).fit()
    title, header, _, *rows = capsys.readouterr().out.strip().splitlines()
    assert (title, header.split()) == ("test at step 1 (best checkpoint)", ["double", "id"])
    assert [row.split() for row in rows] == [[str(2 * ((71 + i) % 3)), str(i)] for i in range(13)]


def test_prints_at_most_one_preview_per_period(tmp_path, capsys):
    clock = FakeClock()
    best_step = tiny_trainer(tmp_path, clock, Preview(every="10s"), clock=clock, eval_every=4).fit()["best"]["step"]
    assert read_titles(capsys) == ["val at step 4", "val at step 16", f"val at step {best_step} (best checkpoint)"]


def test_prints_every_split_when_scoring(tmp_path, capsys):
    tiny_trainer(tmp_path / "run", duration=2).fit()
    tiny_trainer(tmp_path / "scores", Preview()).score(tmp_path / "run")
    assert read_titles(capsys) == ["val at step 2", "test at step 2"]


def test_prints_column_for_each_input(tmp_path, capsys):
    inputs = {name: keras.Input((1,), name=name) for name in "ab"}
    model = keras.Model(inputs, keras.layers.Dense(1)(inputs["a"] + inputs["b"]))
    split = {"a": np.array([[1.5]]), "b": np.array([[2.5]])}, np.array([4.0]), np.array([0.5])
    task, data = core.Supervised(model), core.Data(split, split, regression=True)
    tiny_trainer(tmp_path, Preview(every=None), task=task, data=data, duration=1).fit()
    _, header, _, row = capsys.readouterr().out.strip().splitlines()
    assert header.split() == ["id", "input.a", "input.b", "target", "output"]
    assert row.split()[:4] == ["0", "1.5", "2.5", "4"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"series": ["predicton"]}, 'Did you mean "prediction"'),
        ({"splits": ["train"]}, "val, test"),
        ({"examples": 0}, "plugins.preview.examples"),
        ({"every": "often"}, "plugins.preview.every"),
    ],
)
def test_configuration_error_is_raised_before_training(tmp_path, settings, message):
    with pytest.raises(core.UsageError, match=message):
        tiny_trainer(tmp_path, Preview(**settings)).fit()
    assert not list(tmp_path.glob("checkpoints/*"))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.float32(0.123456), "0.1235"),
        (123456.7, "123457"),
        (np.array([7, 7, 3, 0, 0, 0, 0, 0]), "7 7 3 0×5"),
        (np.array(["K", "AE", "T", "", ""], object), "K AE T"),
        (np.arange(1000.0), "0 1 2 3 … (1,000)"),
        (np.arange(600.0).reshape(100, 6), "100 × 6, 0 to 599"),
        (np.zeros((0, 3)), ""),
        ("x" * 30, "x" * 19 + "…"),
        (b"caf\xc3\xa9\n", "café\\n"),
    ],
)
def test_format_value_returns_single_line(value, expected):
    assert format_value(value, 20) == expected


def test_markup_is_literal_and_control_characters_are_escaped():
    lines = render_lines({"[red]name": ["[bold]a[/] :smile: \x1b[2J"]})
    assert (lines[0], lines[2]) == ("[red]name", "[bold]a[/] :smile: \\x1b[2J")


def test_single_long_column_wraps_without_truncation():
    words = [f"word{i}" for i in range(25)]
    lines = render_lines({"id": [0], "input": [" ".join(words)], "label": ["positive"]})
    assert lines[0].split() == ["id", "input", "label"]
    assert re.findall(r"word\d+", "\n".join(lines)) == words


def test_long_sequences_are_stacked_vertically():
    tokens = " ".join(map(str, range(10, 30)))
    lines = render_lines({"target": [np.arange(10, 30)], "prediction": [np.arange(10, 30)]})
    assert lines == [f"target      {tokens}", f"prediction  {tokens}"]


def test_images_are_rendered_side_by_side():
    left_half_white = np.zeros((28, 28, 1), "uint8")
    left_half_white[:, :14] = 255
    lines = render_lines({"input": [left_half_white, 255 - left_half_white], "target": [1, 2]})
    assert lines[1:6] == [" " * 8 + "█" * 6 + " " * 14 + "█" * 6] * 5
    assert lines[6].split() == ["target", "1", "2"]


def test_images_use_color_in_truecolor_terminal():
    red_image = np.zeros((9, 9, 3)) + np.array([1, 0, 0])
    lines = render_lines({"input": [red_image]}, color_system="truecolor", no_color=False)
    assert "".join(lines).count("38;2;255;0;0;48;2;255;0;0m▀") == 5 * 9

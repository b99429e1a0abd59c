import contextlib
import json
import re
import subprocess
import sys
import time
import urllib.request

import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import core
from core.testing import At, Conformance, Crash, crash, tiny_model, tiny_trainer
from hooktrain_tb import TensorBoard
from hooktrain_tb.capture import SummaryCapture
from hooktrain_tb.histograms import build_histogram_summary


class TestConformance(Conformance):
    def plugin(self):
        return TensorBoard(histograms=True)

    def outcome(self, run_dir):
        return {split: read_scalars(run_dir, split, "loss") for split in ("train", "val", "test")}


def load_events(run_dir, split):
    unlimited_sizes = {"scalars": 0, "tensors": 0}
    return EventAccumulator(str(run_dir / "tb" / split), unlimited_sizes).Reload()


def read_scalars(run_dir, split, tag):
    return [(event.step, event.value) for event in load_events(run_dir, split).Scalars(tag)]


def poll_plugin_route(server_url, route, is_complete):
    for _ in range(150):
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{server_url}data/plugin/{route}") as response:
            if is_complete(body := json.load(response)):
                return body
        time.sleep(0.2)
    pytest.fail(f"Timed out waiting for TensorBoard to serve {route}")


def test_scalars_of_each_split_match_history(tmp_path):
    tiny_trainer(tmp_path, TensorBoard()).fit()
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    for split, tag in [("train", "loss"), ("train", "learning_rate"), ("val", "accuracy")]:
        expected = [(row["step"], pytest.approx(row[tag])) for row in rows if row["split"] == split]
        assert read_scalars(tmp_path, split, tag) == expected
    assert all(throughput > 0 for _, throughput in read_scalars(tmp_path, "train", "examples_per_second"))
    assert {"MatMul", "AssignSubVariableOp"} <= {node.op for node in load_events(tmp_path, "train").Graph().node}


@pytest.mark.parametrize("clock_skew_seconds", [0, 3600])
def test_event_files_sort_in_launch_order_despite_clock_skew(tmp_path, monkeypatch, clock_skew_seconds):
    for launch_index, duration in enumerate([5, 10, 15]):
        monkeypatch.setattr(time, "time", lambda index=launch_index: 2e9 - index * clock_skew_seconds)
        tiny_trainer(tmp_path, TensorBoard(graph=False), duration=duration).fit()
    paths = sorted((tmp_path / "tb/train").iterdir())
    steps = [[event.step for event in EventAccumulator(str(path)).Reload().Scalars("loss")] for path in paths]
    assert steps == [[5], [10], [15]]


def test_x_axis_can_count_examples(tmp_path):
    tiny_trainer(tmp_path, TensorBoard(x_axis="examples", graph=False)).fit()
    assert [example_count for example_count, _ in read_scalars(tmp_path, "val", "loss")] == [50, 100, 150]


def test_writes_histograms_and_custom_summaries(tmp_path):
    @tf.function(autograph=False)
    def write_traced_summary(value):
        tf.summary.scalar("largest", value)

    class SummarizingTask(core.Supervised):
        def summarize(self, split, series):
            write_traced_summary(tf.constant(series["output"].max()))
            tf.summary.image("inputs", series["input"].reshape(-1, 2, 2, 1))
            tf.summary.text("first", series["label"][0])
            tf.summary.histogram("logits", series["output"])

    tiny_trainer(tmp_path, TensorBoard(histograms=True), task=SummarizingTask(tiny_model())).fit()
    for tag in ("largest", "inputs", "first", "logits"):
        assert [event.step for event in load_events(tmp_path, "val").Tensors(tag)] == [7, 14, 21]
    assert [event.step for event in load_events(tmp_path, "train").Tensors("hidden/kernel")] == [7, 14, 21]


@pytest.mark.parametrize(
    "values",
    [np.random.RandomState(0).normal(size=(40, 25)), [2.0, 2.0], [], [1.0, np.nan]],
    ids=["normal", "constant", "empty", "nan"],
)
def test_histogram_matches_tf_summary(values):
    with contextlib.closing(SummaryCapture()) as capture:
        with capture.as_default(0):
            tf.summary.histogram("dense/kernel", values)
        (event,) = capture.read_new_events()
    (expected,), (actual,) = event.summary.value, build_histogram_summary("dense/kernel", values).value
    assert (actual.tag, actual.metadata) == (expected.tag, expected.metadata)
    np.testing.assert_allclose(
        tf.make_ndarray(actual.tensor), tf.make_ndarray(expected.tensor), atol=1e-12, strict=True
    )


@pytest.mark.parametrize("load_fast", ["true", "false"])
@pytest.mark.slow
def test_tensorboard_server_shows_each_step_once_after_crash(tmp_path, load_fast):
    with pytest.raises(Crash):
        tiny_trainer(tmp_path, TensorBoard(), At(13, crash)).fit()
    tiny_trainer(tmp_path, TensorBoard()).fit()
    flags = [f"--logdir={tmp_path}", "--host=127.0.0.1", "--port=0", f"--load_fast={load_fast}"]
    with subprocess.Popen(
        [sys.executable, "-m", "tensorboard.main", *flags], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(match[0] for line in server.stderr if (match := re.search(r"http://127\S+/", line)))
            points = poll_plugin_route(
                url, "scalars/scalars?run=tb/train&tag=loss", lambda points: points and points[-1][1] == 21
            )
            assert [step for _, step, _ in points] == [5, 10, 15, 20, 21]
            assert poll_plugin_route(url, "graphs/info", bool)["tb/train"]["run_graph"]
        finally:
            server.terminate()

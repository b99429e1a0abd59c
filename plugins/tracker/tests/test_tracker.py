import json
import socket
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl

import pytest

import core
from core.testing import At, Conformance, Crash, FakeClock, crash, interrupt, tiny_trainer
from hooktrain_tracker import Tracker
from hooktrain_tracker.dashboard import DashboardClient, parse_url


class TestConformance(Conformance):
    def plugin(self):
        return Tracker(["val/accuracy >= 0.5"])

    def outcome(self, run_dir):
        rows = [(row["step"], row["split"], row["metrics"]) for row in read_jsonl(run_dir / "tracker/history.jsonl")]
        return rows, [goal["step"] for goal in read_summary(run_dir)["goals"].values()]


class RecordingHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.server.requests.append((self.path, self.headers["Content-Type"], dict(parse_qsl(body))))
        self.server.request_received.set()
        self.server.responses_enabled.wait()
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 201)
        self.send_header("Location", "/redirected")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    """A local server that responds with `statuses`, then with 201. It blocks while `responses_enabled` is clear."""
    with HTTPServer(("127.0.0.1", 0), RecordingHandler) as server:
        server.url, server.requests, server.statuses = f"http://127.0.0.1:{server.server_port}", [], []
        server.request_received, server.responses_enabled = threading.Event(), threading.Event()
        server.responses_enabled.set()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.responses_enabled.set()
        server.shutdown()


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_summary(run_dir):
    return json.loads((run_dir / "tracker/summary.json").read_text())


def run_training(run_dir, *plugins):
    """Train on a fake clock: a step takes 1 second, an evaluation takes 100, and the accuracy is step / 10."""
    clock = FakeClock()

    class ScriptedAccuracy:
        @core.hookimpl
        def wants_outputs(self):
            return 1

        @core.hookimpl
        def on_outputs_end(self, result):
            result.metrics["accuracy"] = result.step / 10
            clock.now += 100

    return tiny_trainer(run_dir, clock, ScriptedAccuracy(), *plugins, clock=clock, eval_every=2, duration=10).fit()


def test_goal_time_counts_only_training(tmp_path, capsys):
    goals = ["val/accuracy >= 0.4", "val/accuracy>.4", "train/loss < 1e3", "val/loss <= -1"]
    assert run_training(tmp_path, Tracker(goals))["status"] == "finished"
    records = read_summary(tmp_path)["goals"]
    steps_and_seconds = [record and (record["step"], record["seconds"]["train"]) for record in records.values()]
    assert steps_and_seconds == [(4, 4), (6, 6), (5, 5), None]
    assert records["val/accuracy >= 0.4"]["seconds"]["evaluate"] == 200
    assert "Goal val/loss <= -1.0 was not reached" in capsys.readouterr().out


@pytest.mark.parametrize("abort", [None, interrupt, crash])
def test_stops_when_all_goals_are_reached_with_or_without_resume(tmp_path, abort):
    def build_tracker():
        return Tracker(["val/accuracy >= 0.2", "val/accuracy >= 0.8"], stop=True)

    if abort:
        with pytest.raises((KeyboardInterrupt, Crash)):
            run_training(tmp_path, build_tracker(), At(7, abort))
    result = run_training(tmp_path, build_tracker())
    assert (result["status"], result["stopped_by"], result["step"]) == ("stopped", "tracker", 8)
    assert [goal["seconds"]["train"] for goal in read_summary(tmp_path)["goals"].values()] == [2, 8]


def test_posts_each_metric_as_form(tmp_path, server):
    start_time = datetime.now(UTC)
    run_training(tmp_path, Tracker(["val/accuracy >= 0.4"], url=server.url, run_id="7&name=x é", timeout="1m"))
    assert {request[:2] for request in server.requests} == {("/api/metrics/", "application/x-www-form-urlencoded")}
    forms = [form for *_, form in server.requests]
    for form in forms:
        assert form.keys() == {"run_id", "name", "cumulative", "date", "value", "metadata"}
        assert form["run_id"] == "7&name=x é"
        assert form["cumulative"] == str(form["name"].startswith("seconds/"))
        assert start_time <= datetime.fromisoformat(form["date"]) <= datetime.now(UTC)
    posted = [(form["name"], json.loads(form["metadata"])["step"], float(form["value"])) for form in forms]
    logged = [
        (f"{row['split']}/{name} @ 0", row["step"], row[name])
        for row in read_jsonl(tmp_path / "metrics.jsonl")
        for name in ("loss", "accuracy", "learning_rate")
        if name in row
    ]
    assert [metric for metric in posted if not metric[0].startswith(("seconds/", "goal/"))] == logged
    assert {("goal/val/accuracy >= 0.4 @ 0", 4, 4), ("seconds/train @ 0", 10, 10)} <= set(posted)
    assert read_summary(tmp_path)["posts"] == {"sent": len(forms), "unsent": 0, "error": None}


def test_non_chief_worker_posts_only_timings(tmp_path, server):
    class NonChief:
        @core.hookimpl
        def on_start(self, run):
            run.rank, run.is_chief = 3, False

    run_training(tmp_path, NonChief(), Tracker(["val/accuracy >= 0.4"], url=server.url, timeout="1m"))
    names = {form["name"] for *_, form in server.requests}
    assert names == {f"seconds/{activity} @ 3" for activity in ("compile", "train", "evaluate", "save")}


def test_unresponsive_server_does_not_block_training(tmp_path, server):
    request_counts = []

    def unblock_server(run):
        request_counts.append(len(server.requests))
        server.responses_enabled.set()

    server.responses_enabled.clear()
    wait_for_request = At(3, lambda run: server.request_received.wait(60))
    tracker = Tracker(url=server.url, timeout="1m")
    assert run_training(tmp_path, tracker, wait_for_request, At(10, unblock_server))["status"] == "finished"
    assert request_counts == [1]
    assert read_summary(tmp_path)["posts"]["unsent"] == 0


def test_connection_errors_are_counted_not_raised(tmp_path, capsys):
    with socket.socket() as reserved_socket:  # bound but not listening, so that no other process can use the port
        reserved_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved_socket.getsockname()[1]}"
        assert tiny_trainer(tmp_path, Tracker(url=url), duration=1).fit()["status"] == "finished"
    delivery = read_summary(tmp_path)["posts"]
    assert delivery["sent"] == 0 and delivery["unsent"] > 0
    assert f"failed to send {delivery['unsent']}: " in capsys.readouterr().out
    assert not any(thread.name == "tracker" for thread in threading.enumerate())


@pytest.mark.parametrize(
    ("statuses", "request_count", "sent_count"),
    [([503, 429], 3, 1), ([500, 500, 500], 3, 0), ([400], 1, 0), ([307], 1, 0)],
)
def test_retries_only_transient_errors_and_ignores_redirects(server, statuses, request_count, sent_count):
    server.statuses += statuses
    client = DashboardClient(parse_url(server.url), timeout=60, retries=2, queue_size=9)
    client.enqueue_form({"name": "loss"})
    delivery = client.close()
    assert (len(server.requests), delivery["sent"], delivery["unsent"]) == (request_count, sent_count, 1 - sent_count)


def test_full_queue_drops_forms(server):
    server.responses_enabled.clear()
    client = DashboardClient(parse_url(server.url), timeout=60, retries=0, queue_size=3)
    client.enqueue_form({"value": 0})
    server.request_received.wait(60)
    for value in range(1, 10):
        client.enqueue_form({"value": value})
    server.responses_enabled.set()
    assert client.close() == {"sent": 4, "unsent": 6, "error": "the queue was full"}
    assert [form["value"] for *_, form in server.requests] == ["0", "1", "2", "3"]


def test_close_times_out_on_unresponsive_server(server):
    server.responses_enabled.clear()
    client = DashboardClient(parse_url(server.url), timeout=0.05, retries=2, queue_size=9)
    for _ in range(5):
        client.enqueue_form({"name": "loss"})
    assert client.close()["unsent"] == 5


@pytest.mark.parametrize("path", ["/bench", "/bench/", "/bench/api/metrics/"])
def test_parse_url_keeps_base_path(path):
    assert parse_url(f"http://127.0.0.1:1{path}").path == "/bench/api/metrics/"


def test_opens_no_connection_without_url(tmp_path, monkeypatch):
    connection_attempts = []
    monkeypatch.setattr(socket, "create_connection", lambda *address: connection_attempts.append(address))
    tiny_trainer(tmp_path, Tracker(), duration=1).fit()
    assert not connection_attempts and read_summary(tmp_path)["posts"] is None


def test_standalone_evaluation_records_metrics_and_ignores_goals(tmp_path):
    tiny_trainer(tmp_path / "run", duration=2).fit()
    result = tiny_trainer(tmp_path / "evaluation", Tracker(["val/loss < 99"], stop=True)).score(tmp_path / "run")
    assert "stopped_by" not in result
    assert [row["split"] for row in read_jsonl(tmp_path / "evaluation/tracker/history.jsonl")] == ["val", "test"]


def test_goal_with_unknown_metric_raises_usage_error(tmp_path):
    with pytest.raises(core.UsageError, match='Did you mean "val/accuracy"'):
        tiny_trainer(tmp_path, Tracker(["val/acuracy >= 0.9"])).fit()


@pytest.mark.parametrize(
    "settings",
    [
        {"goals": ["val/accuracy = 0.9"]},
        {"goals": ["val/accuracy >= high"]},
        {"stop": True},
        {"url": "127.0.0.1:1"},
        {"url": "http://127.0.0.1:port"},
        {"url": "http://me:secret@127.0.0.1:1"},
        {"timeout": 5},
        {"retries": -1},
        {"queue_size": 0},
    ],
)
def test_invalid_setting_error_names_setting(settings):
    with pytest.raises(core.UsageError, match=f"plugins.tracker.{next(iter(settings))}") as error_info:
        Tracker(**settings)
    assert "secret" not in str(error_info.value)

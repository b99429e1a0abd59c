import json
import re

import keras
import pytest
import tensorflow as tf

import core
from core.testing import At, Conformance, Crash, interrupt, last_weights, tiny_data, tiny_model, tiny_trainer
from hooktrain_trace import Trace
from hooktrain_trace.timeline import Event, Op, build_slowest_ops_table


@pytest.mark.slow
class TestConformance(Conformance):
    def plugin(self):
        return Trace(at=[0, 9])


def list_traced_steps(run_dir, split="train"):
    return sorted(int(path.name[5:13]) for path in (run_dir / "trace" / split).glob("step-*.trace.json"))


def read_ops(run_dir, split, step):
    events = json.loads((run_dir / "trace" / split / f"step-{step:08}.trace.json").read_text())["traceEvents"]
    return [Op(event["args"]["op"], event["name"]) for event in events if event.get("cat") == "op"]


def read_graph_node_names(directory):
    (path,) = directory.glob("*tfevents*")
    (event,) = tf.compat.v1.train.summary_iterator(str(path))
    return [node.name for node in tf.compat.v1.GraphDef.FromString(event.graph_def).node]


class FailingTask(core.Supervised):
    """Raises `error` in its second training step, which is the profiled one."""

    def __init__(self, error):
        super().__init__(tiny_model())
        self._error, self._step_count = error, None

    @core.hookimpl
    def on_start(self):
        self._step_count = 0

    def outputs(self, batch, training):
        if self._step_count is not None:
            self._step_count += 1
            if self._step_count == 2:
                raise self._error
        return super().outputs(batch, training)


@pytest.mark.parametrize("plan", ["graph", "xla_step", "xla_loop", "eager"])
@pytest.mark.slow
def test_profiles_one_step_without_affecting_training(tmp_path, plan, capsys):
    traced_dir, baseline_dir = tmp_path / "traced", tmp_path / "baseline"
    tiny_trainer(traced_dir, Trace(at=[2]), plan=plan, duration=4).fit()
    tiny_trainer(baseline_dir, plan=plan, duration=4).fit()
    assert last_weights(traced_dir) == last_weights(baseline_dir)
    assert (traced_dir / "metrics.jsonl").read_text() == (baseline_dir / "metrics.jsonl").read_text()

    def count_matmuls(split):
        return sum("MatMul" in op.type + op.name for op in read_ops(traced_dir, split, 2))

    assert count_matmuls("val") == 2  # one per dense layer
    assert count_matmuls("train") >= 5  # plus three for gradients, which XLA may split
    assert not any(op.type == "DisableCopyOnRead" for op in read_ops(traced_dir, "train", 2))
    assert len(list(traced_dir.glob("trace/*/plugins/profile/step-00000002/*.xplane.pb"))) == 2
    assert len(re.findall(r"^ *[\d,.]+ +\d+% ", capsys.readouterr().out, re.MULTILINE)) == 20


def test_traces_at_listed_steps_and_periods(tmp_path):
    tiny_trainer(tmp_path, Trace(at=[0, 3], every="1ep", splits=["train", "test"], top=0), duration=15).fit()
    assert list_traced_steps(tmp_path) == list_traced_steps(tmp_path, "test") == [0, 3, 7, 14]
    assert list_traced_steps(tmp_path, "val") == []


def test_writes_training_and_evaluation_graphs(tmp_path):
    tiny_trainer(tmp_path, Trace(), duration=1).fit()
    train_nodes, val_nodes = (" ".join(read_graph_node_names(tmp_path / "trace" / split)) for split in ("train", "val"))
    assert "hidden" in train_nodes and "hidden" in val_nodes
    assert "gradient_tape" in train_nodes and "gradient_tape" not in val_nodes


def test_does_not_advance_dataset_iterator(tmp_path):
    def build_data():
        train = tiny_data().train
        return core.Data(tf.data.Dataset.from_tensor_slices((train.inputs, train.targets)).shuffle(50, seed=1))

    tiny_trainer(tmp_path / "traced", Trace(at=[0, 3, 7]), data=build_data(), duration=9).fit()
    tiny_trainer(tmp_path / "baseline", data=build_data(), duration=9).fit()
    assert last_weights(tmp_path / "traced") == last_weights(tmp_path / "baseline")


@pytest.mark.parametrize("error", [Crash(), KeyboardInterrupt()])
def test_stops_profiler_on_exception(tmp_path, error):
    task = FailingTask(error)
    with pytest.raises(type(error)):
        tiny_trainer(tmp_path / "run", task, Trace(), task=task, plan="eager").fit()
    with tf.profiler.experimental.Profile(str(tmp_path / "other")):  # raises if a profiler is still running
        pass
    assert not (tmp_path / "run/trace").exists()


def test_out_of_memory_skips_trace_without_failing_run(tmp_path, capsys):
    task = FailingTask(tf.errors.ResourceExhaustedError(None, None, "out of memory"))
    assert tiny_trainer(tmp_path, task, Trace(), task=task, plan="eager", duration=1).fit()["status"] == "finished"
    assert "Skipped the trace of train at step 0: out of memory" in capsys.readouterr().out


def test_does_not_stop_another_profiler(tmp_path, capsys):
    with tf.profiler.experimental.Profile(str(tmp_path / "other")):
        tiny_trainer(tmp_path / "run", Trace(), duration=1).fit()
    assert "Another profiler" in capsys.readouterr().out
    assert list(tmp_path.glob("other/**/*.xplane.pb"))


def test_warns_if_added_after_all_listed_steps(tmp_path, capsys):
    with pytest.raises(KeyboardInterrupt):
        tiny_trainer(tmp_path, At(2, interrupt), duration=3).fit()
    tiny_trainer(tmp_path, Trace(), duration=3).fit()
    assert "has passed" in capsys.readouterr().out


def test_traces_standalone_evaluation(tmp_path):
    output_directory = tmp_path / "evaluation"
    tiny_trainer(tmp_path / "run", duration=2).fit()
    tiny_trainer(output_directory, Trace()).score(tmp_path / "run")
    assert (list_traced_steps(output_directory), list_traced_steps(output_directory, "val")) == ([], [2])


@pytest.mark.parametrize("plan", ["graph", "xla_loop"])
def test_op_names_include_layer_names(tmp_path, plan, capsys):
    layer_units = {"first": 64, "second": 64, "head": 3}
    layers = [keras.layers.Dense(units, name=name) for name, units in layer_units.items()]
    task = core.Supervised(keras.Sequential([keras.Input((4,)), *layers]), "sgd")
    tiny_trainer(tmp_path, Trace(splits=["train"], top=999), task=task, plan=plan, duration=1).fit()
    assert re.search(r"second\w*/(MatMul|BiasAdd)", capsys.readouterr().out)


def test_table_sums_calls_and_prefers_accelerator_events(capsys):
    def build_event(name, duration, device="/device:GPU:0"):
        return Event(device, "thread", name, 0, duration, Op(name, "Type"))

    events = [build_event("once", 30), build_event("[b]twice", 25), build_event("[b]twice", 35)]
    events += [build_event("fastest", 10), build_event("launch", 999, "/host:CPU")]
    core.say(build_slowest_ops_table(events, 2, "Title"))
    title, _, _, *rows = capsys.readouterr().out.strip().splitlines()
    assert title == "Title: 100 µs in 3 ops"
    assert [row.split() for row in rows] == [
        ["60.0", "60%", "2", "[b]twice", "Type"],
        ["30.0", "30%", "1", "once", "Type"],
    ]


@pytest.mark.parametrize("settings", [{"at": [-1]}, {"at": []}, {"every": "often"}, {"top": -1}, {"splits": ["vall"]}])
def test_invalid_setting_error_names_setting(tmp_path, settings):
    with pytest.raises(core.UsageError, match=f"plugins.trace.{next(iter(settings))}"):
        tiny_trainer(tmp_path, Trace(**settings)).fit()

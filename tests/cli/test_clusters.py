"""Training on logical CPU devices and loopback workers. TensorFlow allows one strategy per process."""

import json
import re
import signal

import pytest

import core
from core.workers import find_free_addresses, format_tf_config
from support import (
    TINY_OVERRIDES,
    assert_same_history,
    assert_weights_close,
    format_signal_override,
    list_checkpoint_steps,
    read_history,
    read_last_state,
    read_summary,
    run_command,
    start_command,
)

# 50 examples in batches of 7: no batch divides evenly among replicas, and the last one has a single example.
DETERMINISTIC_OVERRIDES = [
    *TINY_OVERRIDES,
    "model._target_=job_components.build_deterministic_model",
    "task.metrics=[accuracy,per_class]",
    "optimizer.global_clipnorm=0.5",
    "optimizer.learning_rate=0.01",
    "trainer.batch_size=7",
    "trainer.eval_batch_size=4",
    "trainer.duration=50",
]
DROPOUT_OVERRIDES = [
    *TINY_OVERRIDES,
    "trainer.batch_size=7",
    "trainer.duration=60",
    "trainer.threads=1",
    "+plugins=[ckpt]",
    "plugins.ckpt.every=10",
]


def start_workers(*arguments, cwd, ranks=(0, 1)):
    addresses = find_free_addresses(2)
    return [
        start_command("cluster=multi_worker", *arguments, cwd=cwd, env={"TF_CONFIG": format_tf_config(addresses, rank)})
        for rank in ranks
    ]


def wait_for_exit(processes):
    """Return the exit codes and the outputs of `processes`."""
    try:
        outputs = ["".join(process.communicate(timeout=200)) for process in processes]
        return [process.returncode for process in processes], outputs
    finally:
        for process in processes:
            process.kill()


def run_workers(*arguments, **options):
    return wait_for_exit(start_workers(*DROPOUT_OVERRIDES, *arguments, **options))


@pytest.fixture(scope="module")
def single_replica_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("single_replica")
    run_command(*DETERMINISTIC_OVERRIDES, "run_dir=run", cwd=directory)
    return directory / "run"


@pytest.mark.parametrize(
    ("module", "arguments"),
    [
        ("core.train", ["cluster=mirrored", "cluster.devices=2", "trainer.microbatches=2"]),
        ("core.train", ["cluster=mirrored", "cluster.devices=4"]),
        ("core.workers", ["2", "+plugins=[tb,ckpt,saveback,export,trace,preview,report,tracker,plateau]"]),
    ],
)
def test_replicas_match_single_replica_weights_and_metrics(tmp_path, single_replica_run, module, arguments):
    result = run_command(*arguments, *DETERMINISTIC_OVERRIDES, "run_dir=run", module=module, cwd=tmp_path)
    assert result.stderr == ""
    assert result.stdout.count("Finished") == 1
    assert read_summary(tmp_path / "run")["replicas"] > 1
    assert_weights_close(core.load(tmp_path / "run", "last"), core.load(single_replica_run, "last"), 1e-5)
    assert_same_history(tmp_path / "run", single_replica_run, 1e-5)
    if module == "core.workers":
        (manifest_path,) = tmp_path.glob("run/saveback/test/*/_manifest.json")
        assert json.loads(manifest_path.read_text())["rows"] == 13


@pytest.mark.parametrize(
    ("module", "arguments"), [("core.train", ["cluster=mirrored", "cluster.devices=2"]), ("core.workers", ["2"])]
)
@pytest.mark.slow
def test_dropout_masks_differ_across_replicas_and_steps(tmp_path, module, arguments):
    result = run_command(
        *arguments,
        *TINY_OVERRIDES,
        "model._target_=job_components.build_mask_printing_model",
        "trainer.duration=3",
        "trainer.batch_size=8",
        module=module,
        cwd=tmp_path,
    )
    assert len(set(re.findall(r"mask (\d{32})", result.stderr))) == 2 * 3


@pytest.mark.slow
def test_workers_resume_bit_identically_after_sigkill_and_sigterm(tmp_path):
    run_dir = tmp_path / "run"
    assert run_workers("run_dir=uninterrupted", cwd=tmp_path)[0] == [0, 0]

    exit_codes, outputs = run_workers("run_dir=run", format_signal_override(25, signal.SIGKILL, rank=1), cwd=tmp_path)
    assert exit_codes == [1, -9]
    assert "Error: Another worker has exited" in outputs[0]

    (run_dir / "signalled").unlink()
    assert run_workers("run_dir=run", format_signal_override(37, signal.SIGTERM, rank=1), cwd=tmp_path)[0] == [143, 143]
    assert list_checkpoint_steps(run_dir)[-1] == 37

    assert run_workers("run_dir=run", cwd=tmp_path)[0] == [0, 0]
    assert read_last_state(run_dir) == read_last_state(tmp_path / "uninterrupted")
    assert read_history(run_dir) == read_history(tmp_path / "uninterrupted")

    mirrored_overrides = "cluster=mirrored", "cluster.devices=3"
    run_command(*DROPOUT_OVERRIDES, "run_dir=run", "trainer.duration=64", *mirrored_overrides, cwd=tmp_path)
    assert (read_summary(run_dir)["step"], read_summary(run_dir)["replicas"]) == (64, 3)


@pytest.mark.slow
def test_workers_synchronize_wall_time_periods(tmp_path):
    periods = "trainer.duration=1s", "trainer.log_every=30ms", "trainer.eval_every=200ms", "plugins.ckpt.every=100ms"
    assert run_workers(*periods, "run_dir=run", cwd=tmp_path)[0] == [0, 0]
    assert read_summary(tmp_path / "run")["status"] == "finished"


@pytest.mark.slow
def test_chief_times_out_on_unresponsive_worker(tmp_path):
    sigstop_override = format_signal_override(5, signal.SIGSTOP, rank=1)
    chief, stopped_worker = start_workers(*DROPOUT_OVERRIDES, "cluster.timeout=10s", sigstop_override, cwd=tmp_path)
    try:
        exit_codes, outputs = wait_for_exit([chief])
    finally:
        stopped_worker.kill()
        stopped_worker.communicate()
    assert exit_codes == [1]
    assert "has not responded within cluster.timeout" in outputs[0]


def test_chief_times_out_if_worker_never_starts(tmp_path):
    exit_codes, outputs = run_workers("cluster.timeout=1s", cwd=tmp_path, ranks=[0])
    assert exit_codes == [1]
    assert "within cluster.timeout (1s)" in outputs[0]


def test_unsupported_multi_worker_config_is_rejected_at_startup(tmp_path, monkeypatch):
    result = run_command("2", *TINY_OVERRIDES, "+plugins=[oom]", module="core.workers", cwd=tmp_path, exit_code=2)
    assert "retries failed steps" in result.stderr
    monkeypatch.delenv("TF_CONFIG", raising=False)
    with pytest.raises(core.UsageError, match="needs TF_CONFIG"):
        core.MultiWorker()

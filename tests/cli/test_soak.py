"""Interrupts a run with all plugins `SOAK_SIGNALS` times: 6 by default, and 100 in `nox -s soak`."""

import os
import random
import signal
import time
from collections import Counter

import numpy as np
import pytest

from support import INSTALLED_PLUGINS, read_history, read_last_state, read_summary, run_command, start_command

SIGNAL_COUNT = int(os.getenv("SOAK_SIGNALS", "6"))
EPOCH_COUNT = 8 * SIGNAL_COUNT
JOB_OVERRIDES = [
    f"+plugins=[{','.join(INSTALLED_PLUGINS)}]",
    "model.hidden=[64,32]",
    "model.batch_norm=true",
    "schedule=cosine",
    "schedule.warmup=1ep",
    f"trainer.duration={EPOCH_COUNT}ep",
    "trainer.batch_size=8",
    "trainer.log_every=25",
    "plugins.ckpt.every=60",
    "plugins.plateau.stop_patience=null",
    "plugins.plateau.min_scale=0.1",
]


def start_and_signal(run_dir, rng):
    """Start the run, send a random signal during start-up (15%) or training, and return the signal's name."""
    signal_number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
    during_startup, delay_fraction = rng.random() < 0.15, rng.random()
    with start_command(*JOB_OVERRIDES, f"run_dir={run_dir}", cwd=run_dir.parent) as process:
        if not during_startup:
            assert any(" train " in line for line in process.stdout), process.stderr.read()
        time.sleep(0.5 + 2.5 * delay_fraction if during_startup else 0.25 * delay_fraction)
        process.send_signal(signal_number)
        stdout, stderr = process.communicate(timeout=120)
    # Under CPU load, a signal during start-up may arrive before the handlers are installed.
    may_be_unhandled = during_startup or signal_number == signal.SIGKILL
    assert process.returncode in [-signal_number] * may_be_unhandled + [128 + signal_number], stdout + stderr
    return signal_number.name


def read_best_checkpoint(run_dir):
    with np.load(run_dir / f"checkpoints/step-{read_summary(run_dir)['best']['step']:08}/arrays.npz") as arrays:
        return {key: arrays[key].tobytes() for key in arrays}


@pytest.mark.slow
def test_repeatedly_signalled_run_matches_uninterrupted_run(tmp_path):
    uninterrupted, resumed, rng = tmp_path / "uninterrupted", tmp_path / "resumed", random.Random(0)
    run_command(*JOB_OVERRIDES, f"run_dir={uninterrupted}", cwd=tmp_path)
    signal_counts = Counter(start_and_signal(resumed, rng) for _ in range(SIGNAL_COUNT))
    last_logged_step = read_history(resumed)[-1]["step"]
    run_command(*JOB_OVERRIDES, f"run_dir={resumed}", cwd=tmp_path)
    print(f"{dict(signal_counts)} by step {last_logged_step} of {read_summary(uninterrupted)['step']}")

    assert read_last_state(resumed) == read_last_state(uninterrupted)
    assert read_summary(resumed)["best"] == read_summary(uninterrupted)["best"]
    assert read_best_checkpoint(resumed) == read_best_checkpoint(uninterrupted)
    assert read_history(resumed) == read_history(uninterrupted)
    for pattern in ("saveback/*/*/part-*", "report/*.csv"):
        expected_files, actual_files = (
            {path.relative_to(run_dir): path.read_bytes() for path in run_dir.glob(pattern)}
            for run_dir in (uninterrupted, resumed)
        )
        assert actual_files == expected_files != {}
    expected_exports, actual_exports = (
        {path.relative_to(run_dir) for path in run_dir.glob("export/**/*")} for run_dir in (uninterrupted, resumed)
    )
    assert actual_exports == expected_exports != set()

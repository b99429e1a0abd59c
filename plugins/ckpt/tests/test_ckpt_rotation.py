import math
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

import core
from hooktrain_ckpt import Checkpoints
from support import build_scripted_trainer, list_checkpoint_steps


def test_two_best_checkpoints_are_retained_after_resume(tmp_path):
    losses = [0.9, 0.1, 0.2, 0.3, 0.8, 0.7]
    for duration in (4, 6):
        build_scripted_trainer(tmp_path, losses, Checkpoints(keep_last=1, keep_best=2), duration=duration).fit()
    assert list_checkpoint_steps(tmp_path) == [2, 3, 6]


@settings(max_examples=8)
@given(
    st.lists(st.sampled_from([0.1, 0.2, 0.3, 0.4, math.nan]), min_size=1, max_size=9),
    st.integers(1, 3),
    st.integers(1, 3),
)
def test_run_retains_exactly_last_and_best_checkpoints(tmp_path_factory, losses, keep_last, keep_best):
    run_dir, steps = tmp_path_factory.mktemp("run"), range(1, len(losses) + 1)
    build_scripted_trainer(run_dir, losses, Checkpoints(every=1, keep_last=keep_last, keep_best=keep_best)).fit()
    best_first = sorted((step for step in steps if not math.isnan(losses[step - 1])), key=lambda step: losses[step - 1])
    assert list_checkpoint_steps(run_dir) == sorted({*steps[-keep_last:], *best_first[:keep_best]})


@given(st.permutations(range(12)), st.integers(1, 4), st.integers(1, 4), st.sampled_from([None, 3, "1ep"]))
def test_rotation_never_deletes_last_or_best_checkpoint(losses, keep_last, keep_best, keep_every):
    plugin, retained = Checkpoints(keep_last=keep_last, keep_best=keep_best, keep_every=keep_every), []
    for step, loss in enumerate(losses, 1):
        retained.append(core.Checkpoint(Path(), step, step / 5, 0.0, loss, {}))
        expired = plugin.select_expired(retained, sorted(retained, key=lambda checkpoint: checkpoint.value))
        retained = [checkpoint for checkpoint in retained if checkpoint not in expired]
        assert retained[-1].step == step
        assert min(checkpoint.value for checkpoint in retained) == min(losses[:step])


def test_zero_keep_last_raises_usage_error():
    with pytest.raises(core.UsageError, match="keep_last"):
        Checkpoints(keep_last=0)

"""Mixed precision, loss scaling and non-finite values."""

import keras
import numpy as np
import pytest

import core
from core.testing import tiny_data, tiny_trainer
from hooktrain_ckpt import Checkpoints
from support import build_plain_model, read_history


@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_trains_with_16_bit_compute_dtype(tmp_path, precision):
    task = core.Supervised(build_plain_model(), keras.optimizers.Adam(0.05))
    tiny_trainer(tmp_path, task=task, precision=precision).fit()
    assert core.load(tmp_path).get_layer("hidden").compute_dtype == precision.removeprefix("mixed_")
    assert task.model.get_layer("hidden").compute_dtype == "float32"
    assert read_history(tmp_path, "val")[-1]["loss"] < 0.9


def test_steps_skipped_by_loss_scaling_do_not_fail_run(tmp_path):
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.05), initial_scale=2.0**24)
    task = core.Supervised(build_plain_model(), optimizer)
    summary = tiny_trainer(tmp_path, task=task, precision="mixed_float16").fit()
    assert summary["status"] == "finished"
    assert 0 < int(optimizer.iterations.numpy()) < summary["step"]


@pytest.mark.parametrize("plan", ["graph", "xla_loop"])
def test_non_finite_loss_fails_at_its_step_and_is_not_saved(tmp_path, plan):
    data = tiny_data()
    data.train.inputs[35] = np.nan
    task = core.Supervised(build_plain_model())
    trainer = tiny_trainer(
        tmp_path, Checkpoints(every=2, keep_last=1), task=task, data=core.Data(data.train), shuffle=False, plan=plan
    )
    with pytest.raises(core.RunError, match="at step 5"):
        trainer.fit()
    assert sorted(tmp_path.glob("checkpoints/*"))[-1].name == "step-00000004"
    assert all(np.isfinite(weight).all() for weight in core.load(tmp_path, "last").get_weights())


def test_non_finite_weights_are_not_saved(tmp_path):
    task = core.Supervised(build_plain_model(), keras.optimizers.SGD(float("inf")))
    with pytest.raises(core.RunError, match="Weights are NaN or infinite at step 1"):
        tiny_trainer(tmp_path, task=task, duration=1).fit()
    assert not list(tmp_path.glob("checkpoints/*"))

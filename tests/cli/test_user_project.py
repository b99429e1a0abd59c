"""Discovery of a user's configs and modules."""

import numpy as np
import pytest
import yaml

import core
from forkserver_runner import run_forked_command
from support import list_checkpoint_steps, read_history


def test_user_configs_and_modules_load_from_any_working_directory(tmp_path):
    project_files = {
        "conf/config.yaml": "defaults: [{override optimizer: sgd}, _self_]\ntrainer: {duration: 3, plan: graph}",
        "conf/model/mlp.yaml": "_target_: user_models.build_model\nwidth: 5",
        "conf/experiment/fit.yaml": """# @package _global_
defaults: [{/plugins: [ckpt]}, {override /task: regression}, {override /data: arrays}]
plugins: {ckpt: {every: 1, keep_last: null}}
task: {metrics: [{_target_: job_components.scaled_error, factor: 2.0}, mae], loss: {name: huber, delta: 2.0}}""",
        "user_models.py": "import keras\ndef build_model(width):\n    return keras.Sequential("
        "[keras.layers.Dense(width, name='wide'), keras.layers.Dense(1)])",
    }
    for name, text in project_files.items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(text)
    np.savez(tmp_path / "données.npz", x=np.random.RandomState(0).rand(40, 2), y=np.arange(40.0) / 40)
    arguments = "+experiment=fit", "--config-dir=project/conf", "+plugins=[tb,ckpt]", "data.path=données.npz"
    run_forked_command(*arguments, "run_dir=my run (1)", "optimizer.momentum=0.5", cwd=tmp_path)

    run_dir = tmp_path / "my run (1)"
    assert list_checkpoint_steps(run_dir) == [1, 2, 3]
    assert core.load(run_dir).get_layer("wide").units == 5
    assert yaml.safe_load((run_dir / "config.yaml").read_text())["optimizer"]["momentum"] == 0.5
    assert all(row["scaled_error"] == pytest.approx(2 * row["mae"]) for row in read_history(run_dir))
    run_forked_command(f"run_dir={run_dir}", "out_dir=scores", module="core.evaluate", cwd=tmp_path / "project/conf")

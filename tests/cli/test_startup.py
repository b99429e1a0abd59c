"""Lazy imports: `--help` and config validation work without TensorFlow."""

import subprocess
import sys

import pytest

from support import run_command


def run_without_tensorflow(*arguments, cwd):
    """Run `core.train` in an interpreter in which importing TensorFlow or Keras raises an error."""
    script = "import sys; sys.modules.update(tensorflow=None); import core.train; core.train.main()"
    return subprocess.run([sys.executable, "-c", script, *arguments], cwd=cwd, capture_output=True, text=True)


def test_help_does_not_import_tensorflow(tmp_path):
    result = run_without_tensorflow("--help", cwd=tmp_path)
    assert result.returncode == 0
    assert "eval_every: 1ep" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trainer.duraton=3", 'Did you mean "duration"'),
        ("+trainer.duraton=3", 'Did you mean "duration"'),
        ("+plugin=[tb]", 'Did you mean "plugins"'),
        ("+plugins=[tbb]", 'No plugin "tbb" is installed.\nDid you mean "tb"'),
        ("plugins.ckpt.keep_last=3", "Add it to '+plugins=[ckpt]'"),
        ("++plugins.ckpt.keep_last=3", "Add it to '+plugins=[ckpt]'"),
        ("+plugins=[ckpt,tb] plugins.ckpt.every=often", 'plugins.ckpt.every is "often", which is not a period'),
        ("+plugins=[tb] plugins.tb.x_axis=time", "'steps' or 'examples'"),
        ("optimizer=adm", 'Did you mean "adam"'),
        ("optimizer.learning_rate=fast", "optimizer.learning_rate is 'fast'"),
        ("trainer.eval_every=3x", "not a period"),
        ("trainer.batch_size=many", "should be a valid integer"),
        ("data=arrays", "data.path is required"),
        ("schedule=cosine schedule.warmup=soon", "schedule.warmup"),
        ("trainer=3", "it is a group"),
        ("oops", 'Cannot parse "oops"'),
    ],
)
def test_config_error_exits_2_without_importing_tensorflow(tmp_path, arguments, message):
    result = run_without_tensorflow(*arguments.split(), cwd=tmp_path)
    assert result.returncode == 2, result.stderr
    assert result.stderr.startswith("Error: ")
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "suggestion"),
    [("task.metrics=[acuracy]", "accuracy"), ("task.loss=msee", "mse"), ("-m model.activation=relu,rleu", "relu")],
)
def test_unknown_keras_name_exits_2_before_data_is_loaded(tmp_path, arguments, suggestion):
    faulty_data = "data=custom", "data._target_=job_components.load_faulty_data"
    result = run_command(*arguments.split(), *faulty_data, cwd=tmp_path, exit_code=2)
    assert f'Did you mean "{suggestion}"' in result.stderr
    assert not list(tmp_path.iterdir())


def test_optional_keras_dependencies_are_imported_lazily(tmp_path):
    script = """
import sys
from core.cli.startup import preload_modules
preload_modules()
assert not {"scipy.signal", "matplotlib"} & set(sys.modules)
import keras, numpy
keras.visualization.plot_image_gallery(numpy.zeros((4, 8, 8, 3)), path="gallery.png")
from scipy import signal
assert keras.src.utils.audio_dataset_utils.signal.resample is signal.resample
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "gallery.png").read_bytes().startswith(b"\x89PNG")

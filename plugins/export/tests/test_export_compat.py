"""Contract tests for the private Keras behavior in `hooktrain_export.compat`."""

import zipfile

import keras
import pytest

from hooktrain_export.compat import hide_compile_state


@pytest.fixture
def model():
    """A compiled model that contains another compiled model. Both optimizers have state."""
    inner = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    outer = keras.Sequential([keras.Input((4,)), inner])
    for compiled_model in (inner, outer):
        compiled_model.compile("adam", "mse")
        compiled_model.optimizer.build(compiled_model.trainable_variables)
    return outer


def save_and_find_optimizer(model, path):
    """Return the members of the saved `.keras` file that mention an optimizer."""
    keras.saving.save_model(model, path)
    with zipfile.ZipFile(path) as archive:
        return {name for name in archive.namelist() if b"optimizer" in archive.read(name)}


def test_optimizer_is_omitted_only_inside_context(model, tmp_path):
    with hide_compile_state(model):
        assert save_and_find_optimizer(model, tmp_path / "inside.keras") == set()
    assert save_and_find_optimizer(model, tmp_path / "outside.keras") == {"config.json", "model.weights.h5"}


def test_compile_state_is_restored_after_exception(model):
    models = [model, model.layers[0]]
    expected = [(True, compiled_model.optimizer) for compiled_model in models]
    with pytest.raises(OSError, match="disk full"), hide_compile_state(model):
        raise OSError("disk full")
    assert [(compiled_model.compiled, compiled_model.optimizer) for compiled_model in models] == expected

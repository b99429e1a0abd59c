"""The `optimizer` config group against Keras' constructor signatures."""

import inspect

import keras
import pytest
import yaml

from core.cli import config_store


@pytest.mark.parametrize(
    "path", sorted((config_store.CONF_DIRECTORY / "optimizer").glob("*.yaml")), ids=lambda path: path.stem
)
def test_optimizer_config_matches_keras_parameters_and_default_learning_rate(path):
    config = yaml.safe_load(path.read_text()) | yaml.safe_load(
        (config_store.CONF_DIRECTORY / "any_optimizer.yaml").read_text()
    )
    parameters = inspect.signature(getattr(keras.optimizers, config["_target_"].split(".")[-1])).parameters
    expected_keys = parameters.keys() - {"name", "kwargs", "gradient_accumulation_steps"}
    assert config.keys() - {"defaults", "_target_"} == expected_keys
    assert config["learning_rate"] == parameters["learning_rate"].default

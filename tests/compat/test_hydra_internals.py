"""The private Hydra and OmegaConf behaviour that `core.compat.hydra_internals` relies on."""

import copy
import sys

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn, JobStatus
from omegaconf import OmegaConf

from core.compat import hydra_internals as internals


def test_overrides_and_flags_may_be_interleaved(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train", "a=1", "-m", "b=2,3", "--config-dir=conf", "+c=4"])
    arguments = internals.parse_command_line()
    assert arguments.overrides == ["a=1", "b=2,3", "+c=4"]
    assert (arguments.multirun, arguments.config_dir, arguments.config_name) == (True, "conf", None)


def test_shared_store_still_returns_copies():
    internals.disable_store_copies()
    store = ConfigStore.instance()
    store.store("contract_test", {"value": 1}, replace=True)
    assert copy.deepcopy(store) is store
    store.load("contract_test.yaml").node.value = 2
    assert store.load("contract_test.yaml").node.value == 1


def test_job_error_is_read_without_output(capsys):
    result, error = JobReturn(status=JobStatus.COMPLETED), ValueError("failed")
    result.return_value = 0.5
    assert internals.get_job_error(result) is None
    result.return_value, result.status = error, JobStatus.FAILED
    assert internals.get_job_error(result) is error
    assert capsys.readouterr().err == ""


def test_node_key_is_dotted_path():
    assert internals.get_node_key(OmegaConf.create({"plugins": {"ckpt": {}}}).plugins.ckpt) == "plugins.ckpt"

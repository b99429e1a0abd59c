import shutil

import pytest

from core.testing import tiny_trainer
from hooktrain_ckpt import Checkpoints


@pytest.fixture(scope="session")
def reference_run(tmp_path_factory):
    """The directory of an uninterrupted `tiny_trainer` run with a checkpoint every 5 steps. Do not modify it."""
    run_dir = tmp_path_factory.mktemp("reference")
    tiny_trainer(run_dir, Checkpoints(every=5, keep_last=None)).fit()
    return run_dir


@pytest.fixture
def copied_run(reference_run, tmp_path):
    """A writable copy of `reference_run`, at a path that contains a space."""
    return shutil.copytree(reference_run, tmp_path / "copied run")

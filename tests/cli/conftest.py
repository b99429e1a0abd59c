import pytest

from support import TINY_OVERRIDES, run_command


@pytest.fixture(scope="session")
def uninterrupted_run(tmp_path_factory):
    """The directory of a 200-step run without plugins or signals."""
    directory = tmp_path_factory.mktemp("uninterrupted")
    run_command(*TINY_OVERRIDES, "trainer.duration=200", "trainer.eval_every=50", "run_dir=run", cwd=directory)
    return directory / "run"

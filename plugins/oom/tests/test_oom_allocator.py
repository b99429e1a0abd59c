from pathlib import Path

import pytest

from support import run_command


@pytest.mark.slow
def test_allocator_cases_pass_in_subprocess():
    """The subprocess disables oneDNN, whose allocator retries for ten seconds before each failure."""
    cases_path = Path(__file__).with_name("allocator_cases.py")
    run_command(
        "-q", "--tb=short", cases_path, module="pytest", cwd=cases_path.parent, env={"TF_ENABLE_ONEDNN_OPTS": "0"}
    )

import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with SIGINT ignored

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the inherited conformance checks that train several runs. `nox -s wheels` runs the first of them."""
    for item in items:
        if item.name.startswith(("test_changes_weights_only", "test_resumes_after_crash_and", "test_releases_threads")):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # excludes objects created by imports from the collection after each test


def pytest_runtest_logfinish():
    """Collect after each test, because the cost of deleting a TensorFlow function grows with the number alive."""
    gc.collect()

import os

import pytest
from hypothesis import settings
from support import SHARED

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture
def shared():
    """The folder of other people's real files. A plain clone lacks it."""
    if not SHARED.is_dir():
        pytest.skip("the shared corpus is not beside this checkout")
    return SHARED


def pytest_sessionfinish(session):
    """With RANKPLAN_NO_SKIPS set, a skipped test fails the run: CI has all that tests need."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("RANKPLAN_NO_SKIPS") and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED

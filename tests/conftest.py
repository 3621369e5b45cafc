import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of outside test files that sits beside a maintainer's checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the recorded responses in ../shared")
    return folder


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("FAIL_ON_SKIP") and reporter.stats.get("skipped"):
        reporter.write_line("\nFAIL_ON_SKIP is set and tests were skipped.")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED

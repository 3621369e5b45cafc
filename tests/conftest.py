import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.storage import servers

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

SLOW_FOLDERS = {"cli", "gateway", "interop", "local", "typing", "viewer"}
NO_RECORDINGS = "needs the recorded responses in ../shared, which only maintainers have"


@pytest.fixture(scope="session")
def shared():
    """The folder of outside test files that sits beside a maintainer's checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip(NO_RECORDINGS)
    return folder


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    """Whatever needs a real model, the storage servers or other programs is slow."""
    for item in items:
        backend = item.callspec.params.get("backend", "") if hasattr(item, "callspec") else ""
        has_model = item.get_closest_marker("model") or item.get_closest_marker("live")
        if has_model or "servers" in backend or item.path.parent.name in SLOW_FOLDERS:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _remove_servers():
    yield
    servers.remove_all()  # pytest-xdist may end a worker before its exit handlers have run


def pytest_sessionfinish(session):
    """With FAIL_ON_SKIP, a test may be skipped only for what a contributor cannot install."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("FAIL_ON_SKIP") and reporter:
        skipped = reporter.stats.get("skipped", ())
        if any(NO_RECORDINGS not in report.longreprtext for report in skipped):
            reporter.write_line("\nFAIL_ON_SKIP is set and tests were skipped.")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

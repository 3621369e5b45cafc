import pytest

from tests.net.server import serving


@pytest.fixture
def server():
    with serving() as running:
        yield running

import pytest

from tests.storage.backends import ALL, backend_fixture

backend = backend_fixture(ALL)


@pytest.fixture
def store(backend):
    return backend.open()

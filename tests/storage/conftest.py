import pytest

from tests.storage.backends import LASTING, backend_fixture

backend = backend_fixture(LASTING)


@pytest.fixture
def store(backend):
    return backend.open()


@pytest.fixture
def session(store):
    return store.session("chat", user="alice")

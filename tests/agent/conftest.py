import pytest

from multimodal_kit import Store


@pytest.fixture
def session():
    return Store().session("chat", user="alice")

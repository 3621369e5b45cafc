import pytest

from multimodal_kit import Store


@pytest.fixture(params=["memory", "folder"])
async def store(request, tmp_path):
    async with Store(tmp_path / "store" if request.param == "folder" else None) as store:
        yield store

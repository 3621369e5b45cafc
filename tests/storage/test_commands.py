import asyncio
import json
import zipfile

import pytest

from multimodal_kit import Message, Store
from multimodal_kit.cli import main
from tests.pictures import picture
from tests.storage.backends import KEY, on


@pytest.fixture
async def run(backend, session, capsys):
    await session.append(Message.user("Look", await session.assets.add(picture())))

    async def run(action, *arguments, store=backend.arguments["url"]):
        status = await asyncio.to_thread(main, ["store", action, *map(str, (store, *arguments))])
        return status, "".join(capsys.readouterr())

    return run


@on("folder")
async def test_a_store_is_listed_exported_checked_and_swept(backend, run, tmp_path):
    assert json.loads((await run("sessions", "--user", "alice"))[1])["id"] == "chat"
    assert (await run("export", tmp_path / "alice.zip", "--user", "alice"))[0] == 0
    assert (
        "sessions/1/media/user_upload_001.png" in zipfile.ZipFile(tmp_path / "alice.zip").namelist()
    )
    assert await run("check") == (0, "Problems found: 0.\n")
    backend.files.rm(backend.blobs())
    status, output = await run("check")
    assert (status, "'user_upload_001' are missing" in output) == (1, True)
    assert (await run("copy", tmp_path / "copy"))[0] == 1
    assert "sessions 0" in (await run("sweep"))[1]
    assert "sessions 1" in (await run("sweep", "--session-days", "0"))[1]


@on("encrypted folder")
async def test_keys_come_from_the_environment(run, tmp_path, monkeypatch):
    assert "is encrypted" in (await run("check"))[1]
    monkeypatch.setenv("MULTIMODAL_KIT_KEY", KEY.hex())
    assert "would not be encrypted" in (await run("copy", tmp_path / "copy"))[1]
    monkeypatch.setenv("MULTIMODAL_KIT_NEW_KEY", bytes(32).hex())
    assert (await run("copy", tmp_path / "copy"))[0] == (await run("rotate-key"))[0] == 0
    assert "rotated" in (await run("check"))[1]
    async with Store(tmp_path / "copy", encryption_key=bytes(32)) as copy:
        assert len(await copy.session("chat", user="alice").messages()) == 1


@on("folder")
async def test_a_mistyped_path_makes_no_store(run, tmp_path):
    status, output = await run("check", store=tmp_path / "typo")
    assert (status, "no store" in output, (tmp_path / "typo").exists()) == (1, True, False)

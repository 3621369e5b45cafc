import shutil
from pathlib import Path

import pytest

from multimodal_kit import Agent, AssetNotFoundError, Message, Store
from multimodal_kit.storage import database
from multimodal_kit.testing import ScriptedModel
from tests.storage.backends import KEY


@pytest.mark.parametrize("version", range(1, len(database.MIGRATIONS) + 2))
@pytest.mark.parametrize(
    ("name", "key"), [("plain", None), ("encrypted", KEY)], ids=["plain", "encrypted"]
)
async def test_a_store_of_each_format_version_opens_and_carries_on(tmp_path, version, name, key):
    shutil.unpack_archive(Path(__file__).parent / "formats" / f"version{version}.zip", tmp_path)
    async with Store(tmp_path / name, encryption_key=key) as store:
        assert await store.maintenance.check() == []
        session = store.session("chat", user="alice", library="team")
        model = ScriptedModel("Darker now.")
        repeat = await Agent(model).run("Make it blue", session=session, idempotency_key="first")
        assert (repeat.text, repeat.assets[0].parents) == ("It is blue.", ("user_upload_001",))
        assert (await repeat.assets[0].to_pil()).getpixel((0, 0)) == (0, 0, 255)
        assert (await session.assets.get("user_upload_001")).filename == "café.png"
        assert (await store.traces.get(repeat.trace_id)).spans[0].status == "ok"
        with pytest.raises(AssetNotFoundError, match="deleted"):
            await session.assets.get("user_upload_002")
        await Agent(model).run("Darker", session=session)
        assert set(model.requests[0].media) == {"asset_logo", "user_upload_001", "gen_v1_recolor"}


async def test_a_migration_runs_once_and_wholly_or_not_at_all(backend, session, monkeypatch):
    await session.append(Message.user("hi"))
    seen = []

    def add_column(db):
        db.execute("ALTER TABLE spaces ADD COLUMN title TEXT")
        seen.extend(db.execute("SELECT name FROM spaces").fetchall())

    def fail(db):
        raise KeyError

    released = database.MIGRATIONS
    monkeypatch.setattr(database, "MIGRATIONS", [*released, add_column, fail])
    with pytest.raises(KeyError):
        await backend.open().traces.list()
    monkeypatch.setattr(database, "MIGRATIONS", [*released, add_column])
    for _ in range(2):
        assert len(await backend.open().session("chat", user="alice").messages()) == 1
    assert seen == [("chat",), ("chat",)]
    assert backend.sql("SELECT title FROM spaces") == [(None,)]

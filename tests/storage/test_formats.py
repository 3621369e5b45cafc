import json
import shutil
from pathlib import Path

import pytest

from multimodal_kit import Agent, AssetNotFoundError, Message, Store
from multimodal_kit.storage import schema
from multimodal_kit.testing import ScriptedModel
from tests.pictures import picture
from tests.storage import servers
from tests.storage.formats.make import STORES, contents, pay
from tests.storage.formats.make_unowned import LOOKS_LIKE_A_JOB, note


def saved_store(version, name, folder):
    shutil.unpack_archive(Path(__file__).parent / "formats" / f"version{version}.zip", folder)
    database = None
    if "postgres" in name:
        try:
            database = servers.postgres().new_database()
        except servers.NotInstalled as reason:
            pytest.skip(str(reason))
        servers.postgres().execute((folder / f"{name}.sql").read_text(), database)
    return Store(folder / name, database=database, encryption_key=STORES[name])


def without_new_fields(now, then):
    if isinstance(now, dict) and isinstance(then, dict):
        return {name: without_new_fields(now[name], then[name]) for name in then if name in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(without_new_fields, now, then))
    return now


each_version = pytest.mark.parametrize("version", range(1, len(schema.MIGRATIONS) + 2))
each_store = pytest.mark.parametrize("name", STORES)


@each_version
@each_store
async def test_a_store_of_each_format_version_gives_all_that_its_writer_read(
    tmp_path, version, name
):
    async with saved_store(version, name, tmp_path) as store:
        then = json.loads((tmp_path / f"{name}.json").read_text())
        assert without_new_fields(await contents(store), then) == then
        session, model = store.session("bill", user="bob"), ScriptedModel("Done.")
        (waiting,) = await session.pending()
        await Agent(model, tools=[pay]).resume(session, {waiting.id: True})
        assert model.requests[0].messages[-1].text == "Paid 7."


@each_version
@each_store
async def test_a_store_of_each_format_version_opens_and_carries_on(tmp_path, version, name):
    async with saved_store(version, name, tmp_path) as store:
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


@each_store
async def test_the_runs_and_jobs_of_version_1_leave_the_users_of_their_names(tmp_path, name):
    async def listed(user=None):
        return (await store.maintenance.sessions(user=user)).items

    def blobs():
        return sum(path.is_file() for path in (tmp_path / name / "blobs").rglob("*"))

    async with saved_store("1_unowned", name, tmp_path) as store:
        own = {"default": "default", "map": LOOKS_LIKE_A_JOB, "alice": "c" * 32}
        for user, id in own.items():
            assert [summary.id for summary in await listed(user)] == [id]
            assert len(await store.traces.list(user=user)) == 1
        assert (await store.maintenance.holdings("default")).files == 1
        for trace in await store.traces.list():
            assert len(await store.session(trace.session_id, user=trace.user).messages()) == 2
        await store.delete_user("alice")
        (row,) = await Agent(ScriptedModel(), store=store).map(
            "Label", [note("a record of alice")], job="alice"
        )
        assert row["output"] == "Read."
        assert await store.maintenance.check() == []
        for erase in (store.delete_runs(), store.delete_job(), store.delete_job("alice")):
            await erase
        assert {summary.user for summary in await listed()} == {"default", "map"}
        assert blobs() == 2  # the shared file and its pages
        (shared,) = await store.session("default", user="default").assets.list()
        assert await shared.read() == b"shared"


@each_store
async def test_a_version_1_conversation_gets_ids_and_a_title_and_can_go_back(tmp_path, name):
    async with saved_store(1, name, tmp_path) as store:
        session = store.session("chat", user="alice", library="team")
        ids = [message.id for message in await session.messages()]
        assert len({*ids} - {None}) == 4
        assert (await session.info()).title == "Make it blue"
        fork = await session.fork("other", before=ids[1])
        assert [message.id for message in await fork.messages()] == ids[:1]
        assert [asset.key for asset in await fork.assets.list()] == ["user_upload_001"]
        await fork.assets.alias("final", "user_upload_001")
        assert (await Agent(ScriptedModel("Again.")).run(session=fork)).text == "Again."
        erased = await session.rewind(ids[0], erase=True)
        assert (erased.assets, erased.forks, await session.messages()) == (2, ["other"], [])
        assert await store.maintenance.check() == []


@each_store
async def test_the_turns_of_version_1_can_be_filtered_by_what_happened(tmp_path, name):
    async with saved_store(1, name, tmp_path) as store:
        waiting = await store.maintenance.sessions(flags=["waiting"])
        assert [summary.id for summary in waiting.items] == ["bill"]
        called = await store.traces.summaries(called="SCRIPTED:model")
        assert called.items == (await store.traces.summaries()).items != []


async def test_a_migration_runs_once_and_wholly_or_not_at_all(backend, session, monkeypatch):
    await session.append(Message.user("hi"))
    seen = []

    def add_column(db):
        db.execute("ALTER TABLE spaces ADD COLUMN colour TEXT")
        seen.extend(db.execute("SELECT name FROM spaces").fetchall())

    def fail(db):
        raise KeyError

    released = schema.MIGRATIONS
    monkeypatch.setattr(schema, "MIGRATIONS", [*released, add_column, fail])
    with pytest.raises(KeyError):
        await backend.open().traces.list()
    monkeypatch.setattr(schema, "MIGRATIONS", [*released, add_column])
    for _ in range(2):
        assert len(await backend.open().session("chat", user="alice").messages()) == 1
    assert seen == [("chat",), ("chat",)]
    assert backend.sql("SELECT colour FROM spaces") == [(None,)]


async def test_a_store_is_copied_whole_whatever_the_order_of_its_columns(backend, store, session):
    """A column that a migration adds comes last, wherever a new store has it."""
    await session.append(Message.user("hi"))
    backend.sql("ALTER TABLE contents DROP COLUMN blob")
    backend.sql("ALTER TABLE contents ADD COLUMN blob TEXT")
    asset = await session.assets.add(picture())
    async with Store() as copy:
        await store.maintenance.copy_to(copy)
        copied = await copy.session("chat", user="alice").assets.get(asset.key)
        assert await copied.read() == picture()
    assert await store.maintenance.check() == []

import asyncio
import io
import random
import sqlite3
import threading
import traceback
from contextlib import closing, suppress
from pathlib import Path

import pytest

from multimodal_kit import (
    Agent,
    Attachment,
    ConfigurationError,
    Limits,
    Media,
    MediaError,
    Message,
    StorageError,
    Store,
)
from multimodal_kit.assets import Derived
from multimodal_kit.testing import ScriptedModel
from tests.pictures import picture
from tests.storage import crowd, servers
from tests.storage.backends import on

NOISE = random.Random(1).randbytes(1_300_000)
IMPATIENT = {"config_kwargs": {"retries": {"max_attempts": 0}}}


def flip(backend, path, at):
    data = bytearray(backend.files.cat_file(path))
    data[at] ^= 1
    backend.files.pipe_file(path, bytes(data))


async def test_any_range_of_a_large_file_reads_right(session):
    asset, chance = await session.assets.add(NOISE), random.Random(2)
    async with asset.open() as file:
        for start in [
            0,
            524_287,
            524_288,
            len(NOISE) - 1,
            len(NOISE) + 5,
            *chance.sample(range(len(NOISE)), 20),
        ]:
            size = chance.choice([1, 100, 600_000])
            file.seek(start)
            assert file.read(size) == NOISE[start : start + size]
        assert file.seek(-10, io.SEEK_END) == len(NOISE) - 10
        assert file.read() == NOISE[-10:]


async def test_a_changed_blob_is_an_error_however_it_is_read(backend, session):
    def careless(file):
        with suppress(Exception):
            return file.read()
        return b""

    asset = await session.assets.add(NOISE)
    flip(backend, backend.blobs()[0], 1_200_000)
    assert await asset.process(lambda file: file.read(1000)) == NOISE[:1000]
    for reading in asset.read(), asset.process(careless), asset.local_path().__aenter__():
        with pytest.raises(StorageError, match=r"'user_upload_001' have changed"):
            await reading


async def test_a_blob_that_is_cut_short_or_swapped_is_an_error(backend, session):
    asset = await session.assets.add(NOISE)
    (path,) = backend.blobs()
    await session.assets.add(NOISE[::-1])
    (other,) = set(backend.blobs()) - {path}
    whole = backend.files.cat_file(path)
    for wrong in whole[:524_288], whole[:524_306], b"", backend.files.cat_file(other):
        backend.files.pipe_file(path, wrong)
        with pytest.raises(StorageError, match="changed"):
            await asset.read()


async def test_a_session_outlives_a_missing_blob_and_the_same_file_mends_it(backend, session):
    agent = Agent(ScriptedModel("Seen.", repeat=True))
    await agent.run("Look", picture(), session=session)
    backend.files.rm(backend.blobs())
    store = backend.open()
    session = store.session("chat", user="alice")
    reply = await agent.run("And now?", session=session)
    assert "missing" in reply.degradations[0].reason
    (problem,) = await store.maintenance.check()
    assert (problem.user, problem.session_id, problem.key) == ("alice", "chat", "user_upload_001")
    await session.assets.add(picture())
    assert await (await session.assets.get("user_upload_001")).read() == picture()
    assert await store.maintenance.check() == []


async def test_a_damaged_rendition_is_made_again(backend, session):
    made = []

    async def make():
        made.append(1)
        return Derived([Attachment(b"rendition", "image/png")], "text")

    asset = await session.assets.add(picture())
    original = set(backend.blobs())
    await asset.derive("small", make)
    flip(backend, (set(backend.blobs()) - original).pop(), 3)
    for _ in range(2):
        asset = await backend.open().session("chat", user="alice").assets.get(asset.key)
        assert (await asset.derive("small", make)).pieces[0].data == b"rendition"
    assert len(made) == 2


@on("folder", "encrypted servers")
async def test_a_writer_whose_blob_was_swept_gets_an_error_and_no_key(backend, store, session):
    written, swept = threading.Event(), threading.Event()

    class Slow(io.BytesIO):
        """It stalls after its blob is complete, when its size is looked at once more."""

        def seek(self, offset, whence=0):
            if whence == io.SEEK_END and len(backend.blobs()) == 2:
                written.set()
                swept.wait(60)
            return super().seek(offset, whence)

    kept = await session.assets.add(picture("blue"))
    adding = asyncio.create_task(session.assets.add(Slow(picture())))
    await asyncio.to_thread(written.wait, 60)
    assert (await store.maintenance.sweep()).orphans == 0
    assert (await store.maintenance.sweep(grace=0)).orphans == 1
    swept.set()
    with pytest.raises(StorageError, match="add it again"):
        await adding
    assert await session.assets.list() == [kept]
    assert await kept.read() == picture("blue")


async def test_a_sweep_with_the_wrong_database_removes_nothing(backend, session, tmp_path):
    asset = await session.assets.add(picture())
    await backend.open(database=tmp_path / "other.db").maintenance.sweep(grace=0)
    assert await asset.read() == picture()


@on("folder")
async def test_a_full_disk_is_an_error_and_loses_nothing(backend, session):
    lines = await crowd.lines_of("without_space", backend.arguments, most=400_000)
    assert (lines[0], lines[-1]) == (["refused", "file"], ["refused", "message"])
    said = [message.text.split()[0] for message in await session.messages()]
    assert said[: len(lines) - 1] == ["first", *(number for _, number in lines[1:-1])]
    assert (said[-1], backend.blobs()) == ("last", [])


@on("folder")
async def test_a_file_that_changes_while_it_is_added_is_refused(backend, session):
    class Growing(io.BytesIO):
        def seek(self, offset, whence=0):
            if whence == io.SEEK_END:
                super().seek(0, whence)
                self.write(b"\0")
            return super().seek(offset, whence)

    with pytest.raises(MediaError, match="grew"):
        await session.assets.add(Growing(NOISE))
    assert backend.blobs() == []


@on("folder")
async def test_the_event_loop_runs_while_the_database_is_locked(backend, session):
    await session.append(Message.user("first"))
    with closing(sqlite3.connect(Path(backend.arguments["url"], "store.db"))) as rival:
        rival.execute("BEGIN IMMEDIATE")
        appending = asyncio.create_task(session.append(Message.user("second")))
        await asyncio.sleep(0.05)
        assert not appending.done()
    await appending


@on("servers")
async def test_a_turn_outlasts_a_crash_of_the_database(backend, session):
    server, hasty = servers.postgres(), backend.open(limits=Limits(storage_wait=0))
    await hasty.traces.list()
    async with session.turn():
        await session.append(Message.user("before"))
        server.stop()
        try:
            appending = asyncio.create_task(session.append(Message.assistant("after")))
            with pytest.raises(StorageError, match="PostgreSQL"):
                await hasty.traces.list()
        finally:
            await asyncio.to_thread(server.start)
        await appending
    messages = await hasty.session("chat", user="alice").messages()
    assert [message.text for message in messages] == ["before", "after"]


@on("servers")
@pytest.mark.parametrize("delivered", [True, False])
async def test_a_commit_whose_answer_is_lost_takes_effect_once(backend, delivered):
    port, cut = servers.postgres().port, []

    async def relay(reader, writer):
        async def pump(source, sink):
            with suppress(ConnectionError):
                while data := await source.read(65536):
                    if cut and b"COMMIT\0" in data and sink is to_server:
                        cut.clear()
                        writer.close()
                        sink.write(data if delivered else b"")
                        break
                    sink.write(data)
            sink.close()

        from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pump(reader, to_server), pump(from_server, writer))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as proxy:
        own = proxy.sockets[0].getsockname()[1]
        database = backend.arguments["database"].replace(f":{port}/", f":{own}/")
        async with backend.open(database=database) as store:
            session = store.session("chat", user="alice")
            async with session.turn():
                cut.append(True)
                await session.append(Message.user("once"))
            assert not cut
    messages = await backend.open().session("chat", user="alice").messages()
    assert [message.text for message in messages] == ["once"]


@on("servers")
async def test_an_outage_of_the_bucket_adds_no_key_and_a_later_erasure_finishes(
    backend, store, session
):
    asset = await session.assets.add(picture())
    options = backend.arguments["storage_options"] | IMPATIENT | {"secret": "revoked"}
    cut_off = backend.open(storage_options=options).session("chat", user="alice")
    with pytest.raises(StorageError, match="media store"):
        await cut_off.assets.add(picture("blue"))
    assert await session.assets.list() == [asset]
    with pytest.raises(StorageError, match="media store"):
        await cut_off.assets.delete(asset.key)
    assert (await session.assets.list(), len(backend.blobs())) == ([], 1)
    await session.assets.delete(asset.key)
    assert backend.blobs() == []


@on("servers")
@pytest.mark.parametrize("password", ["wrong-secret", "se@cret", "se/cret", "se%zzcret", "se cret"])
async def test_a_password_never_reaches_an_error(backend, password):
    database = backend.arguments["database"].replace(servers.PASSWORD, password)
    with pytest.raises((StorageError, ConfigurationError)) as caught:
        await backend.open(database=database).traces.list()
    assert "cret" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("url", "database", "remedy"),
    [
        ("s3://bucket/app", None, "database="),
        ("postgresql://me:secret@localhost/app", None, "goes in database="),
        ("data", "mysql://me:secret@localhost/app", "postgresql://"),
        (None, "store.db", "lasting place"),
    ],
)
def test_arguments_that_cannot_work_name_the_remedy(url, database, remedy):
    with pytest.raises(ConfigurationError, match=remedy) as caught:
        Store(url, database=database)
    assert "secret" not in str(caught.value)


async def test_any_fsspec_url_holds_blobs(tmp_path):
    async with Store(f"memory://{tmp_path.name}", database=tmp_path / "store.db") as store:
        asset = await store.library("team").add(Media(NOISE))
        assert await asset.read() == NOISE
        assert (await store.maintenance.sweep(grace=0)).orphans == 0
        assert (await store.delete_user("team")).assets == 1

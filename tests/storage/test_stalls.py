"""Storage that stops answering, forks, and Ctrl-C."""

import asyncio
import multiprocessing
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from multimodal_kit import Agent, Limits, Media, Message, StorageError, Store
from multimodal_kit.testing import ScriptedModel
from tests.storage import servers
from tests.storage.backends import on

pytestmark = pytest.mark.slow

HASTY = Limits(storage_wait=1)
SOON = 15  # seconds: generous for a busy machine, and far below the default storage_wait


def agent():
    return Agent(ScriptedModel("ok", repeat=True))


@pytest.fixture
def bucket(tmp_path):
    """An event that a bucket waits for in every call, and a function that opens a store on it."""
    answering = threading.Event()

    class Stalling(MemoryFileSystem):
        protocol, cachable, store, pseudo_dirs = "stalling", False, {}, [""]

        def _open(self, *args, **kwargs):
            answering.wait()
            return super()._open(*args, **kwargs)

        def rm_file(self, path):
            answering.wait()
            return super().rm_file(path)

    def open_store(**options):
        return Store("stalling://media", database=tmp_path / "store.db", **options)

    fsspec.register_implementation("stalling", Stalling, clobber=True)
    answering.set()
    yield answering, open_store, Stalling.store
    answering.set()


async def test_every_call_to_a_stalled_bucket_ends_and_holds_up_no_one_else(bucket):
    answering, open_store, files = bucket
    store = open_store(limits=HASTY)
    kept, doomed = [await store.library("alice").add(data) for data in (b"\0kept", b"\0doomed")]
    answering.clear()
    calls = [store.library("bob").add(b"\0new"), kept.read(), doomed.registry.delete(doomed.key)]
    stalled = asyncio.gather(*calls, return_exceptions=True)
    async with asyncio.timeout(SOON):
        assert (await agent().run("hi", session=store.session("c", user="carol"))).text == "ok"
        assert not stalled.done()
        assert [type(error) for error in await stalled] == [StorageError] * 3
        answering.set()
        assert await kept.read() == b"\0kept"
        while any(b"new" in file.getvalue() for file in list(files.values())):
            await asyncio.sleep(0.02)


async def test_calls_to_a_stalled_bucket_can_be_cancelled_and_leave_threads_for_others(bucket):
    answering, open_store, _ = bucket
    store = open_store()
    kept = await store.library("alice").add(b"\0kept")
    answering.clear()
    calls = [kept.read(), *(store.library(f"user {n}").add(b"\0new") for n in range(36))]
    tasks = [asyncio.create_task(each) for each in calls]
    await asyncio.sleep(0.1)
    async with asyncio.timeout(SOON):
        await Store().library("bob").add(b"\0elsewhere")
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    assert all(task.cancelled() for task in tasks)


@asynccontextmanager
async def silenceable_postgres(backend):
    """The address of a relay to the database, and the event without which it passes nothing on."""
    port, speaking = servers.postgres().port, asyncio.Event()

    async def pump(source, sink):
        with suppress(ConnectionError), closing(sink):
            while data := await source.read(65536):
                await speaking.wait()
                sink.write(data)

    async def relay(reader, writer):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pump(reader, to_server), pump(from_server, writer))

    speaking.set()
    async with await asyncio.start_server(relay, "127.0.0.1", 0) as proxy:
        own = proxy.sockets[0].getsockname()[1]
        yield backend.arguments["database"].replace(f":{port}/", f":{own}/"), speaking
        speaking.set()
        await backend.aclose()


@on("servers")
@pytest.mark.parametrize("cancelled", [False, True])
async def test_a_silent_postgresql_ends_a_turn_and_the_session_goes_on(backend, cancelled):
    def go_silent(request):
        speaking.clear()
        return "lost"

    async with silenceable_postgres(backend) as (database, speaking):
        store = backend.open(database=database, limits=None if cancelled else HASTY)
        session = store.session("chat", user="alice")
        await agent().run("first", session=session)
        started = time.monotonic()
        with pytest.raises(TimeoutError if cancelled else StorageError):
            async with asyncio.timeout(0.5 if cancelled else SOON):
                await Agent(ScriptedModel(go_silent)).run("second", session=session)
        assert time.monotonic() - started < SOON
        speaking.set()
        async with asyncio.timeout(SOON):
            assert (await agent().run("third", session=session)).text == "ok"


@on("folder")
async def test_a_turn_that_waits_for_a_locked_file_can_be_cancelled(backend, session):
    await session.append(Message.user("first"))
    with closing(sqlite3.connect(Path(backend.arguments["url"], "store.db"))) as rival:
        rival.execute("BEGIN IMMEDIATE")
        started = time.monotonic()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(agent().run("second", session=session), 0.1)
        assert time.monotonic() - started < SOON
    async with asyncio.timeout(SOON):
        await agent().run("third", session=backend.open().session("chat", user="alice"))


@on("folder")
async def test_turns_run_while_delete_user_waits_for_a_reader(backend, store, session):
    await agent().run("hi", session=store.session("chat", user="bob"))
    with closing(sqlite3.connect(Path(backend.arguments["url"], "store.db"))) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM spaces").fetchall()
        deleting = asyncio.create_task(store.delete_user("bob"))
        await asyncio.sleep(0.4)
        async with asyncio.timeout(SOON):
            await agent().run("hi", session=session)
        assert not deleting.done()
    await deleting


@on("folder")
async def test_deleting_a_user_with_no_data_neither_waits_nor_rewrites_the_file(backend, store):
    for user in ("bob", "carol"):
        await agent().run("hi", session=store.session("chat", user=user))
    await store.delete_user("bob")
    await store.session("chat", user="carol").delete()
    hasty = Store(**backend.arguments, limits=Limits(storage_wait=0.2))
    with closing(sqlite3.connect(Path(backend.arguments["url"], "store.db"))) as reader:
        await agent().run("hi", session=store.session("chat", user="dave"))
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM spaces").fetchall()
        for user in ("bob", "nobody"):
            assert (await hasty.delete_user(user)).assets == 0
        for _ in range(2):  # she has no rows either, but the file may hold old copies of them
            with pytest.raises(StorageError, match="Another program is reading"):
                await hasty.delete_user("carol")
    await hasty.delete_user("carol")
    await hasty.aclose()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
async def test_a_store_works_on_both_sides_of_a_fork(backend, store, session):
    def talk(name):
        for number in range(3):
            agent().run_sync(name, Media(f"{name} {number}".encode()), session=session)

    def child():
        talk("child")
        asyncio.run(store.aclose())

    talk("before")
    children = [multiprocessing.get_context("fork").Process(target=child) for _ in range(2)]
    for each in children:
        each.start()
    talk("parent")
    await store.aclose()  # as the last connection, it would remove the log under the children
    for each in children:
        each.join(60)
        each.kill()
    assert [each.exitcode for each in children] == [0, 0]
    assert len(await session.messages()) == 4 * 3 * 2
    assert await store.maintenance.check() == []


INTERRUPTED = """
import asyncio, signal, sys
from multimodal_kit import Agent, Media, Store
from multimodal_kit.testing import ScriptedModel

async def slow(request):
    print(flush=True)
    await asyncio.sleep(60)

signal.signal(signal.SIGINT, signal.default_int_handler)
secret = Media(b"Passport 0123", filename="p.txt", this_turn_only=True)
Agent(ScriptedModel(slow)).run_sync("hi", secret, session=Store(sys.argv[1]).session("c", user="u"))
"""


def test_ctrl_c_in_run_sync_closes_the_turn_and_erases_its_media(tmp_path):
    command = [sys.executable, "-c", INTERRUPTED, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as script:
        script.stdout.readline()
        script.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in script.communicate()[1]
    assert not any(b"Passport" in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())
    session = Store(tmp_path, limits=Limits(turn_wait=0)).session("c", user="u")
    assert agent().run_sync("hi", session=session).text == "ok"


def test_run_sync_outlives_code_that_exits():
    async def leave(request):
        sys.exit(3)

    with pytest.raises(SystemExit):
        Agent(ScriptedModel(leave)).run_sync("hi")
    assert agent().run_sync("hi").text == "ok"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_its_own_copy_of_a_store_in_memory_even_if_it_was_busy():
    def talk():
        while not forked.is_set():
            agent().run_sync("hi", session=store.new_session())

    def child():
        agent().run_sync("child", session=session)
        assert len(asyncio.run(session.messages())) == 4

    store, forked = Store(), threading.Event()
    session, busy = store.session("chat", user="alice"), threading.Thread(target=talk)
    agent().run_sync("parent", session=session)
    busy.start()
    children = [
        multiprocessing.get_context("fork").Process(target=child, daemon=True) for _ in range(5)
    ]
    for each in children:
        each.start()
    forked.set()
    for each in [busy, *children]:
        each.join(SOON)
    assert [each.exitcode for each in children] == [0] * 5
    assert len(asyncio.run(session.messages())) == 2


FORKS_AFTER_MEDIA = """
import gc, multiprocessing, sys
from pathlib import Path
from multimodal_kit import Agent, Capabilities
from multimodal_kit.testing import ScriptedModel

def ask():
    gc.collect()
    gc.disable()  # so that what the turn leaves behind is still there at the fork
    model = ScriptedModel("ok", capabilities=Capabilities(input_types={"image/jpeg", "audio/mpeg"}))
    Agent(model).run_sync("What is this?", *map(Path, sys.argv[1:]))

ask()
child = multiprocessing.get_context("fork").Process(target=ask)
child.start()
child.join(60)
child.kill()
sys.exit(child.exitcode != 0)
"""


def test_a_process_that_has_converted_media_can_fork():
    media = Path(__file__).parents[2] / "examples" / "media"
    files = [media / name for name in ("video.mp4", "voice_note.ogg", "scan.pdf", "logo.png")]
    done = subprocess.run([sys.executable, "-c", FORKS_AFTER_MEDIA, *files], capture_output=True)
    assert done.returncode == 0, done.stderr

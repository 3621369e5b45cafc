import asyncio
import signal
import threading
import time
from contextlib import suppress

import pytest

from multimodal_kit import (
    Agent,
    AssetNotFoundError,
    Limits,
    Message,
    SessionBusyError,
    StorageError,
    Store,
)
from multimodal_kit.assets import Derived
from multimodal_kit.messages import Attachment
from multimodal_kit.testing import ScriptedModel
from tests.pictures import numbered, picture
from tests.storage import crowd, servers
from tests.storage.backends import KEY, on

pytestmark = pytest.mark.slow


async def texts(session):
    return [message.text for message in await session.messages()]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


@on("folder", "servers")
async def test_processes_share_sessions_with_no_turn_lost_doubled_or_interleaved(backend):
    await crowd.share_sessions(backend.arguments, processes=4, turns=80, sessions=3)


@on("folder", "encrypted servers")
async def test_kills_lose_nothing_that_was_acknowledged(backend):
    acknowledged, _ = await crowd.kill_at_random(backend.arguments, kills=4)
    assert acknowledged >= 4


@on("folder", "servers")
async def test_a_turn_with_an_idempotency_key_runs_in_one_process_only(backend):
    runs = [crowd.lines_of("once", backend.arguments, key="order-7") for _ in range(3)]
    lines = [line for output in await asyncio.gather(*runs) for line in output]
    assert lines.count(["booked"]) == 1
    replies = [tuple(line) for line in lines if line[0] == "reply"]
    assert (len(replies), len(set(replies)), replies[0][1]) == (3, 1, "Booked.")


@on("folder", "servers")
async def test_a_stalled_worker_loses_its_session_and_cannot_write_after(backend, session):
    async with crowd.worker("hold", backend.arguments, limits={"turn_lease": 1}) as process:
        assert await process.stdout.readline() == b"holding\n"
        process.send_signal(signal.SIGSTOP)
        async with session.turn():
            await session.append(Message.user("second"))
        process.send_signal(signal.SIGCONT)
        assert (await process.communicate(b"\n"))[0].split() == [b"refused", b"refused"]
    assert await texts(session) == ["first", "second"]
    assert backend.blobs() == []


@on("folder", "servers")
async def test_a_killed_workers_hold_lapses_and_its_turns_media_with_it(backend, store, session):
    async with crowd.worker("hold", backend.arguments, limits={"turn_lease": 1}) as process:
        await process.stdout.readline()
    await session.append(Message.user("second"))
    with pytest.raises(AssetNotFoundError):
        await session.assets.get("user_upload_001")
    assert (await store.maintenance.sweep()).assets == 1
    assert backend.blobs() == []


@on("folder", "servers")
async def test_turns_of_several_stores_run_in_order_of_arrival(backend, session):
    async def ask(number):
        await backend.open().session("chat", user="alice").append(Message.user(str(number)))

    release, waiting = asyncio.Event(), []

    async def hold():
        async with session.turn():
            await release.wait()

    await session.append(Message.user("start"))
    waiting.append(asyncio.create_task(hold()))
    await until(lambda: backend.sql("SELECT 1 FROM spaces WHERE holder IS NOT NULL"))
    for number in range(4):
        waiting.append(asyncio.create_task(ask(number)))
        await until(lambda: len(backend.sql("SELECT 1 FROM waiters")) == len(waiting) - 1)
    release.set()
    await asyncio.gather(*waiting)
    assert await texts(session) == ["start", "0", "1", "2", "3"]


@on("servers")
async def test_a_machine_whose_clock_is_ahead_cannot_take_a_held_session(
    backend, session, monkeypatch
):
    async with session.turn():
        real = time.time
        monkeypatch.setattr(time, "time", lambda: real() + 3600)
        with pytest.raises(SessionBusyError, match="turn_wait"):
            await backend.open().session("chat", user="alice").turn(timeout=0.05).__aenter__()
        await session.append(Message.user("still mine"))


@on("folder", "servers")
async def test_deleting_a_user_stops_its_running_and_waiting_turns(backend, session):
    other = backend.open()
    async with session.turn():
        waiter = asyncio.create_task(other.session("chat", user="alice").append(Message.user("x")))
        await until(lambda: backend.sql("SELECT 1 FROM waiters"))
        await backend.open().delete_user("alice")
        with pytest.raises(SessionBusyError, match="deleted"):
            await session.assets.add(picture())
        with pytest.raises(SessionBusyError, match="deleted"):
            await waiter
    assert b"alice" not in backend.raw()
    assert backend.blobs() == []


@on("folder", "servers")
async def test_equal_bytes_and_renditions_race_erasure_and_sweeps_safely(backend, store):
    async def rendition():
        return Derived([Attachment(b"small", "image/png")])

    async def churn(number):
        assets = (
            backend.open(limits=Limits(cache_bytes=0)).session(str(number), user="alice").assets
        )
        for _ in range(12):
            try:
                added = await assets.add_all([numbered(number % 2), numbered(1 - number % 2)])
            except StorageError as error:
                assert "sweep" in str(error)  # noqa: PT017
                continue
            assert await added[0].read() == numbered(number % 2)
            assert (await added[0].derive("small", rendition)).pieces[0].data == b"small"
            for asset in added:
                await assets.delete(asset.key)

    churning = asyncio.gather(*map(churn, range(4)))
    while not churning.done():
        await store.maintenance.sweep(grace=0)
        await asyncio.wait([churning], timeout=0.3)
    await churning
    assert backend.sql("SELECT id FROM contents UNION SELECT source FROM derived") == []
    assert backend.blobs() == []


@on("servers")
async def test_a_deadlock_is_tried_again(store, session):
    await session.append(Message.user("hi"))
    both, attempts = threading.Barrier(2), []

    def lock_in_order(db, first, second):
        attempts.append(first)
        db.lock(first)
        if attempts.count(first) == 1:
            both.wait(60)
        db.lock(second)

    write = store.backend.db.write
    await asyncio.gather(write(lock_in_order, "a", "b"), write(lock_in_order, "b", "a"))
    assert len(attempts) > 2


@on("servers")
async def test_a_worker_that_stalls_inside_a_transaction_loses_its_locks(backend, session):
    stalled, resume = threading.Event(), threading.Event()

    def stall(db):
        db.execute("UPDATE spaces SET queued = 0")
        stalled.set()
        resume.wait(60)

    await session.append(Message.user("first"))
    stalling = asyncio.create_task(
        backend.open(limits=Limits(turn_lease=1)).backend.db.write(stall)
    )
    await until(stalled.is_set)
    await session.append(Message.user("second"))
    assert not stalling.done()
    resume.set()
    await stalling


@on("folder", "servers")
async def test_event_loops_in_several_threads_share_one_store(store):
    async def talk(name):
        session = store.session("chat", user="alice")
        for number in range(5):
            async with session.turn():
                await session.append(Message.user(f"{name}{number}"))
                await session.append(Message.assistant(f"{name}{number}"))

    await asyncio.gather(*(asyncio.to_thread(asyncio.run, talk(name)) for name in "abc"))
    said = await texts(store.session("chat", user="alice"))
    assert said[::2] == said[1::2]
    assert len(set(said)) == 15


@on("folder", "servers")
async def test_a_cancel_at_any_point_frees_the_session(session):
    async def turn():
        async with session.turn():
            await session.append(Message.user("hi", await session.assets.add(picture())))

    await turn()
    for step in range(30):
        task = asyncio.create_task(turn())
        await asyncio.sleep(step * 0.0007)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        async with session.turn(timeout=0):
            pass


@pytest.mark.parametrize("key", [None, KEY], ids=["plain", "encrypted"])
async def test_workers_share_a_store_through_pgbouncer_in_transaction_mode(tmp_path, key):
    try:
        database = servers.pgbouncer().new_database()
    except servers.NotInstalled as reason:
        pytest.skip(str(reason))
    agent = Agent(ScriptedModel("Seen.", repeat=True))
    first, second = (Store(tmp_path, database=database, encryption_key=key) for _ in range(2))
    async with first, second:
        sessions = [
            store.session(f"chat{n}", user="alice") for store in (first, second) for n in range(3)
        ]
        for _ in range(4):  # psycopg would prepare a statement on its sixth use
            await asyncio.gather(*(agent.run("Look", picture(), session=s) for s in sessions))
        for session in sessions:
            assert [m.role for m in await session.messages()] == ["user", "assistant"] * 8
        assert await first.maintenance.check() == []
        assert (await second.delete_user("alice")).assets > 0
        assert await sessions[0].messages() == []

import asyncio
import sqlite3

import pytest

from multimodal_kit import (
    AssetNotFoundError,
    HistoryError,
    ImagePart,
    Limits,
    Message,
    SessionBusyError,
    StorageError,
    Store,
)
from multimodal_kit.testing import ScriptedModel, call
from tests.pictures import picture


@pytest.fixture
def session(store):
    return store.session("chat", user="alice")


async def texts(session):
    return [message.text for message in await session.messages()]


async def test_a_turn_on_the_applications_own_loop_is_stored_and_traced(store, session):
    model = ScriptedModel("A red square.")
    async with session.turn(request_id="req-1") as turn:
        await session.append(Message.user("What is it?", await session.assets.add(picture())))
        await session.append(await model.generate(await session.prepare(model)))
    assert await texts(store.session("chat", user="alice")) == ["What is it?", "A red square."]
    assert model.requests[0].request_id == "req-1"
    assert (await session.usage()).input_tokens == turn.usage.input_tokens > 0
    (trace,) = await store.traces.list(session=session)
    assert [span.kind for span in trace.spans] == ["turn", "model"]
    (seen,) = trace.spans[1].attributes["media"]
    kept = await (await session.assets.get(seen["key"])).derived(seen["renditions"][0])
    assert kept.pieces[0].data == model.requests[0].media["user_upload_001"].data


async def test_turns_run_one_at_a_time_in_order_of_arrival(store):
    async def turn(number):
        session = store.session("chat", user="alice")
        async with session.turn():
            await session.append(Message.user(f"ask {number}"))
            await asyncio.sleep(0)
            await session.append(Message.assistant(f"answer {number}"))

    await asyncio.gather(*map(turn, range(10)))
    expected = [f"{word} {n}" for n in range(10) for word in ("ask", "answer")]
    assert await texts(store.session("chat", user="alice")) == expected


async def test_reentry_raises_at_once_and_waiting_times_out(store, session):
    inside, done = asyncio.Event(), asyncio.Event()

    async def hold():
        async with session.turn():
            with pytest.raises(SessionBusyError, match="wait for itself"):
                await store.session("chat", user="alice").turn().__aenter__()
            inside.set()
            await done.wait()

    holder = asyncio.create_task(hold())
    await inside.wait()
    with pytest.raises(SessionBusyError, match="turn_wait"):
        await session.turn(timeout=0.02).__aenter__()
    done.set()
    await holder
    await session.append(Message.user("free again"))


async def test_a_failed_turn_leaves_a_result_for_each_call(session):
    async def fail():
        async with session.turn():
            await session.append(Message.user("Go"), Message.assistant(call("a"), call("b")))
            raise KeyError

    with pytest.raises(KeyError):
        await fail()
    results = [r for message in await session.messages() for r in message.tool_results]
    assert [(r.name, r.text.split(":")[0]) for r in results] == [
        ("a", "interrupted"),
        ("b", "interrupted"),
    ]


async def test_what_no_provider_would_take_does_not_enter_history(session):
    with pytest.raises(AssetNotFoundError):
        await session.append(Message.user("fine"), Message.user(ImagePart(key="nothing")))
    with pytest.raises(HistoryError, match="No call"):
        await session.append(Message.tool(call("a"), "result"))
    with pytest.raises(HistoryError, match="empty"):
        await session.append(Message.user(" "))
    with pytest.raises(HistoryError, match="Unicode"):
        await session.append(Message.user("half an emoji \ud83d"))
    with pytest.raises(TypeError, match=r"assets\.add"):
        Message.user(picture())
    assert await session.messages() == []


async def test_only_what_was_heard_stays(session):
    booking = call("book")
    async with session.turn() as turn:
        await session.append(
            Message.user("Book it"),
            Message.assistant("One moment. ", booking),
            Message.tool(booking, "booked"),
            Message.assistant("It is booked for noon."),
        )
    await session.mark_heard(turn.trace.id, len("One moment. It is"))
    assert await texts(session) == ["Book it", "One moment. ", "booked", "It is"]
    assert (await session.messages())[-1].interrupted


async def test_deleting_a_user_leaves_the_others(store, session):
    other = store.session("chat", user="bob")
    for each in session, other:
        async with each.turn():
            await each.append(Message.user("mine", await each.assets.add(picture())))
    assert (await store.delete_user("alice")).assets == 1
    assert (await session.messages(), await session.assets.list()) == ([], [])
    assert [trace.user for trace in await store.traces.list()] == ["bob"]
    assert await (await other.assets.get("user_upload_001")).read() == picture()


async def test_a_turn_cannot_write_to_a_session_that_was_deleted_under_it(session):
    async with session.turn():
        await session.append(Message.user("before"))
        await session.delete()
        with pytest.raises(SessionBusyError, match="deleted"):
            await session.append(Message.assistant("after"))
    assert await session.messages() == []


async def test_two_stores_on_one_folder_see_each_others_writes(tmp_path):
    one, two = (Store(tmp_path).session("chat", user="alice") for _ in range(2))
    await one.append(Message.user("first"))
    await two.append(Message.assistant("second"))
    assert await texts(one) == await texts(two) == ["first", "second"]
    await two.delete()
    assert await texts(one) == []


async def test_a_store_from_a_later_release_is_refused(tmp_path):
    async with Store(tmp_path) as store:
        await store.session("chat", user="alice").append(Message.user("hi"))
    db = sqlite3.connect(tmp_path / "store.db")
    db.executescript("UPDATE settings SET value = '999' WHERE name = 'version'")
    db.close()
    with pytest.raises(StorageError, match="Upgrade"):
        await Store(tmp_path).session("chat", user="alice").messages()


async def test_traces_are_capped_in_memory():
    store = Store(limits=Limits(memory_traces=3))
    for number in range(5):
        async with store.session("chat", user="alice").turn(request_id=str(number)):
            pass
    assert [trace.request_id for trace in await store.traces.list()] == ["4", "3", "2"]

import asyncio
import gc
import json
import weakref

import anyio
import jsonschema
import pytest

from multimodal_kit import (
    Agent,
    Attachment,
    AudioDelta,
    Capabilities,
    GenerateResponse,
    HistoryError,
    ImagePart,
    Media,
    Message,
    ProviderError,
    SessionBusyError,
    Store,
    TextDelta,
    TurnError,
    event_schema,
    parse_event,
)
from multimodal_kit.testing import ScriptedModel, call
from tests.pictures import last_result, picture


def draw() -> Media:
    return Media(picture())


async def test_a_stream_tells_the_whole_turn_and_each_event_has_a_json_form(session):
    agent = Agent(ScriptedModel(call("draw"), "Here: ![a](asset:gen_v1_draw)"), tools=[draw])
    async with agent.stream("Draw", picture("blue"), session=session) as stream:
        events = [event async for event in stream]
    assert [event.type for event in events] == [
        "turn_start", "asset_added", "tool_started", "asset_added", "tool_finished",
        "text_delta", "text_delta", "asset_referenced", "turn_end",
    ]  # fmt: skip
    assert [asset.key for asset in events[-1].reply.assets] == ["gen_v1_draw"]
    assert [message.role for message in await session.messages()] == [
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
    others = [
        AudioDelta(data=b"\xff\xfe", sample_rate=8000),
        TurnError.of(ProviderError("down", retryable=True)),
    ]
    for event in events + others:
        line = event.model_dump_json()
        jsonschema.validate(json.loads(line), event_schema())
        assert parse_event(line).model_dump() == event.model_dump()


async def test_spans_cover_the_turn_its_model_calls_and_its_tools(session):
    model = ScriptedModel(call("draw"), "Done")
    reply = await Agent(model, tools=[draw]).run("Draw", session=session, request_id="req-7")
    trace = await session.store.traces.get(reply.trace_id)
    assert [(span.kind, span.status) for span in trace.spans] == [
        (kind, "ok") for kind in ("turn", "model", "tool", "model")
    ]
    assert {span.parent_id for span in trace.spans[1:]} == {trace.spans[0].id}
    assert {trace.request_id} == {request.request_id for request in model.requests} == {"req-7"}


async def test_inputs_that_are_not_media_show_the_remedy():
    agent = Agent(ScriptedModel())
    with pytest.raises(TypeError, match=r"Path\(name\)"):
        await agent.run("Look", "photo.jpg")
    with pytest.raises(TypeError, match="spread"):
        await agent.run("Look", [picture()])
    with pytest.raises(HistoryError, match="empty"):
        await agent.run("  ")


async def test_leaving_a_stream_keeps_the_partial_text_marked(session):
    model = ScriptedModel("one two three", "next")
    async with Agent(model).stream("Count", session=session) as events:
        async for event in events:
            if isinstance(event, TextDelta) and event.text == " two":
                break
    partial = (await session.messages())[-1]
    assert (partial.text, partial.interrupted) == ("one two", True)
    assert (await session.usage()).estimated_calls == 1
    await Agent(model).run("Again", session=session)
    assert model.requests[1].messages[1].text == "one two [interrupted]"


def half_finished():
    """An agent whose second call finishes while its first hangs, and an event for that moment."""
    booked = asyncio.Event()

    async def hang():
        await asyncio.Event().wait()

    async def book():
        asyncio.get_running_loop().call_soon(booked.set)
        return "booked"

    return Agent(ScriptedModel([call("hang"), call("book")]), tools=[hang, book]), booked


async def results(session):
    return {r.name: r.text.split(":")[0] for m in await session.messages() for r in m.tool_results}


async def test_a_cancel_keeps_finished_results_and_reports_usage(session):
    agent, booked = half_finished()
    running = asyncio.create_task(agent.run("Go", session=session))
    await booked.wait()
    running.cancel()
    with pytest.raises(asyncio.CancelledError) as raised:
        await running
    assert await results(session) == {"hang": "interrupted", "book": "booked"}
    assert raised.value.usage.input_tokens > 0


async def test_a_cancel_scope_leaves_valid_history_and_a_free_session(tmp_path):
    session, (agent, booked) = Store(tmp_path).session("chat", user="alice"), half_finished()
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: agent.run("Go", session=session))
        await booked.wait()
        group.cancel_scope.cancel()
    async with session.turn(timeout=0):
        assert await results(session) == {"hang": "interrupted", "book": "booked"}


async def test_abort_from_another_task_ends_the_stream_in_order(session):
    agent, booked = half_finished()
    async with agent.stream("Go", session=session) as events:
        waiter = asyncio.create_task(booked.wait())
        waiter.add_done_callback(lambda _: events.abort())
        last = [event async for event in events][-1]
    assert last.finish_reason == last.reply.finish_reason == "abort"
    assert await results(session) == {"hang": "interrupted", "book": "booked"}


async def test_a_stream_can_be_read_from_a_new_task_for_each_event(session):
    async def step(events):
        return await anext(events)

    async with Agent(ScriptedModel(call("draw"), "Done"), tools=[draw]).stream(
        "Go", session=session
    ) as events:
        while (await asyncio.create_task(step(events))).type != "turn_end":
            pass
    assert len(await session.messages()) == 4


async def test_a_tool_that_reenters_its_session_is_told_at_once(session):
    async def nested():
        await Agent(ScriptedModel("never")).run("Hi", session=session)

    model = ScriptedModel(call("nested"), "ok")
    await Agent(model, tools=[nested]).run("Go", session=session)
    assert SessionBusyError.__name__ in last_result(model.requests[1]).text


async def test_calls_in_a_cut_off_answer_do_not_run():
    cut = GenerateResponse(Message.assistant("Let me", call("draw")), finish_reason="length")
    reply = await Agent(ScriptedModel(cut), tools=[draw]).run("Go")
    assert (reply.finish_reason, reply.assets) == ("length", [])
    assert (await reply.session.messages())[-1].tool_results[0].is_error


async def test_a_models_own_image_is_stored_under_a_key():
    made = GenerateResponse(
        Message.assistant(ImagePart(key="x")), {"x": Attachment(picture(), "image/png")}
    )
    model = ScriptedModel(
        made, capabilities=Capabilities(output_modalities=frozenset({"text", "image"}))
    )
    reply = await Agent(model).run("Draw", output_modalities=["text", "image"])
    assert [(a.key, await a.read()) for a in reply.assets] == [("gen_v1_model", picture())]


async def test_run_sync_works_under_a_running_loop_and_shares_the_session(session):
    agent = Agent(ScriptedModel("one", "two"))
    assert agent.run_sync("Hi", session=session).text == "one"
    await agent.run("Hi", session=session)
    assert len(await session.messages()) == 4


async def test_a_run_with_no_session_lives_only_as_long_as_its_reply():
    reply = await Agent(ScriptedModel("ok")).run("Hi")
    store = weakref.ref(reply.session.store)
    del reply
    gc.collect()
    assert store() is None


async def test_a_repeated_idempotency_key_gives_the_first_reply(session):
    agent = Agent(ScriptedModel(call("draw"), "Done"), tools=[draw])
    first, second = await asyncio.gather(
        *(agent.run("Draw", session=session, idempotency_key="k") for _ in range(2))
    )
    assert (first.text, first.assets, first.trace_id) == (
        second.text,
        second.assets,
        second.trace_id,
    )
    assert len(await session.messages()) == 4


async def test_a_failed_turn_with_a_key_is_taken_up_where_it_stopped(session):
    agent = Agent(ScriptedModel(call("draw"), ProviderError("down"), "Done"), tools=[draw])
    with pytest.raises(ProviderError):
        await agent.run("Draw", session=session, idempotency_key="k")
    reply = await agent.run("Draw", session=session, idempotency_key="k")
    assert [asset.key for asset in reply.assets] == ["gen_v1_draw"]
    assert len(await session.messages()) == 4


@pytest.mark.parametrize("answer", ["", " \n"])
async def test_a_blank_answer_does_not_spoil_later_turns(session, answer):
    agent = Agent(ScriptedModel(answer, "Hello."))
    await agent.run("Hi", session=session)
    assert (await agent.run("Hi?", session=session)).text == "Hello."

"""Content that moderation or a hook refuses, and runs with no prompt."""

import httpx
import pytest

from multimodal_kit import (
    AfterModel,
    Agent,
    AssetNotFoundError,
    BeforeInput,
    BeforeModel,
    ContentFilterError,
    ContextPolicy,
    GenerateResponse,
    HistoryError,
    Media,
    Message,
    OutputError,
    ProviderError,
    RefusedError,
    TextDelta,
    tool,
)
from multimodal_kit.testing import ScriptedModel, call
from tests.adapters.chat.fakes import Google, sse
from tests.pictures import numbered, picture, text_of

DOWN = ProviderError("down", status=503)


def moderated(*script):
    steps = list(script)

    def answer(request):
        if "FLAGGED" in text_of(request):
            return ContentFilterError("Filtered.", status=400)
        return steps.pop(0) if steps else "ok"

    return ScriptedModel(answer, repeat=True)


async def test_a_refused_message_is_kept_but_not_sent_listed_or_searched(session):
    agent = Agent(model := moderated())
    await agent.run("Hello", session=session)
    with pytest.raises(ContentFilterError):
        await agent.run("FLAGGED giraffe", picture(), session=session)
    await agent.run("Which giraffe is in user_upload_001?", session=session)
    assert (len(model.requests), model.requests[-1].media) == (3, {})
    assert [row.withdrawn for row in (await session.history()).rows][2:4] == [True, False]
    assert not (await session.search("FLAGGED")).hits
    assert await session.all_assets() == []
    await Agent(model := moderated(call("view_asset", key="user_upload_001"))).run(
        "See", session=session
    )
    assert (model.requests[-1].media, "refused" in text_of(model.requests[-1])) == ({}, True)


async def test_a_refused_result_becomes_a_placeholder_and_its_call_stays(session):
    agent = Agent(model := moderated(call("fetch")), tools=[tool(lambda: "FLAGGED", name="fetch")])
    with pytest.raises(ContentFilterError):
        await agent.run("Go", session=session)
    await agent.run("And?", session=session)
    _, called, result, _ = model.requests[-1].messages
    assert (called.tool_calls[0].name, "withheld" in result.text) == ("fetch", True)


async def test_an_earlier_unanswered_message_is_blamed_only_if_that_helps(session):
    agent = Agent(model := moderated())
    await session.append(Message.user("innocent"))
    with pytest.raises(ContentFilterError):
        await agent.run("FLAGGED", session=session)
    await agent.run("Hello", session=session)
    assert text_of(model.requests[-1]) == "innocent\nHello"
    await session.append(Message.user("FLAGGED, and never sent"))
    reply = await agent.run("Hello again", session=session)
    assert (reply.text, [step.kind for step in reply.degradations]) == ("ok", ["fallback"])


@pytest.mark.parametrize(
    "refusal",
    [ContentFilterError("Filtered."), GenerateResponse(Message.assistant(), {}, "refusal")],
)
async def test_what_was_recalled_is_left_out_first(session, refusal):
    policy = ContextPolicy(max_media_tokens=300)
    model = ScriptedModel(lambda request: refusal if request.recalled else "ok", repeat=True)
    agent = Agent(model, context_policy=policy)
    for number in range(8):
        await agent.run("Ok", numbered(number, (300, 250)), session=session)
    reply = await agent.run("Look at user_upload_001", session=session)
    assert [bool(request.recalled) for request in model.requests[8:]] == [True, False]
    assert "without what was recalled" in reply.degradations[-1].reason
    assert not any(row.withdrawn for row in (await session.history()).rows)


async def test_what_a_hook_refused_is_sent_only_if_the_turn_is_retried(session):
    refusing = True

    def guard(event):
        if isinstance(event, BeforeModel) and refusing and "secret" in text_of(event.request):
            raise RefusedError("No.")

    agent = Agent(model := ScriptedModel("ok", repeat=True), hooks=[guard])
    for prompt in ("secret one", "secret two"):
        with pytest.raises(RefusedError):
            await agent.run(prompt, picture(), session=session)
    refusing = False
    await agent.run(session=session)
    (request,) = model.requests
    assert (len(request.messages), list(request.media)) == (1, ["user_upload_002"])


async def test_a_message_that_is_appended_after_a_refused_one_begins_a_new_turn(session):
    agent = Agent(model := moderated())
    with pytest.raises(ContentFilterError):
        await agent.run("FLAGGED", session=session)
    await session.append(Message.user("Hello"))
    await agent.run(session=session)
    assert text_of(model.requests[-1]) == "Hello"


async def test_a_streamed_answer_that_a_hook_refused_is_not_sent_back(session):
    def guard(event):
        if isinstance(event, AfterModel) and "rude" in event.response.message.text:
            raise RefusedError("No.")

    agent = Agent(model := ScriptedModel("rude words", "ok"), hooks=[guard])
    with pytest.raises(RefusedError):
        [event async for event in agent.stream("Hi", session=session)]
    await agent.run("Hi again", session=session)
    assert "rude" not in text_of(model.requests[-1])


async def test_a_hook_sees_the_input_before_anything_is_stored(session):
    def guard(event):
        if isinstance(event, BeforeInput):
            if "bomb" in event.text:
                raise RefusedError("No.")
            event.inputs = [event.text.replace("4111", "****")]

    agent = Agent(ScriptedModel("ok"), hooks=[guard])
    with pytest.raises(RefusedError):
        await agent.run("A bomb", picture(), session=session)
    await agent.run("Card 4111", picture(), session=session)
    assert [message.text for message in await session.messages()] == ["Card ****", "ok"]
    assert await session.assets.list() == []


async def test_an_application_with_its_own_loop_gets_the_same(session):
    model = moderated()

    async def turn(text):
        async with session.turn():
            await session.append(Message.user(text))
            await session.append(await model.generate(await session.prepare(model)))

    with pytest.raises(ContentFilterError):
        await turn("FLAGGED")
    await turn("Hello")
    assert text_of(model.requests[-1]) == "Hello"


@pytest.mark.parametrize("is_the_picture", [True, False])
async def test_a_picture_is_blamed_for_a_500_only_if_leaving_it_out_helps(session, is_the_picture):
    def answer(request):
        fails = request.media if is_the_picture else len(model.requests) <= 3
        return ProviderError("Internal", status=500) if fails else "ok"

    agent = Agent(model := ScriptedModel(answer, repeat=True))
    for prompt in [["See", picture()]] + [["Well?"]] * (not is_the_picture):
        with pytest.raises(ProviderError):
            await agent.run(prompt, session=session)
    await agent.run("Hello", session=session)
    assert bool(model.requests[-1].media) != is_the_picture


async def test_a_retry_doubles_neither_the_question_nor_the_upload_nor_a_tool(session):
    runs = []
    agent = Agent(
        ScriptedModel(DOWN, call("pay"), DOWN, "Paid."),
        tools=[tool(lambda: runs.append(1), name="pay")],
    )
    for prompt in (["Pay this", picture()], None):
        with pytest.raises(ProviderError):
            await agent.run(prompt, session=session)
    for _ in range(2):
        assert (await agent.run(session=session, idempotency_key="k")).text == "Paid."
    roles = [message.role for message in await session.messages()]
    assert (roles, runs) == (["user", "assistant", "tool", "assistant"], [1])
    assert len(await session.assets.list()) == 1


async def test_a_retry_answers_anew_after_an_answer_that_broke_off(session):
    agent = Agent(model := ScriptedModel("One two three", repeat=True))
    async with agent.stream("Count", session=session) as events:
        async for event in events:
            if isinstance(event, TextDelta):
                break
    assert (await agent.run(session=session)).text == "One two three"
    assert text_of(model.requests[-1]) == "Count"


async def test_a_run_with_no_prompt_says_why_it_cannot_go_on(session):
    pay = tool(lambda: "paid", name="pay", needs_approval=True)
    agent = Agent(ScriptedModel("Hi.", call("pay"), DOWN), tools=[pay])
    for prompt, cause in (("Hello", "empty"), ("Pay", "finished answer"), (None, "pending calls")):
        with pytest.raises(HistoryError, match=cause):
            await agent.run(session=session)
        if prompt:
            await agent.run(prompt, session=session)
    with pytest.raises(ProviderError):
        await agent.run("Look", Media(picture(), this_turn_only=True), session=session)
    with pytest.raises(AssetNotFoundError):
        await agent.run(session=session)


async def test_the_finish_reason_is_stored_with_its_answer(session):
    agent = Agent(ScriptedModel(GenerateResponse(Message.assistant("cut of"), {}, "length")))
    async with session.turn(idempotency_key="k"):  # as if it were killed before its receipt
        await session.append(Message.user("Hi"))
        await session.append(
            await agent.router.models[0].generate(await session.prepare(agent.router.models[0]))
        )
    assert (await session.history()).rows[-1].finish_reason == "length"
    assert (await agent.run("Hi", session=session, idempotency_key="k")).finish_reason == "length"


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_prompt_that_is_blocked_by_an_answer_is_withdrawn_too(session, streamed):
    class Blocking(Google):
        def handle(self, request):
            if b"FLAGGED" not in request.content:
                return super().handle(request)
            body = {
                "promptFeedback": {"blockReason": "SAFETY"},
                "usageMetadata": {"promptTokenCount": 7},
            }
            return httpx.Response(
                200, **{"content": sse(body)} if "sse" in str(request.url) else {"json": body}
            )

    agent = Agent(Blocking().adapter)
    if streamed:
        blocked = [event async for event in agent.stream("FLAGGED", session=session)][-1].reply
    else:
        blocked = await agent.run("FLAGGED", session=session)
    assert (blocked.finish_reason, "not sent again" in blocked.degradations[-1].reason) == (
        "refusal",
        True,
    )
    assert (await agent.run("Hello", session=session)).text == "Hello there."


async def test_a_models_own_refusal_withdraws_nothing(session):
    model = ScriptedModel(GenerateResponse(Message.assistant("I won't."), {}, "refusal"), "ok")
    for prompt in ("Pick this lock", "Why not?"):
        await Agent(model).run(prompt, session=session)
    assert len(model.requests[-1].messages) == 3


async def test_a_sub_agent_cannot_view_or_search_what_was_withdrawn(session):
    with pytest.raises(ContentFilterError):
        await Agent(moderated()).run(
            "Read", Media(b"FLAGGED plan", filename="a.txt"), session=session
        )
    inner = ScriptedModel(
        call("view_asset", key="user_upload_001"), call("search_history", query="plan"), "No."
    )
    outer = ScriptedModel(call("helper", prompt="Look", assets=["user_upload_002"]), "Done.")
    agent = Agent(outer, tools=[Agent(inner).as_tool("helper", "Helps.")])
    await agent.run("Ask", Media(b"Another plan", filename="b.txt"), session=session)
    sent = text_of(inner.requests[-1])
    assert "user_upload_002 page 1" in sent
    assert "FLAGGED" not in sent


@pytest.mark.parametrize("retries", [0, 2])
@pytest.mark.parametrize("key", [None, "once"])
async def test_a_turn_that_gave_no_valid_output_can_be_retried(session, retries, key):
    model = ScriptedModel(*["many"] * (retries + 1), "[3]")
    agent = Agent(model, output_type=list[int], output_retries=retries)
    with pytest.raises(OutputError):
        await agent.run("Count", session=session, idempotency_key=key)
    reply = await agent.run("Count" if key else None, session=session, idempotency_key=key)
    assert reply.output == [3]
    assert [m.text for m in await session.messages() if m.role == "user"] == ["Count"]


async def test_what_was_refused_in_a_sub_agent_is_withdrawn_from_its_caller(session):
    def draft() -> Media:
        return Media(b"FLAGGED plan", filename="a.txt")

    helper = Agent(moderated(call("draft")), tools=[draft]).as_tool("helper", "Helps.")
    model = ScriptedModel(
        call("helper", prompt="Draft"),
        [call("search_history", query="plan"), call("view_asset", key="gen_v1_draft")],
        "It failed.",
    )
    notes = Media(b"Notes", filename="b.txt")
    await Agent(model, tools=[helper]).run("Ask", notes, session=session)
    assert "gen_v1_draft was refused" in text_of(model.requests[-1])
    assert "FLAGGED" not in text_of(model.requests[-1])

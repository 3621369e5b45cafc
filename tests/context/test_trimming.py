import asyncio
import gc
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from multimodal_kit import (
    Agent,
    Capabilities,
    ContextOverflowError,
    ContextPolicy,
    GenerateResponse,
    Media,
    Message,
    ProviderError,
    ProviderOverflowError,
    Store,
    Usage,
)
from multimodal_kit.testing import ScriptedModel, call, check_request
from tests.context import long_session
from tests.pictures import numbered, picture, text_of

WORDS = "so many words " * 20  # 70 tokens


@pytest.fixture
def session():
    return Store().session("chat", user="alice")


async def chat(session, turns, model=None, **policy):
    model = model or ScriptedModel(WORDS, repeat=True)
    agent = Agent(model, context_policy=ContextPolicy(**policy), builtin_tools=["view_asset"])
    replies = [await agent.run(f"Question {number}.", session=session) for number in range(turns)]
    return model.requests, replies


async def test_trimming_keeps_system_messages_and_labels_and_moves_in_large_steps(session):
    await session.append(
        Message.system("Be brief."), Message.user("First!", await session.assets.add(picture()))
    )
    requests, _ = await chat(session, 60, max_input_tokens=1500, media="current_turn")
    assert all(request.estimated_tokens <= 1500 for request in requests)
    assert requests[-1].messages[0].text == "Be brief."
    assert "First!" not in text_of(requests[-1])
    assert "left out" in text_of(requests[-1])
    assert "[image user_upload_001" in text_of(requests[-1])
    assert 3 <= len({request.messages[1].text for request in requests}) <= 10
    assert len(await session.messages()) == 122


async def test_a_long_run_of_tools_is_trimmed_within_its_turn(session):
    def read() -> str:
        return WORDS * 3

    model = ScriptedModel(*[call("read")] * 20, "done")
    await Agent(model, tools=[read], context_policy=ContextPolicy(max_input_tokens=1200)).run(
        "The task.", session=session
    )
    assert all("The task." in text_of(r) and r.estimated_tokens <= 1200 for r in model.requests)


async def test_a_message_that_cannot_fit_is_an_error_that_costs_nothing_later(session):
    agent = Agent(
        model := ScriptedModel("ok", repeat=True),
        context_policy=ContextPolicy(max_input_tokens=1000),
    )
    await agent.run("My name is Ada.", session=session)
    with pytest.raises(ContextOverflowError, match="max_input_tokens"):
        await agent.run(WORDS * 100, session=session)
    await agent.run("Who am I?", session=session)
    assert "Ada" in text_of(model.requests[-1])


async def test_estimates_are_corrected_from_the_bill(session):
    def costly(request):
        return GenerateResponse(
            Message.assistant(WORDS), usage=Usage(input_tokens=len(text_of(request)) // 2)
        )

    requests, _ = await chat(session, 40, ScriptedModel(costly, repeat=True), max_input_tokens=2000)
    assert 1500 < max(len(text_of(request)) // 2 for request in requests) <= 2050


async def test_when_the_provider_reports_overflow_the_request_shrinks_and_goes_again(session):
    await chat(session, 30)

    def small(request):
        return (
            ProviderOverflowError("too long", status=400) if len(text_of(request)) > 5000 else "ok"
        )

    requests, replies = await chat(session, 2, ScriptedModel(small, repeat=True))
    assert [d.kind for d in replies[0].degradations] == ["fallback", "trimmed"]
    assert [it.kind for it in replies[1].degradations] == ["trimmed"]  # while the limit holds
    assert len(requests) == 3


async def test_summaries_are_incremental_stored_once_and_charged(session):
    summarizer = ScriptedModel(lambda r: f"summary {len(summarizer.requests)}", repeat=True)
    requests, replies = await chat(session, 40, max_input_tokens=1500, summarizer=summarizer)
    made = [text_of(request) for request in summarizer.requests]
    assert 2 <= len(made) <= 8
    assert sum("Question 0." in text for text in made) == 1
    assert "summary 1" in made[1]
    assert f"summary {len(made)}" in text_of(requests[-1])
    assert (await session.usage()) == Usage.sum(reply.usage for reply in replies)
    assert max(reply.usage.input_tokens for reply in replies) > 1500


async def test_a_failed_summary_leaves_trimming_and_says_so(session):
    summarizer = ScriptedModel(ProviderError("down"), repeat=True)
    _, replies = await chat(session, 25, max_input_tokens=1500, summarizer=summarizer)
    assert {d.kind for reply in replies for d in reply.degradations} == {"trimmed"}


async def test_deleting_an_asset_drops_the_summaries_that_drew_on_it(session):
    summarizer = ScriptedModel(
        lambda r: "about secret" if "secret" in text_of(r) else "plain", repeat=True
    )
    await session.append(
        Message.user("See", await session.assets.add(Media(picture(), filename="secret.png")))
    )
    requests, _ = await chat(session, 40, max_input_tokens=1500, summarizer=summarizer)
    assert "about secret" in text_of(requests[-1])
    await session.assets.delete("user_upload_001")
    requests, _ = await chat(session, 1, max_input_tokens=1500, summarizer=summarizer)
    assert "secret" not in text_of(requests[0])
    assert "plain" in text_of(requests[0])


STEP = st.tuples(
    st.sampled_from(["say", "upload", "tools", "pin", "delete", "answer"]), st.integers(1, 12)
)


@given(
    st.lists(STEP, min_size=5, max_size=40),
    st.integers(1200, 4000),
    st.booleans(),
    st.integers(1, 6),
)
def test_any_history_gives_valid_requests_within_budget(steps, budget, summarized, max_images):
    asyncio.run(play(steps, budget, summarized, Capabilities(max_images=max_images)))


async def play(steps, budget, summarized, able):
    session, model = Store().session("chat", user="alice"), ScriptedModel(capabilities=able)
    summarizer = ScriptedModel(WORDS * 9, repeat=True) if summarized else None
    policy = ContextPolicy(max_input_tokens=budget, summarizer=summarizer)
    await session.append(Message.system("Rules."), Message.user("Hello"))
    for number, (step, size) in enumerate(steps):
        keys = [asset.key for asset in await session.assets.list()]
        if step == "say":
            await session.append(Message.assistant("ok"), Message.user(WORDS * size))
        elif step == "answer":
            await session.append(Message.assistant(WORDS * size), Message.user("More"))
        elif step == "upload":
            asset = await session.assets.add(numbered(number, (90 * size, 400)))
            await session.append(Message.assistant("ok"), Message.user("See", asset))
        elif step == "tools":
            calls = [call("t") for _ in range(1 + size % 3)]
            asset = await session.assets.add(numbered(number, (300, 300)), tool="t")
            await session.append(
                Message.assistant(*calls), *(Message.tool(c, WORDS, asset) for c in calls)
            )
        elif keys and step == "pin":
            await session.pin(keys[size % len(keys)])
        elif keys:
            await session.append(Message.assistant("ok"), Message.user("Forget that"))
            await session.assets.delete(keys[size % len(keys)])
        record = await session.messages()
        request = await session.prepare(model, policy=policy)
        check_request(request, able)
        assert request.estimated_tokens <= budget
        assert request.messages[0].text == "Rules."
        assert await session.messages() == record


@pytest.mark.slow
async def test_a_long_session_stays_in_budget_and_its_first_upload_can_be_found(session):
    await long_session.play(session, 300)
    assert len(await session.assets.list()) == 60


@pytest.mark.parametrize("summarized", [False, True])
@pytest.mark.slow
async def test_old_messages_leave_memory_and_come_back_when_they_are_needed(session, summarized):
    first = Message.user("The code word is heron.", await session.assets.add(picture()))
    await session.append(Message.system("Be brief."), first)
    gone = weakref.ref((await session.append(Message.assistant("Noted.")))[0])
    summarizer = ScriptedModel("Nothing much.", repeat=True) if summarized else None
    requests, _ = await chat(session, 700, max_input_tokens=1500, summarizer=summarizer)
    assert requests[-1].messages[0].text == "Be brief."
    assert "[image user_upload_001" in text_of(requests[-1])
    del requests
    gc.collect()
    assert gone() is None
    larger = ScriptedModel("ok", id="scripted:larger")
    await Agent(larger).run("Word?", session=session)
    assert "heron" in text_of(larger.requests[0])
    assert [message.text for message in await session.messages()][2] == "Noted."

"""Turns that are run again under an idempotency key."""

import pytest

from multimodal_kit import Agent, ContextPolicy, Media, ProviderError, Store, tool
from multimodal_kit.testing import ScriptedModel, call
from tests.pictures import picture


@pytest.fixture
def session():
    return Store().session("chat", user="alice")


def payer(paid):
    return tool(lambda amount: paid.append(amount), name="pay", needs_approval=True)


async def test_media_for_one_turn_is_shown_when_its_failed_turn_is_repeated(session):
    model = ScriptedModel(ProviderError("down"), "Valid.")

    def ask():
        passport = Media(picture(), this_turn_only=True)
        return Agent(model).run("Valid?", passport, session=session, idempotency_key="k")

    with pytest.raises(ProviderError):
        await ask()
    assert (await ask()).text == (await ask()).text == "Valid."
    assert [len(request.media) for request in model.requests] == [1, 1]
    assert await session.assets.list() == []


async def test_a_repeated_pause_offers_only_its_own_calls(session):
    agent = Agent(ScriptedModel(call("pay", amount=1), call("pay", amount=999)), tools=[payer([])])

    async def pending(key):
        reply = await agent.run("Pay", session=session, idempotency_key=key)
        return [waiting.arguments["amount"] for waiting in reply.pending]

    assert [await pending(key) for key in "aabab"] == [[1], [1], [999], [], [999]]


async def test_a_resume_that_failed_is_taken_up_without_running_its_tool_again(session):
    paid = []
    model = ScriptedModel(call("pay", amount=1), ProviderError("down"), "Paid.")
    agent = Agent(model, tools=[payer(paid)])
    decisions = {(await agent.run("Pay", session=session)).pending[0].id: True}
    with pytest.raises(ProviderError):
        await agent.resume(session, decisions, idempotency_key="k")
    assert (await agent.resume(session, decisions, idempotency_key="k")).text == "Paid."
    assert paid == [1]


async def test_a_reply_is_repeated_long_after_it_has_left_memory(session):
    model = ScriptedModel(*(f"Answer {number}" for number in range(700)))
    agent = Agent(model, context_policy=ContextPolicy(max_input_tokens=500))
    for number in range(700):
        await agent.run("Next", session=session, idempotency_key=str(number))
    assert session._log.history.receipts["3"] is None
    assert (await agent.run("Next", session=session, idempotency_key="3")).text == "Answer 3"

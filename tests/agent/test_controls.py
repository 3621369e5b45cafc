import asyncio
from decimal import Decimal
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from multimodal_kit import (
    AfterModel,
    AfterTool,
    Agent,
    AssetReferenced,
    BeforeInput,
    BeforeModel,
    BeforeTool,
    ConfigurationError,
    HistoryError,
    ImageAsset,
    LimitError,
    Media,
    Point,
    RefusedError,
    RunContext,
    Store,
    TextDelta,
    replace_references,
    tool,
)
from multimodal_kit.testing import ScriptedModel, call
from tests.pictures import last_result, picture


def shop(*script):
    paid = []

    @tool(needs_approval=True)
    def pay(amount: int):
        paid.append(amount)
        return "paid"

    return Agent(ScriptedModel(*script), tools=[pay, tool(lambda: "looked", name="look")]), paid


async def test_a_paused_turn_is_resumed_from_another_store_exactly_once(tmp_path):
    def session():
        return Store(tmp_path).session("chat", user="alice")

    agent, paid = shop([call("pay", amount=5), call("look")], "Done")
    paused = await agent.run("Buy", session=session())
    assert (paused.finish_reason, paid) == ("approval", [])
    (waiting,) = await session().pending()
    assert paused.pending == [waiting]
    tries = await asyncio.gather(
        *(agent.resume(session(), {waiting.id: True}) for _ in range(3)), return_exceptions=True
    )
    assert sorted(type(outcome).__name__ for outcome in tries) == [
        "HistoryError",
        "HistoryError",
        "Reply",
    ]
    assert paid == [5]


async def test_a_denial_or_a_new_turn_does_not_run_the_tool(session):
    agent, paid = shop(call("pay", amount=5), call("pay", amount=4), "Fine")
    first = await agent.run("Buy", session=session)
    second = await agent.resume(session, {first.pending[0].id: "too dear"})
    with pytest.raises(HistoryError, match=second.pending[0].id):
        await agent.resume(session, {first.pending[0].id: True})
    await agent.run("Never mind", session=session)
    results = [r.text for message in await session.messages() for r in message.tool_results]
    assert results[0] == "denied: too dear"
    assert results[1].startswith("denied")
    assert (paid, await session.pending()) == ([], [])


async def test_places_keep_their_meaning_across_a_pause(tmp_path):
    clicks = []

    @tool(needs_approval=True)
    def click(at: Point):
        clicks.append((at.x, at.y))

    agent = Agent(ScriptedModel(call("click", at={"x": 619, "y": 464}), "ok"), tools=[click])
    paused = await agent.run(
        "Go", picture(size=(4000, 3000)), session=Store(tmp_path).session("s", user="u")
    )
    await agent.resume(Store(tmp_path).session("s", user="u"), {paused.pending[0].id: True})
    assert clicks == [(2000, 1500)]


async def test_hooks_see_each_call_and_can_change_or_refuse_it():
    def look(image: ImageAsset): ...

    def draw() -> Media:
        return Media(picture("black"))

    seen = []

    async def guard(event):
        seen.append(type(event))
        if isinstance(event, BeforeTool) and event.assets:
            raise RefusedError("not this picture")
        if isinstance(event, AfterTool):
            event.result = "moderated"

    model = ScriptedModel(call("look", image="user_upload_001"), call("draw"), "ok")
    reply = await Agent(model, tools=[look, draw], hooks=[guard]).run("Go", picture())
    assert [last_result(request).text for request in model.requests[1:]] == [
        "not this picture",
        "moderated",
    ]
    assert reply.assets == []
    assert seen == [
        BeforeInput,
        BeforeModel,
        AfterModel,
        BeforeTool,
        BeforeModel,
        AfterModel,
        BeforeTool,
        AfterTool,
        BeforeModel,
        AfterModel,
    ]


async def test_a_refused_response_is_charged_but_not_stored(session):
    def refuse(event):
        if isinstance(event, AfterModel):
            raise RefusedError("rude")

    with pytest.raises(RefusedError):
        await Agent(ScriptedModel("rude words"), hooks=[refuse]).run("Hi", session=session)
    assert len(await session.messages()) == 1
    assert (await session.usage()).output_tokens > 0


async def test_instructions_may_be_a_function_of_the_run(session):
    async def instructions(run: RunContext[str]):
        return f"{run.user} is on the {run.deps} plan."

    model = ScriptedModel("ok")
    await Agent(model, instructions=instructions).run("Hi", session=session, deps="free")
    assert model.requests[0].messages[0].text == "alice is on the free plan."


async def test_ceilings_stop_the_next_paid_step():
    def spend(run: RunContext):
        run.charge(0.4)

    with pytest.raises(LimitError, match="max_cost") as raised:
        await Agent(ScriptedModel(call("spend"), repeat=True), tools=[spend]).run("Go", max_cost=1)
    assert raised.value.usage.cost == Decimal("1.2")
    with pytest.raises(LimitError, match="max_tokens") as raised:
        await Agent(ScriptedModel(call("spend"), repeat=True), tools=[spend], max_tokens=400).run(
            "Go"
        )
    assert 0 < raised.value.usage.total_tokens <= 400


async def test_a_money_ceiling_on_an_unpriced_model_is_an_error_before_any_call():
    model = ScriptedModel("never")
    model.cost = lambda usage: None
    with pytest.raises(ConfigurationError, match="price"):
        await Agent(model, max_cost=1).run("Hi")
    assert model.requests == []


TEXT = "A (b) ![x (1)](asset:user_upload_001), ![](asset:made_up) and [it](asset:user_upload_001))."


@given(st.sets(st.integers(1, len(TEXT) - 1)))
def test_references_are_found_however_the_text_is_split(cuts):
    class Cut(ScriptedModel):
        async def stream(self, request):
            edges = [0, *sorted(cuts), len(TEXT)]
            for start, end in pairwise(edges):
                yield TextDelta(text=TEXT[start:end])
            yield [event async for event in super().stream(request)][-1]

    async def found():
        async with Agent(Cut(TEXT)).stream("Show", picture()) as events:
            return [TEXT[e.start : e.end] async for e in events if isinstance(e, AssetReferenced)]

    assert asyncio.run(found()) == [
        "![x (1)](asset:user_upload_001)",
        "[it](asset:user_upload_001)",
    ]


async def test_valid_references_are_replaced_with_addresses(session):
    await session.assets.add(picture())
    replaced = await replace_references(TEXT, session.assets, lambda asset: f"/media/{asset.key}")
    assert replaced == TEXT.replace("asset:user", "/media/user")


@pytest.mark.parametrize("pauses", [False, True])
async def test_a_call_on_an_asset_of_its_own_round_does_not_slip_past_approval(session, pauses):
    published = []

    @tool(needs_approval=True)
    def publish(image: ImageAsset):
        published.append(image.key)

    first = [call("publish", image="user_upload_001")] * pauses
    rest = [
        call("draw"),
        call("view_asset", key="gen_v1_draw"),
        call("publish", image="gen_v1_draw"),
    ]
    draw = tool(lambda: picture(), name="draw", sequential=True)
    agent = Agent(ScriptedModel(first + rest, "Done"), tools=[draw, publish])
    reply = await agent.run("Go", picture(), session=session)
    if pauses:
        await agent.resume(session, {reply.pending[0].id: True})
    *_, look, refusal = (r for message in await session.messages() for r in message.tool_results)
    assert published == ["user_upload_001"] * pauses
    assert not look.is_error
    assert "needs approval" in refusal.text


async def test_a_turn_that_is_aborted_before_its_pause_has_nothing_pending(session):
    agent, _ = shop([call("pay", amount=5), call("look")])
    async with agent.stream("Buy", session=session) as events:
        async for event in events:
            if event.type == "tool_started":
                events.abort()
    assert (event.finish_reason, event.pending, await session.pending()) == ("abort", (), [])

"""The loop: call the model, run its tools, and again until it answers."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial

from multimodal_kit._tasks import resolved, shielded
from multimodal_kit.agent import approval, receipts, requests, speech
from multimodal_kit.agent.conclusion import conclude
from multimodal_kit.agent.inputs import store_inputs
from multimodal_kit.agent.run import Run
from multimodal_kit.agent.run_context import AfterModel
from multimodal_kit.agent.tool_round import ToolRound
from multimodal_kit.assets import Media
from multimodal_kit.errors import LimitError
from multimodal_kit.events import AssetAdded, Degraded, Event, TextDelta, TurnStart
from multimodal_kit.messages import GenerateResponse, Message
from multimodal_kit.routing import Attempts, Plan

Events = AsyncGenerator[Event, None]


async def turn_events(run: Run, opening: Events) -> Events:
    """A whole turn. `opening` adds the user's message, or acts on decisions after a pause."""
    async with run.turn, aclosing(opening):
        trace = run.turn.trace
        yield TurnStart(session_id=run.session.id, trace_id=trace.id, request_id=trace.request_id)
        if earlier := await receipts.earlier_reply(run):
            run.repeat_of = earlier
            yield TextDelta(text=earlier.text)
            return
        if not await receipts.carry_on(run):
            async for event in opening:
                yield event
        plan, given = await requests.plan(run), run.agent.instructions
        run.instructions = await resolved(given(run.context)) if callable(given) else given
        while run.finish_reason is None:
            async with aclosing(_round(run, plan)) as events:
                async for event in events:
                    yield event
        await receipts.keep(run)


async def from_inputs(run: Run, inputs: Sequence[str | Media]) -> Events:
    parts, assets = await store_inputs(inputs, run.session.assets)
    if any(asset.kind == "audio" for asset in assets):
        from multimodal_kit.agent.voice_notes import append_heard

        notes = await append_heard(run, parts)
    else:
        notes = []
        await run.session.append(Message(role="user", parts=tuple(parts)))
    for event in [*(AssetAdded(asset=asset.info) for asset in assets), *notes]:
        yield event


async def from_decisions(run: Run, decisions: approval.Decisions) -> Events:
    calls = await approval.decide(run, decisions)
    run.tools = requests.offer(run, run.model)
    async with aclosing(ToolRound(run, approved=decisions).events(calls)) as events:
        async for event in events:
            yield event


async def _round(run: Run, plan: Plan) -> Events:
    if run.rounds >= run.agent.max_rounds:
        raise LimitError(
            f"The model was still calling tools after {run.rounds} rounds. Raise Agent's "
            "max_rounds, or send another message to let it go on."
        )
    attempts = Attempts(
        run.agent.router, plan.models, run.turn, partial(requests.request, run), run.streamed
    )
    try:
        async with aclosing(attempts.events()) as deltas:
            async for delta in deltas:
                if not isinstance(delta, Degraded) or run.degraded(delta.degradation):
                    yield delta
                if isinstance(delta, TextDelta) and run.references.feed(delta.text):
                    for reference in await run.references.scan():
                        yield reference
        run.rounds, run.model = run.rounds + 1, attempts.model
        response = (
            await run.hook(AfterModel(run.context, attempts.request, attempts.response))
        ).response
        response, spoken = await speech.with_speech(run, response)
    except BaseException:
        await _keep_partial(run, attempts)
        raise
    for event in [*await _store(run, response), *spoken]:
        yield event
    calls = response.message.tool_calls
    if not calls or response.finish_reason in ("length", "refusal"):
        await conclude(run, response)
        return
    ready, asked = await approval.split(run, calls)
    async with aclosing(ToolRound(run).events(ready)) as results:
        async for result in results:
            yield result
    await approval.pause(run, asked)


async def _store(run: Run, response: GenerateResponse) -> list[Event]:
    (message,) = await run.session.append(response)
    made = [await run.session.assets.get(part.key) for part in message.media]
    run.text = message.text
    run.assets += made
    return [AssetAdded(asset=asset.info) for asset in made]


async def _keep_partial(run: Run, attempts: Attempts) -> None:
    """History keeps what the caller was given, marked as interrupted."""
    if attempts.has_response:
        run.turn.charge(attempts.response.usage)
    if (text := attempts.delivered).strip():
        run.text = text
        with shielded():
            await run.session.append(
                Message.assistant(text).model_copy(update={"interrupted": True})
            )

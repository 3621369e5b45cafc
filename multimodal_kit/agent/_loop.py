"""The loop: call the model, run its tools, and again until it answers."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from multimodal_kit._tasks import maybe_await, shielded
from multimodal_kit.agent import _idempotency, _speech, _tool_calls
from multimodal_kit.agent._parts import store_inputs
from multimodal_kit.agent._run import Run, conclude
from multimodal_kit.agent._tool_calls import ToolRound
from multimodal_kit.agent.run_context import AfterModel, BeforeModel
from multimodal_kit.agent.tools import Tool
from multimodal_kit.assets import Media
from multimodal_kit.errors import LimitError
from multimodal_kit.events import AssetAdded, Degraded, Event, TextDelta, TurnStart
from multimodal_kit.messages import Capabilities, GenerateRequest, GenerateResponse, Message
from multimodal_kit.protocols import ModelAdapter
from multimodal_kit.routing import FallbackChain, Plan

_RECENT_ROWS = 20  # whose media a follow-up may be about


async def _plan(run: Run) -> Plan:
    history = run.history
    recent = history.rows[min(history.turn, max(len(history.rows) - _RECENT_ROWS, 0)) :]
    refs = [
        s
        for row in recent
        for s in row.refs
        if s.role == "user" and not (s.part.view and s.part.view.label_only)
    ]
    found = await run.session.assets.find(ref.key for ref in refs) if refs else {}
    infos = {ref: found[ref.key].info for ref in refs if ref.key in found}
    made = await run.agent.router.plan(
        history.rows[history.turn].message.text,
        [info for ref, info in infos.items() if ref.row >= history.turn],
        output_modalities=run.modalities,
        tools=bool(run.agent.tools),
        earlier=list(infos.values()),
        charge=run.turn.charge,
    )
    if len(made.models) > 1 or len(made.stages) > 1:
        run.turn.span.child(
            "plan", "route", stages=made.stages, chosen=made.models[0].id, reason=made.reason
        ).end()
    return made


async def request(
    run: Run, model: ModelAdapter, capabilities: Capabilities | None
) -> GenerateRequest:
    if start := getattr(model, "start", None):
        await start()  # only then does a local model know what it can do
    run.tools = offer(run, model)
    made = await _prepare(run, model, capabilities)
    if (tools := offer(run, model)) != run.tools:
        # The window has just moved, which is the cheapest moment for the tools to change too.
        run.tools, first = tools, made.degradations
        made = await _prepare(run, model, capabilities)
        made = replace(made, degradations=list(dict.fromkeys([*first, *made.degradations])))
    if run.ceilings:
        run.ceilings.check_call(run.turn.usage, model, made.estimated_tokens)
    return (await run.hook(BeforeModel(run.context, model.id, made))).request


def offer(run: Run, model: ModelAdapter) -> dict[str, Tool]:
    own = run.agent.tools
    builtin = run.agent.builtins.offer(run.session, model)
    return {**own, **{tool.name: tool for tool in builtin if tool.name not in own}}


async def _prepare(
    run: Run, model: ModelAdapter, capabilities: Capabilities | None
) -> GenerateRequest:
    agent, settings = run.agent, run.agent.settings
    answered = run.history.answered > run.history.turn
    if answered and settings and settings.tool_choice not in (None, "auto", "none"):
        settings = replace(settings, tool_choice=None)  # forced in every round, it would never end
    native = [wanted for wanted in run.modalities if wanted in model.capabilities.output_modalities]
    return await run.session.prepare(
        model,
        policy=agent.context_policy,
        tools=[tool.spec for tool in run.tools.values()],
        instructions=run.instructions,
        settings=settings,
        output_modalities=native or ("text",),
        output_schema=agent.output.schema if agent.output else None,
        ocr=agent.router.ocr,
        transcriber=agent.router.transcriber,
        capabilities=capabilities,
    )


Events = AsyncGenerator[Event, None]


async def turn_events(run: Run, opening: Events) -> Events:
    """A whole turn. `opening` adds the user's message, or acts on decisions after a pause."""
    async with run.turn, aclosing(opening):
        trace = run.turn.trace
        yield TurnStart(session_id=run.session.id, trace_id=trace.id, request_id=trace.request_id)
        if earlier := await _idempotency.earlier_reply(run):
            run.repeat_of = earlier
            yield TextDelta(text=earlier.text)
            return
        if not await _idempotency.resume_unfinished(run):
            async for event in opening:
                yield event
        plan, given = await _plan(run), run.agent.instructions
        run.instructions = await maybe_await(given(run.context)) if callable(given) else given
        while run.finish_reason is None:
            async with aclosing(_round(run, plan)) as events:
                async for event in events:
                    yield event
        await _idempotency.keep(run)


async def from_inputs(run: Run, inputs: Sequence[str | Media]) -> Events:
    parts, assets = await store_inputs(inputs, run.session.assets)
    if any(asset.kind == "audio" for asset in assets):
        from multimodal_kit.agent._speech import append_heard

        notes = await append_heard(run, parts)
    else:
        notes = []
        await run.session.append(Message(role="user", parts=tuple(parts)))
    for event in [*(AssetAdded(asset=asset.info) for asset in assets), *notes]:
        yield event


async def from_decisions(run: Run, decisions: _tool_calls.Decisions) -> Events:
    calls = await _tool_calls.decide(run, decisions)
    run.tools = offer(run, run.model)
    async with aclosing(ToolRound(run, approved=decisions).events(calls)) as events:
        async for event in events:
            yield event


async def _round(run: Run, plan: Plan) -> Events:
    if run.rounds >= run.agent.max_rounds:
        raise LimitError(
            f"The model was still calling tools after {run.rounds} rounds. Raise Agent's "
            "max_rounds, or send another message to let it go on."
        )
    attempts = FallbackChain(
        run.agent.router, plan.models, run.turn, partial(request, run), run.streamed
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
        response, spoken = await _speech.with_speech(run, response)
    except BaseException:
        await _keep_partial(run, attempts)
        raise
    for event in [*await _store(run, response), *spoken]:
        yield event
    calls = response.message.tool_calls
    if not calls or response.finish_reason not in ("stop", "tool_calls"):
        await conclude(run, response)
        return
    ready, asked = await _tool_calls.split(run, calls)
    async with aclosing(ToolRound(run).events(ready)) as results:
        async for result in results:
            yield result
    await _tool_calls.pause(run, asked)


async def _store(run: Run, response: GenerateResponse) -> list[Event]:
    (message,) = await run.session.append(response)
    made = [await run.session.assets.get(part.key) for part in message.media]
    run.text = message.text
    run.assets += made
    return [AssetAdded(asset=asset.info) for asset in made]


async def _keep_partial(run: Run, attempts: FallbackChain) -> None:
    """History keeps what the caller was given, marked as interrupted."""
    if attempts.has_response:
        run.turn.charge(attempts.response.usage)
    if (text := attempts.delivered).strip():
        run.text = text
        with shielded():
            await run.session.append(
                Message.assistant(text).model_copy(update={"interrupted": True})
            )

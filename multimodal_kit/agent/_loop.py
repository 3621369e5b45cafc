"""The loop: call the model, run its tools, and again until it answers.

It is one generator of events, which `Agent.run` drains and `Agent.stream` hands on, so both behave
alike. Each step is stored as it happens, and a turn that is killed loses only the step in progress.
"""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from multimodal_kit._tasks import maybe_await, shielded
from multimodal_kit.agent import _speech
from multimodal_kit.agent._run import Run
from multimodal_kit.agent._schemas import ValidationContext
from multimodal_kit.agent._tool_calls import ToolRound, split_by_approval
from multimodal_kit.agent.reply import ReferenceScanner, Reply
from multimodal_kit.agent.run_context import AfterModel, BeforeModel
from multimodal_kit.agent.tools import Tool
from multimodal_kit.assets import Media
from multimodal_kit.errors import ConfigurationError, LimitError, OutputError, ToolError
from multimodal_kit.events import AssetAdded, Cited, Degraded, Event, TextDelta, TurnStart
from multimodal_kit.messages import (
    Capabilities,
    Degradation,
    FinishReason,
    GenerateRequest,
    GenerateResponse,
    Message,
)
from multimodal_kit.protocols import ModelAdapter, start_adapter, with_price
from multimodal_kit.routing import FallbackChain, Plan
from multimodal_kit.sessions import Decisions, Outcome
from multimodal_kit.usage import Usage

Events = AsyncGenerator[Event, None]


async def turn_events(run: Run, opening: Events) -> Events:
    """A whole turn. `opening` adds the user's message, or acts on decisions after a pause."""
    async with run.turn, aclosing(opening):
        trace = run.turn.trace
        yield TurnStart(session_id=run.session.id, trace_id=trace.id, request_id=trace.request_id)
        if earlier := await _earlier_reply(run):
            run.repeat_of = earlier
            yield TextDelta(text=earlier.text)
            return
        if await run.turn.resume_unfinished():
            await _restore(run)
        else:
            async for event in opening:
                yield event
        plan, given = await _plan(run), run.config.instructions
        run.instructions = await maybe_await(given(run.context)) if callable(given) else given
        references = ReferenceScanner(run.session.assets)
        while run.result.finish_reason is None:
            async with aclosing(_round(run, plan, references)) as events:
                async for event in events:
                    yield event
        if run.turn.idempotency_key:
            await run.turn.record_outcome(_outcome(run))


async def from_inputs(run: Run, inputs: Sequence[str | Media]) -> Events:
    message, notes = await run.session.user_message(*inputs), list[Event]()
    keys = [part.key for part in message.media]
    found = await run.session.assets.find(keys) if keys else {}
    if any(part.type == "audio" for part in message.parts):
        notes = await _speech.append_heard(run, message.parts)
    else:
        await run.session.append(message)
    for event in [*(AssetAdded(asset=found[key].info) for key in keys if key in found), *notes]:
        yield event


async def from_decisions(run: Run, decisions: Decisions) -> Events:
    calls = await run.session.decide(decisions)
    run.tools = _offered_tools(run, run.model)
    async with aclosing(ToolRound(run, approved=decisions).events(calls)) as events:
        async for event in events:
            yield event


async def _round(run: Run, plan: Plan, references: ReferenceScanner) -> Events:
    if run.rounds >= run.config.max_rounds:
        raise LimitError(
            f"The model was still calling tools after {run.rounds} rounds. Raise Agent's "
            "max_rounds, or send another message to let it go on."
        )
    attempts = FallbackChain(
        run.config.router, plan.models, run.turn, partial(_request, run), run.streamed
    )
    deltas: Events = attempts.events()
    if run.streamed and run.config.provider_tools:
        from multimodal_kit.agent._provider_tools import LinkHold

        deltas = (hold := LinkHold()).events(deltas)
    else:
        hold = None
    try:
        async with aclosing(deltas):
            async for delta in deltas:
                if not isinstance(delta, Degraded) or run.degraded(delta.degradation):
                    yield delta
                if isinstance(delta, TextDelta) and references.feed(delta.text):
                    for reference in await references.scan():
                        yield reference
        run.rounds, run.model = run.rounds + 1, attempts.model
        response = (
            await run.hook(AfterModel(run.context, attempts.request, attempts.response))
        ).response
        response, spoken = await _speech.with_speech(run, response)
    except BaseException:
        await _keep_partial(run, attempts)
        raise
    response, stored = await _store(run, response)
    for event in stored:
        yield event
    if hold and (rest := hold.rest(response.message.text)):
        yield TextDelta(text=rest)
        references.feed(rest)
        for reference in await references.scan():
            yield reference
    for citation in run.result.citations if run.streamed else ():
        yield Cited(citation=citation.shifted(references.length - len(run.result.text)))
    for event in spoken:
        yield event
    calls = response.message.tool_calls
    if not calls or response.finish_reason not in ("stop", "tool_calls"):
        await _conclude(run, response)
        return
    ready, asked = await split_by_approval(run, calls)
    async with aclosing(ToolRound(run).events(ready)) as results:
        async for result in results:
            yield result
    if asked:
        run.result.pending, run.result.finish_reason = asked, "approval"
        await run.session.request_approval(asked)


async def _store(run: Run, response: GenerateResponse) -> tuple[GenerateResponse, list[Event]]:
    """The response with its message as it was stored, and the events of what it made."""
    (message,) = await run.session.append(response)
    made = [await run.session.assets.get(part.key) for part in message.media]
    run.result.text, run.result.citations = message.text, message.citations
    run.result.assets += made
    events: list[Event] = [AssetAdded(asset=asset.info) for asset in made]
    if refused := len(response.media) and len(response.message.media) - len(made):
        reason = (
            f"{refused} of the files that the model made are damaged or past the store's limits."
        )
        events += run.degraded(Degradation(kind="omitted", reason=reason, model=response.model))
    return response if message is response.message else replace(response, message=message), events


async def _keep_partial(run: Run, attempts: FallbackChain) -> None:
    """History keeps what the caller was given, marked as interrupted."""
    if attempts.has_response:
        run.turn.charge(attempts.response.usage)
    if (text := attempts.delivered).strip():
        run.result.text, run.result.citations = text, ()
        with shielded():
            await run.session.append(
                Message.assistant(text).model_copy(update={"interrupted": True})
            )


# A run's plan, and its request for each attempt.

_RECENT_ROWS = 20  # whose media a follow-up may be about


async def _plan(run: Run) -> Plan:
    history = run.turn.history
    recent = history.rows[min(history.turn_start, max(len(history.rows) - _RECENT_ROWS, 0)) :]
    refs = [
        s
        for row in recent
        for s in row.refs
        if s.role == "user" and not (s.part.view and s.part.view.label_only)
    ]
    found = await run.session.assets.find(ref.key for ref in refs) if refs else {}
    infos = {ref: found[ref.key].info for ref in refs if ref.key in found}
    made = await run.config.router.plan(
        history.rows[history.turn_start].message.text,
        [info for ref, info in infos.items() if ref.row >= history.turn_start],
        output_modalities=run.modalities,
        tools=bool(run.config.tools),
        earlier=list(infos.values()),
        charge=run.turn.charge,
    )
    has_choice = len(made.models) > 1
    if run.config.provider_tools:
        from multimodal_kit.agent._provider_tools import without_lacking_models

        made = without_lacking_models(made, run.config.provider_tools)
    if has_choice or len(made.stages) > 1:
        run.turn.span.child(
            "plan", "route", stages=made.stages, chosen=made.models[0].id, reason=made.reason
        ).end()
    return made


async def _request(
    run: Run, model: ModelAdapter, capabilities: Capabilities | None
) -> GenerateRequest:
    await start_adapter(model)  # only then does a local model know what it can do
    run.tools = _offered_tools(run, model)
    made = await _prepare(run, model, capabilities)
    if (tools := _offered_tools(run, model)) != run.tools:
        # The window has just moved, which is the cheapest moment for the tools to change too.
        run.tools, first = tools, made.degradations
        made = await _prepare(run, model, capabilities)
        made = replace(made, degradations=list(dict.fromkeys([*first, *made.degradations])))
    if run.turn.usage_limits:
        _check_affordable(run, model, made.estimated_tokens)
    return (await run.hook(BeforeModel(run.context, model.id, made))).request


def _check_affordable(run: Run, model: ModelAdapter, input_tokens: int) -> None:
    limits, planned = run.turn.usage_limits, Usage(input_tokens=input_tokens, output_tokens=0)
    if limits.max_cost is not None:
        planned = with_price(model, planned)
        if planned.cost is None:
            raise ConfigurationError(
                f"max_cost cannot be kept, because the price of {model.id} is unknown. Install the "
                "'prices' extra, give the adapter a price, or use max_tokens."
            )
    limits.check(run.turn.usage + planned)


def _offered_tools(run: Run, model: ModelAdapter) -> dict[str, Tool]:
    own = run.config.tools
    builtin = run.config.builtins.offer(run.context, model)
    return {**own, **{tool.name: tool for tool in builtin if tool.name not in own}}


async def _prepare(
    run: Run, model: ModelAdapter, capabilities: Capabilities | None
) -> GenerateRequest:
    config, settings = run.config, run.config.settings
    answered = run.turn.history.last_answer_index > run.turn.history.turn_start
    if answered and settings and settings.tool_choice not in (None, "auto", "none"):
        settings = replace(settings, tool_choice=None)  # forced in every round, it would never end
    native = [wanted for wanted in run.modalities if wanted in model.capabilities.output_modalities]
    return await run.session.prepare(
        model,
        policy=config.context_policy,
        tools=[*(tool.spec for tool in run.tools.values()), *config.provider_tools],
        instructions=run.instructions,
        settings=settings,
        output_modalities=native or ("text",),
        output_schema=config.output.schema if config.output else None,
        ocr=config.router.ocr,
        transcriber=config.router.transcriber,
        embedder=config.embedder,
        capabilities=capabilities,
    )


# Ending a turn.

_CUT_OFF = "not run: the answer was cut off before this call was complete"


async def _conclude(run: Run, response: GenerateResponse) -> None:
    """Set the run's result, unless the model must try its output again."""
    run.result.text, reason = response.message.text, response.finish_reason
    if unrun := response.message.tool_calls:
        await run.session.append(*(Message.tool(call, _CUT_OFF, is_error=True) for call in unrun))
    try:
        if run.config.output:
            run.result.output = await run.config.output.load(
                run.result.text, run.validation_context()
            )
        run.result.finish_reason = "stop" if reason == "tool_calls" else reason
    except ToolError as problem:
        await _ask_again(run, reason, problem)


async def _ask_again(run: Run, reason: FinishReason, problem: ToolError) -> None:
    if reason == "refusal":
        raise OutputError(f"The model refused to give the output: {run.result.text[:300]}")
    if reason == "length":
        raise OutputError("The output was cut off. Raise ModelSettings.max_output_tokens.")
    if run.bad_outputs == run.config.output_retries:
        raise OutputError(
            f"The model gave no valid output in {run.bad_outputs + 1} tries (output_retries). {problem}"
        )
    run.bad_outputs += 1
    await run.session.append(Message.user(f"{problem} Answer again, with JSON alone."))


# A turn with an idempotency key runs once.


async def _earlier_reply(run: Run) -> Reply[Any] | None:
    if (outcome := await run.turn.earlier_outcome()) is None:
        return None
    found = await run.session.assets.find(outcome.keys)
    paused = outcome.finish_reason == "approval"
    return Reply(
        text=outcome.text,
        output=None if paused and run.config.output else await _earlier_output(run, outcome),
        assets=[found[key] for key in outcome.keys if key in found],
        citations=outcome.citations,
        finish_reason=outcome.finish_reason,
        pending=await run.session.pending() if run.turn.repeats_pause else (),
        model=outcome.model,
        usage=outcome.usage,
        degradations=list(outcome.degradations),
        trace_id=outcome.trace_id,
        session=run.session,
    )


async def _earlier_output(run: Run, outcome: Outcome) -> Any:
    if run.config.output is None:
        return outcome.text
    try:
        return await run.config.output.load(
            outcome.text,
            ValidationContext(run.session.assets, outcome.shown_sizes, outcome.current_keys),
        )
    except ToolError as problem:
        raise OutputError(
            f"The first reply no longer gives this output_type. {problem}"
        ) from problem


async def _restore(run: Run) -> None:
    """Fill in the result from what an unfinished turn had done before it was taken up again."""
    history = run.turn.history
    refs = (ref for row in history.rows[history.turn_start :] for ref in row.refs)
    made = dict.fromkeys(ref.key for ref in refs if ref.role != "user" and not ref.looked_at)
    found = await run.session.assets.find(made)
    run.result.assets += [found[key] for key in made if key in found and found[key].info.tool]
    last = history.rows[-1].message
    if history.awaiting_approval:
        run.result.pending, run.result.finish_reason = await run.session.pending(), "approval"
    elif last.role == "assistant" and not last.interrupted:
        run.result.citations = last.citations
        await _conclude(run, GenerateResponse(last))


def _outcome(run: Run) -> Outcome:
    reply, context = run.reply(), run.validation_context()
    return Outcome(
        finish_reason=reply.finish_reason,
        text=reply.text,
        shown_sizes=dict(context.shown_sizes),
        current_keys=tuple(context.current_keys),
        keys=tuple(asset.key for asset in reply.assets),
        citations=tuple(reply.citations),
        model=reply.model,
        usage=reply.usage,
        degradations=tuple(reply.degradations),
        trace_id=reply.trace_id,
    )

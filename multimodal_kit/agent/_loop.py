"""The loop: call the model, run its tools, and again until it answers.

It is one generator of events, which `Agent.run` drains and `Agent.stream` hands on, so both behave
alike. Each step is stored as it happens, and a turn that is killed loses only the step in progress.
"""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from multimodal_kit._tasks import shielded
from multimodal_kit.agent import _aliases, _endings, _requests, _speech
from multimodal_kit.agent._parts import gather_inputs
from multimodal_kit.agent._references import ReferenceScanner
from multimodal_kit.agent._run import Run
from multimodal_kit.agent._schemas import PartialReader
from multimodal_kit.agent._tool_calls import ToolRound, run_calls
from multimodal_kit.agent.run_context import AfterModel, BeforeInput
from multimodal_kit.agent.tools import call_off_loop
from multimodal_kit.assets import Media
from multimodal_kit.errors import ContentFilterError, Deferred, LimitError, RefusedError
from multimodal_kit.events import AssetAdded, Cited, Degraded, Event, Reply, TextDelta, TurnStart
from multimodal_kit.messages import Degradation, GenerateResponse, Message
from multimodal_kit.routing import FallbackChain, Plan

Events = AsyncGenerator[Event, None]


async def turn_events(run: Run, opening: Events) -> Events:
    """A whole turn. `opening` adds the user's message, or takes up what history has left off."""
    async with run.turn, aclosing(opening):
        trace = run.turn.trace
        yield TurnStart(session_id=run.session.id, trace_id=trace.id, request_id=trace.request_id)
        if earlier := await _endings.earlier_reply(run):
            run.repeat_of = earlier
            yield TextDelta(text=earlier.text)
            return
        if await run.turn.resume_unfinished():
            await _endings.restore(run)
        else:
            async for event in opening:
                yield event
        if run.result.finish_reason is None:
            plan, given = await _requests.plan(run), run.config.instructions
            run.instructions = await call_off_loop(given, run.context) if callable(given) else given
            references = ReferenceScanner(run.session.assets)
        try:
            while run.result.finish_reason is None:
                async with aclosing(_round(run, plan, references)) as events:
                    async for event in events:
                        yield event
        except Deferred:  # by the model itself, so a repeat with this key is to ask it again
            run.result.finish_reason = "deferred"
            return
        if run.turn.idempotency_key:
            await run.turn.record_outcome(_endings.outcome_of(run))


async def finished(run: Run, opening: Events) -> Reply[Any]:
    async with aclosing(turn_events(run, opening)) as events:
        async for _ in events:
            pass
    return run.reply()


async def user_message(run: Run, inputs: Sequence[str | Media]) -> Message:
    """The message that the hooks make of these inputs, with its media stored."""
    if run.config.hooks:
        inputs = gather_inputs((await run.hook(BeforeInput(run.context, list(inputs)))).inputs, ())
    return await run.session.user_message(*inputs)


async def from_inputs(run: Run, inputs: Sequence[str | Media] | None) -> Events:
    """With no inputs, the turn goes on from where history stands."""
    if inputs is None:
        await run.turn.take_up()
        return
    message, notes = await user_message(run, inputs), list[Event]()
    keys = [part.key for part in message.media]
    found = await run.session.assets.find(keys) if keys else {}
    if any(part.type == "audio" for part in message.parts):
        notes = await _speech.append_heard(run, message.parts)
    else:
        await run.session.append(message)
    for event in [*(AssetAdded(asset=found[key].info) for key in keys if key in found), *notes]:
        yield event


async def from_decisions(run: Run, given: Mapping[str, Any], approvals_only: bool) -> Events:
    """`given` has a decision for each call that needs approval, or results for deferred ones."""
    deferred = {} if approvals_only else await run.session.deferred()
    decisions = {id: value for id, value in given.items() if id not in deferred}
    if decisions or not given:  # before any result's media is stored
        await run.session.check_decisions(decisions)
    run.tools = _requests.offered_tools(run, run.model)
    round = ToolRound(run)
    late = {
        id: await round.late_result(each.call, given[id])
        for id, each in deferred.items()
        if id in given
    }
    calls = await run.session.decide(decisions, {id: result for id, (result, _) in late.items()})
    for event in [event for result in late.values() for event in round.finished(*result)]:
        yield event
    async with aclosing(run_calls(run, calls, approved=decisions)) as events:
        async for event in events:
            yield event


async def _round(run: Run, plan: Plan, references: ReferenceScanner) -> Events:
    if run.rounds >= run.config.max_rounds:
        raise LimitError(
            f"The model was still calling tools after {run.rounds} rounds. Raise Agent's "
            "max_rounds, or send another message to let it go on."
        )
    attempts = FallbackChain(
        run.config.router, plan.models, run.turn, partial(_requests.request, run), run.streamed
    )
    deltas: Events = attempts.events()
    typed = hold = None
    if run.streamed and run.config.output:  # its text is held until it is known to be valid
        typed = PartialReader(run.config.output, run.bad_outputs + 1)
    elif run.streamed and run.config.provider_tools:
        from multimodal_kit.agent._provider_tools import LinkHold

        deltas = (hold := LinkHold()).events(deltas)
    try:
        async with aclosing(deltas):
            async for delta in deltas:
                if not isinstance(delta, TextDelta):
                    if not isinstance(delta, Degraded) or run.degraded(delta.degradation):
                        yield delta
                elif typed:
                    for grown in typed.feed(delta.text):
                        yield grown
                else:
                    yield delta
                    if references.feed(delta.text):
                        for reference in await references.scan():
                            yield reference
        for grown in typed.flush() if typed else ():
            yield grown
        run.rounds, run.model = run.rounds + 1, attempts.model
        response = (
            await run.hook(AfterModel(run.context, attempts.request, attempts.response))
        ).response
        response, spoken = await _speech.with_speech(run, response)
        keyed = await _aliases.with_keys(run, attempts.request, response)
    except BaseException as error:
        await _keep_partial(run, attempts, isinstance(error, RefusedError | ContentFilterError))
        raise
    message, stored = await _store(run, keyed)
    if keyed is not response and not (response.media or run.result.citations):
        run.result.text = response.message.text  # as it was streamed
    calls = message.tool_calls
    is_last = not calls or response.finish_reason not in ("stop", "tool_calls")
    for event in stored:
        yield event
    if is_last and (rejected := await _endings.conclude(run, message, response.finish_reason)):
        yield rejected
        return
    if rest := run.result.text if typed else hold and hold.rest(run.result.text):
        yield TextDelta(text=rest)
        references.feed(rest)
        for reference in await references.scan():
            yield reference
    for citation in run.result.citations if run.streamed else ():
        yield Cited(citation=citation.shifted(references.length - len(run.result.text)))
    for event in spoken:
        yield event
    if not is_last:
        async with aclosing(run_calls(run, calls)) as results:
            async for result in results:
                yield result


async def _store(run: Run, response: GenerateResponse) -> tuple[Message, list[Event]]:
    """The response's message as it was stored, and the events of what it made."""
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
    if response.finish_reason == "refusal" and run.turn.history.rows[-1].withdrawn:
        reason = "Moderation blocked the request, so its new content is not sent again."
        events += run.degraded(Degradation(kind="omitted", reason=reason, model=response.model))
    return message, events


async def _keep_partial(run: Run, attempts: FallbackChain, refused: bool) -> None:
    """History keeps what the caller was given, marked as interrupted."""
    if attempts.has_response:
        run.turn.charge(attempts.response.usage)
    if (text := attempts.delivered).strip():
        run.result.text, run.result.citations = text, ()
        with shielded():
            (kept,) = await run.session.append(
                Message.assistant(text).model_copy(update={"interrupted": True})
            )
            if refused:
                await run.turn.withdraw(kept)

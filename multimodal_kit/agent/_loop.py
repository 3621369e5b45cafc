"""The loop: call the model, run its tools, and again until it answers.

It is one generator of events, which `Agent.run` drains and `Agent.stream` hands on, so both behave
alike. Each step is stored as it happens, and a turn that is killed loses only the step in progress.
"""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from pydantic_core import to_json

from multimodal_kit._tasks import shielded
from multimodal_kit.agent import _endings, _requests, _speech
from multimodal_kit.agent._parts import Delegated, DelegationError, gather_inputs
from multimodal_kit.agent._references import LinkHold, ReferenceScanner, with_keys
from multimodal_kit.agent._run import AgentConfig, Run
from multimodal_kit.agent._schemas import PartialReader
from multimodal_kit.agent._tool_calls import ToolRound, run_calls
from multimodal_kit.agent.run_context import AfterModel, BeforeInput, RunContext
from multimodal_kit.agent.tools import call_off_loop
from multimodal_kit.assets import Media
from multimodal_kit.errors import (
    ConfigurationError,
    ContentFilterError,
    Deferred,
    HistoryError,
    LimitError,
    RefusedError,
)
from multimodal_kit.events import (
    AssetAdded,
    Cited,
    Degraded,
    Event,
    Reply,
    TextDelta,
    TurnStart,
    plain,
)
from multimodal_kit.messages import Degradation, GenerateResponse, Message
from multimodal_kit.routing import FallbackChain, Plan

Events = AsyncGenerator[Event, None]


async def turn_events(run: Run, opening: Events) -> Events:
    """A whole turn. `opening` adds the user's message, or takes up what history has left off."""
    if run.resumes is not None and await run.session.info() is None:  # a turn would create it
        raise HistoryError(
            "The session is empty, so there is nothing to answer or resume. It may have been "
            "deleted. Give a prompt."
        )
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


async def answer_for(
    caller: RunContext, config: AgentConfig, inputs: Sequence[str | Media]
) -> str | Delegated:
    """A sub-agent's whole turn, as the result of its caller's tool call."""
    run = Run(config, caller.session.aside(), {"deps": caller.deps}, False, caller)
    failure = None
    try:
        await finished(run, from_inputs(run, inputs))
    except Exception as error:
        failure = error
    finally:
        refused = await _endings.pass_on_withdrawals(run, caller)
    reply = run.reply()
    made = [asset for asset in reply.assets if asset.key not in refused]
    for degradation in reply.degradations:
        caller.report(degradation)
    if reply.finish_reason == "deferred":
        failure = _cannot_wait(run)
    if failure and (made or isinstance(failure, ConfigurationError)):
        raise DelegationError(failure, made)
    if failure:
        raise failure
    answer = to_json(plain(reply.output)).decode() if config.output else reply.text
    if reply.finish_reason != "stop":
        answer += f"\n[The helper's answer ended with the reason {reply.finish_reason!r}.]"
    return Delegated(answer, made) if made else answer


def _cannot_wait(run: Run) -> ConfigurationError:
    """The jobs have started, so their tokens go to the application, and stay out of the message."""
    history = run.turn.history
    names = ", ".join(sorted({repr(history.open_calls[id].name) for id in history.deferred}))
    error = ConfigurationError(
        f"A sub-agent cannot pause, and {names or 'its model'} has started work whose result comes "
        "later. Give a tool that raises Deferred to the caller."
    )
    if jobs := [Deferred(token) for token in history.deferred.values()]:
        error.__cause__ = ExceptionGroup("The jobs that were started", jobs)
    return error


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
    for call in run.turn.history.open_calls.values():
        if decisions.get(call.id) is True and call.name not in run.tools:
            raise ConfigurationError(
                f"This agent has no tool {call.name!r}, so the call still waits. Resume it with an "
                "agent that has the tool, or deny it."
            )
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
        keyed = await with_keys(run, attempts.request, response)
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

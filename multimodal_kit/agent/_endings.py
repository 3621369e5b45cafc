"""How a turn ends, and how a turn with an idempotency key gives the same ending again."""

from dataclasses import replace
from typing import Any

from multimodal_kit._tasks import shielded
from multimodal_kit.agent._run import Run
from multimodal_kit.agent._tool_calls import note_pause
from multimodal_kit.agent.run_context import RunContext
from multimodal_kit.errors import OutputError, ToolError
from multimodal_kit.events import OutputRejected, Reply
from multimodal_kit.messages import FinishReason, Message
from multimodal_kit.sessions import Outcome

_CUT_OFF = "not run: the answer was cut off before this call was complete"


async def conclude(run: Run, message: Message, reason: FinishReason) -> OutputRejected | None:
    """Set the run's result, unless the model must try its output again."""
    if unrun := message.tool_calls:
        await run.session.append(*(Message.tool(call, _CUT_OFF, is_error=True) for call in unrun))
    try:
        if run.config.output:
            run.result.output = await run.config.output.load(message.text, run.validation_context())
        run.result.finish_reason = "stop" if reason == "tool_calls" else reason
    except ToolError as problem:
        await _ask_again(run, message, reason, problem)
        return OutputRejected(attempt=run.bad_outputs, reason=str(problem))
    return None


async def _ask_again(run: Run, message: Message, reason: FinishReason, problem: ToolError) -> None:
    if reason == "refusal":
        raise OutputError(f"The model refused to give the output: {run.result.text[:300]}")
    if reason == "length" or run.bad_outputs >= run.config.output_retries:
        await run.turn.withdraw(message)  # it is no answer, so the turn can be retried
        if reason == "length":
            raise OutputError("The output was cut off. Raise ModelSettings.max_output_tokens.")
        raise OutputError(
            f"The model gave no valid output in {run.bad_outputs + 1} tries (output_retries). {problem}"
        )
    run.bad_outputs += 1
    await run.session.append(
        Message.user(f"{problem} Answer again, with JSON alone."), internal=True
    )


async def pass_on_withdrawals(run: Run, caller: RunContext) -> list[str]:
    """Withdraw from the caller too what a sub-agent made and had refused. Returns those keys."""
    if not (new := run.turn.history.withdrawn_keys - caller.turn.history.withdrawn_keys):
        return []
    with shielded():
        found = await run.session.assets.find(sorted(new))
        return await caller.turn.withdraw_assets([key for key in found if found[key].info.tool])


# A turn with an idempotency key runs once.


async def earlier_reply(run: Run) -> Reply[Any] | None:
    if (outcome := await run.turn.earlier_outcome()) is None:
        return None
    found = await run.session.assets.find(outcome.keys)
    paused = outcome.finish_reason in ("approval", "deferred")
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
            replace(
                run.validation_context(),
                shown_sizes=outcome.shown_sizes,
                current_keys=outcome.current_keys,
            ),
        )
    except ToolError as problem:
        raise OutputError(
            f"The first reply no longer gives this output_type. {problem}"
        ) from problem


async def restore(run: Run) -> None:
    """Fill in the result from what an unfinished turn had done before it was taken up again."""
    history = run.turn.history
    refs = (ref for row in history.rows[history.turn_start :] for ref in row.refs)
    made = dict.fromkeys(ref.key for ref in refs if ref.role != "user" and not ref.looked_at)
    found = await run.session.assets.find(made)
    run.result.assets += [found[key] for key in made if key in found and found[key].info.tool]
    await note_pause(run)
    last, rows = history.rows[-1], history.rows[history.turn_start :]
    if run.result.pending:
        return
    if last.message.role == "assistant" and not (last.message.interrupted or last.withdrawn):
        run.result.text, run.result.citations = last.message.text, last.message.citations
        await conclude(run, last.message, last.finish_reason or "stop")
        return
    # The limits hold across pauses. Only a turn that has failed on one starts its count again.
    answers = sum(row.message.role == "assistant" and not row.withdrawn for row in rows)
    run.rounds = answers % max(run.config.max_rounds, 1)
    run.bad_outputs = sum(row.is_internal for row in rows) % (run.config.output_retries + 1)


def outcome_of(run: Run) -> Outcome:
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

"""A turn with an idempotency key runs once."""

from typing import Any

from multimodal_kit.agent._run import Run, conclude
from multimodal_kit.agent._schemas import ValidationContext
from multimodal_kit.agent.reply import Reply
from multimodal_kit.context.history import Outcome, ReceiptEntry
from multimodal_kit.errors import HistoryError, OutputError, ToolError
from multimodal_kit.messages import GenerateResponse


async def earlier_reply(run: Run) -> Reply[Any] | None:
    key, history = run.turn.key or "", run.history
    if history.receipts.get(key, 0) is None:
        history = await run.session.log.whole()
    outcome = history.receipts.get(key)
    if not isinstance(outcome, Outcome):
        return None
    run.turn.span.attributes["repeat_of"] = outcome.trace_id
    found = await run.session.assets.find(outcome.keys)
    paused = outcome.finish_reason == "approval"
    return Reply(
        text=outcome.text,
        output=None if paused and run.agent.output else await _output(run, outcome),
        assets=[found[key] for key in outcome.keys if key in found],
        finish_reason=outcome.finish_reason,
        pending=await run.session.pending() if history.paused_by == key else (),
        model=outcome.model,
        usage=outcome.usage,
        degradations=list(outcome.degradations),
        trace_id=outcome.trace_id,
        session=run.session,
    )


async def resume_unfinished(run: Run) -> bool:
    """Take up a turn with this key that failed or was killed, keeping all that it had done."""
    start, history = run.history.receipts.get(run.turn.key or ""), run.history
    if not isinstance(start, int):
        return False
    if start != history.turn:
        raise HistoryError(
            "The turn with this idempotency key did not finish, and the session has moved on since. "
            "To run it anew, give it another key."
        )
    refs = [ref for row in history.rows[start:] for ref in row.refs if not ref.looked_at]
    found = await run.session.assets.find(ref.key for ref in refs)
    if history.answered < start and any(ref.key not in found for ref in refs):
        return False  # nothing was done, and media for this turn only must be stored again
    run.turn.opened = True
    await run.session.close_open_calls(run.turn)
    made = dict.fromkeys(ref.key for ref in refs if ref.role != "user")
    run.assets += [found[key] for key in made if key in found and found[key].info.tool]
    last = history.rows[-1].message
    if history.awaiting_approval:
        run.pending, run.finish_reason = await run.session.pending(), "approval"
    elif last.role == "assistant" and not last.interrupted:
        await conclude(run, GenerateResponse(last))
    return True


async def keep(run: Run) -> None:
    if run.turn.key:
        reply = run.reply()
        outcome = Outcome(
            finish_reason=reply.finish_reason,
            text=reply.text,
            shown_sizes=run.history.shown_sizes,
            current_keys=tuple(run.scene().current_keys),
            keys=tuple(asset.key for asset in reply.assets),
            model=reply.model,
            usage=reply.usage,
            degradations=tuple(reply.degradations),
            trace_id=reply.trace_id,
        )
        await run.session.record(ReceiptEntry(key=run.turn.key, outcome=outcome))


async def _output(run: Run, outcome: Outcome) -> Any:
    if run.agent.output is None:
        return outcome.text
    try:
        return await run.agent.output.load(
            outcome.text,
            ValidationContext(run.session.assets, outcome.shown_sizes, outcome.current_keys),
        )
    except ToolError as problem:
        raise OutputError(
            f"The first reply no longer gives this output_type. {problem}"
        ) from problem

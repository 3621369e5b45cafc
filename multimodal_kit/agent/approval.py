"""Pausing a turn until calls are approved or denied."""

from collections.abc import Mapping, Sequence

from multimodal_kit.agent.run import Run
from multimodal_kit.context.entries import ApprovalEntry
from multimodal_kit.errors import HistoryError, ToolError
from multimodal_kit.messages import Message, ToolCallPart

Decisions = Mapping[str, bool | str]
"""By call id: `True` to run it, and `False` or a reason for the model to deny it."""


async def split(
    run: Run, calls: Sequence[ToolCallPart]
) -> tuple[list[ToolCallPart], list[ToolCallPart]]:
    """The calls to run now, and those to ask about."""
    asked = [call for call in calls if await _must_ask(run, call)]
    ordered = any(run.tools[c.name].options.get("sequential") for c in calls if c.name in run.tools)
    if asked and ordered:
        return list(calls[: calls.index(asked[0])]), asked
    return [call for call in calls if call not in asked], asked


async def pause(run: Run, asked: Sequence[ToolCallPart]) -> None:
    if asked:
        run.pending, run.finish_reason = asked, "approval"
        await run.session.record(ApprovalEntry(call_ids=tuple(call.id for call in asked)))


async def decide(run: Run, decisions: Decisions) -> list[ToolCallPart]:
    """Store the decisions, so that they cannot be made twice, and return the calls to run."""
    waiting = run.history.awaiting_approval
    if not waiting:
        raise HistoryError(
            "No call waits for approval: it was decided already, or a new turn denied it."
        )
    if decisions.keys() != set(waiting):
        raise HistoryError(
            f"Decide each waiting call by its id, and no others: {', '.join(waiting)}. "
            "session.pending() lists them."
        )
    calls = list(run.history.open_calls.values())
    run.turn.opened = True
    await run.session.record(ApprovalEntry(idempotency_key=run.turn.key))
    denied = [call for call in calls if decisions.get(call.id, True) is not True]
    await run.session.append(
        *(
            Message.tool(call, f"denied: {decisions[call.id] or 'the user said no'}", is_error=True)
            for call in denied
        )
    )
    return [call for call in calls if call not in denied]


async def _must_ask(run: Run, call: ToolCallPart) -> bool:
    """Nobody is asked about a call that could not run: its error goes straight to the model."""
    tool = run.tools.get(call.name)
    if tool is None or not tool.options.get("needs_approval") or call.malformed is not None:
        return False
    try:
        await tool.parse(call.arguments, run.scene())
    except ToolError:
        return False
    return True

"""The one way in which a turn pauses and goes on, for approvals and for results that come later.

A pause is an entry that lists the waiting calls. Going on replaces that entry in the same write that
stores the denials and the late results, under the session's lease, so it happens exactly once. A turn
that failed has no such entry, and is taken up from where its messages end.
"""

from collections.abc import Mapping
from typing import NamedTuple

from multimodal_kit.context import History
from multimodal_kit.context.entries import ApprovalEntry, WithdrawalEntry
from multimodal_kit.errors import HistoryError
from multimodal_kit.messages import Message, ToolCallPart
from multimodal_kit.sessions._rules import DENIED

Decisions = Mapping[str, bool | str]
"""By call id: `True` to run it, and `False` or a reason for the model to deny it."""


class DeferredCall(NamedTuple):
    """A call whose result is to come later, and the token that its tool gave to `Deferred`."""

    call: ToolCallPart
    token: str


def check(history: History, decisions: Decisions, results: Mapping[str, object]) -> None:
    """Approvals are decided all together. Late results come one or more at a time."""
    waiting = history.awaiting_approval
    if stray := results.keys() - history.deferred.keys():
        raise HistoryError(
            f"The call {min(stray)[:100]!r} is not waiting for a result: it has one already, or a "
            "new turn or a rewind has interrupted it."
        )
    if results and not decisions:
        return
    if not waiting:
        raise HistoryError(
            "No such call waits for approval or a result: it was decided already, or a new turn "
            "or a rewind has ended it."
        )
    if decisions.keys() != set(waiting):
        raise HistoryError(
            f"Decide each waiting call by its id, and no others: {', '.join(waiting)}. "
            "session.pending() lists them."
        )
    for decision in decisions.values():
        if not isinstance(decision, bool | str):
            raise TypeError(
                f"A decision is True, False or the reason for a denial, not a "
                f"{type(decision).__name__}. The call still waits."
            )


def going_on(
    history: History, decisions: Decisions, results: Mapping[str, Message], key: str | None
) -> tuple[ApprovalEntry, list[Message], list[ToolCallPart]]:
    """The entry for what still waits, the results to store with it, and the calls to run now."""
    check(history, decisions, results)
    entry = ApprovalEntry(
        call_ids=() if decisions else history.awaiting_approval,
        deferred={id: token for id, token in history.deferred.items() if id not in results} or None,
        idempotency_key=key,
    )
    stored, to_run = list[Message](), list[ToolCallPart]()
    for id, call in history.open_calls.items():
        if id in results:
            stored.append(results[id])
        elif (decision := decisions.get(id, True)) is not True:
            stored.append(
                Message.tool(call, f"{DENIED}{decision or 'the user said no'}", is_error=True)
            )
        elif id in decisions or not (entry.call_ids or entry.deferred):
            # One that was held behind a waiting call stays held while any waits.
            to_run.append(call)
    return entry, stored, to_run


def check_unfinished(history: History) -> None:
    """Raise `HistoryError` unless a turn can go on from here with no new message."""
    if history.pending:
        raise HistoryError(
            "The last turn has pending calls. Resume it, or begin a new turn with a prompt."
        )
    spoken = (row for row in reversed(history.rows) if row.message.role != "system")
    if (last := next(spoken, None)) is None:
        raise HistoryError("The session is empty, so there is nothing to answer. Give a prompt.")
    if last.index == history.last_answer_index and not (history.open_calls or last.withdrawn):
        raise HistoryError(
            "The last message is a finished answer. Give a prompt, or for another answer "
            "call session.rewind(message.id) first."
        )


def second_try(history: History) -> list[WithdrawalEntry]:
    """What restores the last turn's refused content, and withdraws an answer of it that broke off."""
    rows = history.rows[history.turn_start :]
    refused = tuple(r.index for r in rows if r.withdrawn and r.message.role != "assistant")
    broken = tuple(
        row.index
        for row in rows[-1:]
        if row.message.interrupted and not (row.withdrawn or row.message.tool_calls)
    )
    return [WithdrawalEntry(rows=broken, restored=refused)] if refused or broken else []

"""Going back in a conversation, and branching off from it.

A rewind adds an entry that says where the log is cut, and readers skip what lies between. A fork
copies the log up to a cut into a new session. Either may leave tool calls with no result, so both
end by giving those the result "interrupted".
"""

from collections.abc import Iterator, Sequence

from multimodal_kit.assets import AssetRegistry, Erasure
from multimodal_kit.context import VIEW_TOOL, History
from multimodal_kit.context.entries import Entry, ForkEntry, MessageEntry, RewindEntry
from multimodal_kit.errors import HistoryError
from multimodal_kit.messages import Message, ToolCallPart
from multimodal_kit.sessions._rules import INTERRUPTED, is_closing, with_id
from multimodal_kit.sessions._shared import added_up, erase_helpers
from multimodal_kit.sessions.log import SessionLog, new_row
from multimodal_kit.storage import Namespace, branch_sql
from multimodal_kit.storage.branch_sql import LogCut, RewoundStretch, ToErase
from multimodal_kit.storage.session_sql import NewEntry
from multimodal_kit.usage import Usage


async def rewind(
    log: SessionLog, assets: AssetRegistry, holder: str, message_id: str, erase: bool
) -> Erasure:
    """The caller holds the session's lease, as `holder`."""
    message_id = str(message_id)  # a missing id must not mean the end
    if erase and (erased := await _erase_rewound(log, assets, holder, message_id)) is not None:
        return erased
    history, index = await _find(log, message_id)
    cut = _cut_before(history, index)
    # An erasure takes the earlier tries at this message along, since nothing else could erase them.
    previous = history.rows[index - 1].seq if index else -1
    tries = (gap.start for gap in history.rewound if erase and gap.start > previous)
    start = min([cut.seq, *tries])
    removed = await log.entries_from(start)
    record = RewindEntry(
        start=start,
        usage=Usage.sum(_response_usages(removed, history.rewound)),
        idempotency_keys=tuple(dict.fromkeys(_idempotency_keys(removed))),
    )
    rows = _rows(record, history, index, assets)
    backend, arguments = assets.backend, (assets.namespace, holder, cut, rows)
    if erase:
        traces = list({it.trace_id for _, it in removed if it.type == "message" and it.trace_id})
        helpers = await erase_helpers(backend, assets.namespace, traces)
        own = await backend.erase(branch_sql.rewind, *arguments, ToErase(start, traces))
        done = added_up(*helpers, own)
    else:
        await backend.db.write(branch_sql.rewind, *arguments, None)
        done = Erasure(0, [], [])
    await log.refresh()
    return done


async def _erase_rewound(
    log: SessionLog, assets: AssetRegistry, holder: str, message_id: str
) -> Erasure | None:
    """Erase a message that has been rewound, up to that rewind. `None` if it is no such message."""
    if not (gaps := (await log.refresh()).rewound):
        return None
    messages = {seq: it for seq, it in await log.entries_from(0) if it.type == "message"}
    start = next((seq for seq, it in messages.items() if it.message.id == message_id), -1)
    if (end := next((gap.stop for gap in gaps if start in gap), None)) is None:
        return None
    earlier = [it for seq, it in messages.items() if seq < start]
    removed = [it for seq, it in messages.items() if start <= seq < end]
    stretch = RewoundStretch(
        seqs=range(start, end),
        attached=_keys_in(removed) - _keys_in(earlier),
        traces=[it.trace_id for it in removed if it.trace_id],
    )
    helpers = await erase_helpers(assets.backend, assets.namespace, stretch.traces)
    own = await assets.backend.erase(branch_sql.erase_rewound, assets.namespace, holder, stretch)
    await log.refresh()
    return added_up(*helpers, own)


def _keys_in(entries: Sequence[MessageEntry]) -> set[str]:
    return {part.key for entry in entries for part in entry.message.media}


async def fork(
    log: SessionLog, assets: AssetRegistry, target: Namespace, before: str | None
) -> None:
    """It takes no lease, so a turn that is running in the source is copied as far as it has got."""
    while True:
        history, index = await _find(log, before)
        known = log.position
        if not known.revision:  # the source was never written to, so there is nothing to copy
            await assets.backend.db.read(branch_sql.check_unused, target)
            return
        cut = _cut_before(history, index, known.next_seq)
        rows = _rows(ForkEntry(), history, index, assets)
        arguments = assets.namespace, target, known, cut, history.rewound, rows
        if await assets.backend.db.write(branch_sql.fork, *arguments):
            return


async def _find(log: SessionLog, message_id: str | None) -> tuple[History, int]:
    """The history and the message's index, with all of its turn in memory. `None` is the end."""
    history = await log.refresh()
    if message_id is None:
        return history, len(history.rows)
    for _ in range(2):
        rows = (row for row in reversed(history.rows) if row.message.id == message_id)
        row = next(rows, None)
        if row and (row.index > history.evicted_until or not history.evicted_until):
            return history, row.index
        history = await log.whole()
    raise HistoryError(
        f"The conversation has no message {str(message_id)[:100]!r}; a rewind may have removed it. "
        "Use the id of one of session.messages()."
    )


def _cut_before(history: History, index: int, end: int = 0) -> LogCut:
    """`end` is the length of the log, for a cut after the last message."""
    rows, first_rows, count = history.rows, history.first_rows, len(history.rows)
    attached, uploads = set[str](), set[str]()
    for row in rows[index:]:
        if (media := row.message.media) and all(
            r.name != VIEW_TOOL for r in row.message.tool_results
        ):
            keys = {part.key for part in media if first_rows[part.key] >= index}
            attached |= keys
            uploads |= keys if row.index == index or row.message.role == "user" else set()
    # Results that close a pause are written with the next message, and so after its upload.
    earlier = (rows[at] for at in reversed(range(index)))
    return LogCut(
        seq=rows[index].seq if index < count else end,
        last_kept=next((row.seq for row in earlier if not is_closing(row.message)), -1),
        attached=attached,
        uploads=uploads,
        keeps_title=history.title_row is not None and history.title_row < index,
    )


def _rows(record: Entry, history: History, index: int, assets: AssetRegistry) -> list[NewEntry]:
    """The record of a cut before this row, and a result for each call that the cut leaves open."""
    answered, calls = set[str](), list[ToolCallPart]()
    for before in range(index - 1, -1, -1):
        message = history.rows[before].message
        if message.role != "tool":
            calls = message.tool_calls
            break
        answered.update(result.call_id for result in message.tool_results)
    results = (Message.tool(c, INTERRUPTED, is_error=True) for c in calls if c.id not in answered)
    closings = [new_row(MessageEntry(message=with_id(it)), assets, history) for it in results]
    return [new_row(record, assets, history), *closings]


def _response_usages(entries: Sequence[tuple[int, Entry]], rewound: Sequence[range]) -> list[Usage]:
    """Without those that an earlier rewind has counted, or that a fork's source paid for."""
    usages: list[Usage] = []
    for seq, entry in entries:
        if entry.type == "fork":
            usages = []
        elif entry.type == "message" and entry.usage and not any(seq in gap for gap in rewound):
            usages.append(entry.usage)
    return usages


def _idempotency_keys(entries: Sequence[tuple[int, Entry]]) -> Iterator[str]:
    for _, entry in entries:
        if entry.type == "receipt":
            yield entry.key
        elif (entry.type == "message" or entry.type == "approval") and entry.idempotency_key:
            yield entry.idempotency_key


async def rewound_messages(log: SessionLog) -> list[Message]:
    """The messages that rewinds have removed and not erased, oldest first."""
    if not (gaps := (await log.refresh()).rewound):
        return []
    return [
        entry.message
        for seq, entry in await log.entries_from(gaps[0].start)
        if entry.type == "message" and any(seq in gap for gap in gaps)
    ]

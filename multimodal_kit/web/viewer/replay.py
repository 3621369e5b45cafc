"""A session's turns, and the page that replays them.

No one record has every turn. History lacks those that failed before their message was stored, and
those that were rewound. Traces lack those that are running or died, and may be off or have expired.
`turns_of` puts them together, so that a turn has the same number on every page.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import groupby
from typing import NamedTuple

from multimodal_kit.context import History
from multimodal_kit.messages import Message
from multimodal_kit.sessions import Session
from multimodal_kit.sessions.listing import SessionSummary
from multimodal_kit.storage import turn_sql
from multimodal_kit.storage.trace_sql import flag_names, flags_of
from multimodal_kit.tracing import Trace
from multimodal_kit.web.viewer.context import HtmlPage, ViewerRequest, link
from multimodal_kit.web.viewer.gallery import Gallery
from multimodal_kit.web.viewer.html import Child, Html, badge, counted, facts, moment, tag
from multimodal_kit.web.viewer.rendering import (
    BY_THE_LIBRARY,
    error_text,
    flag_badges,
    media_badges,
    outcome,
)

_TURNS_A_PAGE = 20
_TABS = {"session": "Replay", "lineage": "Lineage", "traces": "Traces"}
_EXPLANATIONS = {
    "running": "Its trace is saved when it ends.",
    "died": "Its process stopped or stalled before the turn ended, so it left no trace.",
}


class LoggedMessage(NamedTuple):
    seq: int
    trace_id: str | None
    message: Message
    starts_turn: bool
    note: str | None
    """What sets it apart, such as `withdrawn`."""
    is_rewound: bool = False


@dataclass
class LoggedTurn:
    trace_id: str | None
    messages: list[LoggedMessage] = field(default_factory=list)
    number: int = 0
    has_trace: bool = False
    state: str | None = None
    """`running`, `died`, or what it waits for. Otherwise its trace says how it ended."""
    is_rewound: bool = False
    is_inherited: bool = False
    """It was copied from the session that this one was forked from."""

    @property
    def is_answered(self) -> bool:
        last = self.messages[-1].message if self.messages else None
        return last is not None and last.role == "assistant" and not last.tool_calls

    def address(self, session: Session) -> str:
        return link("session", session, turn=self.number)


async def turns_of(session: Session, info: SessionSummary | None) -> list[LoggedTurn]:
    """All of a session's turns, in order."""
    read, namespace = session.store.backend.db.read, session.namespace.id
    # In this order, a turn that ends meanwhile is found as either open or ended.
    history = await session.store.logs.of(session.namespace).whole()
    turns = _grouped(await _logged_messages(session, history))
    pending, asks = history.pending, bool(history.awaiting_approval)
    held = await read(turn_sql.open_turns, None, namespace)
    ended = await read(turn_sql.ended_turns, namespace)
    if info and info.forked_from:
        fork_point = await read(turn_sql.fork_point, namespace)
        for turn in turns:
            turn.is_inherited = turn.messages[0].seq < fork_point
    turns = _with_failures(turns, ended)
    for turn in turns if info and "died" in info.flags else ():
        if turn.trace_id and not (turn.has_trace or turn.is_inherited or turn.is_answered):
            turn.state = "died"
    for turn in reversed(turns) if pending else ():
        if any(pending[0] in each.message.tool_calls for each in turn.messages):
            turn.state = "waiting for approval" if asks else "waiting for a result"
            break
    for holder in held:
        if not any(turn.trace_id == holder.trace_id for turn in turns):
            turns.append(LoggedTurn(holder.trace_id))
        for turn in turns:
            if turn.trace_id == holder.trace_id and not turn.has_trace:
                turn.state = holder.state
    for number, turn in enumerate(turns, 1):
        turn.number = number
    return turns


async def _logged_messages(session: Session, history: History) -> list[LoggedMessage]:
    found = [
        LoggedMessage(
            row.seq,
            row.trace_id,
            row.message,
            row.turn == row.index,
            "withdrawn" if row.withdrawn else BY_THE_LIBRARY if row.is_internal else None,
        )
        for row in history.rows
    ]
    if gaps := history.rewound:
        entries = await session.store.logs.of(session.namespace).entries_from(gaps[0].start)
        found += [
            LoggedMessage(
                seq,
                entry.trace_id,
                entry.message,
                entry.starts_turn,
                BY_THE_LIBRARY if entry.internal else None,
                is_rewound=True,
            )
            for seq, entry in entries
            if entry.type == "message" and any(seq in gap for gap in gaps)
        ]
        found.sort(key=lambda each: each.seq)
    return found


def _grouped(messages: list[LoggedMessage]) -> list[LoggedTurn]:
    """Messages that were appended outside any turn begin one wherever the user speaks."""
    turns: list[LoggedTurn] = []
    for trace_id, group in groupby(messages, lambda each: each.trace_id):
        for at, each in enumerate(group):
            if not turns or (at == 0 if trace_id else each.starts_turn):
                turns.append(LoggedTurn(trace_id, is_rewound=True))
            turns[-1].messages.append(each)
            turns[-1].is_rewound &= each.is_rewound
    return turns


def _with_failures(turns: list[LoggedTurn], ended: list[turn_sql.EndedTurn]) -> list[LoggedTurn]:
    """Put each turn that failed without leaving a message in its place among the others."""
    times, known = {each.trace_id: each.ended_at for each in ended}, {t.trace_id for t in turns}
    failed = [
        each for each in reversed(ended) if each.trace_id not in known and each.status != "ok"
    ]
    merged: list[LoggedTurn] = []

    def add_failures(before: float) -> None:
        while failed and failed[-1].ended_at < before:
            each = failed.pop()
            merged.append(LoggedTurn(each.trace_id, has_trace=True, is_rewound=each.is_rewound))

    for turn in turns:
        turn.has_trace = turn.trace_id in times
        if failed:
            began = turn.messages[0].message.created_at.timestamp()
            add_failures(times.get(turn.trace_id or "", began))
        merged.append(turn)
    add_failures(float("inf"))
    return merged


# The page.


async def replay_page(request: ViewerRequest) -> HtmlPage:
    session = request.session()
    info = await session.info()
    turns = await turns_of(session, info)
    wanted = _wanted(request, turns)
    last = max(len(turns) - 1, 0) // _TURNS_A_PAGE + 1
    page = min(max(request.number("page", (wanted - 1) // _TURNS_A_PAGE + 1), 1), last)
    first = (page - 1) * _TURNS_A_PAGE
    shown = [
        await _turn(request, session, info, turn, turn.number == wanted)
        for turn in turns[first : first + _TURNS_A_PAGE]
    ]
    steps = ("« First", 1), ("← Earlier", page - 1), ("Later →", page + 1), ("Last »", last)
    buttons = [
        tag("a.button", words, href=link("session", session, page=to))
        for words, to in steps
        if 1 <= to <= last and to != page
    ]
    count = tag("span.quiet", counted(len(turns), "turn"))
    pager = tag("p.pager", count, buttons, data_version=len(turns))
    empty = tag("p.panel.empty", "This session has no messages.", data_version="empty")
    body = [
        session_heading(session, info, "session", _jump(session) if len(turns) > 3 else None),
        tag("div", pager if last > 1 else None, shown or empty, pager, id="live", data_live=True),
    ]
    return HtmlPage(title_of(session, info), body, "sessions")


def _wanted(request: ViewerRequest, turns: list[LoggedTurn]) -> int:
    """The number of the turn that the address names by its number, its trace or an entry; or 0."""
    if trace_id := request.param("trace"):
        return next((turn.number for turn in turns if turn.trace_id == trace_id), 0)
    if (seq := request.number("entry", 0) - 1) >= 0:
        return next((t.number for t in turns if t.messages and t.messages[-1].seq >= seq), 0)
    return min(request.number("turn", 0), len(turns))


def _jump(session: Session) -> Html:
    return tag(
        "form.jump",
        tag("input", type="hidden", name="user", value=session.user),
        tag("input", type="hidden", name="session", value=session.id),
        tag("label", "Go to turn ", tag("input", type="number", name="turn", min=1, required=True)),
        tag("button", "Go"),
        action=link("session"),
    )


def title_of(session: Session, info: SessionSummary | None) -> str:
    return (info and info.title) or session.id


def session_heading(
    session: Session, info: SessionSummary | None, current: str, tools: Child = None
) -> Child:
    tabs = (
        tag("a", title, href=link(page, session), aria_current=page == current and "page")
        for page, title in _TABS.items()
    )
    about: list[Child] = [["session ", tag("code", session.id)], ["of ", tag("bdi", session.user)]]
    if info and (source := info.forked_from):
        address = link("session", user=session.user, session=source)
        about.append(["forked from ", tag("a", source, href=address)])
    return [
        tag("h1", tag("bdi", title_of(session, info))),
        facts(about),
        tag("div.toolbar", tag("nav.tabs", tabs, aria_label="Session"), tools),
    ]


async def _turn(
    request: ViewerRequest,
    session: Session,
    info: SessionSummary | None,
    turn: LoggedTurn,
    is_wanted: bool,
) -> Html:
    trace = None
    if turn.trace_id and (turn.has_trace or turn.is_inherited):
        trace = await request.store.traces.get(turn.trace_id, user=session.user)
    gallery = await Gallery.of(request, session, turn.trace_id)
    began = moment(turn.messages[0].message.created_at) if turn.messages else None
    marks = [
        badge("rewound") if turn.is_rewound else None,
        badge(f"from {info.forked_from}", "route") if info and turn.is_inherited else None,
    ]
    if trace:
        began = moment(datetime.fromtimestamp(trace.spans[0].started_at, UTC))
        about = _traced(trace, turn.state, began, marks)
    else:
        state = badge(turn.state, turn.state) if turn.state else badge("trace not captured")
        about = facts([state, began, marks])
    explanation = _EXPLANATIONS.get(turn.state or "")
    if trace and not turn.messages:
        explanation = "It ended before any message was stored."
    plain = sum(not (each.note or each.is_rewound) for each in turn.messages)
    return tag(
        "section.panel.turn",
        tag("header", tag("h2", f"Turn {turn.number}"), about),
        await turn_messages(gallery, turn),
        error_text(trace.spans[0]) if trace else None,
        tag("p.quiet", explanation) if explanation else None,
        id=f"turn-{turn.number}",
        tabindex=-1,
        autofocus=is_wanted,
        data_step=True,
        data_rewound=turn.is_rewound,
        data_version=f"{turn.number} {turn.state} {bool(trace)} {len(turn.messages)} {plain}",
    )


async def turn_messages(gallery: Gallery, turn: LoggedTurn) -> list[Html]:
    """Those that were rewound say so, unless all of the turn was."""
    return [
        await gallery.renderer.message(
            each.message,
            each.note or ("rewound" if each.is_rewound and not turn.is_rewound else None),
        )
        for each in turn.messages
    ]


def _traced(trace: Trace, state: str | None, began: Child, marks: Child) -> Child:
    calls = [span for span in trace.spans if span.kind == "model"]
    flags = set(flag_names(flags_of(trace))) & {"failed tool", "fallback"}
    more = [media_badges(calls[-1]) if calls else None, flag_badges(flags), marks]
    return [
        outcome(trace.spans[0], began, more, state=state),
        tag("a.button", "Open trace", href=link("trace", id=trace.id), data_open=True),
    ]

"""A session, turn by turn."""

from collections.abc import Sequence
from itertools import groupby

from multimodal_kit.context.history import Row
from multimodal_kit.sessions import Session
from multimodal_kit.tracing import Trace
from multimodal_kit.web.viewer.figures import badge, counted, facts, moment
from multimodal_kit.web.viewer.gallery import Gallery
from multimodal_kit.web.viewer.markup import Child, Html, tag
from multimodal_kit.web.viewer.tree import media_badges, outcome
from multimodal_kit.web.viewer.visit import Page, Visit, link

_TURNS = 20
_TABS = {"session": "Replay", "lineage": "Lineage", "traces": "Traces"}


async def session_page(visit: Visit) -> Page:
    session = visit.session()
    rows = (await session.log.whole()).rows
    turns = [list(turn) for _, turn in groupby(rows, lambda row: row.trace_id or row.turn)]
    wanted = visit.asked("turn")
    at = next((n for n, turn in enumerate(turns) if wanted and turn[0].trace_id == wanted), 0)
    last = max(len(turns) - 1, 0) // _TURNS + 1
    page = min(max(visit.number("page", at // _TURNS + 1), 1), last)
    first = (page - 1) * _TURNS
    shown = [
        await _turn(visit, session, number, turn)
        for number, turn in enumerate(turns[first : first + _TURNS], first + 1)
    ]
    steps = ("« First", 1), ("← Earlier", page - 1), ("Later →", page + 1), ("Last »", last)
    pager = tag(
        "p.pager",
        tag("span.quiet", counted(len(turns), "turn")),
        (
            tag("a.button", words, href=link("session", session, page=to))
            for words, to in steps
            if 1 <= to <= last and to != page
        ),
    )
    empty = tag("p.panel.empty", "This session has no messages.")
    body = [session_heading(session, "session"), shown or empty, pager]
    return Page(session.id, body, "sessions")


def session_heading(session: Session, current: str) -> Child:
    tabs = (
        tag("a", title, href=link(page, session), aria_current=page == current and "page")
        for page, title in _TABS.items()
    )
    return [
        tag("h1", tag("bdi", session.id), " ", tag("small", "of ", session.user)),
        tag("nav.tabs", tabs, aria_label="Session"),
    ]


async def _turn(visit: Visit, session: Session, number: int, rows: Sequence[Row]) -> Html:
    trace_id = rows[0].trace_id
    trace = await visit.store.traces.get(trace_id) if trace_id else None
    gallery = await Gallery.of(visit, session, trace_id)
    began = moment(rows[0].message.created_at)
    about = _traced(trace, began) if trace else facts([began, badge("trace not captured")])
    return tag(
        "section.panel.turn",
        tag("header", tag("h2", f"Turn {number}"), about),
        await gallery.transcript.messages(row.message for row in rows),
        id=trace_id and f"turn-{trace_id}",
        tabindex=-1,
        data_step=True,
    )


def _traced(trace: Trace, began: Html) -> Child:
    calls = [span.attributes.get("media", []) for span in trace.spans if span.kind == "model"]
    fell_back = any(span.kind == "route" and span.name == "fallback" for span in trace.spans)
    marks = [*media_badges(calls[-1] if calls else []), *[badge("fallback", "route")] * fell_back]
    return [
        outcome(trace.spans[0], began, marks),
        tag("a.button", "Open trace", href=link("trace", id=trace.id)),
    ]

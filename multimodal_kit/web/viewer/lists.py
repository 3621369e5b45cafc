"""The viewer's lists of sessions and of traces, with their filters and paging.

They read only the summary columns, and page by cursor, so they stay quick in a large store.
"""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import cast, get_args

from multimodal_kit.errors import ConfigurationError
from multimodal_kit.messages import Kind
from multimodal_kit.sessions.listing import SessionSummary, TraceSummary
from multimodal_kit.storage.trace_sql import Filters
from multimodal_kit.tracing.spans import Status
from multimodal_kit.web.viewer import html
from multimodal_kit.web.viewer.context import HtmlPage, ViewerRequest, link
from multimodal_kit.web.viewer.html import Child, Html, badge, moment, tag
from multimodal_kit.web.viewer.session import session_heading

_FILTERS = ("user", "session", "model", "status", "kind", "since", "until")
_COLUMNS = ("User", "Status", "Media", "Model")
_NUMBERS = ("Time", "Tokens in → out", "Cost")


async def sessions_page(request: ViewerRequest) -> HtmlPage:
    page = await request.store.maintenance.sessions(**_filters(request))
    rows = [
        _row(
            tag("a", s.id, href=link("session", user=s.user, session=s.id), data_step=True),
            s,
            [tag("td", moment(s.updated_at)), tag("td.number", f"{s.turns:,}")],
            "running" if s.busy else s.status,
        )
        for s in page.items
    ]
    table = _table(("Session", *_COLUMNS, "Last used (UTC)"), ("Turns", *_NUMBERS), rows)
    body = [tag("h1", "Sessions"), _form(request, ""), table, _pager(request, "", page.next)]
    return HtmlPage("Sessions", body, "sessions")


async def traces_page(request: ViewerRequest) -> HtmlPage:
    session = request.session() if request.param("session") else None
    page = await request.store.traces.summaries(session=session, **_filters(request))
    rows = [
        _row(
            tag("a", tag("code", t.id[:12]), href=link("trace", id=t.id), data_step=True),
            t,
            [
                tag(
                    "td",
                    tag("a", t.session_id, href=link("session", user=t.user, session=t.session_id)),
                ),
                tag("td", moment(t.ended_at)),
            ],
            t.status,
        )
        for t in page.items
    ]
    table = _table(("Trace", *_COLUMNS, "Session", "Ended (UTC)"), _NUMBERS, rows)
    heading = session_heading(session, "traces") if session else tag("h1", "Traces")
    body = [heading, _form(request, "traces"), table, _pager(request, "traces", page.next)]
    return HtmlPage("Traces", body, "sessions" if session else "traces")


def _filters(request: ViewerRequest) -> Filters:
    user, kind = request.param("user"), request.param("kind")
    return Filters(
        user=request.user(user) if user else request.access.only,
        status=cast(Status | None, request.param("status")),
        model=request.param("model"),
        kinds=[cast(Kind, kind)] if kind else None,
        since=_time(request, "since"),
        until=_time(request, "until"),
        after=request.param("after"),
    )


def _time(request: ViewerRequest, name: str) -> datetime | None:
    try:
        time = datetime.fromisoformat(text) if (text := request.param(name)) else None
    except ValueError:
        raise ConfigurationError(f"{name}= takes a time such as 2026-03-14T09:30.") from None
    return time and time.replace(tzinfo=time.tzinfo or UTC)


def _form(request: ViewerRequest, page: str) -> Html:
    def field(label: str, name: str, type: str = "text") -> Html:
        given = tag("input", name=name, type=type, value=request.param(name), size=14)
        return given if type == "hidden" else tag("label", label, given)

    def choice(label: str, name: str, values: Iterable[str]) -> Html:
        options = (tag("option", value, selected=value == request.param(name)) for value in values)
        return tag(
            "label", label, tag("select", tag("option", "any", value=""), options, name=name)
        )

    fixed = request.param("session") or request.access.only
    return tag(
        "form.filters",
        field("User", "user", "hidden" if fixed else "text"),
        field("Session", "session", "hidden"),
        field("Model", "model"),
        choice("Status", "status", get_args(Status)),
        choice("Media", "kind", get_args(Kind)),
        field("From (UTC)", "since", "datetime-local"),
        field("Before (UTC)", "until", "datetime-local"),
        tag("button", "Filter"),
        action=link(page),
        role="search",
    )


def _row(
    name: Html, summary: SessionSummary | TraceSummary, more: Child, status: str | None
) -> Html:
    numbers = (
        html.duration(summary.seconds),
        html.tokens(summary.input_tokens, summary.output_tokens),
        html.dollars(summary.cost),
    )
    return tag(
        "tr",
        tag("th", name, scope="row"),
        tag("td", summary.user),
        tag("td", badge(status, status) if status else html.UNKNOWN),
        tag("td.kinds", html.kind_badges(summary.kinds)),
        tag("td", summary.model or html.UNKNOWN, title=summary.model),
        more,
        (tag("td.number", number) for number in numbers),
    )


def _table(words: Sequence[str], numbers: Sequence[str], rows: Sequence[Html]) -> Html:
    if not rows:
        return tag("p.panel.empty", "Nothing here matches.")
    head = tag("tr", (tag("th", x) for x in words), (tag("th.number", x) for x in numbers))
    return tag("div.panel.table", tag("table", tag("thead", head), tag("tbody", rows)))


def _pager(request: ViewerRequest, page: str, following: str | None) -> Html:
    kept = {name: request.param(name) for name in _FILTERS}
    newest = tag("a.button", "← Newest", href=link(page, **kept))
    older = tag("a.button", "Older →", href=link(page, **kept, after=following), rel="next")
    return tag("p.pager", newest if request.param("after") else None, older if following else None)

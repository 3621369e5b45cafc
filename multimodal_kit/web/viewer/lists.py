"""The viewer's lists of sessions and of traces, with their filters, search and paging.

They read only the summary columns, and page by cursor, so they stay quick in a large store. A search
has to read messages, so it stops after a while and offers to go on.
"""

import re
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from typing import Any, cast, get_args

from multimodal_kit.errors import ConfigurationError
from multimodal_kit.messages import Kind
from multimodal_kit.sessions import Session
from multimodal_kit.sessions.listing import SessionSummary, TraceSummary
from multimodal_kit.storage import Namespace, turn_sql
from multimodal_kit.storage.namespaces import owner_id
from multimodal_kit.storage.trace_sql import Filters, Flag
from multimodal_kit.web.viewer import html
from multimodal_kit.web.viewer.context import HtmlPage, ViewerRequest, link
from multimodal_kit.web.viewer.html import Child, Html, badge, moment, tag
from multimodal_kit.web.viewer.rendering import flag_badges
from multimodal_kit.web.viewer.replay import session_heading

_SHORT_ID = 12
_ROWS = 50
_SEARCH_SECONDS = 2
_SNIPPET = 120  # characters
_KEPT = ("q", "user", "session", "model", "status", "kind", "since", "until", "request", "order")
_FAILURES: tuple[Flag, ...] = ("failed turn", "failed tool", "failed model", "fallback", "died")
_STATES: tuple[Flag, ...] = ("cancelled", "running", "waiting", "rewound")
_STATUSES: dict[str, Filters] = {
    "ok": {"without_flags": (*_FAILURES, "cancelled", "running", "waiting")},
    "error": {"flags": _FAILURES},
    **{flag: {"flags": (flag,)} for flag in (*_FAILURES, *_STATES)},
}

_Hit = tuple[SessionSummary, turn_sql.Written | None]


async def sessions_page(request: ViewerRequest) -> HtmlPage:
    words = (request.param("q") or "").casefold().split()
    if words:
        hits, following = await _search(request, words)
    else:
        page = await request.store.maintenance.sessions(limit=_ROWS, **_filters(request))
        hits, following = [(each, None) for each in page.items], page.next
    rows = [_session_row(summary, found, words) for summary, found in hits]
    is_partial = bool(words and following and len(rows) < _ROWS)
    body = [
        tag("h1", "Sessions"),
        _form(request, ""),
        _table(request, "", ("Session", "Turns", "Last used (UTC)"), rows, is_live=not words),
        _pager(request, "", following, "Search further →" if is_partial else "Next →"),
    ]
    return HtmlPage("Sessions", body, "sessions")


async def traces_page(request: ViewerRequest) -> HtmlPage:
    session = request.session() if request.param("session") else None
    filters = _filters(request)
    page = await request.store.traces.summaries(session=session, limit=_ROWS, **filters)
    prompts = await request.store.backend.db.read(turn_sql.prompts, [t.id for t in page.items])
    rows = [*await _open_rows(request, session), *map(_trace_row, page.items, prompts)]
    body = [
        session_heading(session, await session.info(), "traces")
        if session
        else tag("h1", "Traces"),
        _form(request, "traces"),
        _table(request, "traces", ("Turn", "Session", "Ended (UTC)"), rows, is_live=True),
        _pager(request, "traces", page.next, "Next →"),
    ]
    return HtmlPage("Traces", body, "sessions" if session else "traces")


# Filters and search.


def _filters(request: ViewerRequest) -> Filters:
    user, only = request.param("user"), request.access.only
    if user and only and user.casefold() != only.casefold():
        request.user(user)
    status, kind = _choice(request, "status"), _choice(request, "kind")
    if status and status not in _STATUSES:
        raise ConfigurationError(f"status= takes one of these: {', '.join(_STATUSES)}.")
    return _STATUSES.get(status or "", Filters()) | Filters(
        user=only,
        user_in_any_case=None if only else user,
        called=(request.param("model") or "").strip() or None,
        kinds=[cast(Kind, kind)] if kind else None,
        since=_time(request, "since"),
        until=_time(request, "until"),
        request_id=request.param("request"),
        order=cast(Any, _choice(request, "order")),
        after=request.param("after"),
    )


def _choice(request: ViewerRequest, name: str) -> str | None:
    return (request.param(name) or "").strip().lower() or None


def _time(request: ViewerRequest, name: str) -> datetime | None:
    """A date alone stands for all of that day, so `until` then means its end."""
    if not (text := (request.param(name) or "").strip().upper()):
        return None
    try:
        given = datetime.fromisoformat(text)
        given += timedelta(days=name == "until" and len(text) <= len("2026-03-14"))
    except (ValueError, OverflowError):
        raise ConfigurationError(
            f"{name}= takes a time such as 2026-03-14 or 2026-03-14 09:30."
        ) from None
    return given.replace(tzinfo=given.tzinfo or UTC)


async def _search(request: ViewerRequest, words: Sequence[str]) -> tuple[list[_Hit], str | None]:
    """The sessions with all the words in one message, or in their title and id; and where to go on."""
    filters, hits, end = _filters(request), list[_Hit](), time.monotonic() + _SEARCH_SECONDS
    while True:
        page = await request.store.maintenance.sessions(limit=_ROWS, **filters)
        ids = [Namespace(each.user, each.id).id for each in page.items]
        matches = await request.store.backend.db.read(turn_sql.first_matches, ids, words)
        for each, found in zip(page.items, matches, strict=True):
            if found or all(word in f"{each.title} {each.id}".casefold() for word in words):
                hits.append((each, found))
        if page.next is None or len(hits) >= _ROWS or time.monotonic() > end:
            return hits, page.next
        filters["after"] = page.next


def _snippet(text: str, words: Sequence[str]) -> Child:
    """The stretch of a message around the first of the words, with each of them marked."""
    pattern = re.compile(f"({'|'.join(map(re.escape, words))})", re.IGNORECASE)
    found = pattern.search(text)
    start = max(found.start() - _SNIPPET // 5, 0) if found else 0
    pieces = pattern.split("…" * (start > 0) + text[start : start + _SNIPPET])
    return [tag("mark", piece) if at % 2 else piece for at, piece in enumerate(pieces)]


def _form(request: ViewerRequest, page: str) -> Html:
    def field(label: str, name: str, type: str = "text", size: int = 14) -> Html:
        given = tag("input", name=name, type=type, value=request.param(name), size=size)
        return given if type == "hidden" else tag("label", label, given)

    def day(label: str, name: str) -> Html:
        is_date = re.fullmatch(r"(\d{4}-\d\d-\d\d)?", request.param(name) or "")
        return field(label, name, "date" if is_date else "text")

    def choice(label: str, name: str, values: Iterable[str]) -> Html:
        options = (tag("option", each, selected=each == _choice(request, name)) for each in values)
        select = tag("select", tag("option", "any", value=""), options, name=name)
        return tag("label", label, select)

    fixed = request.param("session") or request.access.only
    return tag(
        "form.filters",
        None if page else field("Words", "q", "search", 24),
        field("User", "user", "hidden" if fixed else "text", 10),
        [
            field("", name, "hidden")
            for name in ("session", "request", "order")
            if request.param(name)
        ],
        field("Model", "model"),
        choice("Status", "status", _STATUSES),
        choice("Media", "kind", get_args(Kind)),
        day("From (UTC)", "since"),
        day("To (UTC)", "until"),
        tag("button", "Filter"),
        action=link(page),
        role="search",
    )


# The table.


def _session_row(s: SessionSummary, found: turn_sql.Written | None, words: Sequence[str]) -> Html:
    address = link("session", user=s.user, session=s.id, entry=found and found.seq + 1)
    name = [
        tag("a", s.title or s.id, href=address, dir="auto", data_step=True),
        tag("small", tag("code", s.id), s.forked_from and f", forked from {s.forked_from}"),
        found and tag("small.snippet", _snippet(found.text, words), dir="auto"),
    ]
    return _row(name, s, f"{s.turns:,}", s.updated_at)


def _trace_row(t: TraceSummary, prompt: str) -> Html:
    return _row(_turn_name(prompt, t.id, link("trace", id=t.id)), t, _session_link(t), t.ended_at)


def _turn_name(prompt: str, trace_id: str, address: str) -> Child:
    title = prompt.strip()[:_SNIPPET] or "(no words)"
    return [
        tag("a", title, href=address, dir="auto", data_step=True),
        tag("small", tag("code", trace_id[:_SHORT_ID])),
    ]


def _session_link(turn: TraceSummary | turn_sql.OpenTurn) -> Html:
    return tag("a", turn.session_id, href=link("session", user=turn.user, session=turn.session_id))


async def _open_rows(request: ViewerRequest, session: Session | None) -> list[Html]:
    """The turns that are running or died. They have no figures yet, so most filters leave them out."""
    if any(map(request.param, ("after", "model", "kind", "since", "until", "request", "order"))):
        return []
    only, user = request.access.only, (request.param("user") or "").casefold()
    scope = only and owner_id(only), session.namespace.id if session else None
    wanted = _STATUSES.get(_choice(request, "status") or "", {"flags": ("running", "died")})
    read = request.store.backend.db.read
    turns = [
        turn
        for turn in await read(turn_sql.open_turns, *scope)
        if turn.state in (wanted.get("flags") or ()) and user in ("", turn.user.casefold())
    ][:_ROWS]
    return [*map(_open_row, turns, await read(turn_sql.open_prompts, turns))]


def _open_row(turn: turn_sql.OpenTurn, prompt: str) -> Html:
    address = link("session", user=turn.user, session=turn.session_id, trace=turn.trace_id)
    name = _turn_name(prompt, turn.trace_id, address)
    rest = [turn.user, None, None, _session_link(turn), None]
    return _cells(name, badge(turn.state, turn.state), rest, [html.UNKNOWN] * 3)


def _row(name: Child, s: SessionSummary | TraceSummary, extra: Child, when: datetime) -> Html:
    is_ok = s.status == "ok" and {"failed turn", "died", "running", "waiting"}.isdisjoint(s.flags)
    status = [badge("ok", "ok") if is_ok else None, flag_badges(s.flags)]
    model = tag("span", s.model or html.UNKNOWN, title=s.model)
    numbers = (
        html.duration(s.seconds) if s.status else html.UNKNOWN,
        html.tokens(s.input_tokens, s.output_tokens),
        html.dollars(s.cost),
    )
    return _cells(
        name, status, [s.user, html.kind_badges(s.kinds), model, extra, moment(when)], numbers
    )


def _cells(name: Child, status: Child, rest: Sequence[Child], numbers: Sequence[str]) -> Html:
    cells = html.joined(
        [
            tag("th", name, scope="row"),
            tag("td.badges", status),
            (tag("td.badges.more" if at == 1 else "td.more", x) for at, x in enumerate(rest)),
            (tag("td.number.more" if at == 1 else "td.number", x) for at, x in enumerate(numbers)),
        ]
    )
    return tag("tr", cells, data_version=sha256(cells.encode(errors="replace")).hexdigest()[:12])


def _table(
    request: ViewerRequest, page: str, titles: Sequence[str], rows: Sequence[Html], *, is_live: bool
) -> Html:
    def sorter(selector: str, title: str, order: str) -> Html:
        is_chosen = order == (_choice(request, "order") or "recent")
        address = link(page, **{**_kept(request), "order": order})
        words = tag("a", title, " ↓" * is_chosen, href=address)
        return tag(selector, words, aria_sort=is_chosen and "descending")

    name, extra, when = titles
    head = tag(
        "tr",
        tag("th", name),
        tag("th", "Status"),
        (tag("th.more", title) for title in ("User", "Media", "Model", extra)),
        sorter("th.more", when, "recent"),
        sorter("th.number", "Time", "time"),
        sorter("th.number.more", "Tokens in → out", "tokens"),
        sorter("th.number", "Cost", "cost"),
    )
    nothing = tag("tr", tag("td.empty", "Nothing here matches.", colspan=10), data_version="empty")
    body = tag(
        "tbody", rows or nothing, id="live", data_live=is_live and not request.param("after")
    )
    return tag("div.panel.table", tag("table", tag("thead", head), body))


def _kept(request: ViewerRequest) -> Mapping[str, str | None]:
    return {name: request.param(name) for name in _KEPT}


def _pager(request: ViewerRequest, page: str, following: str | None, words: str) -> Html:
    first = tag("a.button", "← First", href=link(page, **_kept(request)))
    more = tag("a.button", words, href=link(page, **_kept(request), after=following), rel="next")
    return tag("p.pager", first if request.param("after") else None, more if following else None)

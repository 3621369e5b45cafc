"""The page of one trace: its call tree, its messages, and one span in full. Also finding a trace."""

import json
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from multimodal_kit.messages import ContentPart, Message
from multimodal_kit.sessions import Session
from multimodal_kit.storage import turn_sql
from multimodal_kit.storage.namespaces import owner_id
from multimodal_kit.tracing import Span, Trace
from multimodal_kit.web.viewer.context import ErrorPage, HtmlPage, Redirect, ViewerRequest, link
from multimodal_kit.web.viewer.gallery import Gallery
from multimodal_kit.web.viewer.html import Child, Html, badge, moment, tag
from multimodal_kit.web.viewer.rendering import (
    call_tree,
    degradation_facts,
    error_text,
    outcome,
)
from multimodal_kit.web.viewer.replay import LoggedTurn, title_of, turn_messages, turns_of
from multimodal_kit.web.viewer.sent import SentRequest

_SHOWN_APART = ("media", "media_altered", "degradations", "reason", "assets", "recalled")
_START_OF_ID = re.compile("[0-9a-f]{8,32}")
_REQUEST_ID = re.compile("[!-~]{1,200}")


# Finding a trace.


async def find_page(request: ViewerRequest) -> Redirect:
    """Go to what an id names. Anything else is taken for words to search for."""
    text = (request.param("q") or "").strip()
    return Redirect(await _address_of(request, text) or link("", q=text))


async def _address_of(request: ViewerRequest, id: str) -> str | None:
    """The page for a request id, or for a trace's id or the start of one."""
    if not _REQUEST_ID.fullmatch(id):
        return None
    only, read = request.access.only, request.store.backend.db.read
    page = await request.store.traces.summaries(limit=2, user=only, request_id=id)
    if page.items:
        is_one = len(page.items) == 1
        return link("trace", id=page.items[0].id) if is_one else link("traces", request=id)
    if not _START_OF_ID.fullmatch(start := id.lower()):
        return None
    owner = only and owner_id(only)
    for turn in await read(turn_sql.open_turns, owner, None):
        if turn.trace_id.startswith(start):
            return link("session", user=turn.user, session=turn.session_id, trace=turn.trace_id)
    found = await read(turn_sql.trace_starting_with, start, owner)
    return found and link("trace", id=found)


# The page.


async def trace_page(request: ViewerRequest) -> HtmlPage | Redirect:
    id = (request.param("id") or "").strip()
    if (trace := await request.store.traces.get(id, user=request.access.only)) is None:
        if address := await _address_of(request, id):
            return Redirect(address)
        causes = "No trace or request has this id. Traces may be off, or it was erased."
        raise ErrorPage(404, "No such trace", causes)
    session = request.store.session(trace.session_id, user=trace.user)
    gallery, info = await Gallery.of(request, session, trace.id), await session.info()
    turns = await turns_of(session, info)
    turn = next((each for each in turns if each.trace_id == trace.id), LoggedTurn(trace.id))
    root = trace.spans[0]
    requested = next((span for span in trace.spans if span.id == request.param("span")), None)
    chosen = requested or _default_span(trace)

    def row(span: Span, content: Child) -> Html:
        return tag(
            "a.span",
            content,
            href=link("trace", id=trace.id, span=span.id),
            aria_current=span is chosen and "true",
            data_focus=span is requested,
            data_step=True,
        )

    about = (
        badge("rewound") if turn.is_rewound else None,
        [moment(datetime.fromtimestamp(root.started_at, UTC)), " UTC"],
        ["trace ", tag("code", trace.id)],
        ["request ", tag("code", trace.request_id)] if trace.request_id != trace.id else None,
    )
    title = tag("a", title_of(session, info), href=turn.address(session), dir="auto")
    heading = tag("h1", title, f" / turn {turn.number}" if turn.number else f" / {root.name}")
    state = tag("div", outcome(root, *about, state=turn.state), data_version=str(turn.state))
    messages = await turn_messages(gallery, turn)
    detail = await _detail(gallery, chosen, [each.message for each in turn.messages])
    body = [
        tag("div.heading", heading, _neighbours(session, turns, turn.number)),
        tag("div", state, id="live", data_live=bool(turn.state)),
        error_text(root),
        tag(
            "div.split.trace",
            tag("div.panel.calls", call_tree(trace, row)),
            tag("section.panel.detail", detail),
            tag("div.panel", messages) if messages else None,
        ),
    ]
    return HtmlPage(f"Trace {trace.id[:12]}", body, "traces")


def _neighbours(session: Session, turns: Sequence[LoggedTurn], number: int) -> Html:
    def button(words: str, to: int) -> Html | None:
        if not (number and 1 <= to <= len(turns)):
            return None
        turn = turns[to - 1]
        address = link("trace", id=turn.trace_id) if turn.has_trace else turn.address(session)
        return tag("a.button", words.format(to), href=address)

    return tag("p.pager", button("← Turn {}", number - 1), button("Turn {} →", number + 1))


def _default_span(trace: Trace) -> Span:
    """The step where the turn failed, or else the last model call, which saw the most."""
    root = trace.spans[0]
    if root.status == "error":
        return [span for span in trace.spans if span.error == root.error][-1]
    return next((span for span in reversed(trace.spans) if span.kind == "model"), root)


async def _detail(gallery: Gallery, span: Span, messages: Sequence[Message]) -> Child:
    attributes, root = span.attributes, span.trace.spans[0]
    shown: list[Child] = [
        tag("h2", tag("small", span.kind) if span.kind != span.name else None, " ", span.name),
        outcome(span) if span is not root or span.error else None,
        error_text(span) if span.error != root.error else None,  # the turn's heads the page
        tag("p.prose", attributes["reason"]) if attributes.get("reason") else None,
        [degradation_facts(each) for each in attributes.get("degradations", ())],
    ]
    answers = [message for message in messages if message.role == "assistant"]
    if span is root and span.error and answers:
        shown += [tag("h3", "The last answer"), await gallery.renderer.message(answers[-1])]
    if span.kind == "model":
        shown.append(await (await SentRequest.of(gallery, span)).shown())
    if span.kind == "tool":
        shown.append(await _call(gallery, attributes.get("call_id"), messages))
    if keys := attributes.get("assets") or [*filter(None, [attributes.get("key")])]:
        shown += [tag("h3", "Given"), tag("div.parts", [await gallery.show(key) for key in keys])]
    rest = {name: value for name, value in attributes.items() if name not in _SHOWN_APART}
    if usage := rest.get("usage"):
        rest["usage"] = {name: count for name, count in usage.items() if count}
    return [shown, tag("h3", "Details"), _value(rest)] if any(rest.values()) else shown


async def _call(gallery: Gallery, call_id: str | None, messages: Sequence[Message]) -> Child:
    """A tool's call and its result, taken from history because spans hold no content."""
    calls = [call for message in messages for call in message.tool_calls if call.id == call_id]
    results = [x for message in messages for x in message.tool_results if x.call_id == call_id]
    found: list[ContentPart] = [*calls, *results]
    parts = [await gallery.renderer.part(part) for part in found]
    return [tag("h3", "Call and result"), tag("div.parts", parts)] if parts else None


def _value(value: Any) -> Child:
    if isinstance(value, dict):
        given = {name: item for name, item in value.items() if item not in (None, [], {})}
        return tag(
            "dl", ([tag("dt", k.replace("_", " ")), tag("dd", _value(v))] for k, v in given.items())
        )
    if isinstance(value, list):
        return tag("ul", (tag("li", _value(item)) for item in value))
    return value if isinstance(value, str) else json.dumps(value)

"""One trace: its call tree, its messages, and one span in full."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from multimodal_kit.messages import ContentPart, Message
from multimodal_kit.tracing import Span, Trace
from multimodal_kit.web.viewer.figures import badge, facts, moment
from multimodal_kit.web.viewer.gallery import Gallery
from multimodal_kit.web.viewer.markup import Child, Html, tag
from multimodal_kit.web.viewer.sent import what_was_sent
from multimodal_kit.web.viewer.tree import call_tree, outcome
from multimodal_kit.web.viewer.visit import Page, Refusal, Visit, link

_SHOWN_APART = ("media", "media_altered", "degradations", "reason", "assets")


async def trace_page(visit: Visit) -> Page:
    trace = await visit.store.traces.get((visit.asked("id") or "").strip(), user=visit.access.only)
    if trace is None:
        causes = "Its turn may still be running, traces may be off, or it was erased."
        raise Refusal(404, "No such trace", causes)
    session = visit.store.session(trace.session_id, user=trace.user)
    gallery = await Gallery.of(visit, session, trace.id)
    rows = [row for row in (await session.log.whole()).rows if row.trace_id == trace.id]
    messages, root = [row.message for row in rows], trace.spans[0]
    asked = next((span for span in trace.spans if span.id == visit.asked("span")), None)
    chosen = asked or _most_telling(trace)

    def row(span: Span, content: Child) -> Html:
        return tag(
            "a.span",
            content,
            href=link("trace", id=trace.id, span=span.id),
            aria_current=span is chosen and "true",
            autofocus=span is asked,
            data_step=True,
        )

    replay = link("session", session, turn=trace.id) + f"#turn-{trace.id}"
    about = (
        [moment(datetime.fromtimestamp(root.started_at, UTC)), " UTC"],
        ["request ", tag("code", trace.request_id)] if trace.request_id != trace.id else None,
    )
    heading = tag("h1", tag("a", session.id, href=replay), " / trace ", tag("code", trace.id))
    left = [
        tag("div.panel", call_tree(trace, row)),
        tag("div.panel", await gallery.transcript.messages(messages)) if messages else None,
    ]
    detail = tag("section.panel.detail", await _detail(gallery, chosen, messages))
    body = [heading, outcome(root, *about), tag("div.split", tag("div", left), detail)]
    return Page(f"Trace {trace.id[:12]}", body, "traces")


def _most_telling(trace: Trace) -> Span:
    calls = [span for span in trace.spans if span.kind == "model"]
    return calls[-1] if calls else trace.spans[0]


async def _detail(gallery: Gallery, span: Span, messages: Sequence[Message]) -> Child:
    attributes = span.attributes
    shown: list[Child] = [
        tag("h2", tag("small", span.kind), " ", span.name),
        outcome(span),
        tag("pre.error", span.error) if span.error else None,
        tag("p.prose", attributes["reason"]) if attributes.get("reason") else None,
        [_degradation(each) for each in attributes.get("degradations", ())],
    ]
    if span.kind == "model":
        shown.append(await what_was_sent(gallery, span))
    if keys := attributes.get("assets") or [*filter(None, [attributes.get("key")])]:
        shown += [tag("h3", "Given"), tag("div.parts", [await gallery.show(key) for key in keys])]
    if span.kind == "tool":
        shown.append(await _call(gallery, attributes.get("call_id"), messages))
    rest = {name: value for name, value in attributes.items() if name not in _SHOWN_APART}
    if usage := rest.get("usage"):
        rest["usage"] = {name: count for name, count in usage.items() if count}
    return [shown, tag("h3", "Details"), _value(rest)] if rest else shown


def _degradation(step: Mapping[str, Any]) -> Html:
    key = tag("code", step["key"]) if step.get("key") else None
    return facts([badge(step["kind"], "cancelled"), key, step["reason"]])


async def _call(gallery: Gallery, call_id: str | None, messages: Sequence[Message]) -> Child:
    calls = [call for message in messages for call in message.tool_calls if call.id == call_id]
    results = [x for message in messages for x in message.tool_results if x.call_id == call_id]
    found: list[ContentPart] = [*calls, *results]
    parts = [await gallery.transcript.part(part) for part in found]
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

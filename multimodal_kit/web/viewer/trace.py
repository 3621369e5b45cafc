"""One trace: its call tree, its messages, and one span in full."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any

from multimodal_kit.assets import Asset, Derived
from multimodal_kit.context.convert.base import sent_items
from multimodal_kit.messages import ContentPart, Message, SentMedia
from multimodal_kit.tracing import Span, Trace
from multimodal_kit.tracing.spans import plain_attributes
from multimodal_kit.web.viewer import html
from multimodal_kit.web.viewer.context import Page, Refusal, ViewerRequest, link
from multimodal_kit.web.viewer.gallery import Gallery
from multimodal_kit.web.viewer.html import (
    Child,
    Html,
    absent,
    badge,
    counted,
    duration,
    facts,
    moment,
    tag,
    used,
)

_LABELS = 20  # a long session has thousands
_CAPTION = 40  # a shorter text before a file, such as a frame's time, is kept with it
_FORMS = {
    "original": "sent as it is",
    "rendition": "sent as a rendition",
    "text": "sent as text",
    "label": "label only",
}


async def what_was_sent(gallery: Gallery, span: Span) -> Child:
    sightings = [SentMedia.model_validate(seen) for seen in span.attributes.get("media", ())]
    sightings.reverse()  # the newest is the likeliest to matter
    labels = [seen for seen in sightings if seen.form == "label"]
    listed = labels if gallery.visit.asked("labels") else labels[:_LABELS]
    shown = [seen for seen in sightings if seen.form != "label"] + listed
    altered = bool(span.attributes.get("media_altered"))
    cards = [await _card(gallery, seen, altered) for seen in shown]
    if altered:
        cards.insert(0, html.altered())
    if older := len(labels) - len(listed):
        everything = link("trace", id=span.trace.id, span=span.id, labels="all")
        cards.append(
            tag("h3", tag("a", f"Show {older:,} more that were not sent", href=everything))
        )
    return [tag("h3", "What the model saw"), cards or tag("p.quiet", "No media was in this call.")]


async def _card(gallery: Gallery, seen: SentMedia, altered: bool) -> Html:
    found = await gallery.find(seen.key)
    if seen.form == "label":
        sent: Child = absent("not-sent", f"The model got only a label: {seen.reason}.")
    else:
        sent = await _sent(gallery, found, seen) if isinstance(found, Asset) else found
    original = gallery.original(found) if isinstance(found, Asset) else found
    cost = tag("small", f"about {counted(seen.tokens, 'token')}") if seen.tokens else None
    form = badge(_FORMS[seen.form], "plain" if seen.form == "label" else seen.kind)
    return tag(
        "section.card",
        tag("header", tag("code", seen.key), form, cost),
        side_by_side(("Original", original), ("Prepared" if altered else "Sent", sent)),
        data_key=seen.key,
    )


def side_by_side(*sides: tuple[str, Child]) -> Html:
    return tag(
        "div.pair",
        (tag("div", tag("h4", title), tag("div.parts", x), data_side=title) for title, x in sides),
    )


async def _sent(gallery: Gallery, asset: Asset, seen: SentMedia) -> Child:
    if seen.form == "original":
        return gallery.original(asset)
    shown: list[Child] = []
    for name in seen.renditions:
        if kept := await asset.derived(name):
            shown.append(await _rendition(gallery, asset, name, kept))
        else:
            shown.append(absent("not-captured", "It was sent, but the store has lost its copy."))
    return shown or absent("not-captured", "It was sent, but no copy was kept.")


async def _rendition(gallery: Gallery, asset: Asset, name: str, kept: Derived) -> Child:
    files = [await gallery.piece(asset, name, *numbered) for numbered in enumerate(kept.pieces)]
    remaining, shown, caption = iter(files), list[Child](), None
    for item, following in pairwise([*sent_items(name, kept), ""]):
        if item is None:
            shown.append(tag("div.piece", caption, next(remaining)))
            caption = None
        elif following is None and len(item) < _CAPTION:
            caption = tag("pre", item)
        elif item:
            shown.append(tag("pre", item))
    return tag("div.parts.many", shown) if len(files) > 2 else shown


HistoryMessage = Callable[[Span, Child], Html]


def call_tree(
    trace: Trace, row: HistoryMessage = lambda span, content: tag("div.span", content)
) -> Html:
    """`row` wraps what is shown of each span."""
    children = defaultdict[str | None, list[Span]](list)
    for span in trace.spans:
        children[span.parent_id].append(span)

    def branch(parent: str | None) -> Html | None:
        items = [tag("li", row(s, _line(s)), branch(s.id)) for s in children[parent]]
        return tag("ol", items) if items else None

    return tag("nav.tree", branch(None), aria_label="Calls")


def outcome(span: Span, *more: Child) -> Html:
    """A span's status, time, tokens and cost."""
    status = span.status if span.ended_at else "running"
    usage = used(plain_attributes(span).get("usage"))
    return facts([badge(status, status), duration(span.seconds), *usage, *more])


def media_badges(sightings: list[dict[str, Any]]) -> list[Html]:
    def words(seen: dict[str, Any]) -> tuple[str, str]:
        if seen["form"] == "label":
            return "not sent", "plain"
        return seen["kind"] + " as text" * (seen["form"] == "text"), seen["kind"]

    counts = Counter(map(words, sorted(sightings, key=lambda seen: seen["form"] == "label")))
    return [badge(text + f" ×{n}" * (n > 1), tone) for (text, tone), n in counts.items()]


def _line(span: Span) -> Child:
    attributes, root = plain_attributes(span), span.trace.spans[0]
    failure = attributes.get("status_code") or attributes.get("error_type") or span.status
    marks: list[Child] = [
        None if span.status == "ok" else badge(str(failure), span.status),
        media_badges(attributes.get("media", [])),
        badge(f"→ {attributes['chosen']}", "route") if "chosen" in attributes else None,
    ]
    whole = root.seconds or 1
    left, width = (span.started_at - root.started_at) / whole, span.seconds / whole
    bar = tag(
        "span.bar",
        tag("span", style=f"margin-left:min({left:.1%},100% - 3px);width:{width:.1%}"),
        data_tone=span.kind if span.status == "ok" else span.status,
    )
    kind = tag("small", span.kind) if span.kind != span.name else None
    return [
        tag("span.what", kind, " ", tag("b", span.name), " ", marks),
        tag("span.took", duration(span.seconds)),
        bar,
    ]


_SHOWN_APART = ("media", "media_altered", "degradations", "reason", "assets")


async def trace_page(visit: ViewerRequest) -> Page:
    trace = await visit.store.traces.get((visit.asked("id") or "").strip(), user=visit.access.only)
    if trace is None:
        causes = "Its turn may still be running, traces may be off, or it was erased."
        raise Refusal(404, "No such trace", causes)
    session = visit.store.session(trace.session_id, user=trace.user)
    gallery = await Gallery.of(visit, session, trace.id)
    rows = [row for row in (await session.history()).rows if row.trace_id == trace.id]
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

"""The page of one trace: its call tree, its messages, and one span in full.

For a model call, each original stands beside the very bytes and text that were sent. Those are read
from the stored renditions that the span names, and are never made again for the page.
"""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any

from multimodal_kit.assets import Asset, Derived
from multimodal_kit.context.convert.base import sent_items
from multimodal_kit.messages import ContentPart, Message, SentMedia
from multimodal_kit.tracing import Span, Trace
from multimodal_kit.web.viewer import html
from multimodal_kit.web.viewer.context import ErrorPage, HtmlPage, ViewerRequest, link
from multimodal_kit.web.viewer.gallery import Gallery
from multimodal_kit.web.viewer.html import Child, Html, absent, badge, counted, moment, tag
from multimodal_kit.web.viewer.rendering import (
    call_tree,
    degradation_facts,
    outcome,
    recalled_items,
    side_by_side,
)

_SHOWN_APART = ("media", "media_altered", "degradations", "reason", "assets", "recalled")
_MAX_LABELS = 20  # a long session has thousands
_MAX_CAPTION = 40  # a shorter text before a file, such as a frame's time, is kept with it
_FORMS = {
    "original": "sent as it is",
    "rendition": "sent as a rendition",
    "text": "sent as text",
    "label": "label only",
}


async def trace_page(request: ViewerRequest) -> HtmlPage:
    trace = await request.store.traces.get(
        (request.param("id") or "").strip(), user=request.access.only
    )
    if trace is None:
        causes = "Its turn may still be running, traces may be off, or it was erased."
        raise ErrorPage(404, "No such trace", causes)
    session = request.store.session(trace.session_id, user=trace.user)
    gallery = await Gallery.of(request, session, trace.id)
    rows = [row for row in (await session.history()).rows if row.trace_id == trace.id]
    messages, root = [row.message for row in rows], trace.spans[0]
    requested = next((span for span in trace.spans if span.id == request.param("span")), None)
    chosen = requested or _default_span(trace)

    def row(span: Span, content: Child) -> Html:
        return tag(
            "a.span",
            content,
            href=link("trace", id=trace.id, span=span.id),
            aria_current=span is chosen and "true",
            autofocus=span is requested,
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
        tag("div.panel", await gallery.renderer.messages(messages)) if messages else None,
    ]
    detail = tag("section.panel.detail", await _detail(gallery, chosen, messages))
    body = [heading, outcome(root, *about), tag("div.split", tag("div", left), detail)]
    return HtmlPage(f"Trace {trace.id[:12]}", body, "traces")


def _default_span(trace: Trace) -> Span:
    """The last model call, which saw the most, or else the turn itself."""
    calls = [span for span in trace.spans if span.kind == "model"]
    return calls[-1] if calls else trace.spans[0]


async def _detail(gallery: Gallery, span: Span, messages: Sequence[Message]) -> Child:
    attributes = span.attributes
    shown: list[Child] = [
        tag("h2", tag("small", span.kind), " ", span.name),
        outcome(span),
        tag("pre.error", span.error) if span.error else None,
        tag("p.prose", attributes["reason"]) if attributes.get("reason") else None,
        [degradation_facts(each) for each in attributes.get("degradations", ())],
    ]
    if span.kind == "model":
        shown += [recalled_items(attributes), await _what_was_sent(gallery, span)]
    if keys := attributes.get("assets") or [*filter(None, [attributes.get("key")])]:
        shown += [tag("h3", "Given"), tag("div.parts", [await gallery.show(key) for key in keys])]
    if span.kind == "tool":
        shown.append(await _call(gallery, attributes.get("call_id"), messages))
    rest = {name: value for name, value in attributes.items() if name not in _SHOWN_APART}
    if usage := rest.get("usage"):
        rest["usage"] = {name: count for name, count in usage.items() if count}
    return [shown, tag("h3", "Details"), _value(rest)] if rest else shown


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


# What a model call was sent.


async def _what_was_sent(gallery: Gallery, span: Span) -> Child:
    sent_media = [SentMedia.model_validate(item) for item in span.attributes.get("media", ())]
    sent_media.reverse()  # the newest is the likeliest to matter
    labels = [item for item in sent_media if item.form == "label"]
    listed = labels if gallery.request.param("labels") else labels[:_MAX_LABELS]
    shown = [item for item in sent_media if item.form != "label"] + listed
    altered = bool(span.attributes.get("media_altered"))
    cards = [await _card(gallery, item, altered) for item in shown]
    if altered:
        cards.insert(0, html.altered_notice())
    if older := len(labels) - len(listed):
        everything = link("trace", id=span.trace.id, span=span.id, labels="all")
        cards.append(
            tag("h3", tag("a", f"Show {older:,} more that were not sent", href=everything))
        )
    return [tag("h3", "What the model saw"), cards or tag("p.quiet", "No media was in this call.")]


async def _card(gallery: Gallery, item: SentMedia, altered: bool) -> Html:
    found = await gallery.find(item.key)
    if item.form == "label":
        sent: Child = absent("not-sent", f"The model got only a label: {item.reason}.")
    else:
        sent = await _sent(gallery, found, item) if isinstance(found, Asset) else found
    original = gallery.original(found) if isinstance(found, Asset) else found
    cost = tag("small", f"about {counted(item.tokens, 'token')}") if item.tokens else None
    form = badge(_FORMS[item.form], "plain" if item.form == "label" else item.kind)
    reason = item.recalled
    recalled = [badge("recalled", "route"), tag("small", reason), " "] if reason else None
    return tag(
        "section.card",
        tag("header", tag("code", item.key), form, recalled, cost),
        side_by_side(("Original", original), ("Prepared" if altered else "Sent", sent)),
        data_key=item.key,
    )


async def _sent(gallery: Gallery, asset: Asset, item: SentMedia) -> Child:
    if item.form == "original":
        return gallery.original(asset)
    shown: list[Child] = []
    for name in item.renditions:
        if kept := await asset.derived(name):
            shown.append(await _rendition(gallery, asset, name, kept))
        else:
            shown.append(absent("not-captured", "It was sent, but the store has lost its copy."))
    return shown or absent("not-captured", "It was sent, but no copy was kept.")


async def _rendition(gallery: Gallery, asset: Asset, name: str, kept: Derived) -> Child:
    """A rendition's text and files, in the order in which the model got them."""
    files = [await gallery.piece(asset, name, *numbered) for numbered in enumerate(kept.pieces)]
    remaining, shown, caption = iter(files), list[Child](), None
    for item, following in pairwise([*sent_items(name, kept), ""]):
        if item is None:
            shown.append(tag("div.piece", caption, next(remaining)))
            caption = None
        elif following is None and len(item) < _MAX_CAPTION:
            caption = tag("pre", item)
        elif item:
            shown.append(tag("pre", item))
    return tag("div.parts.many", shown) if len(files) > 2 else shown

"""Messages and spans as HTML, for both the viewer and notebooks.

The viewer links to media and a notebook embeds it, so the caller says how to show an asset. Nothing
here needs the web extra.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from multimodal_kit.agent import find_references
from multimodal_kit.assets import AssetRegistry
from multimodal_kit.messages import ContentPart, Message, ProviderToolPart
from multimodal_kit.tracing import Span, Trace
from multimodal_kit.tracing.spans import plain_attributes
from multimodal_kit.web.viewer.html import Child, Html, badge, duration, facts, tag, usage_facts

SpanRow = Callable[[Span, Child], Html]


# Messages.


@dataclass(frozen=True)
class MessageRenderer:
    """Renders messages, with each asset shown where its key or a reference to it stands."""

    show: Callable[[str], Awaitable[Html]]
    """Gives the markup for a key."""
    assets: AssetRegistry | None
    """Where references in text are looked up."""
    max_characters: int | None = None

    async def messages(self, messages: Iterable[Message]) -> list[Html]:
        return [await self.message(message) for message in messages]

    async def message(self, message: Message) -> Html:
        marks = badge("interrupted", "cancelled") if message.interrupted else None
        return tag(
            "article.message",
            tag("header", message.role, " ", marks),
            tag("div.parts", [await self.part(part) for part in message.parts]),
            data_role=message.role,
        )

    async def part(self, part: ContentPart) -> Child:
        if part.type == "text":
            return await self.text(part.text)
        if part.type == "reasoning":
            words = self._prose(part.text or "The provider keeps it private.")
            return tag("details", tag("summary", "Reasoning"), words)
        if part.type == "tool_call":
            arguments = part.malformed or json.dumps(part.arguments, ensure_ascii=False)
            return tag("pre.call", tag("b", part.name), " ", self._clipped(arguments))
        if part.type == "tool_result":
            failed = badge("error", "error") if part.is_error else None
            title = tag("p.result", tag("code", part.name), " returned ", failed)
            return [title, *[await self.part(inner) for inner in part.content]]
        if isinstance(part, ProviderToolPart):
            summary = tag("summary", f"{part.name}, run by the provider")
            step = "\n".join(filter(None, (part.input, part.output)))
            return tag("details", summary, tag("pre.call", self._clipped(step)))
        return await self.show(part.key)

    async def text(self, text: str) -> list[Child]:
        pieces, done = list[Child](), 0
        for found in await find_references(text, self.assets) if self.assets else ():
            pieces += [self._prose(text[done : found.start]), await self.show(found.asset.key)]
            done = found.end
        return [*pieces, self._prose(text[done:])]

    def _prose(self, text: str) -> Html | None:
        return tag("p.prose", self._clipped(text.strip()), dir="auto") if text.strip() else None

    def _clipped(self, text: str) -> str:
        shown = text[: self.max_characters]
        return text if shown == text else f"{shown}… ({len(text) - len(shown):,} more characters)"


def side_by_side(*sides: tuple[str, Child]) -> Html:
    return tag(
        "div.pair",
        (tag("div", tag("h4", title), tag("div.parts", x), data_side=title) for title, x in sides),
    )


# Spans.


def call_tree(trace: Trace, row: SpanRow = lambda span, content: tag("div.span", content)) -> Html:
    """A trace's spans as nested lists with timing bars. `row` wraps each span's line, as in a link."""
    children = defaultdict[str | None, list[Span]](list)
    for span in trace.spans:
        children[span.parent_id].append(span)

    def branch(parent: str | None) -> Html | None:
        items = [tag("li", row(s, _span_summary(s)), branch(s.id)) for s in children[parent]]
        return tag("ol", items) if items else None

    return tag("nav.tree", branch(None), aria_label="Calls")


def _span_summary(span: Span) -> Child:
    attributes, root = plain_attributes(span), span.trace.spans[0]
    failure = attributes.get("status_code") or attributes.get("error_type") or span.status
    marks: list[Child] = [
        None if span.status == "ok" else badge(str(failure), span.status),
        finish_badge(attributes.get("finish_reason")),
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


def outcome(span: Span, *more: Child) -> Html:
    """A span's status, time, tokens and cost."""
    status = span.status if span.ended_at else "running"
    usage = usage_facts(plain_attributes(span).get("usage"))
    return facts([badge(status, status), duration(span.seconds), *usage, *more])


def media_badges(sent_media: list[dict[str, Any]]) -> list[Html]:
    """Counts of what a model call was sent, by kind, and of what it was not sent."""

    def words(item: dict[str, Any]) -> tuple[str, str]:
        if item["form"] == "label":
            return "not sent", "plain"
        return item["kind"] + " as text" * (item["form"] == "text"), item["kind"]

    counts = Counter(map(words, sorted(sent_media, key=lambda item: item["form"] == "label")))
    return [badge(text + f" ×{n}" * (n > 1), tone) for (text, tone), n in counts.items()]


def degradation_facts(step: Mapping[str, Any]) -> Html:
    key = tag("code", step["key"]) if step.get("key") else None
    return facts([badge(step["kind"], "cancelled"), key, step["reason"]])


def finish_badge(reason: str | None) -> Html | None:
    """A mark for an answer that did not end in the usual way."""
    if reason in (None, "stop", "tool_calls", "approval"):
        return None
    return badge(f"ended: {reason}", "error" if reason == "unknown" else "cancelled")


def recalled_items(attributes: Mapping[str, Any]) -> Child:
    """What was brought back into view for a model call, each with the reason."""
    items = [
        facts(
            [tag("code", item["key"]) if item.get("key") else None, item["where"], item["reason"]]
        )
        for item in attributes.get("recalled") or ()
    ]
    return [tag("h3", "Recalled"), items] if items else None

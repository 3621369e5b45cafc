"""Messages and spans as HTML, for both the viewer and notebooks.

The viewer links to media and a notebook embeds it, so the caller says how to show an asset. Nothing
here needs the web extra.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from multimodal_kit.agent import find_references
from multimodal_kit.assets import AssetRegistry
from multimodal_kit.messages import ContentPart, Message, ProviderToolPart, View
from multimodal_kit.storage.trace_sql import ERASED
from multimodal_kit.tracing import Span, Trace
from multimodal_kit.tracing.spans import plain_attributes
from multimodal_kit.web.viewer.html import Child, Html, badge, duration, facts, tag, usage_facts

SpanRow = Callable[[Span, Child], Html]
BY_THE_LIBRARY = "library"
_FLAGS = {  # the words and the tone of each badge
    "running": ("running", "running"),
    "waiting": ("waiting", "waiting"),
    "died": ("died", "died"),
    "failed turn": ("error", "error"),
    "failed tool": ("failed tool", "error"),
    "failed model": ("failed model", "error"),
    "fallback": ("fallback", "route"),
    "cancelled": ("cancelled", "cancelled"),
    "rewound": ("rewound", "plain"),
}


# Messages.


@dataclass(frozen=True)
class MessageRenderer:
    """Renders messages, with each asset shown where its key or a reference to it stands."""

    show: Callable[[str, View | None], Awaitable[Html]]
    """Gives the markup for a key, or for the piece of its asset that the message shows."""
    assets: AssetRegistry | None
    """Where references in text are looked up."""
    max_characters: int | None = None

    async def messages(self, messages: Iterable[Message]) -> list[Html]:
        return [await self.message(message) for message in messages]

    async def message(self, message: Message, note: str | None = None) -> Html:
        return self.framed(message, [await self.part(part) for part in message.parts], note)

    def framed(self, message: Message, parts: Child, note: str | None) -> Html:
        """`parts` beside the message's role. `note` says what sets it apart, such as `rewound`.

        The library's own prompts go to the model as the user's, but are never shown so.
        """
        role = BY_THE_LIBRARY if note == BY_THE_LIBRARY else message.role
        marks = [
            badge("interrupted", "cancelled") if message.interrupted else None,
            badge(note) if note and note != role else None,
        ]
        return tag(
            "article.message",
            tag("header", role, " ", marks),
            tag("div.parts", parts),
            data_role=role,
            data_rewound=note == "rewound",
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
        return await self.show(part.key, part.view)

    async def text(self, text: str) -> list[Child]:
        pieces, done = list[Child](), 0
        for found in await find_references(text, self.assets) if self.assets else ():
            pieces += [
                self._prose(text[done : found.start]),
                await self.show(found.asset.key, None),
            ]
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
        media_badges(span),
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


def error_text(span: Span) -> Html | None:
    if not span.error:
        return None
    kind = span.attributes.get("error_type", "")
    erased = f"{kind}: its text was erased along with a file that it may have quoted."
    return tag("pre.error", erased if span.error == ERASED else span.error)


def flag_badges(flags: Collection[str]) -> list[Html]:
    # A model that failed is no news if the turn failed or fell back.
    implied = {"failed model"} if "failed turn" in flags or "fallback" in flags else ()
    return [badge(*look) for flag, look in _FLAGS.items() if flag in flags and flag not in implied]


def outcome(span: Span, *more: Child, state: str | None = None) -> Html:
    """A span's status, time, tokens and cost. A turn's present `state` replaces its status."""
    status = state or (span.status if span.ended_at else "running")
    usage = usage_facts(plain_attributes(span).get("usage"))
    return facts([badge(status, status), duration(span.seconds), *usage, *more])


def media_badges(span: Span) -> list[Html]:
    """Counts of what a model call was sent, by kind, and of what it got only a label for."""
    if not (sent_media := plain_attributes(span).get("media")):
        return []
    read = {each.attributes.get("key") for each in span.trace.spans if each.kind == "convert"}

    def words(item: dict[str, Any]) -> tuple[str, str]:
        is_voice_note = item["kind"] == "audio" and item["key"] in read
        if item["form"] == "label" and not is_voice_note:
            return "label only", "plain"
        return item["kind"] + " as text" * (item["form"] in ("text", "label")), item["kind"]

    # A recalled asset has a label in its old place too, and counts as sent.
    sent = [item for item in sent_media if item["form"] != "label"]
    keys = {item["key"] for item in sent}
    labelled = {item["key"]: item for item in sent_media if item["key"] not in keys}
    counts = Counter(map(words, [*sent, *labelled.values()]))
    return [badge(text + f" ×{n}" * (n > 1), tone) for (text, tone), n in counts.items()]


def degradation_facts(step: Mapping[str, Any]) -> Html:
    key = tag("code", step["key"]) if step.get("key") else None
    return facts([badge(step["kind"], "cancelled"), key, step["reason"]])


def finish_badge(reason: str | None) -> Html | None:
    """A mark for an answer that did not end in the usual way."""
    if reason in (None, "stop", "tool_calls", "approval", "deferred"):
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

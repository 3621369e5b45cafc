"""A trace as a call tree."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from multimodal_kit.tracing import Span, Trace
from multimodal_kit.tracing.records import plain_attributes
from multimodal_kit.web.viewer.figures import badge, duration, facts, used
from multimodal_kit.web.viewer.markup import Child, Html, tag

Row = Callable[[Span, Child], Html]


def call_tree(trace: Trace, row: Row = lambda span, content: tag("div.span", content)) -> Html:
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

"""Building HTML safely, and the small pieces of it that all pages share.

Every string is escaped unless it is an `Html`, which only this module makes. So text from a user or
a model cannot become markup through a forgotten call to `escape`.
"""

from collections.abc import Iterable, Mapping
from datetime import datetime
from decimal import Decimal
from functools import cache
from html import escape
from importlib.resources import files
from typing import Any, Literal, TypeAlias

from multimodal_kit.context import labels
from multimodal_kit.messages import AssetInfo, Attachment, View

_VOID = ("img", "input", "meta", "link")


class Html(str):
    """Markup that is safe as it is."""

    __slots__ = ()


Child: TypeAlias = "str | Iterable[Child] | None"


def tag(selector: str, *children: Child, **attributes: str | float | None) -> Html:
    """An element, as in `tag("p.note", text, aria_label=...)`.

    Attributes that are `None` or `False` are left out.
    """
    name, *classes = selector.split(".")
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{"" if value is True else escape(str(value))}"'
        for key, value in {"class": " ".join(classes) or None, **attributes}.items()
        if value is not None and value is not False
    )
    end = "" if name in _VOID else f"{joined(children)}</{name}>"
    return Html(f"<{name}{written}>{end}")


def joined(child: Child) -> Html:
    if isinstance(child, str):
        return child if isinstance(child, Html) else Html(escape(child))
    return Html("".join(map(joined, child or ())))


@cache
def bundled(name: str) -> Html:
    """A style sheet or script of this package."""
    return Html(files(__package__).joinpath(name).read_text("utf-8"))


# Figures, badges and notices.

UNKNOWN = "–"
Absence = Literal["not-sent", "not-captured", "deleted", "not-permitted", "unreadable"]
_SIGNS = {"not-sent": "⊘", "not-captured": "?", "deleted": "✕", "not-permitted": "⊖"}


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.{int(seconds < 0.01)}f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.1f} min"


def size(count: int) -> str:
    if count < 1000:
        return f"{count} B"
    return f"{count / 1e3:.0f} KB" if count < 999_500 else f"{count / 1e6:,.1f} MB"


def dollars(cost: Decimal | str | None) -> str:
    if cost is None:
        return UNKNOWN
    amount = Decimal(cost)
    return f"${amount:,.{6 if amount < 0.001 else 4 if amount < 1 else 2}f}" if amount else "$0"


def tokens(taken: int | None, given: int | None) -> str:
    return " → ".join(UNKNOWN if count is None else f"{count:,}" for count in (taken, given))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def moment(time: datetime) -> Html:
    return tag("time", f"{time:%Y-%m-%d %H:%M:%S}", datetime=time.isoformat())


def usage_facts(usage: Mapping[str, Any] | None) -> list[str]:
    if not usage:
        return []
    count = tokens(usage.get("input_tokens"), usage.get("output_tokens"))
    return [f"{count} tokens", *([] if usage.get("cost") is None else [dollars(usage["cost"])])]


def measures(file: AssetInfo | Attachment) -> str:
    pages = file.pages if isinstance(file, AssetInfo) else None
    facts = (
        file.width and f"{file.width}×{file.height}",
        file.duration and duration(file.duration),
        pages and counted(pages, "page"),
        file.mime_type,
        size(file.size if isinstance(file, AssetInfo) else len(file.data)),
    )
    return " · ".join(fact for fact in facts if fact)


def piece_of(view: View | None) -> str | None:
    """In words, the part of an asset that a view shows, unless that is all of it."""
    if view and view.region:
        return "the region from ({}, {}) to ({}, {})".format(*view.region)
    if view and view.pages:
        return f"page{'s' * (len(view.pages) > 1)} {labels.ranges(view.pages)}"
    if view and view.seconds:
        return " to ".join(map(labels.clock, view.seconds))
    return None


def caption(info: AssetInfo, more: Child = None) -> Html:
    name = tag("bdi", info.filename) if info.filename else None
    return tag("figcaption", tag("code", info.key), " ", name, tag("small", measures(info), more))


def badge(text: str, tone: str = "plain") -> Html:
    return joined([tag("span.badge", text, data_tone=tone), " "])


def kind_badges(kinds: Iterable[str]) -> list[Html]:
    return [badge(kind, kind) for kind in kinds]


def facts(items: Iterable[Child]) -> Html:
    return tag("p.facts", ([tag("span", item), " "] for item in items if item))


def absent(why: Absence, *detail: Child) -> Html:
    """A notice in place of media. Each cause has its own words, sign, colour and border."""
    sign = tag("i", _SIGNS.get(why, "!"), aria_hidden="true")
    title = tag("b", why.replace("-", " ").capitalize())
    return tag("div.absent", sign, tag("div", title, tag("p", detail)), data_why=why)


def deleted_notice(key: str) -> Html:
    return absent("deleted", tag("code", key), " was deleted or has expired.")


def altered_notice() -> Html:
    cause = "The application changed this request's media after it was prepared."
    return absent("not-captured", cause, " What it sent instead is not kept.")

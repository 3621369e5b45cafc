"""HTML in which every string is text, unless `tag` made it."""

from collections.abc import Iterable
from functools import cache
from html import escape
from importlib.resources import files
from typing import TypeAlias

_VOID = ("img", "input", "meta", "link")


class Html(str):
    """Markup that is safe as it is."""

    __slots__ = ()


Child: TypeAlias = "str | Iterable[Child] | None"


def tag(selector: str, *children: Child, **attributes: str | float | None) -> Html:
    """`tag("p.note", text, aria_label=...)`. Attributes that are `None` or `False` are left out."""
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

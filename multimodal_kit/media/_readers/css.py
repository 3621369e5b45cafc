"""What a page's styles do to the meaning of its text.

E-books and exported pages often have no `<sup>` or `<del>`, only a class. Without the style sheet,
ten to the sixth reads as 106, and an old price runs into the new one.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import cssselect2
import tinycss2

from multimodal_kit.media._readers.content import is_symbol_font
from multimodal_kit.media._readers.ooxml import Element

_PROPERTIES = re.compile(
    "display|visibility|mso-hide|vertical-align|position|top|font-family|text-decoration(-line)?"
)
_OTHER_MEDIA = re.compile("print|speech|max-|amzn", re.IGNORECASE)  # than a wide screen
_OFFSET = re.compile(r"(-?)[0.]*[1-9][\d.]*(?:e[mx]|%|p[tx])")
_OWN_LINE = "block", "flex", "grid", "list-item", "table", "table-row", "table-cell"

Declarations = tuple[tuple[str, str], ...]


class Style(NamedTuple):
    is_hidden: bool
    is_block: bool
    parts_children: bool
    """Each child is a box of its own, as in a flex row."""
    is_struck: bool
    script: str | None
    font: str | None


def sheet_declarations(root: Element, sheets: Iterable[str]) -> dict[Element, Declarations]:
    """What the sheets declare for each element, with the declaration that wins last."""
    matcher, has_rules = cssselect2.Matcher(), False
    for sheet in sheets:
        for rule in _rules(tinycss2.parse_stylesheet(sheet)):
            if declared := _declarations(rule.content):
                with suppress(cssselect2.SelectorError):  # a browser skips such a rule too
                    for selector in cssselect2.compile_selector_list(rule.prelude):
                        matcher.add_selector(selector, declared)
                        has_rules = True
    elements = cssselect2.ElementWrapper.from_html_root(root).iter_subtree() if has_rules else ()
    return {
        element.etree_element: tuple(
            each for _, _, pseudo, declared in matches if not pseudo for each in declared
        )
        for element in elements
        if (matches := matcher.match(element))
    }


def _rules(nodes: Iterable[Any]) -> Iterator[Any]:
    for node in nodes:
        if node.type == "qualified-rule":
            yield node
        elif (
            node.type == "at-rule"
            and node.lower_at_keyword in ("media", "layer", "supports")
            and not _OTHER_MEDIA.search(tinycss2.serialize(node.prelude))
        ):
            yield from _rules(tinycss2.parse_rule_list(node.content or []))


def _declarations(source: object) -> Declarations:
    return tuple(
        (node.lower_name, tinycss2.serialize(node.value).strip().lower())
        for node in tinycss2.parse_blocks_contents(source)
        if node.type == "declaration" and _PROPERTIES.fullmatch(node.lower_name)
    )


@lru_cache(maxsize=1024)
def style_of(attribute: str, from_sheets: Declarations = ()) -> Style:
    """The style of an element, given its `style` attribute and what the sheets declare for it."""
    value = dict(from_sheets + _declarations(attribute)).get
    display, align = value("display", ""), value("vertical-align", "")
    script = {"super": "sup", "sub": "sub"}.get(align)
    if offset := _OFFSET.fullmatch(align):
        script = "sub" if offset[1] else "sup"
    elif value("position") == "relative" and (offset := _OFFSET.fullmatch(value("top", ""))):
        # A nudge of a few pixels only lines things up.
        script = script if offset[0].endswith("px") else "sup" if offset[1] else "sub"
    return Style(
        is_hidden=display == "none"
        or value("visibility") == "hidden"
        or value("mso-hide") == "all",
        is_block=display in _OWN_LINE,
        parts_children=display.endswith(("flex", "grid")),
        is_struck="line-through" in value("text-decoration-line", value("text-decoration", "")),
        script=script,
        font=first_font(value("font-family", "")),
    )


def first_font(families: str) -> str | None:
    """LibreOffice numbers the copies of a font, as in `Symbol1`."""
    name = families.partition(",")[0].strip("'\" ")
    return (name if is_symbol_font(name) else name.rstrip("0123456789")) or None

"""PowerPoint files: each slide as Markdown, from top to bottom.

The slides are walked here, and not by a library, because those that are fast enough keep neither
the order in which a slide is read, nor its superscripts, nor where one slide ends.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from multimodal_kit.media._readers.content import (
    DocumentContent,
    comment,
    markdown_table,
    numeral,
    slide_start,
)
from multimodal_kit.media._readers.drawings import graphics
from multimodal_kit.media._readers.ooxml import (
    Element,
    Package,
    choose_alternatives,
    drawn_line,
    drawn_text,
    first,
    is_true,
    local_name,
    stored_words,
)

_SHAPES = "{*}sp", "{*}cxnSp", "{*}grpSp", "{*}pic", "{*}graphicFrame", "{*}contentPart"
_BULLETS = "{*}buNone", "{*}buChar", "{*}buBlip", "{*}buAutoNum"
_NUMERALS = {
    "alphaLc": "lowerLetter",
    "alphaUc": "upperLetter",
    "romanLc": "lowerRoman",
    "romanUc": "upperRoman",
}
_NUMBER_FORMS = {"ParenBoth": "({})", "ParenR": "{})", "Plain": "{}"}


class _Inherited(NamedTuple):
    """What a shape takes from its placeholder in the slide's layout and master."""

    position: tuple[int, int] | None = None
    bullets: dict[int, Element] = {}  # noqa: RUF012 (never changed)


def read_pptx(data: bytes, content: DocumentContent) -> str:
    return _Deck(Package(data, content)).text()


class _Deck:
    def __init__(self, package: Package) -> None:
        self._package, self._main = package, package.main_part("ppt/presentation.xml")
        self._templates: dict[str, dict[str, _Inherited]] = {}
        self._authors = {
            author.get("id"): author.get("name")
            for part in package.related(self._main, "commentAuthors", "authors")
            for author in package.xml(part)
        }

    def text(self) -> str:
        slides = self._package.xml(self._main).iterfind("{*}sldIdLst/{*}sldId")
        return "".join(self._slide(slide, number) for number, slide in enumerate(slides, 1))

    def _slide(self, entry: Element, number: int) -> str:
        package = self._package
        if not (to := package.follow(self._main, entry)):
            lost = package.content.loss(f"Slide {number} is missing from the file.")
            return slide_start(number, hidden=False) + lost
        part, root = to.target, self._root(to.target)
        blocks = [slide_start(number, hidden=root.get("show") in ("0", "false"))]
        placeholders, fixed_text = self._template(part, root)
        if (background := first(root, "bg")) is not None:
            blocks += graphics(background, package, part)
        blocks += [*self._shapes(first(root, "spTree"), part, placeholders), *fixed_text]
        for notes in package.related(part, "notesSlide"):
            if text := "\n".join(self._notes(notes)):
                blocks.append(f"### Notes:\n{text}")
        for comments in package.related(part, "comments"):
            for each in package.xml(comments).iter("{*}cm", "{*}reply"):
                body = each.find("{*}txBody")
                said = (
                    each.findtext("{*}text", "")
                    if body is None
                    else drawn_text(body, package, comments)
                )
                blocks.append(comment(self._authors.get(each.get("authorId")), said))
        text = "\n\n".join(filter(None, blocks))
        return package.content.completed(text, filter(str.isascii, stored_words(root)))

    def _root(self, part: str) -> Element:
        root = self._package.xml(part)
        choose_alternatives(root)
        for shape in [each for each in root.iter("{*}cNvPr") if is_true(each.get("hidden"))]:
            shape.getparent().getparent().clear()
        return root

    def _template(self, part: str, root: Element) -> tuple[dict[str, _Inherited], list[str]]:
        """The placeholders of a slide's layout, and its fixed text if no slide has shown it yet."""
        templates = self._package.related(part, "slideLayout") or self._package.related(
            part, "slideMaster"
        )
        if not templates:
            return {}, []
        if (template := templates[0]) in self._templates:
            return self._templates[template], []
        found = self._templates[template] = {}
        tree = self._root(template)
        above, texts = (
            ({}, []) if local_name(tree) == "sldMaster" else self._template(template, tree)
        )
        body_style = first(tree, "bodyStyle")
        if body_style is not None:
            above = {"body": _Inherited(None, _bullets(body_style))}
        for shape in tree.iter("{*}sp"):
            if (placeholder := first(shape, "ph")) is None:
                texts.append(drawn_text(shape, self._package, template))
                continue
            kind = placeholder.get("type", "body")
            base = above.get({"ctrTitle": "title", "obj": "body"}.get(kind, kind), _Inherited())
            own = _Inherited(_position(shape) or base.position, base.bullets | _bullets(shape))
            found.setdefault(kind, own)
            found[placeholder.get("idx", "0")] = own
        return found, [] if root.get("showMasterSp") in ("0", "false") else texts

    def _shapes(self, group: Element, part: str, layout: dict[str, _Inherited]) -> Iterator[str]:
        """In reading order. The file has them in the order of drawing."""
        placed = []
        for shape in () if group is None else group.iterchildren(*_SHAPES):
            kind, inherited = "", _Inherited()
            if len(shape) and (placeholder := first(shape[0], "ph")) is not None:
                kind = placeholder.get("type", "body")
                inherited = layout.get(placeholder.get("idx", kind)) or layout.get(kind, inherited)
            is_title = kind in ("title", "ctrTitle")
            order = not is_title, _position(shape) or inherited.position or (0, 0)
            placed.append((order, shape, kind, inherited))
        for (is_body, _), shape, kind, inherited in sorted(placed, key=lambda each: each[0]):
            if local_name(shape) == "grpSp":
                yield from self._shapes(shape, part, layout)
                continue
            if (table := first(shape, "tbl")) is not None:
                yield markdown_table(
                    [self._text(cell, part, {}) for cell in row.iterchildren("{*}tc")]
                    for row in table.iterchildren("{*}tr")
                )
            elif kind == "sldNum":
                shape.clear()
            elif is_body:
                yield self._text(shape, part, inherited.bullets)
            elif title := drawn_text(shape, self._package, part):
                yield "# " + title.strip().replace("\n", " ")
            yield from graphics(shape, self._package, part)
            if next(shape.iter("{*}videoFile", "{*}audioFile"), None) is not None:
                yield "[Recording]" + self._package.content.loss(
                    "A recording in it was not played."
                )

    def _text(self, shape: Element, part: str, inherited: dict[int, Element]) -> str:
        lines, counts, bullets = [], dict[int, tuple[object, int]](), inherited | _bullets(shape)
        for paragraph in shape.iter("{*}p"):
            if not (line := drawn_line(paragraph, self._package, part)).strip():
                continue
            level, bullet = 0, None
            if (style := paragraph[0]).tag.endswith("}pPr"):
                level, bullet = min(int(style.get("lvl", 0)), 8), _bullet(style)
            label = _label(bullets.get(level) if bullet is None else bullet, level, counts)
            lines.append(f"{'  ' * level}{label}{line}")
        return "\n".join(lines)

    def _notes(self, part: str) -> Iterator[str]:
        for shape in self._root(part).iter("{*}sp"):
            placeholder = first(shape, "ph")
            is_text = placeholder is None or placeholder.get("type", "body") == "body"
            if is_text and (text := self._text(shape, part, {})):
                yield text


def _position(shape: Element) -> tuple[int, int] | None:
    frame = first(shape, "xfrm")
    if frame is None or (corner := first(frame, "off")) is None:
        return None
    top, left = (re.match(r"-?\d+", corner.get(axis, "")) for axis in "yx")
    return (int(top[0]), int(left[0])) if top and left else None


def _bullet(style: Element) -> Element:
    return next(style.iterchildren(*_BULLETS), None)


def _bullets(owner: Element) -> dict[int, Element]:
    """The bullet that a shape or a master sets for each level of its lists."""
    styles: Sequence[Element] | None = (
        owner if owner.tag.endswith("Style") else first(owner, "lstStyle")
    )
    levels = (style for style in (() if styles is None else styles) if "}lvl" in style.tag)
    found = {int(local_name(style)[3]) - 1: _bullet(style) for style in levels}
    return {level: bullet for level, bullet in found.items() if bullet is not None}


def _label(bullet: Element, level: int, counts: dict[int, tuple[object, int]]) -> str:
    """A paragraph's bullet or number. `counts` holds each level's scheme and last number."""
    last_scheme, last = counts.get(level, (None, 0))
    for ended in [each for each in counts if each >= level]:
        del counts[ended]
    if bullet is None or bullet.tag.endswith("buNone"):
        return ""
    if not bullet.tag.endswith("buAutoNum"):
        return "- "
    kind, start = scheme = bullet.get("type", ""), int(bullet.get("startAt", 1))
    number = last + 1 if scheme == last_scheme else start
    counts[level] = scheme, number
    form = next((form for end, form in _NUMBER_FORMS.items() if kind.endswith(end)), "{}.")
    return form.format(numeral(number, _NUMERALS.get(kind[:7], "decimal"))) + " "

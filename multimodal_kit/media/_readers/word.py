"""Word files as Markdown.

anydoc reads the paragraphs, tables, fields, footnotes and equations. What it would drop or get
wrong (headers, comments, superscripts, symbol fonts, hidden text, list numbers, drawings) is first
rewritten, in a copy of the XML, as plain runs of text.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from lxml import etree

from multimodal_kit.media._readers.content import (
    SCRIPT_TAGS,
    DocumentContent,
    comment,
    in_font,
    is_symbol_font,
    numeral,
    one_line,
    scripted,
)
from multimodal_kit.media._readers.drawings import graphics
from multimodal_kit.media._readers.markdown import LIST_ITEM, Markdown, parse, zipped
from multimodal_kit.media._readers.ooxml import (
    Element,
    Package,
    choose_alternatives,
    first,
    local_name,
)

_OFF = ("0", "false", "off", "none")
_RUN_SETTINGS = "vanish", "vertAlign", "position", "rFonts", "u"
_DROPPED = "del", "moveFrom", "pPrChange", "rPrChange", "sdtPr", "sdtEndPr", "customXmlPr"
_WRAPPERS = "sdt", "sdtContent", "customXml", "smartTag", "ins", "moveTo", "dir", "bdo"
_LONGEST_EXPONENT = 4  # characters; longer text is moved only to line it up
_BLOCKS_A_CALL = 10_000


def read_docx(data: bytes, content: DocumentContent) -> str:
    return _Document(Package(data, content)).text()


def _attribute(element: Element, name: str = "val") -> str | None:
    """An attribute in the element's own namespace, as all of Word's are."""
    if element is None:
        return None
    value: str | None = element.get(f"{element.tag.rpartition('}')[0]}}}{name}")
    return value


def _setting(owner: Element, name: str) -> str | None:
    return None if owner is None else _attribute(next(owner.iterchildren(f"{{*}}{name}"), None))


def _words(element: Element) -> str:
    paragraphs = list(element.iter("{*}p")) or [element]
    return one_line(" ".join("".join(p.itertext("{*}t", with_tail=False)) for p in paragraphs))


class _Styles:
    """The settings of each style that change what a reader sees, with those that it inherits."""

    def __init__(self, root: Element) -> None:
        elements = (
            {} if root is None else {_attribute(s, "styleId"): s for s in root.iter("{*}style")}
        )
        own = {id: self._own(style) for id, style in elements.items()}
        bases = {id: _setting(style, "basedOn") for id, style in elements.items()}
        self.settings: dict[str | None, dict[str, str]] = {}
        for id in elements:
            merged: dict[str, str] = {}
            base = id
            for _ in range(20):  # styles can be based on each other in a circle
                if base is None or base not in own:
                    break
                merged, base = own[base] | merged, bases[base]
            if merged:
                self.settings[id] = merged

    @staticmethod
    def _own(style: Element) -> dict[str, str]:
        if _attribute(style, "type") == "table":
            return {}
        return _run_settings(first(style, "rPr")) | _list_settings(first(style, "numPr"))


def _run_settings(properties: Element) -> dict[str, str]:
    found = {}
    for setting in () if properties is None else properties:
        if (name := local_name(setting)) == "rFonts":
            if font := _attribute(setting, "ascii") or _attribute(setting, "hAnsi"):
                found[name] = font
        elif name in _RUN_SETTINGS:
            found[name] = _attribute(setting) or "1"
    return found


def _list_settings(properties: Element) -> dict[str, str]:
    return {name: value for name in ("numId", "ilvl") if (value := _setting(properties, name))}


def _changes_text(name: str, value: str) -> bool:
    if name == "rFonts":
        return is_symbol_font(value)
    if name == "position":
        return _shift(value) is not None
    return name in ("vanish", "vertAlign") and value not in (*_OFF, "baseline")


def _shift(position: str) -> str | None:
    """Text that is raised or lowered by two points or more looks like a superscript or subscript."""
    if not re.fullmatch(r"-?\d+", position) or abs(int(position)) < 4:
        return None
    return "sub" if position.startswith("-") else "sup"


class _Level(NamedTuple):
    start: int
    style: str
    pattern: str
    paragraph_style: str | None
    restarts_after: int | None
    """The deepest level, counted from 1, whose items restart this one."""
    is_legal: bool
    """It shows the levels above it in decimal, whatever their own styles."""


class _Numbering:
    """Counts list items as Word does: lists that share a definition share its counters."""

    def __init__(self, root: Element) -> None:
        self._lists: dict[str | None, tuple[object, dict[int, _Level]]] = {}
        self._restarts: dict[tuple[str | None, int], int] = {}
        self._counts: dict[object, dict[int, int]] = {}
        if root is None:
            return
        definitions = {_attribute(d, "abstractNumId"): d for d in root.iter("{*}abstractNum")}
        by_style = {_setting(each, "styleLink"): each for each in definitions.values()}
        for instance in root.iterchildren("{*}num"):
            id, definition = (
                _attribute(instance, "numId"),
                definitions.get(_setting(instance, "abstractNumId")),
            )
            if link := _setting(definition, "numStyleLink"):
                definition = by_style.get(link)
            if definition is not None:
                levels = [*definition.iter("{*}lvl"), *instance.iter("{*}lvl")]
                self._lists[id] = definition, {_level_index(each): _level(each) for each in levels}
            for override in instance.iter("{*}lvlOverride"):
                if start := _setting(override, "startOverride"):
                    self._restarts[id, _level_index(override)] = int(start)

    def label(
        self, own: dict[str, str], style: str | None, inherited: dict[str, str]
    ) -> str | None:
        """The indent and the number or bullet of the next item, given its settings and its style's."""
        id = own.get("numId", inherited.get("numId"))
        definition, levels = self._lists.get(id, (None, {}))
        bound = (n for n, each in levels.items() if style and each.paragraph_style == style)
        depth = int(own.get("ilvl") or next(bound, inherited.get("ilvl", 0)))
        if not (level := levels.get(depth)):
            return None
        counts = self._counts.setdefault(definition, {})
        for above in range(depth):
            if above in levels and above not in counts:
                counts[above] = self._restarts.pop((id, above), levels[above].start)
        counts[depth] = self._restarts.pop((id, depth), counts.get(depth, level.start - 1) + 1)
        for below in [n for n in counts if n > depth]:
            limit = levels[below].restarts_after if below in levels else None
            if limit is None or depth < limit:
                del counts[below]

        def number(match: re.Match[str]) -> str:
            shown = levels.get(index := int(match[1]) - 1, level)
            if shown.style in ("none", "bullet"):
                return ""
            return numeral(
                counts.get(index, shown.start), "decimal" if level.is_legal else shown.style
            )

        label = (
            "-" if level.style == "bullet" else re.sub(r"%([1-9])", number, level.pattern).strip()
        )
        return f"{'  ' * depth}{label} " if label else None


def _level_index(element: Element) -> int:
    return min(int(_attribute(element, "ilvl") or 0), 8)


def _level(element: Element) -> _Level:
    restart, pattern = _setting(element, "lvlRestart"), _setting(element, "lvlText")
    return _Level(
        int(_setting(element, "start") or 0),
        _attribute(first(element, "numFmt")) or "decimal",
        f"%{_level_index(element) + 1}." if pattern is None else pattern,
        _setting(element, "pStyle"),
        int(restart) if restart else None,
        first(element, "isLgl") is not None and _setting(element, "isLgl") not in _OFF,
    )


class _Document:
    def __init__(self, package: Package) -> None:
        self._package, self._content = package, package.content
        self._main = package.main_part("word/document.xml")
        self._root = package.xml(self._main)
        self._w = f"{{{etree.QName(self._root).namespace}}}"
        self._style_sheet = self._part("styles")
        self._numbering = _Numbering(self._part("numbering"))
        comments = self._part("comments")
        self._comments = {} if comments is None else {_attribute(c, "id"): c for c in comments}
        self._styles = _Styles(self._style_sheet).settings

    def _part_name(self, kind: str) -> str | None:
        usual = f"word/{kind}.xml"
        return next(
            iter(self._package.related(self._main, kind)), usual if usual in self._package else None
        )

    def _part(self, kind: str) -> Element:
        return self._package.xml(name) if (name := self._part_name(kind)) else None

    def text(self) -> str:
        package, body = self._package, first(self._root, "body")
        margins = self._margins()
        roots = {self._main: self._root}
        roots |= {n: package.xml(n) for n in map(self._part_name, ("footnotes", "endnotes")) if n}
        for name, root in roots.items():
            self._rewrite(root, name)
        body[:0] = margins["Header"]
        body.extend(margins["Footer"])
        body.extend(self._paragraph(self._comment(each)) for each in self._comments.values())
        parts = {name: package.read(name) for name in package.names() if name.endswith(".rels")}
        if styles := self._part_name("styles"):
            parts[styles] = package.read(styles)
        pieces = [
            t for root in roots.values() for t in root.itertext(f"{self._w}t", with_tail=False)
        ]
        parts |= {name: etree.tostring(root) for name, root in roots.items() if name != self._main}
        return self._content.completed("\n\n".join(self._converted(parts, body)), pieces)

    def _converted(self, parts: dict[str, bytes], body: Element) -> Iterator[str]:
        """A long document goes in several pieces, since anydoc needs 400 bytes for each XML node."""
        blocks, numbers = list(body), dict[str | None, int]()
        for start in range(0, len(blocks), _BLOCKS_A_CALL):
            if len(blocks) > _BLOCKS_A_CALL:
                body[:] = blocks[start : start + _BLOCKS_A_CALL]
            document = parse(zipped(parts | {self._main: etree.tostring(self._root)}), "docx")
            markdown = Markdown(document, self._content, note_numbers=numbers)
            is_last = start + _BLOCKS_A_CALL >= len(blocks)
            yield markdown.text() if is_last else markdown.blocks(document.blocks)

    def _margins(self) -> dict[str, list[Element]]:
        """The blocks of each distinct header and footer that is in use."""
        found: dict[str, list[Element]] = {"Header": [], "Footer": []}
        settings, seen = self._part("settings"), set()
        for reference in self._root.iter("{*}headerReference", "{*}footerReference"):
            pages = _attribute(reference, "type")
            if pages == "first" and first(reference.getparent(), "titlePg") is None:
                continue
            if pages == "even" and (
                settings is None or first(settings, "evenAndOddHeaders") is None
            ):
                continue
            if not (to := self._package.follow(self._main, reference)):
                continue
            self._rewrite(root := self._package.xml(to.target), to.target)
            words = one_line(re.sub("\ufdd0p\\d+\ufdd1", "", self._content.expand(_words(root))))
            if words and not words.isdigit() and words not in seen:
                seen.add(words)
                kind = local_name(reference)[:6].title()
                found[kind] += [
                    self._paragraph(f"[{kind}]"),
                    *root,
                    self._paragraph(f"[End of {kind.lower()}]"),
                ]
        return found

    def _rewrite(self, root: Element, part: str) -> None:
        w = self._w
        choose_alternatives(root)
        for mark in list(root.iter(f"{w}del", f"{w}moveFrom")):  # tracked changes count as accepted
            owner = mark.getparent()
            if owner.tag == f"{w}trPr":
                owner.getparent().clear()
            elif owner.tag == f"{w}rPr" and (paragraph := owner.getparent()).tag == f"{w}pPr":
                paragraph.getparent().set("merged", "")
        for merge in list(root.iter(f"{w}vMerge")):  # what a merged cell covers is not displayed
            if (
                _attribute(merge) != "restart"
                and (cell := merge.getparent().getparent()).tag == f"{w}tc"
            ):
                del cell[1:]
        etree.strip_elements(root, *(w + name for name in _DROPPED))
        etree.strip_tags(root, *(w + name for name in _WRAPPERS))
        for link in root.iter(
            f"{w}hyperlink"
        ):  # as a field, it keeps its fragment and can be moved
            if (to := self._package.follow(part, link)) and to.is_external:
                address = "#".join(filter(None, (to.target, _attribute(link, "anchor"))))
                link.tag = f"{w}fldSimple"
                link.set(f"{w}instr", f'HYPERLINK "{address.replace(chr(34), "%22")}"')
        self._rewrite_runs(root)
        self._rewrite_signs(root)
        drawings = f"{w}drawing", f"{w}pict", f"{w}object"
        for drawing in reversed(list(root.iter(*drawings))):
            self._lift_text_boxes(drawing)
        for drawing in list(root.iter(*drawings)):  # in order, since it numbers the pictures
            self._rewrite_drawing(drawing, part)
        for chunk in list(root.iter(f"{w}altChunk")):  # a whole file, as web exports write them
            if (to := self._package.follow(part, chunk)) and not to.is_external:
                chunk.addnext(
                    self._paragraph(self._content.embedded(self._package.read(to.target)))
                )
        self._rewrite_asides(root)
        self._number(root)

    def _rewrite_runs(self, root: Element) -> None:
        """Only the few runs with a setting that changes their text are visited."""
        w, runs = self._w, {}
        special = {
            id
            for id, found in self._styles.items()
            if any(_changes_text(*s) for s in found.items())
        }
        names = [*_RUN_SETTINGS, *(("rStyle", "pStyle") if special else ())]
        for setting in root.iter(*(w + name for name in names)):
            name = setting.tag[len(w) :]
            if name == "rFonts" and not is_symbol_font(
                setting.get(f"{w}ascii") or setting.get(f"{w}hAnsi")
            ):
                continue
            if name.endswith("Style") and setting.get(f"{w}val") not in special:
                continue
            runs.update(dict.fromkeys(setting.getparent().getparent().iter(f"{w}r")))
        for run in runs:
            paragraph, own = next(run.iterancestors(f"{w}p"), None), run.find(f"{w}rPr")
            outer = None if paragraph is None else paragraph[0]  # its properties, if it has any
            inherited = self._styles.get(_setting(outer, "pStyle"), {}) | self._styles.get(
                _setting(own, "rStyle"), {}
            )
            self._rewrite_run(run, inherited | {"u": "none"} | _run_settings(own))

    def _rewrite_run(self, run: Element, settings: dict[str, str]) -> None:
        if settings.get("vanish", "0") not in _OFF:
            run[:] = run.findall(f"{self._w}fldChar")
            return
        for element in run.iterchildren(f"{self._w}t"):
            text = in_font(element.text or "", settings.get("rFonts"))
            text = scripted(text, "u" if settings["u"] not in _OFF else None)
            script = SCRIPT_TAGS.get(settings.get("vertAlign", ""))
            if len(element.text or "") <= _LONGEST_EXPONENT:
                script = script or _shift(settings.get("position", ""))
            element.text = scripted(text, script)

    def _rewrite_signs(self, root: Element) -> None:
        w = self._w
        for sign in list(root.iter(f"{w}sym", f"{w}noBreakHyphen", f"{w}checkBox", f"{w}ddList")):
            name = local_name(sign)
            if name == "sym":
                character = chr(int(_attribute(sign, "char") or "20", 16))
                self._replace(sign, in_font(character, _attribute(sign, "font")))
            elif name == "noBreakHyphen":
                self._replace(sign, "-")
            elif (run := next(sign.iterancestors(f"{w}r"), None)) is not None:
                run.addprevious(self._run(_form_value(sign)))

    def _lift_text_boxes(self, drawing: Element) -> None:
        """A drawing's text boxes go after the paragraph, so that they do not split a sentence."""
        paragraph = next(drawing.iterancestors(f"{self._w}p"), drawing)
        about = first(drawing, "docPr")
        if about is not None and about.get("hidden") in ("1", "true"):
            drawing.clear()
        for box in reversed(list(drawing.iter("{*}txbxContent"))):
            for block in reversed(list(box)):
                paragraph.addnext(block)

    def _rewrite_drawing(self, drawing: Element, part: str) -> None:
        texts = [text for text in graphics(drawing, self._package, part) if text]
        if first(drawing, "OLEObject") is not None:
            texts.append(self._content.loss("A file that is embedded in it was not read."))
        text = "".join(f"\n\n{text}\n\n" if text[:2] in ("- ", "##") else text for text in texts)
        self._replace(drawing, text and self._content.verbatim(text))

    def _rewrite_asides(self, root: Element) -> None:
        """Comments and phonetic guides go at the end of their paragraph."""
        w, starts = self._w, {}
        for element in list(root.iter(f"{w}ruby", f"{w}commentRangeStart", f"{w}commentReference")):
            paragraph, id = next(element.iterancestors(f"{w}p"), None), _attribute(element, "id")
            if element.tag == f"{w}commentRangeStart":
                starts[id] = element
            elif paragraph is None:
                continue
            elif element.tag == f"{w}ruby":
                base, guide = (
                    " ".join(map(_words, element.iter(w + n))) for n in ("rubyBase", "rt")
                )
                self._replace(element, base)
                paragraph.append(self._run(f" [{base}: {guide}]"))
            elif id in self._comments:
                said = self._comment(self._comments.pop(id), starts.get(id))
                paragraph.append(self._run(f" {said}"))

    def _comment(self, element: Element, start: Element = None) -> str:
        about = ""
        for sibling in () if start is None else start.itersiblings():
            if sibling.tag == f"{self._w}commentRangeEnd" or len(about) > 80:
                break
            about += "".join(sibling.itertext("{*}t", with_tail=False))
        about = one_line(about)[:80]
        return comment(_attribute(element, "author"), _words(element), about and f'"{about}"')

    def _number(self, root: Element) -> None:
        w, paragraphs = self._w, dict[Element, None]()
        listed = {id for id, settings in self._styles.items() if "numId" in settings}
        for setting in root.iter(f"{w}numPr", f"{w}pStyle"):
            if setting.tag == f"{w}numPr" or setting.get(f"{w}val") in listed:
                paragraphs[setting.getparent()] = None
        for properties in paragraphs:
            style = _setting(properties, "pStyle")
            own = _list_settings(first(properties, "numPr"))
            paragraph = properties.getparent()
            is_empty = next(paragraph.iter("{*}t"), None) is None
            if is_empty and (
                "merged" in paragraph.attrib or first(properties, "vanish") is not None
            ):
                continue
            label = self._numbering.label(own, style, self._styles.get(style, {}))
            if label and not is_empty:
                properties.addnext(self._run(LIST_ITEM + label))

    def _replace(self, element: Element, text: str) -> None:
        """Turn a child of a run into text."""
        element.clear()
        element.tag, element.text = f"{self._w}t", text

    def _run(self, text: str) -> Element:
        run = etree.Element(f"{self._w}r")
        etree.SubElement(run, f"{self._w}t").text = self._content.verbatim(text)
        return run

    def _paragraph(self, text: str) -> Element:
        paragraph = etree.Element(f"{self._w}p")
        paragraph.append(self._run(text))
        return paragraph


def _form_value(field: Element) -> str:
    """What a check box or a drop-down list of Word's older forms shows."""
    if local_name(field) == "checkBox":
        states = [*field.iter("{*}checked"), *field.iter("{*}default")]
        return "[x] " if states and _attribute(states[0]) not in _OFF else "[ ] "
    entries = {str(n): _attribute(each) for n, each in enumerate(field.iter("{*}listEntry"))}
    return entries.get(_setting(field, "result") or _setting(field, "default") or "0") or ""

"""OpenDocument text, presentations, drawings and spreadsheets.

As for Word, what anydoc would drop is first rewritten as plain text in a copy of the XML. A
presentation is rewritten as a text document with a section for each slide. A spreadsheet stores its
cells as they are displayed, so those are written straight to CSV.
"""

import base64
import re
from collections.abc import Iterator

from lxml import etree

from multimodal_kit.media._formats import locked
from multimodal_kit.media._readers.content import (
    DocumentContent,
    comment,
    in_font,
    is_symbol_font,
    markdown_table,
    one_line,
    scripted,
    slide_start,
    struck,
)
from multimodal_kit.media._readers.markdown import Markdown, parse, zipped
from multimodal_kit.media._readers.ooxml import Element, Package, first, formatted, local_name
from multimodal_kit.media._readers.sheets import MAX_COLUMNS, iso_date, left_out, sheet_text

_OFFICE, _TEXT, _TABLE, _DRAW, _STYLE, _SLIDES = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}"
    for name in ("office", "text", "table", "drawing", "style", "presentation")
)
_HREF = "{http://www.w3.org/1999/xlink}href"
_FAMILY = "{urn:oasis:names:tc:opendocument:xmlns:svg-compatible:1.0}font-family"
_P, _FRAME, _BOX = f"{_TEXT}p", f"{_DRAW}frame", f"{_DRAW}text-box"
_PARAGRAPHS = _P, f"{_TEXT}h"
_CELL, _REPEATS = f"{_TABLE}table-cell", f"{_TABLE}number-columns-repeated"
_HIDDEN = ("collapse", "filter")


def read_opendocument(data: bytes, content: DocumentContent) -> str:
    package = Package(data, content)
    manifest = "META-INF/manifest.xml"
    if manifest in package and b":encryption-data" in package.read(manifest):
        raise locked()
    return _Document(package).text()


class _Document:
    def __init__(self, package: Package) -> None:
        self._package, self._content = package, package.content
        self._root = package.xml("content.xml")
        self._shared = (
            package.xml("styles.xml") if "styles.xml" in package else etree.Element("none")
        )
        faces = (*self._shared.iter(f"{_STYLE}font-face"), *self._root.iter(f"{_STYLE}font-face"))
        self._fonts = {f.get(f"{_STYLE}name"): f.get(_FAMILY, "").strip("'") for f in faces}
        self._styles: dict[str, dict[str, str]] = {}
        for style in (*self._shared.iter(f"{_STYLE}style"), *self._root.iter(f"{_STYLE}style")):
            own = {etree.QName(k).localname: v for each in style for k, v in each.items()}
            inherited = self._styles.get(style.get(f"{_STYLE}parent-style-name"), {})
            self._styles[style.get(f"{_STYLE}name")] = inherited | own

    def text(self) -> str:
        body = self._root.find(f"{_OFFICE}body")[0]
        if local_name(body) == "spreadsheet":
            self._rewrite_text(body)
            self._rewrite_cells(body)
            return self._spreadsheet(body)
        if local_name(body) == "text":
            self._add_margins(body)
        else:
            self._rewrite_slides(body)
        self._rewrite_text(body)
        self._rewrite_drawings(body)
        for note in list(body.iter(f"{_OFFICE}annotation")):
            paragraph = next(note.iterancestors(*_PARAGRAPHS), None)
            said = self._content.verbatim(f" {_comment(note)}")
            _replace(note, "", _P if paragraph is None else f"{_TEXT}span")
            etree.SubElement(note if paragraph is None else paragraph, f"{_TEXT}span").text = said
        package = self._package
        parts = {name: package.read(name) for name in package.names() if name.endswith(".xml")}
        document = parse(zipped(parts | {"content.xml": etree.tostring(self._root)}), "odt")
        etree.strip_elements(
            body, "{*}title", "{*}desc", f"{_TEXT}note-citation", "{*}math", with_tail=False
        )
        pieces = (text for paragraph in body.iter(*_PARAGRAPHS) for text in paragraph.itertext())
        return self._content.completed(Markdown(document, self._content).text(), pieces)

    def _add_margins(self, body: Element) -> None:
        etree.strip_elements(self._shared, f"{_TEXT}page-number", with_tail=False)
        seen = set()
        for margin in self._shared.iterfind(f".//{_STYLE}master-page/*"):
            kind, words = local_name(margin).partition("-")[0], _plain(margin)
            is_shown = kind in ("header", "footer") and margin.get(f"{_STYLE}display") != "false"
            if is_shown and words.strip() and words not in seen:
                seen.add(words)
                at = 0 if kind == "header" else len(body)
                body[at:at] = [
                    self._paragraph(f"[{kind.title()}]"),
                    *margin,
                    self._paragraph(f"[End of {kind}]"),
                ]

    def _rewrite_slides(self, body: Element) -> None:
        body.tag = f"{_OFFICE}text"
        for number, page in enumerate(body.findall(f"{_DRAW}page"), 1):
            hidden = self._styles.get(page.get(f"{_DRAW}style-name"), {}).get("visibility")
            page.tag = f"{_TEXT}section"
            for frame in page.findall(f".//{_FRAME}"):
                if frame.get(f"{_SLIDES}class") == "page-number":
                    frame.clear()
                elif frame.get(f"{_SLIDES}class") == "title":
                    page.insert(0, frame)
                    for paragraph in frame.iter(_P):
                        paragraph.tag = f"{_TEXT}h"
            page.insert(0, self._paragraph(slide_start(number, hidden=hidden == "hidden")))
            for notes in page.findall(f"{_SLIDES}notes"):
                notes.tag = f"{_TEXT}section"
                if _plain(notes).strip():
                    notes.insert(0, self._paragraph("### Notes:"))

    def _rewrite_text(self, body: Element) -> None:
        dropped = "tracked-changes", "ruby-text", "index-title-template", "script"
        for guide in body.findall(f".//{_TEXT}ruby-text"):
            base, paragraph = guide.getprevious(), next(guide.iterancestors(*_PARAGRAPHS))
            pair = f" [{''.join(base.itertext())}: {guide.text}]"
            etree.SubElement(paragraph, f"{_TEXT}span").text = pair
        etree.strip_elements(body, *(_TEXT + name for name in dropped), with_tail=False)
        texts = body.iter(*_PARAGRAPHS, f"{_TEXT}span", f"{_TEXT}section", f"{_TEXT}hidden-text")
        for element in [each for each in texts if each.keys()]:
            style = self._styles.get(element.get(f"{_TEXT}style-name"), {})
            display = element.get(f"{_TEXT}display") or style.get("display")
            if display == "none" or element.get(f"{_TEXT}is-hidden") == "true":
                element.clear(keep_tail=True)
            else:
                _in_style(element, style, self._fonts.get(style.get("font-name")))
        self._rewrite_fields(body)

    def _rewrite_fields(self, body: Element) -> None:
        """Check boxes, lists and boxes of text, in the manner of Word or of LibreOffice's forms."""
        for mark in list(body.iter("{*}fieldmark", "{*}fieldmark-start")):
            settings = [(_local(each, "name"), _local(each, "value")) for each in mark]
            entries = [value for name, value in settings if name == "Dropdown_ListEntry"]
            if _local(mark, "type").endswith("CHECKBOX"):
                is_checked = ("Checkbox_Checked", "true") in settings
                _replace(mark, "[x]" if is_checked else "[ ]", f"{_TEXT}span")
            elif entries and local_name(mark) == "fieldmark":
                chosen = dict(settings).get("Dropdown_Selected", "0")
                shown = (entry for n, entry in enumerate(entries) if str(n) == chosen)
                _replace(mark, next(shown, ""), f"{_TEXT}span")
        controls = {_local(each, "id"): each for each in body.iterfind(".//{*}forms//{*}form/*")}
        for place in list(body.iter(f"{_DRAW}control")):
            if (control := controls.get(place.get(f"{_DRAW}control"))) is not None:
                if place.getparent().tag in (*_PARAGRAPHS, f"{_TEXT}span"):
                    _replace(place, f" {_control_text(control)} ", f"{_TEXT}span")
                else:
                    _replace(place, "", f"{_DRAW}rect")
                    etree.SubElement(place, _P).text = _control_text(control)

    def _rewrite_cells(self, body: Element) -> None:
        """anydoc does not read a spreadsheet, so struck text is marked here, as are cells' fonts."""
        special = {
            name: style
            for name, style in self._styles.items()
            if _is_struck(style) or is_symbol_font(self._fonts.get(style.get("font-name")))
        }
        for span in body.iter(f"{_TEXT}span") if special else ():
            if _is_struck(special.get(span.get(f"{_TEXT}style-name"), {})):
                _replace(span, struck(_plain(span)), span.tag)
        for table in body.iterchildren(f"{_TABLE}table") if special else ():
            for cell, name in _styled_cells(table):
                style = special.get(name, {})
                for paragraph in cell.iterchildren(_P) if style else ():
                    text = in_font(_plain(paragraph), self._fonts.get(style.get("font-name")))
                    _replace(paragraph, struck(text) if _is_struck(style) else text, _P)

    def _rewrite_drawings(self, body: Element) -> None:
        """anydoc reads only a frame that stands in a paragraph and holds a text box or a formula."""
        etree.strip_tags(body, f"{_DRAW}g", f"{_DRAW}a")
        for shape in list(body.iter(f"{_DRAW}*")):
            parent = shape.getparent()
            is_inner = parent is None or (parent.tag.startswith(_DRAW) and parent.tag != _BOX)
            if is_inner or shape.tag == _BOX:
                continue
            blocks = list(shape.iterchildren(f"{_TEXT}*", f"{_TABLE}table"))
            blocks += shape.iterfind(f"{_DRAW}image/{_TEXT}*")
            graphic = None if shape.find(f"{_TABLE}table") is not None else self._graphic(shape)
            if blocks or graphic:
                shape.tag, shape[:] = _FRAME, []
                etree.SubElement(shape, _BOX).extend([self._paragraph(graphic or ""), *blocks])
            if parent.tag not in (*_PARAGRAPHS, f"{_TEXT}span", f"{_TEXT}a"):
                shape.addprevious(paragraph := etree.Element(_P))
                paragraph.append(shape)

    def _graphic(self, frame: Element) -> str | None:
        """The text for a frame's chart or picture. A formula is left to anydoc."""
        package, alt = self._package, frame.findtext("{*}title") or frame.findtext("{*}desc") or ""
        for child in frame.iterchildren(f"{_DRAW}object", f"{_DRAW}image"):
            part = package.resolve("", child.get(_HREF, ""))
            if local_name(child) == "object":
                inner = (
                    package.xml(f"{part}/content.xml")
                    if f"{part}/content.xml" in package
                    else child
                )
                if first(inner, "math") is not None:
                    return None
                if first(inner, "chart") is not None or first(inner, "spreadsheet") is not None:
                    return self._chart(inner)
            elif part in package:
                return package.picture(part, alt)
            elif data := child.findtext(f"{_OFFICE}binary-data"):
                return self._content.picture_of(base64.b64decode(data), alt)
            elif child.get(_HREF):
                lost = self._content.loss("A picture is not stored in the file, and was not read.")
                return f"![{one_line(alt)}](){lost}"
        return None

    def _chart(self, root: Element) -> str:
        titles = (_plain(each) for each in root.iter("{*}title", "{*}subtitle"))
        etree.strip_elements(root, f"{_DRAW}g")
        if any(_local(axis, "axis-type") == "date" for axis in root.iter("{*}axis")):
            cells = [row[0] for row in root.iter(f"{_TABLE}table-row") if len(row)]
            days = {cell: day for cell in cells if (day := cell.get(f"{_OFFICE}value"))}
            dates = formatted((day, "yyyy-mm-dd") for day in days.values())
            for cell, date in zip(days, dates, strict=True):
                cell.set(f"{_OFFICE}date-value", date)
        tables = (markdown_table(self._rows(table)) for table in root.iter(f"{_TABLE}table"))
        return "\n\n".join([f"### Chart: {'; '.join(titles)}".removesuffix(": "), *tables])

    def _spreadsheet(self, body: Element) -> str:
        texts, hidden = [], 0
        for table in body.iterchildren(f"{_TABLE}table"):
            if self._styles.get(table.get(f"{_TABLE}style-name"), {}).get("display") == "false":
                hidden += 1
                continue
            after = []
            floating = (f"{_OFFICE}annotation", f"{_DRAW}*")
            holders = (f"{_TABLE}shapes", _CELL, f"{_TABLE}covered-table-cell")
            for element in [e for e in table.iter(*floating) if e.getparent().tag in holders]:
                cell = element.getparent()
                cell.remove(element)
                if local_name(element) == "annotation":
                    after.append(_comment(element, one_line(_plain(cell))))
                else:
                    after += [
                        *filter(None, map(self._graphic, element.iter(_FRAME))),
                        _plain(element),
                    ]
            after += (f"[Link in {_plain(a)}: {a.get(_HREF)}]" for a in table.iter(f"{_TEXT}a"))
            rows = (
                r
                for r in table.iter(f"{_TABLE}table-row")
                if r.get(f"{_TABLE}visibility") in _HIDDEN
            )
            note = left_out(
                row=sum(bool(_plain(row)) for row in rows), column=len(_hidden_columns(table))
            )
            texts.append(
                sheet_text(table.get(f"{_TABLE}name", ""), self._rows(table), [note, *after])
            )
        return "".join(texts) + "\n" + left_out(sheet=hidden)

    def _rows(self, table: Element) -> Iterator[list[str]]:
        hidden, characters = _hidden_columns(table), 0
        for element in table.iter(f"{_TABLE}table-row"):
            row: list[str] = []
            column = 0
            for cell in element:
                times = min(int(cell.get(_REPEATS, 1)), MAX_COLUMNS - column)
                if cell.tag == _CELL and (text := _cell_text(cell)):
                    row += [""] * (column - len(row)) + [text] * times
                column += times
            if row and element.get(f"{_TABLE}visibility") not in _HIDDEN:
                row = [text for n, text in enumerate(row) if n not in hidden]
                times = int(element.get(f"{_TABLE}number-rows-repeated", 1))
                characters += times * (1 + len(row) + sum(map(len, row)))
                self._content.check_length(characters)
                yield from (row for _ in range(times))

    def _paragraph(self, text: str) -> Element:
        paragraph = etree.Element(_P)
        paragraph.text = self._content.verbatim(text)
        return paragraph


def _local(element: Element, name: str) -> str:
    """An attribute in any namespace."""
    return next((value for key, value in element.items() if key.endswith(f"}}{name}")), "")


def _in_style(element: Element, style: dict[str, str], font: str | None) -> None:
    shift = style.get("text-position", "0").split()[0].strip("0.%")
    script = "sub" if shift.startswith(("sub", "-")) else "sup" if shift else None
    if script or is_symbol_font(font):
        element.text = scripted(in_font(element.text or "", font), script)
        for child in element:
            child.tail = scripted(in_font(child.tail or "", font), script)


def _is_struck(style: dict[str, str]) -> bool:
    return style.get("text-line-through-style", "none") != "none"


def _control_text(control: Element) -> str:
    label = _local(control, "label")
    if local_name(control) in ("checkbox", "radio"):
        state = _local(control, "current-state") or _local(control, "current-selected")
        return f"[{'x' if state in ('checked', 'true') else ' '}] {label}"
    if local_name(control) in ("hidden", "password"):
        return ""
    chosen = (
        _local(each, "label") for each in control if _local(each, "current-selected") == "true"
    )
    return _local(control, "current-value") or ", ".join(chosen) or label


def _styled_cells(table: Element) -> Iterator[tuple[Element, str]]:
    """Each cell with the name of its style, which may be that of its column."""
    usual: list[str] = []
    for column in table.iter(f"{_TABLE}table-column"):
        times = min(int(column.get(_REPEATS, 1)), MAX_COLUMNS - len(usual))
        usual += [column.get(f"{_TABLE}default-cell-style-name", "")] * times
    for row in table.iter(f"{_TABLE}table-row"):
        at = 0
        for cell in row:
            yield cell, cell.get(f"{_TABLE}style-name") or "".join(usual[at : at + 1])
            at += int(cell.get(_REPEATS, 1))


def _replace(element: Element, text: str, tag: str) -> None:
    element.clear(keep_tail=True)
    element.tag, element.text = tag, text


def _plain(element: Element) -> str:
    if len(element) == 1 and (only := element[0]).tag == _P and not len(only):  # as most cells are
        return only.text or ""
    for space in element.iter(f"{_TEXT}s", f"{_TEXT}tab", f"{_TEXT}line-break"):
        space.text = "\n" if local_name(space) == "line-break" else " "
    paragraphs = list(element.iter(*_PARAGRAPHS)) or [element] * element.tag.startswith(_TEXT)
    return "\n".join("".join(paragraph.itertext()) for paragraph in paragraphs)


def _comment(note: Element, cell: str = "") -> str:
    return comment(note.findtext("{*}creator"), _plain(note), cell and f'"{cell[:60]}"')


def _cell_text(cell: Element) -> str:
    if date := cell.get(f"{_OFFICE}date-value"):
        return iso_date(date)
    if len(cell):
        return _plain(cell)
    stored = (value for name, value in cell.items() if name.endswith("value"))
    return next(stored, None) or re.sub(r"^\w+:", "", cell.get(f"{_TABLE}formula", ""))


def _hidden_columns(table: Element) -> set[int]:
    hidden, column = set[int](), 0
    for element in table.iter(f"{_TABLE}table-column"):
        end = min(column + int(element.get(_REPEATS, 1)), MAX_COLUMNS)
        if element.get(f"{_TABLE}visibility") in _HIDDEN:
            hidden.update(range(column, end))
        column = end
    return hidden

"""Excel files: each sheet as CSV, followed by its comments, links, text boxes and charts.

An XLSX file's rows are streamed here and anydoc formats their numbers. Its own reader holds a whole
sheet in memory, refuses one of more than about 600,000 cells, and drops the formulas that a script
saved without results.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from io import StringIO

from lxml import etree

from multimodal_kit.media._readers.content import (
    PAGE_BREAK,
    SCRIPT_TAGS,
    DocumentContent,
    comment,
    in_font,
    is_symbol_font,
    one_line,
    scripted,
    struck,
)
from multimodal_kit.media._readers.drawings import graphics
from multimodal_kit.media._readers.ooxml import (
    Element,
    Package,
    choose_alternatives,
    drawn_text,
    first,
    formatted,
    general,
    is_true,
    local_name,
    stored_words,
)

MAX_COLUMNS = 16_384
_ROWS_A_BATCH = 10_000
_DIGITS = "0123456789"
_ESCAPE = re.compile(r"_x([0-9A-Ca-cEeFf][0-9A-Fa-f]{3})_")
_HEADER_CODE = re.compile(r'&(?:"[^"]*"|K[0-9A-Fa-f+-]{6}|\d+|[A-Z])')
# Built-in formats that depend on the reader's locale, and so are not spelled out in the file.
_LOCAL_FORMATS = {
    **dict.fromkeys([*range(27, 32), 36, *range(50, 55), 57, 58, *range(71, 75), 81], 14),
    **dict.fromkeys([*range(32, 36), 55, 56], 21),
    5: 37,
    6: 38,
    7: 39,
    8: 40,
    41: 37,
    42: 37,
    43: 39,
    44: 39,
}


def sheet_text(name: str, rows: Iterable[Sequence[str]], after: Iterable[str] = ()) -> str:
    """One sheet, which starts a page. Empty rows, and empty cells at a row's end, are dropped."""
    writer = csv.writer(out := StringIO(), lineterminator="\n")
    for row in rows:
        end = len(row)
        while end and not row[end - 1]:
            end -= 1
        if end:
            writer.writerow(row[:end])
    rest = "".join(f"\n{block}\n" for block in after if block)
    return PAGE_BREAK + (name and f"## {name}\n") + out.getvalue() + rest


def left_out(**counts: int) -> str:
    """A note on hidden rows, columns or sheets, so that a model does not take the rest for all."""
    parts = [f"{count} hidden {what}{'s' * (count > 1)}" for what, count in counts.items() if count]
    return f"[Left out: {', '.join(parts)}]" if parts else ""


def read_xlsx(data: bytes, content: DocumentContent) -> str:
    return _Workbook(Package(data, content)).text()


_Unformatted = tuple[list[str], int, tuple[str, int | str], dict[str, str] | None]
"""A row, the index of one of its cells, that cell's number and format, and any font that matters."""


class _Rows:
    """The rows of one sheet. Once its numbers are formatted, a row is kept as a single string,
    which takes a tenth of the memory of a list of cells."""

    def __init__(self, from_1904: bool) -> None:
        self.unformatted: list[_Unformatted] = []
        self.hidden, self.hidden_columns = 0, set[int]()
        self._from_1904, self._width = from_1904, 0
        self._recent: dict[int, list[str]] = {}
        self._packed: dict[int, str] = {}

    def add(self, number: int, row: list[str]) -> None:
        while number in self._recent or number in self._packed:  # an exporter repeated a number
            number = -len(self._recent) - len(self._packed) - 1
        self._recent[number] = row
        if len(self._recent) >= _ROWS_A_BATCH:
            self._pack()

    def finish(self) -> None:
        self._pack()
        self.hidden_columns &= set(range(self._width))

    def _pack(self) -> None:
        shown = formatted((value for _, _, value, _ in self.unformatted), from_1904=self._from_1904)
        for (row, column, _, font), text in zip(self.unformatted, shown, strict=True):
            row[column] = _in_style(text, font) if font else text
        self._width = max([self._width, *map(len, self._recent.values())])
        self._packed |= {number: "\0".join(row) for number, row in self._recent.items()}
        self.unformatted, self._recent = [], {}

    def __iter__(self) -> Iterator[list[str]]:
        return map(self._visible, self._packed.values())

    def _visible(self, packed: str) -> list[str]:
        row, hidden = packed.split("\0"), self.hidden_columns
        return [text for n, text in enumerate(row) if n not in hidden] if hidden else row

    def _find(self, cell: str) -> tuple[str, int]:
        """The packed row and the column of an address such as `B2`."""
        found = re.match(r"([A-Z]+)(\d+)", cell)
        return (self._packed.get(int(found[2]), ""), _COLUMNS[found[1]]) if found else ("", 0)

    def value(self, cell: str) -> str:
        packed, column = self._find(cell)
        return "" if column in self.hidden_columns else "".join(packed.split("\0")[column:][:1])

    def describe(self, cell: str) -> str:
        """A cell's address with the start of its row and its value, since CSV shows no addresses."""
        start = next(filter(None, self._visible(self._find(cell)[0])), "")
        words = [one_line(text)[:60] for text in dict.fromkeys([start, self.value(cell)]) if text]
        return f"{cell} ({': '.join(words) or 'empty or hidden'})"


class _Workbook:
    def __init__(self, package: Package) -> None:
        self._package, self._main = package, package.main_part("xl/workbook.xml")
        self._root = package.xml(self._main)
        settings = first(self._root, "workbookPr")
        self._from_1904 = settings is not None and is_true(settings.get("date1904"))
        self._strings = [
            _rich_text(item)
            for part in self._parts("sharedStrings")
            for item in _streamed(package, part, "si")
        ]
        self._formats: dict[str, int | str] = {}
        """The number format of each cell style, apart from those that are General or Text."""
        self._fonts: dict[str, dict[str, str]] = {}
        """The font of each cell style that changes what its text says, by striking it out, say."""
        for part in self._parts("styles"):
            self._read_styles(package.xml(part))
        self._characters = 0

    def _parts(self, kind: str) -> list[str]:
        usual = f"xl/{kind}.xml"
        return self._package.related(self._main, kind)[:1] or [usual] * (usual in self._package)

    def _read_styles(self, root: Element) -> None:
        listed = root.iterfind("{*}numFmts/{*}numFmt")
        codes = {each.get("numFmtId"): each.get("formatCode", "") for each in listed}
        fonts = {str(n): _font(each) for n, each in enumerate(root.iterfind("{*}fonts/{*}font"))}
        for index, style in enumerate(root.iterfind("{*}cellXfs/{*}xf")):
            id = style.get("numFmtId") or "0"
            code = codes.get(id) or _LOCAL_FORMATS.get(int(id), int(id))
            if code not in (0, 49, "General", "GENERAL", "@"):
                self._formats[str(index)] = code
            font = fonts.get(style.get("fontId"), {})
            if is_true(font.get("strike")) or is_symbol_font(font.get("name")):
                self._fonts[str(index)] = font

    def text(self) -> str:
        texts, hidden = [], 0
        for sheet in self._root.iterfind("{*}sheets/{*}sheet"):
            name, to = sheet.get("name", ""), self._package.follow(self._main, sheet)
            if sheet.get("state") in ("hidden", "veryHidden"):
                hidden += 1
            elif to:
                texts.append(self._sheet(name, to.target))
            else:
                lost = self._package.content.loss("A sheet is missing from the file.")
                texts.append(sheet_text(name, [], [f"[Missing]{lost}"]))
        for part in self._package.related(self._main, "richValueRel", "cellImage"):
            pictures = map(self._package.picture, self._package.related(part, "image"))
            texts += (f"\n[Inside a cell] {picture}\n" for picture in pictures)
        return "".join(texts) + "\n" + left_out(sheet=hidden)

    def _sheet(self, name: str, part: str) -> str:
        package, rows = self._package, _Rows(self._from_1904)
        links, headers, number = dict[str, str](), list[str](), 0
        for element in _streamed(package, part, "row", "col", "hyperlink", "headerFooter"):
            kind, is_hidden = local_name(element), is_true(element.get("hidden"))
            if kind == "row":
                number = int(element.get("r") or number + 1)
                if is_hidden:
                    rows.hidden += len(element) > 0
                else:
                    rows.add(number, self._row(element, rows.unformatted))
            elif kind == "col" and is_hidden:
                last = min(int(element.get("max", 0)), MAX_COLUMNS)
                rows.hidden_columns.update(range(int(element.get("min", 1)) - 1, last))
            elif kind == "hyperlink" and (to := package.follow(part, element)):
                links[element.get("ref", "")] = to.target
            elif kind == "headerFooter":
                headers += _headers(element)
        rows.finish()
        after = [left_out(row=rows.hidden, column=len(rows.hidden_columns)), *headers]
        for cell, address in links.items():
            if rows.value(cell) != address.removeprefix("mailto:"):
                after.append(f"[Link in {rows.describe(cell)}: {address}]")
        after += (comment(by, said, rows.describe(cell)) for cell, by, said in self._comments(part))
        after += [*sheet_drawings(package, part), *_controls(package, part)]
        if package.related(self._main, "sheetMetadata") and any("#VALUE!" in row for row in rows):
            after.append(
                package.content.loss(
                    "Cells that hold a picture or linked data are given as #VALUE!."
                )
            )
        return sheet_text(name, rows, after)

    def _row(self, element: Element, numbers: list[_Unformatted]) -> list[str]:
        """A row's cells. Those that need a number format are noted in `numbers`, to be filled in."""
        row: list[str] = []
        column, formats, fonts = -1, self._formats, self._fonts
        value_tag = element.tag.removesuffix("row") + "v"
        for cell in element:  # lxml looks attributes up sooner by bytes
            address = cell.get(b"r")
            column = _COLUMNS[address.rstrip(_DIGITS)] if address else column + 1
            if not len(cell):
                continue
            kind, last = cell.get(b"t"), cell[-1]
            if kind == "inlineStr" and len(cell) == 1 and len(last):
                text = _rich_text(last)
            elif not (text := last.text if last.tag == value_tag else cell.findtext("{*}v")):
                text = _without_value(cell, kind)
            elif kind == "s":
                text = self._strings[int(text)]
            elif kind is None or kind == "n":
                if code := formats.get(cell.get(b"s", "0")):
                    numbers.append((row, column, (text, code), None))
                else:
                    text = general(text)
            elif kind == "b":
                text = "TRUE" if is_true(text) else "FALSE"
            else:
                text = iso_date(text) if kind == "d" else _unescaped(text)
            if fonts and (font := fonts.get(cell.get(b"s"))):
                if numbers and numbers[-1][0] is row and numbers[-1][1] == column:
                    numbers[-1] = (*numbers[-1][:3], font)
                else:
                    text = _in_style(text, font)
            if column != len(row):
                row += [""] * (column + 1 - len(row))
                row[column] = text
            else:
                row.append(text)
        self._characters += len(row) + sum(map(len, row))
        self._package.content.check_length(self._characters)
        return row

    def _comments(self, part: str) -> Iterator[tuple[str, str | None, str]]:
        """The cell, the author and the words of each. A thread has a stand-in among the notes."""
        package, threads = self._package, set()
        people = {
            person.get("id"): person.get("displayName")
            for listing in package.related(self._main, "person")
            for person in package.xml(listing)
        }
        for root in map(package.xml, package.related(part, "threadedComment")):
            for each in root.iter("{*}threadedComment"):
                threads.add(cell := each.get("ref", ""))
                yield cell, people.get(each.get("personId")), each.findtext("{*}text", "")
        for root in map(package.xml, package.related(part, "comments")):
            authors = {str(n): author.text for n, author in enumerate(root.iter("{*}author"))}
            for each in root.iter("{*}comment"):
                if (cell := each.get("ref", "")) not in threads and len(each):
                    yield cell, authors.get(each.get("authorId")), _rich_text(each[0])


class _Columns(dict[str, int]):
    """The index of each column, by its letters."""

    def __missing__(self, letters: str) -> int:
        number = 0
        for letter in letters.strip("$").upper():
            number = number * 26 + ord(letter) - ord("A") + 1
        if not 0 < number <= MAX_COLUMNS:
            raise ValueError(f"there is no column {letters[:9]}")
        self[letters] = number - 1
        return number - 1


_COLUMNS = _Columns()


def iso_date(stored: str) -> str:
    """A date that is stored as text, written as those that are stored as numbers are."""
    return re.sub(r"T00:00(:00(\.0*)?)?Z?$", "", stored).replace("T", " ").strip()


def _streamed(package: Package, part: str, *names: str) -> Iterator[Element]:
    """The elements of these names, each of which is freed when the next is asked for."""
    tags = [f"{{*}}{name}" for name in names]
    with package.open(part) as file:
        events = etree.iterparse(file, tag=tags, resolve_entities=False, remove_comments=True)
        for _, element in events:
            yield element
            element.clear()
            if (before := element.getprevious()) is not None and before.tag == element.tag:
                element.getparent().remove(before)


def _without_value(cell: Element, kind: str | None) -> str:
    if kind == "inlineStr":
        return "".join(map(_rich_text, cell.iterchildren("{*}is")))
    # A script saves formulas without their results, and those cells would look empty.
    formula = cell.findtext("{*}f")
    has_result = kind == "str" and cell.find("{*}v") is not None
    return "" if formula is None or has_result else f"={formula or '(as the formula before it)'}"


def _rich_text(item: Element) -> str:
    if len(item) == 1 and (only := item[0]).tag.endswith("}t"):  # as nearly all are
        return _unescaped(only.text or "")
    text = ""
    for child in item:
        if child.tag.endswith("}t"):
            text += child.text or ""
        elif child.tag.endswith("}r"):
            text += _in_style(child.findtext("{*}t", ""), _font(child.iterfind("{*}rPr/*")))
        elif not child.tag.endswith("}rPh"):  # a wrapper of some exporter's own
            forms = child[:1] if local_name(child) == "AlternateContent" else [child]
            text += "".join(map(_rich_text, forms))
    return _unescaped(text)


def _font(settings: Iterable[Element]) -> dict[str, str]:
    return {local_name(each): each.get("val", "1") for each in settings}


def _in_style(text: str, font: dict[str, str]) -> str:
    text = in_font(text, font.get("rFont") or font.get("name"))
    if is_true(font.get("strike")):
        text = struck(text)
    return scripted(text, SCRIPT_TAGS.get(font.get("vertAlign", "")))


def _unescaped(text: str) -> str:
    if "_x" in text:
        text = _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text).replace("\0", "")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _headers(element: Element) -> Iterator[str]:
    for each in element:
        pieces = (_HEADER_CODE.sub(" ", piece) for piece in (each.text or "").split("&&"))
        if (text := one_line("&".join(pieces))) not in ("", "Page", "Page of"):
            yield f"[{'Header' if each.tag.endswith('Header') else 'Footer'}: {text}]"


def sheet_drawings(package: Package, sheet: str) -> Iterator[str]:
    for part in package.related(sheet, "drawing"):
        choose_alternatives(root := package.xml(part))
        texts = []
        for shape in list(root.iter("{*}sp", "{*}cxnSp", "{*}pic", "{*}graphicFrame")):
            about = first(shape, "cNvPr")
            if about is not None and is_true(about.get("hidden")):
                shape.clear()
            else:
                texts += [drawn_text(shape, package, part), *graphics(shape, package, part)]
        yield package.content.completed("\n\n".join(filter(None, texts)), stored_words(root))


def _controls(package: Package, sheet: str) -> Iterator[str]:
    """Check boxes and embedded objects, which Excel keeps as VML that is often not well formed."""
    for part in package.related(sheet, "vmlDrawing"):
        root = etree.fromstring(
            package.read(part), etree.XMLParser(recover=True, resolve_entities=False)
        )
        for control in () if root is None else root.iter("{*}ClientData"):
            shape, kind = control.getparent(), control.get("ObjectType")
            label = one_line("".join(t for box in shape.iter("{*}textbox") for t in box.itertext()))
            if kind in ("Checkbox", "Radio"):
                yield f"[{'x' if control.findtext('{*}Checked') == '1' else ' '}] {label}"
            elif kind != "Note":
                yield label
    if package.related(sheet, "oleObject", "package"):
        yield "[Embedded file]" + package.content.loss(
            "A file that is embedded in it was not read."
        )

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
    Content,
    comment,
    in_font,
    one_line,
    scripted,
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
)

MAX_COLUMNS = 16_384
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
_SCRIPTS = {"superscript": "sup", "subscript": "sub"}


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


def read_xlsx(data: bytes, content: Content) -> str:
    return _Workbook(Package(data, content)).text()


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
        self._formats = self._read_formats()
        self._characters = 0

    def _parts(self, kind: str) -> list[str]:
        usual = f"xl/{kind}.xml"
        return self._package.related(self._main, kind)[:1] or [usual] * (usual in self._package)

    def _read_formats(self) -> dict[str, int | str]:
        """The number format of each cell style, apart from those that are General or Text."""
        formats: dict[str, int | str] = {}
        for root in map(self._package.xml, self._parts("styles")):
            listed = root.iterfind("{*}numFmts/{*}numFmt")
            codes = {each.get("numFmtId"): each.get("formatCode", "") for each in listed}
            for index, style in enumerate(root.iterfind("{*}cellXfs/{*}xf")):
                id = style.get("numFmtId") or "0"
                code = codes.get(id) or _LOCAL_FORMATS.get(int(id), int(id))
                if code not in (0, 49, "General", "GENERAL", "@"):
                    formats[str(index)] = code
        return formats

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
        return "".join(texts) + "\n" + left_out(sheet=hidden)

    def _sheet(self, name: str, part: str) -> str:
        rows: dict[int, list[str]] = {}
        numbers: list[tuple[list[str], int, tuple[str, int | str]]] = []
        hidden_columns: set[int] = set()
        links, after, number, hidden_rows = dict[str, str](), list[str](), 0, 0
        for element in _streamed(self._package, part, "row", "col", "hyperlink", "headerFooter"):
            kind = local_name(element)
            if kind == "row":
                number = int(element.get("r") or number + 1)
                if is_true(element.get("hidden")):
                    hidden_rows += len(element) > 0
                elif row := self._row(element, numbers):
                    rows[number] = row
            elif kind == "col" and is_true(element.get("hidden")):
                last = min(int(element.get("max", 0)), MAX_COLUMNS)
                hidden_columns.update(range(max(int(element.get("min", 1)) - 1, 0), last))
            elif kind == "hyperlink" and (to := self._package.follow(part, element)):
                links[element.get("ref", "")] = to.target
            elif kind == "headerFooter":
                after += _headers(element)
        shown = formatted((value for _, _, value in numbers), from_1904=self._from_1904)
        for (row, column, _), text in zip(numbers, shown, strict=True):
            row[column] = text
        hidden_columns &= set(range(max(map(len, rows.values()), default=0)))
        for cell, address in links.items():
            if _value_at(cell, rows) != address.removeprefix("mailto:"):
                after.append(f"[Link in {_described(cell, rows)}: {address}]")
        for cell, author, said in self._comments(part):
            if _row_of(cell) in rows or not hidden_rows:
                after.append(comment(author, said, _described(cell, rows)))
            else:
                after.append(comment(author, said, f"{cell}, in an empty or hidden row"))
        after += [*sheet_drawings(self._package, part), *_controls(self._package, part)]
        if self._package.related(self._main, "sheetMetadata") and any(
            "#VALUE!" in row for row in rows.values()
        ):
            after.append(
                self._package.content.loss("Pictures or linked data inside cells were not read.")
            )
        visible: Iterable[list[str]] = rows.values()
        if hidden_columns:
            visible = ([c for n, c in enumerate(row) if n not in hidden_columns] for row in visible)
        return sheet_text(
            name, visible, [left_out(row=hidden_rows, column=len(hidden_columns)), *after]
        )

    def _row(
        self, element: Element, numbers: list[tuple[list[str], int, tuple[str, int | str]]]
    ) -> list[str]:
        """A row's cells. Those that need a number format are noted in `numbers`, to be filled in."""
        row: list[str] = []
        column = -1
        for cell in element:
            address = cell.get("r")
            column = _COLUMNS[address.rstrip(_DIGITS)] if address else column + 1
            if not len(cell):
                continue
            kind, last = cell.get("t"), cell[-1]
            text = last.text if last.tag.endswith("}v") else cell.findtext("{*}v")
            if not text:
                text = _without_value(cell, kind)
            elif kind == "s":
                text = self._strings[int(text)]
            elif kind is None or kind == "n":
                if code := self._formats.get(cell.get("s", "0")):
                    numbers.append((row, column, (text, code)))
                else:
                    text = general(text)
            elif kind == "b":
                text = "TRUE" if is_true(text) else "FALSE"
            else:
                text = iso_date(text) if kind == "d" else _unescaped(text)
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


def _without_value(cell: Element, kind: str | None) -> str:
    if kind == "inlineStr":
        return "".join(map(_rich_text, cell.iterchildren("{*}is")))
    # A script saves formulas without their results, and those cells would look empty.
    formula = cell.findtext("{*}f")
    has_result = kind == "str" and cell.find("{*}v") is not None
    return "" if formula is None or has_result else f"={formula or '(as the formula before it)'}"


def _rich_text(item: Element) -> str:
    text = ""
    for child in item:
        if child.tag.endswith("}t"):
            text += child.text or ""
        elif child.tag.endswith("}r"):
            style = {local_name(each): each.get("val") for each in child.iterfind("{*}rPr/*")}
            words = in_font(child.findtext("{*}t", ""), style.get("rFont"))
            if style.get("strike", "0") not in ("0", "false") and words.strip():
                words = f"~~{words}~~"
            text += scripted(words, _SCRIPTS.get(style.get("vertAlign", "")))
    return _unescaped(text)


def _unescaped(text: str) -> str:
    if "_x" in text:
        text = _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text)
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _row_of(cell: str) -> int:
    return int(found[0]) if (found := re.search(r"\d+", cell)) else 0


def _value_at(cell: str, rows: dict[int, list[str]]) -> str:
    row, letters = rows.get(_row_of(cell), []), re.match("[A-Z]+", cell)
    return row[_COLUMNS[letters[0]]] if letters and _COLUMNS[letters[0]] < len(row) else ""


def _described(cell: str, rows: dict[int, list[str]]) -> str:
    """A cell's address with the start of its row and its value, since CSV shows no addresses."""
    start = next(filter(None, rows.get(_row_of(cell), [])), "")
    words = [one_line(text)[:60] for text in dict.fromkeys([start, _value_at(cell, rows)]) if text]
    return f"{cell} ({': '.join(words)})" if words else cell


def _headers(element: Element) -> Iterator[str]:
    for each in element:
        pieces = (_HEADER_CODE.sub(" ", piece) for piece in (each.text or "").split("&&"))
        if (text := one_line("&".join(pieces))) not in ("", "Page", "Page of"):
            yield f"[{'Header' if each.tag.endswith('Header') else 'Footer'}: {text}]"


def sheet_drawings(package: Package, sheet: str) -> Iterator[str]:
    for part in package.related(sheet, "drawing"):
        choose_alternatives(root := package.xml(part))
        for shape in root.iter("{*}sp", "{*}cxnSp", "{*}pic", "{*}graphicFrame"):
            about = first(shape, "cNvPr")
            if about is None or not is_true(about.get("hidden")):
                yield drawn_text(shape, package, part)
                yield from graphics(shape, package, part)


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

"""What Word, Excel and PowerPoint files share: the package, drawn text, diagrams and numbers.

Elements are matched as `{*}name`, in any namespace, because Strict Open XML uses other namespaces
for the same elements.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from functools import lru_cache, partial
from io import BytesIO
from typing import IO, Any, NamedTuple, TypeAlias
from urllib.parse import unquote
from xml.sax.saxutils import escape, quoteattr
from zipfile import ZipFile

from lxml import etree

from multimodal_kit.media._formats import check_limit
from multimodal_kit.media._readers.content import (
    DocumentContent,
    in_font,
    is_symbol_font,
    scripted,
    struck,
)
from multimodal_kit.media._readers.markdown import Markdown, parse, zipped

Element: TypeAlias = Any  # lxml ships no types
_SCHEMAS = "http://schemas.openxmlformats.org"
_RELATIONS = f"{_SCHEMAS}/officeDocument/2006/relationships"
_PARSER = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
_CELLS_A_ROW, _CELLS_A_CALL = 100, 100_000  # anydoc refuses a sheet of over 2 million XML nodes


class Relation(NamedTuple):
    kind: str
    """The last word of its type, such as `image`."""
    target: str
    """The name of a part, or an address if it is external."""
    is_external: bool


class Package:
    """A ZIP file of XML parts. Exporters differ in the case and the slashes of the parts' names."""

    def __init__(self, data: bytes, content: DocumentContent) -> None:
        self.content = content
        self._archive = ZipFile(BytesIO(data))
        members = self._archive.infolist()
        size = sum(member.file_size for member in members)
        check_limit(size, "bytes when unpacked", content.limits, "max_decoded_bytes")
        self._members = {m.filename.replace("\\", "/").lstrip("/").lower(): m for m in members}
        self._relations: dict[str, dict[str, Relation]] = {}

    def __contains__(self, part: str) -> bool:
        return part.lower() in self._members

    def names(self) -> list[str]:
        return [member.filename.replace("\\", "/") for member in self._members.values()]

    def open(self, part: str) -> IO[bytes]:
        return self._archive.open(self._members[part.lower()])

    def read(self, part: str) -> bytes:
        return self._archive.read(self._members[part.lower()])

    def xml(self, part: str) -> Element:
        root = etree.fromstring(self.read(part), _PARSER)
        if next(root.iter(etree.Entity), None) is not None:
            raise ValueError(f"{part} uses XML entities")
        return root

    def relations(self, part: str) -> dict[str, Relation]:
        """What a part refers to, by id. A reference to a part that is missing is left out."""
        if part not in self._relations:
            folder, _, name = part.rpartition("/")
            listing, found = f"{folder}/_rels/{name}.rels".lstrip("/"), {}
            for each in self.xml(listing) if listing in self else ():
                target, is_external = each.get("Target", ""), each.get("TargetMode") == "External"
                if not is_external:
                    target = self.resolve(folder, target.replace("\\", "/"))
                if is_external or target in self:
                    kind = each.get("Type", "").rpartition("/")[2]
                    found[each.get("Id")] = Relation(kind, target, is_external)
            self._relations[part] = found
        return self._relations[part]

    def resolve(self, folder: str, reference: str) -> str:
        part = posixpath.normpath(posixpath.join(folder, reference)).lstrip("/")
        return part if part in self else unquote(part)

    def related(self, part: str, *kinds: str) -> list[str]:
        found = self.relations(part).values()
        return [each.target for each in found if each.kind in kinds and not each.is_external]

    def follow(self, part: str, element: Element, attribute: str = "id") -> Relation | None:
        """What an attribute such as `r:id` refers to."""
        for name, value in element.items():
            if name.endswith(f"relationships}}{attribute}"):
                return self.relations(part).get(value)
        return None

    def main_part(self, usual: str) -> str:
        return next(iter(self.related("", "officeDocument")), usual)

    def picture(self, part: str, alt: str = "") -> str:
        if part.lower().endswith(".emf"):  # it may hold words
            return self.content.picture_of(self.read(part), alt)
        return self.content.picture((self, part), alt, partial(self.read, part))


def local_name(element: Element) -> str:
    name: str = element.tag.rpartition("}")[2]
    return name


def first(element: Element, name: str) -> Element:
    """The first descendant of this name, or `None`."""
    return next(element.iter(f"{{*}}{name}"), None)


def is_true(value: str | None) -> bool:
    return value in ("1", "true", "on")


def choose_alternatives(root: Element) -> None:
    """Keep one branch wherever the file holds a new form of something and a fallback for it."""
    for choices in reversed(list(root.iter("{*}AlternateContent"))):
        wanted = "{*}t", "{*}blip", "{*}chart", "{*}relIds", "{*}imagedata", "{*}textpath"
        readable = (branch for branch in choices if next(branch.iter(*wanted), None) is not None)
        for child in list(next(readable, choices[-1] if len(choices) else ())):
            choices.addprevious(child)
        choices.getparent().remove(choices)


def drawn_line(paragraph: Element, package: Package, part: str) -> str:
    """The text of one paragraph of a slide, a shape or a chart."""
    text, open_link = "", None
    for child in paragraph:
        name, link = local_name(child), None
        if name in ("r", "fld"):
            words, link = _drawn_run(child, package, part)
        elif name == "m":
            words = equation(child, package.content)
        elif name == "br":
            words = "\n"
        else:
            continue
        if link != open_link:
            text += (f"]({open_link})" if open_link else "") + ("[" if link else "")
        text, open_link = text + words, link
    return text + (f"]({open_link})" if open_link else "")


def _drawn_run(run: Element, package: Package, part: str) -> tuple[str, str | None]:
    """A run's text, and the address that it links to."""
    text = "".join([child.text or "" for child in run if local_name(child) == "t"])
    if not len(run) or not (style := run[0]).tag.endswith("rPr"):
        return text, None
    link = None
    for setting in style:
        name = local_name(setting)
        if name == "latin" or (name == "sym" and "\uf000" <= max(text, default="") <= "\uf0ff"):
            font = setting.get("typeface")
            text = "".join(c if name == "sym" and c < "\uf000" else in_font(c, font) for c in text)
        elif name == "hlinkClick" and (to := package.follow(part, setting)) and to.is_external:
            link = to.target
    if shift := style.get("baseline", "0").strip("0.%"):
        text = scripted(text, "sub" if shift.startswith("-") else "sup")
    if style.get("strike", "noStrike") != "noStrike":
        text = struck(text)
    return text, link


def drawn_text(element: Element, package: Package, part: str) -> str:
    lines = (drawn_line(each, package, part) for each in element.iter("{*}p"))
    return "\n".join(line for line in lines if line.strip())


def stored_words(root: Element) -> Iterator[str]:
    """The text of each run, for `DocumentContent.completed`, unless a symbol font changes it."""
    for text in root.iter("{*}t"):
        settings = () if (style := text.getprevious()) is None else style
        if text.text and not any(is_symbol_font(each.get("typeface")) for each in settings):
            yield text.text


def equation(element: Element, content: DocumentContent) -> str:
    """An equation as LaTeX, which anydoc writes when it finds one in a Word file."""
    math = "".join(etree.tostring(m, encoding="unicode") for m in element.iter("{*}oMath"))
    body = f'<document xmlns="{_SCHEMAS}/wordprocessingml/2006/main"><body><p>{math}</p></body></document>'
    return Markdown(parse(zipped({"word/document.xml": body}), "docx"), content).text()


def diagram(package: Package, part: str) -> str:
    """SmartArt as a nested list, so that a chart of an organisation keeps who is under whom."""
    root = package.xml(part)
    texts = {pt.get("modelId"): drawn_text(pt, package, part) for pt in root.iter("{*}pt")}
    children, has_parent = defaultdict(list), set()
    for link in sorted(root.iter("{*}cxn"), key=lambda link: int(link.get("srcOrd", 0))):
        if link.get("type", "parOf") == "parOf":
            children[link.get("srcId")].append(link.get("destId"))
            has_parent.add(link.get("destId"))

    def lines(point: str, depth: int) -> Iterator[str]:
        if text := texts.pop(point, ""):
            yield f"{'  ' * depth}- {text}".replace("\n", " ")
        for child in children.pop(point, ()):
            yield from lines(child, depth + bool(text))

    roots_first = sorted(texts, key=has_parent.__contains__)
    pictures = map(package.picture, package.related(part, "image"))
    return "\n".join([*(line for point in roots_first for line in lines(point, 0)), *pictures])


def general(number: str) -> str:
    """A stored number as the General format shows it: to 15 digits, without binary noise."""
    if len(number) < 16 and not number.endswith(".0") and "E" not in number:
        return number
    try:
        return number if number.isdigit() else f"{float(number):.15g}"
    except ValueError:
        return number


def formatted(numbers: Iterable[tuple[str, int | str]], *, from_1904: bool = False) -> list[str]:
    """Each stored number as its format displays it, except that dates are ISO 8601.

    A format is a code or the id of a built-in one. Excel's language of formats is large, and anydoc
    implements it but offers it only for workbooks, so the numbers are handed over as a workbook.
    """
    wanted = list(numbers)
    distinct = list(dict.fromkeys(wanted))
    shown: dict[tuple[str, int | str], str] = {}
    for start in range(0, len(distinct), _CELLS_A_CALL):
        batch = distinct[start : start + _CELLS_A_CALL]
        table = parse(_workbook(batch, from_1904), "xlsx").blocks[0].table
        assert table
        slots = (slot for row in table.grid for slot in row[1:-1])
        for number, slot in zip(batch, slots, strict=False):
            blocks = slot.cell.blocks if slot.cell else None
            inlines = blocks[0].content if blocks else None
            shown[number] = (inlines[0].text or "").strip() if inlines else ""
    for value, code in distinct:
        if places := _places_of_seconds(code):
            shown[value, code] = _with_fraction(shown[value, code], value, places)
    return [shown[number] for number in wanted]


@lru_cache(maxsize=256)
def _places_of_seconds(code: int | str) -> int:
    found = re.search(r"s\]?\.(0+)", "mm:ss.0" if code == 47 else str(code), re.IGNORECASE)
    return len(found[1]) if found else 0


def _with_fraction(shown: str, days: str, places: int) -> str:
    """anydoc rounds a time to whole seconds, which would make a race's results all alike."""
    shown += " 00:00:00" * bool(re.fullmatch(r"\d+-\d+-\d+", shown))
    if not re.search(r"\d:\d\d:\d\d$", shown) or float(days) < 0:
        return shown
    seconds, fraction = divmod(round(float(days) * 86400 * 10**places), 10**places)
    if int(shown[-2:]) != seconds % 60:  # it was rounded up, perhaps into the next minute or day
        if "-" in shown:
            shown = str(datetime.fromisoformat(shown) - timedelta(seconds=1))
        else:
            hours = str(seconds // 3600).zfill(shown.index(":"))
            shown = f"{hours}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return f"{shown}.{fraction:0{places}}"


def _workbook(numbers: Sequence[tuple[str, int | str]], from_1904: bool) -> bytes:
    styles = {style: n for n, style in enumerate(dict.fromkeys(style for _, style in numbers), 1)}
    ids = {style: style if isinstance(style, int) else 200 + n for style, n in styles.items()}
    codes = "".join(
        f'<numFmt numFmtId="{id}" formatCode={quoteattr(style)}/>'
        for style, id in ids.items()
        if isinstance(style, str)
    )
    formats = "".join(f'<xf numFmtId="{id}"/>' for id in [0, *ids.values()])
    cells = [f'<c s="{styles[style]}"><v>{escape(value)}</v></c>' for value, style in numbers]
    edge = "<c><v>0</v></c>"  # on both sides of each row, or empty results there would be trimmed
    rows = "".join(
        f"<row>{edge}{''.join(cells[at : at + _CELLS_A_ROW])}{edge}</row>"
        for at in range(0, len(cells), _CELLS_A_ROW)
    )
    main = f'xmlns="{_SCHEMAS}/spreadsheetml/2006/main" xmlns:r="{_RELATIONS}"'
    return zipped(
        {
            "xl/workbook.xml": f'<workbook {main}><workbookPr date1904="{from_1904:d}"/>'
            '<sheets><sheet name="a" r:id="a"/></sheets></workbook>',
            "xl/_rels/workbook.xml.rels": f'<Relationships xmlns="{_SCHEMAS}/package/2006/relationships">'
            f'<Relationship Id="a" Type="{_RELATIONS}/worksheet" Target="a.xml"/></Relationships>',
            "xl/styles.xml": f"<styleSheet {main}><numFmts>{codes}</numFmts>"
            f"<cellXfs>{formats}</cellXfs></styleSheet>",
            "xl/a.xml": f"<worksheet {main}><sheetData>{rows}</sheetData></worksheet>",
        }
    )

"""HTML and EPUB as Markdown.

lxml parses the HTML as leniently as a browser, and what is not displayed is taken out. anydoc then
reads it as the one chapter of an e-book, which is the only form in which it takes HTML. Nothing
that a page links to is fetched.
"""

import base64
import binascii
import posixpath
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote

from lxml import etree

from multimodal_kit.errors import MediaError
from multimodal_kit.media._readers.content import (
    DocumentContent,
    in_font,
    markdown_table,
    one_line,
    scripted,
)
from multimodal_kit.media._readers.css import Declarations, first_font, sheet_declarations, style_of
from multimodal_kit.media._readers.markdown import Markdown, parse, zipped
from multimodal_kit.media._readers.ooxml import Element, Package, first
from multimodal_kit.media._readers.text import decoded

FindPicture = Callable[[str, str], str | None]
"""Takes an image's address and its description, and gives `DocumentContent.picture` if the file has it."""

_UNSEEN = "head", "script", "style", "template", "rp", "datalist", "title", "desc", "annotation"
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_KEPT_ATTRIBUTES = {"href", "colspan", "rowspan", "start", "type", "value", "reversed"}
# anydoc runs the text of these together, so they are replaced by line breaks.
_BOXES = {
    *("div", "section", "article", "header", "footer", "main", "nav", "aside", "center", "figure"),
    *("figcaption", "form", "fieldset", "legend", "address", "dl", "dt", "dd", "details"),
    *("summary", "option", "textarea", "text"),
}
_LISTS = "ul", "ol"
_WITHOUT_TEXT = {"table", "thead", "tbody", "tfoot", "tr", *_LISTS}
_BOOK = {
    "META-INF/container.xml": '<container xmlns="urn:oasis:names:tc:opendocument:xmlns:container">'
    '<rootfiles><rootfile full-path="book.opf"/></rootfiles></container>',
    "book.opf": '<package xmlns="http://www.idpf.org/2007/opf"><manifest>'
    '<item id="a" href="a.xhtml" media-type="application/xhtml+xml"/></manifest>'
    '<spine><itemref idref="a"/></spine></package>',
}
_MAX_DEPTH = 100
_LONG_TABLE = 2000  # rows


def read_html(data: bytes, content: DocumentContent) -> str:
    """A page that shows nothing until its scripts run is given as its source."""
    source, content.code_page = decoded(data)
    return html_text(source, content, titled=True) or source


def read_epub(data: bytes, content: DocumentContent) -> str:
    package = Package(data, content)
    index = first(package.xml("META-INF/container.xml"), "rootfile").get("full-path")
    root, folder = package.xml(index), posixpath.dirname(index)
    items = {i.get("id"): package.resolve(folder, i.get("href", "")) for i in root.iter("{*}item")}
    sealed: set[str] = set()
    if "META-INF/encryption.xml" in package:  # which also lists fonts that are only obfuscated
        references = package.xml("META-INF/encryption.xml").iter("{*}CipherReference")
        sealed = {package.resolve("", each.get("URI", "")) for each in references}

    def picture(chapter: str, address: str, alt: str) -> str | None:
        part = package.resolve(posixpath.dirname(chapter), address)
        return package.picture(part, alt) if part in package else None

    def sheet(chapter: str, address: str) -> str:
        part = package.resolve(posixpath.dirname(chapter), address)
        return decoded(package.read(part))[0] if part in package else ""

    about = (root.findtext(f".//{{*}}{name}") for name in ("title", "creator"))
    texts = [", ".join(filter(None, about))]
    for entry in root.iter("{*}itemref"):
        chapter = items.get(entry.get("idref"), "")
        if chapter in sealed:
            raise MediaError("The e-book is locked with DRM. Use a copy that is not.")
        if chapter not in package:
            texts.append("[Missing]" + content.loss("A chapter is missing from the file."))
            continue
        source = decoded(package.read(chapter))[0]
        # XHTML may close any element at once, and an HTML parser would leave it open.
        source = re.sub(
            r"<(title|script|style|a|span|div|textarea)\b([^<>]*)/>", r"<\1\2></\1>", source
        )
        texts.append(html_text(source, content, partial(picture, chapter), partial(sheet, chapter)))
    return "\n\n".join(filter(None, texts))


def html_text(
    source: str,
    content: DocumentContent,
    find: FindPicture | None = None,
    linked_sheet: Callable[[str], str] | None = None,
    *,
    titled: bool = False,
) -> str:
    parser = etree.HTMLParser(
        encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True
    )
    # Browsers show what follows the end tags, where mail servers add their notices.
    source = re.sub(r"</(?:body|html)\s*>", "", _NOT_XML.sub("", source), flags=re.IGNORECASE)
    root = etree.fromstring(source.encode(), parser) if source.strip() else None
    if root is None:
        return ""
    title = one_line(root.findtext("head/title") or "") if titled else ""
    sheets = [
        each.text or (linked_sheet(each.get("href", "")) if linked_sheet else "")
        for each in root.xpath("//style | //link[@rel = 'stylesheet']")
        if each.get("media") != "print"
    ]
    etree.strip_elements(root, *_UNSEEN, with_tail=False)
    body = etree.Element("body")
    _Copier(content, find, sheet_declarations(root, sheets)).children(root, body, _Inherited())
    page = b'<html xmlns="http://www.w3.org/1999/xhtml">%s</html>' % etree.tostring(body)
    text = Markdown(parse(zipped({**_BOOK, "a.xhtml": page}), "epub"), content).text()
    etree.strip_elements(body, "{*}math", with_tail=False)
    text = content.completed(text, body.itertext())
    return f"{title}\n\n{text}" if text and title not in text[:500] else text


class _Inherited(NamedTuple):
    depth: int = 0
    font: str | None = None
    is_struck: bool = False
    is_preformatted: bool = False
    is_boxed: bool = False
    """Whether the parent lays each child out as a box of its own."""
    is_hidden: bool = False
    """Whether a style sheet hides a table or a list, whose cells or items are yet to be marked."""


class _Copier:
    """Copies what is displayed as well-formed XML, with only the attributes that anydoc needs."""

    def __init__(
        self,
        content: DocumentContent,
        find: FindPicture | None,
        declared: dict[Element, Declarations],
    ) -> None:
        self._content, self._find, self._declared = content, find, declared
        self._line_has_text = False

    def children(self, source: Element, into: Element, outer: _Inherited) -> None:
        self._write(into, source.text, outer)
        for child in source:
            if (text := _stand_in(child, self._content, self._find)) is not None:
                self._write(into, text, _Inherited())
            elif child.tag == "br":
                if not style_of("", self._declared.get(child, ())).is_hidden:
                    self._break(into, outer)
            elif outer.depth < 3 * _MAX_DEPTH:
                self._element(child, into, outer)
            else:  # tags that were never closed
                self._write(into, f" {' '.join(child.itertext())} ", outer)
            self._write(into, child.tail, outer)

    def _element(self, source: Element, into: Element, outer: _Inherited) -> None:
        tag = source.tag
        style = style_of(source.get("style", ""), self._declared.get(source, ()))
        is_hidden = outer.is_hidden or (style.is_hidden and tag != "body")
        inner = _Inherited(
            outer.depth + 1,
            style.font or first_font(source.get("face", "")) or outer.font,
            outer.is_struck or style.is_struck,
            outer.is_preformatted or tag == "pre",
            style.parts_children,
            is_hidden and tag in _WITHOUT_TEXT,
        )
        is_too_deep = outer.depth >= _MAX_DEPTH
        is_box = tag in _BOXES or style.is_block or outer.is_boxed or _is_stray(tag, into)
        is_box |= tag == "tspan" and "x" in source.attrib  # a new line of an SVG's text
        is_box |= is_too_deep and tag in ("p", "li", "td", "th")
        if is_box and self._line_has_text:
            self._break(into, outer)
        copy = into if is_too_deep else _empty_copy(source, into)
        is_inline = not is_box and tag not in ("td", "th")
        script = tag if tag in ("sup", "sub") else style.script if is_inline else None
        # A script or a click may show what a style sheet hides, so that is marked and kept.
        marks = ("[Hidden: ", "]") if is_hidden else script and (f"<{script}>", f"</{script}>")
        if not marks or tag in _WITHOUT_TEXT or not any(map(str.strip, source.itertext())):
            marks = "", ""
        _append(copy, marks[0])
        self.children(source, copy, inner)
        _append(copy, marks[1])
        if is_box and self._line_has_text:
            self._break(into, outer)

    def _write(self, into: Element, text: str | None, outer: _Inherited) -> None:
        if text and not text.isspace():
            text, self._line_has_text = in_font(text, outer.font), True
            into = etree.SubElement(into, "s") if outer.is_struck else into
        _append(into, text)

    def _break(self, into: Element, outer: _Inherited) -> None:
        self._line_has_text = False
        if outer.is_preformatted:
            _append(into, "\n")
        else:
            etree.SubElement(into, "br")


def _is_stray(tag: str, parent: Element) -> bool:
    """Whether it is a list's item or a table's row that stands outside of one."""
    return tag in ("li", "tr") and parent.tag not in _WITHOUT_TEXT


def _empty_copy(source: Element, into: Element) -> Element:
    """Where the contents of `source` go, which is `into` itself if anydoc has no use for its tag."""
    tag = source.tag
    if tag in _BOXES or tag in ("body", "noscript") or not re.fullmatch("[a-z][a-z0-9]*", tag):
        return into
    if tag in _LISTS and into.tag in _LISTS:  # browsers nest it under the item before it
        item = next(into.iterchildren("li", reversed=True), None)
        into = etree.SubElement(into, "li") if item is None else item
    kept = {k: _NOT_XML.sub("", v) for k, v in source.items() if k in _KEPT_ATTRIBUTES}
    return etree.SubElement(into, tag, kept)


def _append(element: Element, text: str | None) -> None:
    if text:
        text = _NOT_XML.sub("", text)
        last = next(reversed(element), None)
        if last is None and not element.text:
            element.text = text
        elif last is not None and not last.tail:
            last.tail = text
        else:
            etree.SubElement(element, "span").text = text


def _stand_in(element: Element, content: DocumentContent, find: FindPicture | None) -> str | None:
    """The text for an element that anydoc is not to read, such as a hidden one, and else `None`."""
    tag = element.tag
    if _is_hidden(element):
        return ""
    if tag in ("img", "image"):
        return content.verbatim(_image(element, content, find))
    if tag == "table" and (table := _long_table(element)):
        return content.verbatim(f"\n\n{table}\n\n")
    if tag == "input":
        kind = element.get("type", "").lower()
        if kind in ("checkbox", "radio"):
            return "[ ] " if element.get("checked") is None else "[x] "
        return "" if kind in ("hidden", "password") else f" {element.get('value', '')} "
    if tag == "select":
        options = element.findall(".//option[@selected]") or element.findall(".//option")[:1]
        return f" {', '.join(option.text or '' for option in options)} "
    if tag in ("iframe", "frame", "video", "audio") and not _is_spacer(element):
        lost = content.loss("A page or recording that is embedded in it was not read.")
        return content.verbatim(f"[Embedded {tag}]{lost}")
    if tag in ("button", "rt"):
        label = one_line("".join(element.itertext()))
        return label and f" [{label}] "
    return None


def _long_table(table: Element) -> str | None:
    """An exported table of plain cells, for which anydoc would need a gigabyte a million cells."""
    rows = table.xpath("tr | */tr")
    if len(rows) < _LONG_TABLE or table.xpath("boolean(.//table | .//img | .//@rowspan[. > 1])"):
        return None

    def cells(row: Element) -> Iterator[str]:
        for cell in row.iterchildren("td", "th"):
            for part in cell.iter("br", "p", "div", "sup", "sub") if len(cell) else ():
                words, is_break = part.text or "", part.tag in ("br", "p", "div")
                part.text = f" {words}" if is_break else scripted(words, part.tag)
            yield one_line("".join(cell.itertext()))
            span = cell.get("colspan", "1")
            yield from [""] * (int(span[:3]) - 1 if span.isdecimal() else 0)

    caption = ("".join(each.itertext()) + "\n\n" for each in table.iterchildren("caption"))
    return "".join(caption) + markdown_table(cells(row) for row in rows if not _is_hidden(row))


def _is_hidden(element: Element) -> bool:
    return element.get("hidden") is not None or style_of(element.get("style", "")).is_hidden


def _is_spacer(element: Element) -> bool:
    return bool({element.get("width"), element.get("height")} & {"0", "1"})


def _image(element: Element, content: DocumentContent, find: FindPicture | None) -> str:
    address = element.get("src") or element.get("xlink:href") or element.get("href") or ""
    alt = one_line(element.get("alt", ""))
    if address.startswith("data:"):
        kind, _, data = address.partition(",")
        try:
            is_base64 = kind.endswith("base64")
            image = base64.b64decode(unquote(data) + "==") if is_base64 else unquote(data).encode()
        except (binascii.Error, ValueError):
            image = b""
        return content.picture_of(image, alt)
    if find and (found := find(address, alt)):
        return found
    if not address or _is_spacer(element):
        return alt
    return f"![{alt}]()" + content.loss("Pictures that it only links to were not fetched.")

"""A Word document as Markdown."""

import re
from collections.abc import Iterator
from io import BytesIO
from typing import Any
from zipfile import ZipFile

import mammoth
from lxml import etree
from markdownify import MarkdownConverter

from .equations import latex

_TEXT_PART = re.compile(r"word/(document|footnotes|endnotes|styles)\d*\.xml")
_STYLES = "u => u\np[style-name='Title'] => h1:fresh"


class _Markdown(MarkdownConverter):
    def convert_u(self, element: Any, text: str, parent_tags: Any) -> str:
        return f"<u>{text}</u>" if text.strip() else text

    def convert_img(self, element: Any, text: str, parent_tags: Any) -> str:
        return f"![{' '.join(element.get('alt', '').split())}](picture)"

    def convert_input(self, element: Any, text: str, parent_tags: Any) -> str:
        return "[x] " if element.has_attr("checked") else "[ ] "

    def convert_td(self, element: Any, text: str, parent_tags: Any) -> str:
        cell: str = super().convert_td(element, text.replace("|", r"\|"), parent_tags)  # type: ignore[misc]
        return cell

    convert_th = convert_td


def sections(data: bytes) -> Iterator[list[str]]:
    unread = mammoth.images.img_element(lambda image: {})
    html = mammoth.convert_to_html(_prepared(data), style_map=_STYLES, convert_image=unread).value
    markdown = _Markdown(
        heading_style="atx",
        sup_symbol="<sup>",  # else ten to the sixth is "106"
        sub_symbol="<sub>",
        escape_underscores=False,
        escape_asterisks=False,
    )
    yield [markdown.convert(html)]


def _prepared(data: bytes) -> BytesIO:
    """A copy of the parts that hold text, without the pictures."""
    out = BytesIO()
    with ZipFile(BytesIO(data)) as archive, ZipFile(out, "w") as copy:
        for name in archive.namelist():
            if name.startswith(("word/", "_rels/", "[")) and name.endswith((".xml", ".rels")):
                part = archive.read(name)
                copy.writestr(name, _mended(part) if _TEXT_PART.fullmatch(name) else part)
    return out


def _mended(part: bytes) -> Any:
    """With what mammoth would drop or fail on put in terms that it knows."""
    root = etree.fromstring(part, etree.XMLParser(resolve_entities=False))
    w = f"{{{etree.QName(root).namespace}}}"  # a "strict" file has another
    for equation in list(root.iter("{*}oMath")):
        text = f"${latex(equation)}$"
        equation.clear()
        equation.tag = f"{w}r"
        etree.SubElement(equation, f"{w}t").text = text
    etree.strip_tags(root, "{*}oMathPara")
    etree.strip_elements(root, f"{w}vMerge")  # Markdown has no row spans, so cells would move left
    for strike in root.iter(f"{w}dstrike"):
        strike.tag = f"{w}strike"
    for style in root.iterfind(f"{w}style"):
        style.attrib.update({f"{w}type": "paragraph", f"{w}styleId": "", **style.attrib})
    return etree.tostring(root, encoding="utf-8")

"""Office's binary formats: DOC, XLS, XLSB and PPT.

Neither library reads the binary formats whole. anydoc has the list numbers, the cell formats and
which rows are hidden; office-oxide has the superscripts, headers, comments, text boxes and where
slides end. So one gives the body, and the other what the first leaves out.
"""

import base64
import json
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal

import anydoc
import office_oxide

from multimodal_kit.media._formats import locked
from multimodal_kit.media._readers.binary import cell_value, doc_as_shown, with_values, xls_as_shown
from multimodal_kit.media._readers.content import (
    SCRIPT_TAGS,
    DocumentContent,
    comment,
    in_font,
    markdown_table,
    missing_from,
    one_line,
    scripted,
    slide_start,
    struck,
)
from multimodal_kit.media._readers.markdown import Markdown, parse
from multimodal_kit.media._readers.ooxml import Package
from multimodal_kit.media._readers.sheets import left_out, sheet_drawings, sheet_text

Node = dict[str, Any]
_MARKS = re.compile("</?su[bp]>|~~")
_DAMAGE = struct.error, OSError, LookupError, ValueError  # the libraries then say what is wrong


def read_doc(data: bytes, content: DocumentContent) -> str:
    values: list[str] = []
    with suppress(*_DAMAGE):
        data = doc_as_shown(data, values)
    return with_values(_doc_text(data, content), values)


def _doc_text(data: bytes, content: DocumentContent) -> str:
    try:
        document = parse(data, "doc")
    except anydoc.ConvertError:  # such as a file of Word 95
        sections = _sections(data, "doc", required=True)
        return "\n\n".join(_blocks(section["elements"], content) for section in sections)
    sections = _sections(data, "doc")
    blocks = [Markdown(document, content, _superscripts(sections)).text().replace("\xad", "")]
    placed = {"", *(base64.b64encode(load()).decode() for load in content.pictures)}
    for section in sections:
        for name, margin in section.items():
            if name.endswith(("header", "footer")) and margin:
                text, kind = _blocks(margin["content"], content), name[-6:]
                if text and not text.isdigit():
                    at = 0 if kind == "header" else len(blocks)
                    blocks.insert(at, f"[{kind.title()}]\n\n{text}\n\n[End of {kind}]")
        for node in section["elements"]:
            floats = node["type"] == "image" and (node.get("data") or "") not in placed
            if floats or node["type"] == "text_box" or node.get("marker") == "comment":
                blocks.append(_blocks([node], content))
    text = "\n\n".join(filter(None, dict.fromkeys(blocks)))
    if not sections:
        return text + content.loss("Any headers, comments and text boxes in it were not read.")
    return content.completed(text, (n["text"] for n in _nodes(sections) if n.get("type") == "text"))


def _superscripts(sections: list[Node]) -> dict[str, Iterator[str]]:
    """The paragraphs that have superscripts, subscripts or struck text, as corrections for `Markdown`."""
    found = defaultdict(list)
    for node in _nodes([section["elements"] for section in sections]):
        if node.get("type") in ("paragraph", "heading"):
            plain = _MARKS.sub("", line := _line(node))
            found[one_line(plain)].append("" if plain == line else line)
    return {plain: iter(lines) for plain, lines in found.items() if any(lines)}


def read_xls(data: bytes, content: DocumentContent) -> str:
    values: list[str] = []
    lost = ""
    with suppress(*_DAMAGE):
        data, has_struck_numbers = xls_as_shown(data, values)
        if has_struck_numbers:
            lost = content.loss("Some of its numbers are struck out, and are not marked as such.")
    return _workbook(data, "xls", content, values) + lost


def read_xlsb(data: bytes, content: DocumentContent) -> str:
    """Its drawings are the same XML as those of an XLSX file."""
    package = Package(data, content)
    text = _workbook(data, "xlsx", content)
    for part in package.related(package.main_part("xl/workbook.bin"), "worksheet", "chartsheet"):
        text += "".join(f"\n{block}\n" for block in sheet_drawings(package, part) if block)
        if package.related(part, "comments") and "[Comment" not in text:
            text += content.loss("Its comments were not read. Save it as XLSX to include them.")
    return text


def _workbook(
    data: bytes,
    format: Literal["xls", "xlsx"],
    content: DocumentContent,
    values: Sequence[str] = (),
) -> str:
    cells = {}
    with suppress(anydoc.ConvertError):  # such as a file of Excel 4
        cells = dict(_tables(data, content))

    def compact(node: Node) -> Node | list[str]:
        """A row becomes its texts as soon as it is parsed, since a cell's nodes take a kilobyte."""
        return _cells(node, content) if "cells" in node else node

    texts, sheets = [], _sections(data, format, required=not cells, each_node=compact)
    for sheet in sheets:
        name, nodes = sheet.get("title") or "", sheet["elements"]
        if sheet.get("hidden"):  # all of a workbook's pictures are listed under its last sheet
            texts += [f"\n{_block(node, content)}\n" for node in nodes if node["type"] == "image"]
            continue
        stored = [row for node in nodes if node["type"] == "table" for row in node["rows"]]
        shown = cells.pop(name.strip(), None) or (stored and cells.pop("", stored))
        hidden = max(sum(map(any, stored)) - sum(map(any, shown)), 0)
        if values:
            shown = [[cell_value(cell, values) for cell in row] for row in shown]
        after = [_block(node, content) for node in nodes if node["type"] != "table"]
        if format == "xls" and name == "Charts" and not stored:
            after.append(content.loss("Only the words of its charts were read."))
        texts.append(sheet_text(name, shown, [left_out(row=hidden), *after]))
    for name, rows in cells.items():
        texts.append(sheet_text(name, ([cell_value(c, values) for c in row] for row in rows)))
    return "".join(texts) + "\n" + left_out(sheet=sum(bool(each.get("hidden")) for each in sheets))


def _tables(data: bytes, content: DocumentContent) -> Iterator[tuple[str, list[list[str]]]]:
    """anydoc's reading of the visible sheets. It gives no name to a workbook's only sheet."""
    document, name = parse(data, "xlsx"), ""
    markdown = Markdown(document, content)
    for block in document.blocks:
        if table := block.table:
            yield name, list(markdown.rows(table))
        else:
            name = markdown.blocks([block]).removeprefix("## ")


def read_ppt(data: bytes, content: DocumentContent) -> str:
    other = None
    with suppress(anydoc.ConvertError):
        other = Markdown(parse(data, "ppt"), content).text()
    blocks = []
    slides = _sections(data, "ppt", required=other is None)
    for number, slide in enumerate(slides, 1):
        blocks += [slide_start(number, hidden=bool(slide.get("hidden")))]
        blocks += [_blocks(slide["elements"], content)]
        if notes := _blocks(slide.get("speaker_notes") or [], content):
            blocks.append(f"### Notes:\n{notes}")
    if not blocks:
        return other or ""
    text = "\n\n".join(filter(None, blocks))
    lines = (
        re.sub(r"^[\s>#-]*(\w{1,4}[.)] )?|[*~]", "", line) for line in (other or "").split("\n")
    )
    stored = "".join(
        node.get("text", "\n") for node in _nodes(slides)
    )  # as anydoc has it, unmarked
    return content.completed(text, missing_from(f"{stored}\n{text}", lines))


def _sections(
    data: bytes,
    format: Literal["doc", "xls", "xlsx", "ppt"],
    *,
    required: bool = False,
    each_node: Callable[[Node], object] | None = None,
) -> list[Node]:
    """office-oxide's reading of a file: its sections, sheets or slides."""
    try:
        tree = office_oxide.Document.from_bytes(data, format).to_ir_json()
    except office_oxide.OfficeOxideError as error:
        if re.search("encrypt|password", str(error), re.IGNORECASE):
            raise locked() from None
        if required:
            raise
        return []
    sections: list[Node] = json.loads(tree, object_hook=each_node)["sections"]
    return sections


def _nodes(value: object) -> Iterator[Node]:
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            if isinstance(child, dict | list):
                yield from _nodes(child)


def _line(node: Node) -> str:
    text = ""
    for run in node.get("content") or ():
        words = in_font(run.get("text", "\n" * (run["type"] == "line_break")), run.get("font_name"))
        words = words.replace("\xad", "")
        words = struck(words) if run.get("strikethrough") else words
        text += scripted(words, SCRIPT_TAGS.get(run.get("vertical_align")))
    return text.strip()


def _cells(row: Node | list[str], content: DocumentContent) -> list[str]:
    if isinstance(row, list):  # in a workbook, rows are texts already
        return row
    cells = []
    for cell in row["cells"]:
        cells += [_blocks(cell.get("content") or [], content)] + [""] * (cell["col_span"] - 1)
    return cells


def _blocks(nodes: list[Node], content: DocumentContent) -> str:
    return "\n".join(filter(None, (_block(node, content) for node in nodes)))


def _block(node: Node, content: DocumentContent) -> str:
    kind = node["type"]
    if kind in ("paragraph", "heading"):
        text = _line(node)
        return f"{'#' * node['level']} {text}" if text and kind == "heading" else text
    if kind == "table":
        return f"\n{markdown_table(_cells(row, content) for row in node['rows'])}\n"
    if kind == "list":
        lines = []
        for number, item in enumerate(node["items"], node.get("start_number") or 1):
            nested = [{"type": "list", **item["nested"]}] if item.get("nested") else []
            text = _blocks([*item["content"], *nested], content).replace("\n", "\n  ")
            lines.append(f"{number}. {text}" if node.get("ordered") else f"- {text}")
        return "\n".join(lines)
    if kind == "image":
        alt = node.get("alt_text") or ""
        if node.get("data"):
            return content.picture_of(base64.b64decode(node["data"]), alt)
        return f"![{one_line(alt)}]()" + content.loss(
            "An object that is embedded in it was not read."
        )
    inner = node.get("content")
    text = _blocks(inner, content) if isinstance(inner, list) else inner or ""
    if kind == "endnote" and "author" in node:
        cell = re.match(r"[A-Z]+\d+", node.get("marker") or "")
        return comment(node["author"], text, cell[0] if cell else "")
    return text

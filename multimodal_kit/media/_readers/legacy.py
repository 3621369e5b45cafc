"""Office's binary formats: DOC, XLS, XLSB and PPT.

Neither library reads the binary formats whole. anydoc has the list numbers, the cell formats and
which rows are hidden; office-oxide has the superscripts, headers, comments, text boxes and where
slides end. So one gives the body, and the other what the first leaves out.
"""

import base64
import re
import struct
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from typing import Any, Literal

import anydoc
import office_oxide
import olefile

from multimodal_kit.media._formats import locked
from multimodal_kit.media._readers.content import (
    SCRIPT_TAGS,
    DocumentContent,
    comment,
    in_font,
    is_symbol_font,
    markdown_table,
    missing_from,
    one_line,
    scripted,
    slide_start,
)
from multimodal_kit.media._readers.markdown import Markdown, parse
from multimodal_kit.media._readers.ooxml import Package
from multimodal_kit.media._readers.sheets import left_out, sheet_drawings, sheet_text

Node = dict[str, Any]
_SCRIPT_TAG = re.compile("</?su[bp]>")


def read_doc(data: bytes, content: DocumentContent) -> str:
    with suppress(struct.error, OSError, IndexError, ValueError):  # anydoc says what is wrong
        data = _with_characters_as_shown(data)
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
    """The paragraphs that have superscripts or subscripts, as corrections for `Markdown`."""
    found = defaultdict(list)
    for node in _nodes([section["elements"] for section in sections]):
        if node.get("type") in ("paragraph", "heading"):
            plain = _SCRIPT_TAG.sub("", line := _line(node))
            found[one_line(plain)].append("" if plain == line else line)
    return {plain: iter(lines) for plain, lines in found.items() if any(lines)}


def read_xls(data: bytes, content: DocumentContent) -> str:
    return _workbook(data, "xls", content)


def read_xlsb(data: bytes, content: DocumentContent) -> str:
    """Its drawings are the same XML as those of an XLSX file."""
    package = Package(data, content)
    text = _workbook(data, "xlsx", content)
    for part in package.related(package.main_part("xl/workbook.bin"), "worksheet", "chartsheet"):
        text += "".join(f"\n{block}\n" for block in sheet_drawings(package, part) if block)
        if package.related(part, "comments") and "[Comment" not in text:
            text += content.loss("Its comments were not read. Save it as XLSX to include them.")
    return text


def _workbook(data: bytes, format: Literal["xls", "xlsx"], content: DocumentContent) -> str:
    cells = {}
    with suppress(anydoc.ConvertError):  # such as a file of Excel 4
        cells = dict(_tables(data, content))
    texts, sheets = [], _sections(data, format, required=not cells)
    for sheet in sheets:
        name, nodes = sheet.get("title") or "", sheet["elements"]
        if sheet.get("hidden"):  # all of a workbook's pictures are listed under its last sheet
            texts += [f"\n{_block(node, content)}\n" for node in nodes if node["type"] == "image"]
            continue
        stored = [row for node in nodes if node["type"] == "table" for row in _rows(node, content)]
        shown = cells.pop(name.strip(), None) or (stored and cells.pop("", stored))
        hidden = max(sum(map(any, stored)) - sum(map(any, shown)), 0)
        after = [_block(node, content) for node in nodes if node["type"] != "table"]
        if format == "xls" and name == "Charts" and not stored:
            after.append(content.loss("Only the words of its charts were read."))
        texts.append(sheet_text(name, shown, [left_out(row=hidden), *after]))
    texts += [sheet_text(name, rows) for name, rows in cells.items()]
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
    for number, slide in enumerate(_sections(data, "ppt", required=other is None), 1):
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
    return content.completed(text, missing_from(_SCRIPT_TAG.sub("", text), lines))


def _sections(
    data: bytes, format: Literal["doc", "xls", "xlsx", "ppt"], *, required: bool = False
) -> list[Node]:
    """office-oxide's reading of a file: its sections, sheets or slides."""
    try:
        sections: list[Node] = office_oxide.Document.from_bytes(data, format).to_ir()["sections"]
    except office_oxide.OfficeOxideError as error:
        if re.search("encrypt|password", str(error), re.IGNORECASE):
            raise locked() from None
        if required:
            raise
        return []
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
        text += scripted(words, SCRIPT_TAGS.get(run.get("vertical_align")))
    return text.replace("\xad", "").strip()


def _rows(table: Node, content: DocumentContent) -> Iterator[list[str]]:
    for row in table["rows"]:
        cells = []
        for cell in row["cells"]:
            cells += [_blocks(cell.get("content") or [], content)] + [""] * (cell["col_span"] - 1)
        yield cells


def _blocks(nodes: list[Node], content: DocumentContent) -> str:
    return "\n".join(filter(None, (_block(node, content) for node in nodes)))


def _block(node: Node, content: DocumentContent) -> str:
    kind = node["type"]
    if kind in ("paragraph", "heading"):
        text = _line(node)
        return f"{'#' * node['level']} {text}" if text and kind == "heading" else text
    if kind == "table":
        return f"\n{markdown_table(_rows(node, content))}\n"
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


def _with_characters_as_shown(data: bytes) -> bytes:
    """A DOC file in which hidden text is blanked and symbol fonts' letters are what they draw.

    Neither library looks at fonts. The structures are those of Microsoft's [MS-DOC].
    """
    with olefile.OleFileIO(copy := BytesIO(data), write_mode=True) as file:
        text = bytearray(file.openstream("WordDocument").read())
        table = file.openstream("1Table" if text[11] & 2 else "0Table").read()
        if text[11] & 1 or struct.unpack_from("<H", text, 2)[0] < 0xC1:  # locked, or before Word 97
            return data
        runs, fonts, pieces = (
            table[start : start + size]
            for start, size in (struct.unpack_from("<II", text, at) for at in (0xFA, 0x112, 0x1A2))
        )
        names, widths, before = _font_names(fonts), _character_widths(pieces), bytes(text)
        for start, end, settings in _formatted_runs(before, runs):
            width = widths[max(bisect_right(widths, (start, 2)) - 1, 0)][1]
            encoding = "utf-16-le" if width == 2 else "cp1252"
            symbol, font = settings.get(0x6A09), settings.get(0x4A4F)
            name = names.get(int.from_bytes((symbol or font or b"\xff\xff")[:2], "little"))
            is_hidden = settings.get(0x083C) in (b"\x01", b"\x81")
            if is_hidden or is_symbol_font(name):
                old = text[start:end].decode(encoding, "replace")
                sign = symbol[2:].decode("utf-16-le", "replace") if symbol else ""
                # Soft hyphens are dropped afterwards. Control characters mark cells and fields.
                shown = "".join(
                    c if c < " " else "\xad" if is_hidden else in_font(sign or c, name) for c in old
                )
                shown = shown if width == 2 else shown.replace("μ", "\xb5")
                if len(encoded := shown.encode(encoding, "replace")) == end - start:
                    text[start:end] = encoded
        if text == before:
            return data
        file.write_stream("WordDocument", bytes(text))
        return copy.getvalue()


def _font_names(table: bytes) -> dict[int, str]:
    names, at = dict[int, str](), 4
    while at < len(table):
        name = table[at + 40 : at + 1 + table[at]].decode("utf-16-le", "replace")
        names[len(names)], at = name.partition("\0")[0], at + 1 + table[at]
    return names


def _character_widths(table: bytes) -> list[tuple[int, int]]:
    """Where each piece of the text starts, and how many bytes each of its characters takes."""
    while table[0] == 1:
        table = table[3 + int.from_bytes(table[1:3], "little") :]
    count = (len(table) - 9) // 12
    starts = (struct.unpack_from("<I", table, 11 + 4 * count + 8 * n)[0] for n in range(count))
    return sorted(((at - 2**30) // 2, 1) if at & 2**30 else (at, 2) for at in starts)


def _formatted_runs(text: bytes, index: bytes) -> Iterator[tuple[int, int, dict[int, bytes]]]:
    """The first and last byte of each run that has formatting of its own, and its settings."""
    for (number,) in struct.iter_unpack("<I", index[(len(index) + 4) // 2 :]):
        page = text[number * 512 : number * 512 + 512]
        bounds = struct.unpack_from(f"<{page[511] + 1}I", page)
        for n in range(page[511]):
            if at := 2 * page[4 * len(bounds) + n]:
                rest, settings = page[at + 1 : at + 1 + page[at]], {}
                while len(rest) > 2:
                    code = int.from_bytes(rest[:2], "little")
                    size = (1, 1, 2, 4, 2, 2, rest[2] + 1, 3)[code >> 13]
                    settings[code], rest = rest[2 : 2 + size], rest[2 + size :]
                yield bounds[n], bounds[n + 1], settings

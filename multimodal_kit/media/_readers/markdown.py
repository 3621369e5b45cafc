"""anydoc's model of a document, written as Markdown.

anydoc has a Markdown writer of its own, but that leaves out where pictures stand, and escapes
punctuation, which costs tokens and changes what a model quotes.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from io import BytesIO
from itertools import groupby
from zipfile import ZipFile

import anydoc

from multimodal_kit.errors import MediaLimitError
from multimodal_kit.media._formats import locked
from multimodal_kit.media._readers.content import (
    TOKEN,
    DocumentContent,
    markdown_table,
    numeral,
    one_line,
)

LIST_ITEM = "\ufdd3"
"""Starts a paragraph that a reader has numbered itself, and that follows the last with no gap."""
_NUMERALS = {
    "lower_alpha": "lowerLetter",
    "upper_alpha": "upperLetter",
    "lower_roman": "lowerRoman",
    "upper_roman": "upperRoman",
}


def parse(data: bytes, format: anydoc.Format) -> anydoc.Document:
    try:
        return anydoc.to_document(data, format)
    except anydoc.EncryptedError:
        raise locked() from None
    except anydoc.ResourceLimitError as error:
        raise MediaLimitError(
            f"The document is too large or too deeply nested to read ({error}). Split it, or "
            "save it as a PDF."
        ) from None


def zipped(parts: Mapping[str, bytes | str]) -> bytes:
    """A package for anydoc to read. It is not compressed, since it never leaves memory."""
    with ZipFile(out := BytesIO(), "w") as archive:
        for name, data in parts.items():
            archive.writestr(name, data)
    return out.getvalue()


class Markdown:
    def __init__(
        self,
        document: anydoc.Document,
        content: DocumentContent,
        corrections: Mapping[str, Iterator[str]] | None = None,
        note_numbers: dict[str | None, int] | None = None,
    ) -> None:
        """`corrections` gives, by their plain text, what to write for some paragraphs, in order.

        The parts of one document share their `note_numbers`.
        """
        self._document, self._content, self._corrections = document, content, corrections
        self._assets = document.assets
        self._notes = {} if note_numbers is None else note_numbers

    def text(self) -> str:
        blocks = [self.blocks(self._document.blocks)]
        for note in self._document.notes:
            if body := self.blocks(note.blocks):
                blocks.append(f"[^{self._note_number(note.id)}]: {body}")
        return "\n\n".join(blocks)

    def blocks(self, blocks: Iterable[anydoc.Block], gap: str = "\n\n") -> str:
        out, in_list = [], False
        for block in blocks:
            text = self._block(block)
            is_item = text.startswith(LIST_ITEM)
            if text.strip():
                out += ["\n" if is_item and in_list else gap, text.replace(LIST_ITEM, "")]
                in_list = is_item
        return "".join(out[1:])

    def rows(self, table: anydoc.Table) -> Iterator[list[str]]:
        """A merged cell's text stands in its first position, and the others are empty."""
        for row in table.grid:
            yield [self.blocks(cell.blocks, "\n") if (cell := slot.cell) else "" for slot in row]

    def _block(self, block: anydoc.Block) -> str:
        kind = block.kind
        if kind == "paragraph":
            return self._paragraph(block.content or [])
        if kind == "heading":
            text = self._paragraph(block.content or []).replace(LIST_ITEM, "").strip()
            return text and f"{'#' * min(block.level or 1, 6)} {text}"
        if table := block.table:
            return self._table(table)
        if items := block.list:
            return "\n".join(self._items(items))
        if kind == "block_quote":
            quoted = self.blocks(block.blocks or [])
            return quoted and "> " + quoted.replace("\n", "\n> ")
        if kind == "code_block":
            return f"```{block.lang or ''}\n{self._content.expand(block.text or '')}\n```"
        return f"$${block.text}$$" if kind == "math" else "---"

    def _items(self, items: anydoc.List) -> Iterator[str]:
        style = _NUMERALS.get(items.marker, "decimal")
        for number, item in enumerate(items.items, items.start):
            label = "-" if items.marker == "bullet" else f"{numeral(number, style)}."
            text = self.blocks(item.blocks, "\n").replace("\n", "\n  ")
            if text:
                yield f"{item.marker_label or label} {text}"

    def _table(self, table: anydoc.Table) -> str:
        rows = [row for row in self.rows(table) if any(row)]
        # Mails and web pages use tables for layout, and those are written as the blocks they hold.
        if all(len(row) == 1 for row in rows):
            return "\n\n".join(row[0] for row in rows)
        if 2 * sum(map(_holds_a_table, rows)) < len(rows):
            return markdown_table(rows)
        parts: list[str] = []
        for nests, group in groupby(rows, _holds_a_table):
            run = list(group)
            parts += (
                [cell for row in run for cell in row if cell] if nests else [markdown_table(run)]
            )
        return "\n\n".join(parts)

    def _paragraph(self, inlines: Sequence[anydoc.Inline]) -> str:
        found = self._corrections and self._corrections.get(one_line(_plain(inlines)))
        if found and (text := next(found, "")):
            others = (inline for inline in inlines if inline.kind in ("image", "note_ref"))
            return text + "".join(map(self._inline, others))
        return self._content.expand(self._inlines(inlines).strip())

    def _inlines(self, inlines: Sequence[anydoc.Inline]) -> str:
        out, run, run_marks = [], "", ""
        for inline in inlines:
            if style := inline.style:
                text = inline.text or ""
                marks = "" if TOKEN in text else _marks(style)
            else:
                text, marks = self._inline(inline), ""
            if text and marks != run_marks:
                out.append(_emphasised(run, run_marks))
                run, run_marks = "", marks
            run += text
        return "".join(out) + _emphasised(run, run_marks)

    def _inline(self, inline: anydoc.Inline) -> str:
        kind = inline.kind
        if target := inline.target:
            text = self._inlines(inline.content or [])
            is_useful = target.kind == "external" and not target.value.startswith("javascript:")
            if is_useful and text.strip() != target.value.removeprefix("mailto:"):
                return f"[{text}]({target.value})"
            return text
        if source := inline.source:
            if source.asset_id is None:
                return f"![{one_line(inline.alt or '')}]({source.url or ''})"
            return self._content.picture_of(self._assets[source.asset_id].data, inline.alt or "")
        if kind == "note_ref":
            return f"[^{self._note_number(inline.note_id)}]"
        if kind == "checkbox":
            return "[x] " if inline.checked else "[ ] "
        if kind == "math":
            return f"${inline.text}$"
        return "\n" if kind == "line_break" else ""

    def _note_number(self, note: str | None) -> int:
        return self._notes.setdefault(note, len(self._notes) + 1)


def _holds_a_table(row: Sequence[str]) -> bool:
    return any("\n| --- |" in cell for cell in row)


def _plain(inlines: Iterable[anydoc.Inline]) -> str:
    return "".join(
        " " if each.kind == "line_break" else each.text or _plain(each.content or [])
        for each in inlines
    ).replace("\xad", "")


def _marks(style: anydoc.Style) -> str:
    return "~~" * style.strike + "**" * style.bold + "*" * style.italic + "`" * style.code


def _emphasised(text: str, marks: str) -> str:
    if not (marks and (core := text.strip())):
        return text
    return text.replace(core, f"{marks}{core}{marks[::-1]}", 1)

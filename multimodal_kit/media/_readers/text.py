"""Text files and Jupyter notebooks. These need no extra."""

import base64
import json
import re
from collections.abc import Iterator
from typing import Any

import chardet

from multimodal_kit.media._readers.content import DocumentContent

_DECLARATION = re.compile(
    rb"\A(\xef\xbb\xbf|\xff\xfe|\0{0,2}\xfe\xff)|<(\?xml|meta)[^<>]*(encoding|charset)=", re.I
)
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_INLINE_PICTURE = re.compile(r"!\[([^\[\]\n]*)\]\(data:image/[\w.+-]+;base64,([\w+/=]+)\)")


def decoded(data: bytes) -> tuple[str, str | None]:
    """The text, and the encoding that was chosen for it if the file does not make that plain."""
    # The DOS, Mac and mainframe code pages of the other eras would win some short Windows files.
    era = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO
    found = chardet.detect(data, encoding_era=era, max_bytes=len(data) or 1, prefer_superset=True)
    encoding = found["encoding"] or "utf-8"
    text = data.decode(encoding, "replace")
    says_which = found["encoding"] and (
        encoding.lower() == "utf-8" or _DECLARATION.search(data, 0, 1024)
    )
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "")  # exports pad with NUL
    return text, None if says_which or text.isascii() else encoding


def read_notebook(data: bytes, content: DocumentContent) -> str:
    notebook = json.loads(data)
    language = notebook.get("metadata", {}).get("language_info", {}).get("name", "")
    sheets = notebook.get("worksheets") or [notebook]  # format 3 had worksheets
    cells = (cell for sheet in sheets for cell in sheet["cells"])
    return "\n\n".join(text for cell in cells for text in _cell(cell, language, content) if text)


def _cell(cell: dict[str, Any], language: str, content: DocumentContent) -> Iterator[str]:
    source = _joined(cell.get("source") or cell.get("input"))
    if cell.get("cell_type") != "code":
        yield _INLINE_PICTURE.sub(
            lambda m: content.picture_of(base64.b64decode(m[2]), m[1]), source
        )
        yield from (_shown(forms, content) for forms in (cell.get("attachments") or {}).values())
        return
    yield source and f"```{language}\n{source}\n```"
    for output in cell.get("outputs", ()):
        if "ename" in output:
            text = "\n".join(
                output.get("traceback") or [f"{output['ename']}: {output.get('evalue')}"]
            )
        else:
            text = _shown(
                output.get("data")
                or {"text/plain": output.get("text"), "image/png": output.get("png")},
                content,
            )
        yield text and f"Output:\n{_COLOURS.sub('', text).rstrip()}"


def _shown(forms: dict[str, Any], content: DocumentContent) -> str:
    """The most telling of the forms in which a notebook keeps one output."""
    for kind, value in forms.items():
        if kind.startswith("image/") and (data := _joined(value)):
            return content.picture_of(data.encode() if "svg" in kind else base64.b64decode(data))
    plain = _joined(
        forms.get("text/markdown") or forms.get("text/latex") or forms.get("text/plain")
    )
    if plain and not (plain.startswith("<") and plain.rstrip().endswith(">")):  # not a mere repr
        return plain
    if "text/html" in forms and "<script" not in (html := _joined(forms["text/html"])):
        return content.embedded(f"<html>{html}".encode())
    if any(not kind.startswith("text/plain") and value for kind, value in forms.items()):
        return (plain or "[Interactive output]") + content.loss(
            "An interactive output was not read."
        )
    return plain


def _joined(lines: str | list[str] | None) -> str:
    return "".join(lines or "")

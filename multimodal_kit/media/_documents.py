"""Any document as numbered pages of text."""

import re
from collections.abc import Iterator
from typing import BinaryIO

from multimodal_kit.limits import Limits
from multimodal_kit.media._checks import check_limit
from multimodal_kit.media._page import Page
from multimodal_kit.media._types import HEAD_BYTES, OFFICE, PDF

_PAGE_CHARACTERS = 3000
_WIDE = re.compile(rb"\A\xff\xfe|\A\0{0,2}\xfe\xff|(?:[^\0]\0){4}")  # UTF-16 or UTF-32
# Unicode, and the code pages of Windows that can be told apart even in a short file.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1251", "gb18030", "big5hkscs", "cp932", "cp949"),
)


def count_pages(file: BinaryIO, mime_type: str, limits: Limits) -> int:
    if mime_type == PDF:
        from multimodal_kit.media._pdf import page_count

        check_limit(pages := page_count(file), "pages", limits, "max_pages")
        return pages
    if mime_type in OFFICE:
        from multimodal_kit.media._office import unpacked_size

        check_limit(unpacked_size(file), "bytes when unpacked", limits, "max_decoded_bytes")
    return len(document_pages(file, mime_type))


def document_pages(file: BinaryIO, mime_type: str) -> list[Page]:
    """A PDF's own pages. Other documents are cut at line ends; a slide or a sheet starts a page."""
    if mime_type == PDF:
        from multimodal_kit.media._pdf import read_pages

        return read_pages(file)
    file.seek(0)
    if mime_type not in OFFICE:
        return _text_pages(file.read())
    from multimodal_kit.media._office import has_drawings, sections

    pages = [page for text in sections(file, mime_type) for page in _paged(text)] or [""]
    unplaced = has_drawings(file) and not any("![" in page for page in pages)
    return [
        Page(page, pictured="![" in page or (unplaced and not n)) for n, page in enumerate(pages)
    ]


def _text_pages(data: bytes) -> list[Page]:
    import chardet

    if not _WIDE.search(data, 0, HEAD_BYTES):
        data = data.replace(b"\0", b"")  # an export's padding
    encoding = str(
        chardet.detect(data, max_bytes=len(data), include_encodings=_ENCODINGS)["encoding"]
        or "utf-8"
    )
    text = data.decode(encoding, "replace").replace("\r\n", "\n").replace("\r", "\n")
    guess = None if encoding.lower().startswith(("utf", "ascii")) else encoding
    return [Page(page, code_page=guess) for page in _paged(text)] or [Page("")]


def _paged(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = start + _PAGE_CHARACTERS
        if end < len(text):
            half = end - _PAGE_CHARACTERS // 2
            end = text.rfind("\n", half, end) + 1 or text.rfind(" ", half, end) + 1 or end
        yield text[start:end]
        start = end

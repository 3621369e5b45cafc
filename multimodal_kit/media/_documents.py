"""Any document as numbered pages of text."""

import zipfile
from contextlib import closing
from typing import BinaryIO

from multimodal_kit._imports import needs_extra
from multimodal_kit.limits import Limits
from multimodal_kit.media import _converters, _worker
from multimodal_kit.media._formats import DOCX, PDF, PPTX, XLSX, Page, check_limit, decoding

_CONVERTERS = {DOCX: "word", XLSX: "sheets", PPTX: "slides"}
_QUICK_TEXT = 2_000_000  # bytes, which take a few milliseconds


def document_pages(
    file: BinaryIO,
    mime_type: str,
    limits: Limits = Limits(),  # noqa: B008 (frozen)
) -> list[Page]:
    """A PDF's own pages. Other documents are cut at line ends; a slide or a sheet starts a page."""
    if mime_type == PDF:
        from multimodal_kit.media._pdf import read_pages

        return read_pages(file)
    if mime_type not in _CONVERTERS:
        return _converted(file, "text", limits)
    with decoding("Office file"), zipfile.ZipFile(file) as archive:
        members = archive.infolist()
    unpacked = sum(member.file_size for member in members)
    check_limit(unpacked, "bytes when unpacked", limits, "max_decoded_bytes")
    pages = _converted(file, _CONVERTERS[mime_type], limits)
    folders = "word/media/", "xl/media/", "xl/charts/"
    has_drawings = any(member.filename.startswith(folders) for member in members)
    pictured = {n for n, page in enumerate(pages) if "](picture)" in page.text}
    pictured = pictured or ({0} if has_drawings else set())  # where they are is not known
    return [page._replace(pictured=n in pictured) for n, page in enumerate(pages)]


def _converted(file: BinaryIO, converter: str, limits: Limits) -> list[Page]:
    file.seek(0)
    data, pages, characters = file.read(), [], 0
    is_quick = converter == "text" and len(data) <= _QUICK_TEXT
    if is_quick or not _worker.can_start():
        found = _converters.convert(converter, data)
    else:
        found = _worker.convert(converter, data, limits.conversion_timeout)
    with decoding("document"), needs_extra("office", "Reading an Office file"), closing(found):
        for text, code_page in found:
            characters += len(text)  # cells can repeat one long text without end
            check_limit(characters, "characters or more", limits, "max_decoded_bytes")
            pages.append(Page(text, code_page=code_page))
    return pages or [Page("")]

"""The check that every file passes on its way in."""

import os
from collections.abc import Callable
from typing import BinaryIO

from multimodal_kit.errors import LimitError, MediaError
from multimodal_kit.limits import Limits
from multimodal_kit.media import _formats
from multimodal_kit.media._formats import Page, check_limit
from multimodal_kit.messages import Measures

_OLD_OFFICE = b"\xd0\xcf\x11\xe0"  # also the wrapper of a new Office file that has a password


def inspect(
    file: BinaryIO,
    *,
    filename: str | None = None,
    mime_type: str | None = None,
    limits: Limits = Limits(),  # noqa: B008 (frozen)
    on_pages: Callable[[list[Page]], object] | None = None,
) -> Measures:
    """Find what a seekable file is and measure it. Content beats `filename` and `mime_type`.

    Raises `MediaError` if it is empty, cut off, damaged or locked, and `MediaLimitError` if it is
    past one of `limits`. A type that the library cannot read has the kind `"file"`. The file is
    left open, at its start. An Office file's pages take work to count, so `on_pages` gets them.
    """
    size = file.seek(0, os.SEEK_END)
    if not size:
        raise MediaError("The file is empty (0 bytes). Save or download it again.")
    check_limit(size, "bytes", limits, "max_bytes")
    claimed = _formats.claimed_type(filename, mime_type)
    try:
        found = _measure(file, size, _identify(file, claimed), limits, on_pages)
    except MediaError as error:
        if isinstance(error, LimitError) or not _is_chance_frame(file, claimed):
            raise
        found = Measures(kind="file", mime_type=_formats.UNKNOWN)
    finally:
        file.seek(0)
    check_limit(found.duration or 0, "seconds", limits, "max_duration")
    return found


def _is_chance_frame(file: BinaryIO, claimed: str) -> bool:
    """One binary file in 13,000 starts as a frame of MP3 or AAC does, with twelve set bits."""
    file.seek(0)
    return claimed not in _formats.READABLE and b"\xff\xf0" <= file.read(2) < b"\xff\xfe"


def _identify(file: BinaryIO, claimed: str) -> str:
    found = _formats.content_type(file)
    if found == _formats.SVG and claimed in ("text/markdown", "text/html"):  # it opens with a logo
        return claimed
    if found in _formats.READABLE:
        return found
    head = file.read(_formats.HEAD_BYTES)
    file.seek(0)
    if claimed in _formats.OFFICE and head.startswith(_OLD_OFFICE):
        raise MediaError(
            "The Office file is locked with a password, or is an old format under a new name. "
            "Save a copy with no password, as DOCX, XLSX or PPTX."
        )
    if found or claimed in _formats.RECORDINGS:  # some recordings start with no signature
        return found or claimed
    if claimed == _formats.PDF and b"%PDF-" in head[:1024]:  # viewers skip what a server put first
        return claimed
    if claimed in _formats.READABLE:
        raise MediaError(
            f"The file is called {claimed}, but its content is not. It may be damaged, or an "
            "error page. Save or download it again."
        )
    if _formats.is_text_type(claimed):
        head = head.replace(b"\0", b"")  # padding in an export, or UTF-16 with no mark
    if head and _formats.is_text(head):
        return claimed if claimed in _formats.TEXTS.values() else "text/plain"
    return _formats.UNKNOWN if _formats.is_text_type(claimed) else claimed


def _measure(
    file: BinaryIO,
    size: int,
    mime_type: str,
    limits: Limits,
    on_pages: Callable[[list[Page]], object] | None,
) -> Measures:
    if mime_type in _formats.RECORDINGS:
        from multimodal_kit.media._wav import measure_wav

        if mime_type == "audio/wav" and (found := measure_wav(file, size)):
            return found
        from multimodal_kit.media._recordings import measure_recording

        return measure_recording(file, mime_type, limits)
    if mime_type not in _formats.READABLE and not _formats.is_text_type(mime_type):
        return Measures(kind="file", mime_type=mime_type)
    check_limit(size, "bytes", limits, "max_decoded_bytes")
    if mime_type.startswith("image/"):
        from multimodal_kit.media._image_files import measure_image

        return measure_image(file.read(), mime_type, limits)
    if mime_type == _formats.PDF:
        from multimodal_kit.media._pdf import page_count

        check_limit(count := page_count(file, limits), "pages", limits, "max_pages")
        return Measures(kind="document", mime_type=mime_type, pages=count)
    from multimodal_kit.media._documents import document_pages

    pages = document_pages(file, mime_type, limits)
    if on_pages and mime_type in _formats.OFFICE:
        on_pages(pages)
    return Measures(kind="document", mime_type=mime_type, pages=len(pages))

"""What a file of any kind is: the check that it passes on its way in, and its thumbnail."""

import os
from collections.abc import Callable
from typing import BinaryIO

from multimodal_kit.errors import LimitError, MediaError
from multimodal_kit.limits import Limits
from multimodal_kit.media import _formats
from multimodal_kit.media._formats import Cut, Page, check_limit
from multimodal_kit.messages import Attachment, Measures, Size
from multimodal_kit.messages.capabilities import scaled

_NEEDS_READER = {*_formats.READERS, _formats.COMPOUND_FILE}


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
    left open, at its start. Counting a document's pages can take reading them all, and then
    `on_pages` gets them.
    """
    size = file.seek(0, os.SEEK_END)
    if not size:
        raise MediaError("The file is empty (0 bytes). Save or download it again.")
    check_limit(size, "bytes", limits, "max_bytes")
    claimed = _formats.claimed_type(filename, mime_type)
    try:
        identified = _identify(file, claimed)
        if not (filename or mime_type) and identified == "text/plain":
            identified = _formats.HTML if _formats.is_html(file.read(1024)) else identified
        found = _measure_with_reader(
            file, size, identified, filename, limits, on_pages
        ) or _measure(file, size, identified, limits)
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
    return claimed not in _formats.HAVE_SIGNATURES and b"\xff\xf0" <= file.read(2) < b"\xff\xfe"


def _identify(file: BinaryIO, claimed: str) -> str:
    found = _formats.content_type(file)
    if found == _formats.SVG and claimed in ("text/markdown", "text/html"):  # it opens with a logo
        return claimed
    if found in _formats.HAVE_SIGNATURES:
        return found
    head = file.read(_formats.HEAD_BYTES)
    file.seek(0)
    if found or claimed in _formats.RECORDINGS:  # some recordings start with no signature
        return found or claimed
    if claimed == _formats.PDF and b"%PDF-" in head[:1024]:  # viewers skip what a server put first
        return claimed
    is_cut_off = claimed in _formats.OTHER_OFFICE and not _formats.is_text(head)
    if claimed in _formats.HAVE_SIGNATURES or is_cut_off:
        raise MediaError(
            f"The file is called {claimed}, but its content is not. It may be damaged, or an "
            "error page. Save or download it again."
        )
    if marked_up := _marked_up_type(head, claimed):
        return marked_up
    if _formats.is_text_type(claimed):
        head = head.replace(b"\0", b"")  # padding in an export, or UTF-16 with no mark
    if head and _formats.is_text(head):
        return claimed if claimed in _formats.TEXTS.values() else "text/plain"
    return (
        _formats.UNKNOWN if _formats.is_text_type(claimed) or claimed in _NEEDS_READER else claimed
    )


def _marked_up_type(head: bytes, claimed: str) -> str | None:
    """Web applications export HTML under the names of Word's and Excel's files."""
    if found := _formats.marked_up_type(head):
        return found
    if claimed in (_formats.EML, _formats.NOTEBOOK) and _formats.is_text(head):
        return claimed
    is_export = claimed in (_formats.DOC, _formats.XLS)
    return _formats.HTML if is_export and _formats.is_html(head) else None


def _measure_with_reader(
    file: BinaryIO,
    size: int,
    mime_type: str,
    filename: str | None,
    limits: Limits,
    on_pages: Callable[[list[Page]], object] | None,
) -> Measures | None:
    """Measure a document that has to be converted to be read. `None` for any other file."""
    if mime_type not in _NEEDS_READER:
        return None
    from multimodal_kit.media import _documents

    named = _formats.claimed_type(filename, None)
    if mime_type == _formats.COMPOUND_FILE:
        found = None
        if _documents.has_office_extra() and size <= limits.max_decoded_bytes:
            found = _documents.compound_file_type(file, limits)
        if not found:
            return Measures(
                kind="file",
                mime_type=_formats.UNKNOWN if named in _formats.HAVE_SIGNATURES else named,
            )
        mime_type = found
    # A JAR, a wheel or a model's weights is a ZIP file too, but not one for people to open.
    is_other_package = mime_type == _formats.ZIP and named != mime_type and "." in (filename or "")
    if is_other_package or (
        mime_type in _formats.OTHER_OFFICE and not _documents.has_office_extra()
    ):
        return Measures(kind="file", mime_type=mime_type)
    check_limit(size, "bytes", limits, "max_decoded_bytes")
    pages = _documents.document_pages(file, mime_type, limits)
    if on_pages:
        on_pages(pages)
    return Measures(kind="document", mime_type=mime_type, pages=len(pages))


def _measure(file: BinaryIO, size: int, mime_type: str, limits: Limits) -> Measures:
    if mime_type in _formats.RECORDINGS:
        from multimodal_kit.media._recordings import measure_recording

        return measure_recording(file, size, mime_type, limits)
    if mime_type not in _formats.HAVE_SIGNATURES and not _formats.is_text_type(mime_type):
        from multimodal_kit.media._recordings import probe_recording

        # There are far more formats of recording than have a signature or a name that we know.
        may_be_recording = mime_type.startswith(("audio/", "video/")) or not _formats.content_type(
            file
        )
        found = probe_recording(file, size, limits) if may_be_recording else None
        return found or Measures(kind="file", mime_type=mime_type)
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
    return Measures(kind="document", mime_type=mime_type, pages=len(pages))


def thumbnail(
    file: BinaryIO, measures: Measures, *, max_side: int, page: int = 1
) -> Attachment | None:
    """A JPEG or PNG of an image, a video or a PDF's page; `None` for anything else.

    Every browser shows those two formats, and they can hold no script.
    """
    types, max_bytes = ("image/jpeg", "image/png"), 2**30

    def size(full: Size) -> Size:
        return scaled(full, max_side / max(full))

    def whole(full: Size) -> list[Cut]:
        return [Cut(None, size(full))]

    if measures.kind == "video":
        from multimodal_kit.media._video import sample_frames

        moment = min((measures.duration or 0) / 2, 1)  # past a fade-in
        return sample_frames(file, seconds=(moment, moment), count=1, size=size).frames[0].image
    if measures.kind == "image":
        from multimodal_kit.media._images import render_image

        file.seek(0)
        cuts = whole((measures.width or 1, measures.height or 1))
        return render_image(file.read(), cuts, types=types, max_bytes=max_bytes, page=page)[0]
    if measures.mime_type == _formats.PDF:
        from multimodal_kit.media._pdf import cut_page

        return cut_page(file, page, whole, types=types, max_bytes=max_bytes)[0]
    return None

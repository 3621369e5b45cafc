"""PDF pages as text, as images and as a smaller PDF.

PDFium does the work, always in a worker process. Each public function here has a private twin
that runs there, and that fetches only the blocks of the file which it needs. `_pdf_pages` reads
a page, in three steps: characters to spans (`_pdf_text`), spans to lines (`_pdf_layout`), and lines
to text (`_pdf_tables`).
"""

import io
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from multimodal_kit._imports import needs_extra
from multimodal_kit.errors import MediaError
from multimodal_kit.limits import Limits
from multimodal_kit.media import _workers
from multimodal_kit.media._formats import Cut, Page, check_limit, check_page, decoding

if TYPE_CHECKING:  # workers import this module, and have no use for pydantic
    from multimodal_kit.messages import Attachment, Size

T = TypeVar("T")

_PIXELS_PER_POINT = 4  # the most that is useful: 288 dpi
_BLOCK_BYTES, _KEPT_BLOCKS = 512 * 1024, 64
# PDFium is not thread-safe, even across documents. It matters where there are no workers.
_ONE_AT_A_TIME = threading.Lock()


def page_count(file: BinaryIO, limits: Limits | None = None) -> int:
    return _in_worker(len, file, limits=limits)


def read_pages(file: BinaryIO, limits: Limits | None = None) -> list[Page]:
    """Each page's text, with what is known about whether the text is enough."""
    return _in_worker(_read_pages, file, limits or Limits(), limits=limits)


def cut_page(
    file: BinaryIO,
    number: int,
    cuts: "Callable[[Size], Sequence[Cut]]",
    *,
    types: Collection[str],
    max_bytes: int,
) -> "list[Attachment]":
    """One page in tiles of one scale. `cuts` gives them from the largest size that is useful."""
    from PIL import Image

    from multimodal_kit.media._images import fit, is_graphic

    tiles = []

    def add_tile(size: "Size", stride: int, pixels: bytes) -> None:
        tile = Image.frombytes("RGB", size, pixels, "raw", "BGR", stride)
        tiles.append(fit(tile, lossless=is_graphic(tile), types=types, max_bytes=max_bytes))

    _in_worker(_draw_page, file, number, callbacks=[cuts, add_tile])
    return tiles


def sub_pdf(file: BinaryIO, numbers: Sequence[int]) -> bytes:
    """A PDF of these pages, which is never encrypted."""
    return _in_worker(_copy_pages, file, list(numbers))


def unlocked_pdf(data: bytes) -> bytes:
    """The PDF itself, or a decrypted copy if it has an owner's password.

    Such a file opens in any viewer, but providers refuse whatever is encrypted.
    """
    if b"/Encrypt" not in data:
        return data
    return _in_worker(_decrypt, io.BytesIO(data)) or data


def _in_worker(
    work: Callable[..., T],
    file: BinaryIO,
    *args: object,
    limits: Limits | None = None,
    callbacks: Sequence[Callable[..., object]] = (),
) -> T:
    """`work(document, *args, *callbacks)`, where `document` is the opened file."""

    def read_block(number: int) -> bytes:
        file.seek(number * _BLOCK_BYTES)
        return file.read(_BLOCK_BYTES)

    size = file.seek(0, io.SEEK_END)
    with decoding("PDF"), needs_extra("pdf", "Reading a PDF"):
        result: T = _workers.run(
            _open_and_run, work, args, size, limits=limits, callbacks=[read_block, *callbacks]
        )
    return result


# What follows runs in the worker.


class _BlockFile(io.RawIOBase):
    """A file whose bytes are in the other process. Drawing one page of a large PDF needs few."""

    def __init__(self, size: int, read_block: Callable[[int], bytes]) -> None:
        self._size, self._position = size, 0
        self._block = lru_cache(_KEPT_BLOCKS)(read_block)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view, filled = memoryview(buffer).cast("B"), 0
        while filled < len(view):
            number, start = divmod(self._position + filled, _BLOCK_BYTES)
            if not (piece := self._block(number)[start : start + len(view) - filled]):
                break
            view[filled : filled + len(piece)] = piece
            filled += len(piece)
        self._position += filled
        return filled


def _open_and_run(
    work: Callable[..., T],
    args: Sequence[object],
    size: int,
    read_block: Callable[[int], bytes],
    *callbacks: Callable[..., object],
) -> T:
    source = read_block(0) if size <= _BLOCK_BYTES else _BlockFile(size, read_block)
    with _ONE_AT_A_TIME, _opened(source) as document:
        return work(document, *args, *callbacks)


@contextmanager
def _opened(source: bytes | _BlockFile) -> Iterator[Any]:
    import pypdfium2 as pdfium

    try:
        document = pdfium.PdfDocument(source)
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise MediaError(
                "The PDF is locked with a password. Save a copy without one."
            ) from error
        raise
    with closing(document):
        document.init_forms()
        yield document


def _read_pages(document: Any, limits: Limits) -> list[Page]:
    from multimodal_kit.media._pdf_pages import pages_of

    pages, characters = [], 0
    for page in pages_of(document):
        pages.append(page)
        characters += len(page.text)  # every page can show the same long text
        check_limit(characters, "characters or more", limits, "max_decoded_bytes")
    return pages


def _draw_page(
    document: Any,
    number: int,
    cuts: "Callable[[Size], Sequence[Cut]]",
    add_tile: "Callable[[Size, int, bytes], None]",
) -> None:
    import pypdfium2 as pdfium

    check_page(number, len(document))
    with closing(document[number - 1]) as page:
        width, height = page.get_size()
        full = max(int(width * _PIXELS_PER_POINT), 1), max(int(height * _PIXELS_PER_POINT), 1)
        for cut in cuts(full):
            left, top, right, bottom = cut.region or (0, 0, *full)
            margins = left, full[1] - bottom, full[0] - right, top
            crop = [margin / _PIXELS_PER_POINT for margin in margins]
            # A hair smaller, because PDFium rounds sizes up.
            scale = min(
                (cut.size[0] - 0.01) / (width - crop[0] - crop[2]),
                (cut.size[1] - 0.01) / (height - crop[1] - crop[3]),
            )
            drawn = page.render(scale, crop=crop, force_bitmap_format=pdfium.raw.FPDFBitmap_BGR)
            with closing(drawn):
                add_tile((drawn.width, drawn.height), drawn.stride, bytes(drawn.buffer))


def _copy_pages(document: Any, numbers: Sequence[int]) -> bytes:
    import pypdfium2 as pdfium

    with closing(pdfium.PdfDocument.new()) as part:
        part.import_pages(document, [number - 1 for number in numbers])
        part.save(out := io.BytesIO())
    return out.getvalue()


def _decrypt(document: Any) -> bytes | None:
    import pypdfium2 as pdfium

    if pdfium.raw.FPDF_GetSecurityHandlerRevision(document) < 0:
        return None
    document.save(out := io.BytesIO(), flags=pdfium.raw.FPDF_REMOVE_SECURITY)
    return out.getvalue()

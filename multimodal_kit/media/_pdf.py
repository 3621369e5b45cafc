"""PDF pages as text, as images and as a smaller PDF."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from io import BytesIO
from typing import Any, BinaryIO

from multimodal_kit._imports import needs_extra
from multimodal_kit.errors import MediaError
from multimodal_kit.media._formats import Cut, Page, check_page, decoding
from multimodal_kit.messages import Attachment, Size

with needs_extra("pdf", "Reading a PDF"):
    import pypdfium2 as pdfium

_ONE_AT_A_TIME = threading.Lock()  # pdfium is not thread-safe, even across documents
_PIXELS_PER_POINT = 4  # the most that is useful: 288 dpi
_PICTURE_SHARE, _SCAN_SHARE, _DRAWING_PATHS, _STAMP_CHARACTERS = 0.04, 0.4, 12, 200


@contextmanager
def _opened(file: BinaryIO) -> Iterator[Any]:
    file.seek(0)
    data = file.read()
    with _ONE_AT_A_TIME, decoding("PDF"):
        try:
            document = pdfium.PdfDocument(data)
        except pdfium.PdfiumError as error:
            if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
                raise MediaError(
                    "The PDF is locked with a password. Save a copy without one."
                ) from error
            raise
        with closing(document):
            document.init_forms()
            yield document


def page_count(file: BinaryIO) -> int:
    with _opened(file) as document:
        return len(document)


def read_pages(file: BinaryIO) -> list[Page]:
    with _opened(file) as document:
        return [_read(document[index]) for index in range(len(document))]


def cut_page(
    file: BinaryIO,
    number: int,
    cuts: Callable[[Size], Sequence[Cut]],
    *,
    types: Collection[str],
    max_bytes: int,
) -> list[Attachment]:
    """One page in tiles of one scale. `cuts` gives them from the largest size that is useful."""
    from multimodal_kit.media._images import fit, is_graphic

    with _opened(file) as document:
        check_page(number, len(document))
        with closing(document[number - 1]) as page:
            width, height = page.get_size()
            full = max(int(width * _PIXELS_PER_POINT), 1), max(int(height * _PIXELS_PER_POINT), 1)
            tiles = [_draw(page, cut, full) for cut in cuts(full)]
    return [
        fit(tile, lossless=is_graphic(tile), types=types, max_bytes=max_bytes) for tile in tiles
    ]


def _draw(page: Any, cut: Cut, full: Size) -> Any:
    left, top, right, bottom = cut.region or (0, 0, *full)
    width, height = page.get_size()
    margins = left, full[1] - bottom, full[0] - right, top
    crop = [margin / _PIXELS_PER_POINT for margin in margins]
    # A hair smaller, because pdfium rounds sizes up.
    scale = min(
        (cut.size[0] - 0.01) / (width - crop[0] - crop[2]),
        (cut.size[1] - 0.01) / (height - crop[1] - crop[3]),
    )
    with closing(page.render(scale, crop=crop)) as bitmap:
        return bitmap.to_pil().convert("RGB")


def sub_pdf(file: BinaryIO, numbers: Sequence[int]) -> bytes:
    out = BytesIO()
    with _opened(file) as document, closing(pdfium.PdfDocument.new()) as part:
        part.import_pages(document, [number - 1 for number in numbers])
        part.save(out)
    return out.getvalue()


def _read(page: Any) -> Page:
    with closing(page), closing(page.get_textpage()) as words:
        text = words.get_text_bounded().replace("\r\n", "\n").replace("\x02", "-\n").strip()
        covered, paths = 0.0, 0
        for item in page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE, pdfium.raw.FPDF_PAGEOBJ_PATH]):
            if item.type == pdfium.raw.FPDF_PAGEOBJ_PATH:
                paths += 1
            else:  # a nested image's bounds are in its form's units, so it counts for its pixels
                left, bottom, right, top = (
                    item.get_bounds() if not item.level else (0, 0, *item.get_px_size())
                )
                covered += (right - left) * (top - bottom) / (page.get_width() * page.get_height())
        drawn = covered >= _PICTURE_SHARE or paths >= _DRAWING_PATHS
        # A scanner or a court often stamps a line of real text on a scan.
        scanned = (covered >= _SCAN_SHARE and len(text) < _STAMP_CHARACTERS) or (drawn and not text)
        return Page(text.encode(errors="replace").decode(), drawn or _has_entries(page), scanned)


def _has_entries(page: Any) -> bool:
    """Whether it has form fields, notes or signatures, which are not among its text."""
    raw = pdfium.raw
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        raw.FPDFPage_CloseAnnot(annotation)
        if kind not in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP):
            return True
    return False

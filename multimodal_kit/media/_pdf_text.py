"""What a PDF page says."""

from contextlib import closing
from typing import Any

import pypdfium2 as pdfium

from multimodal_kit.media._formats import Page

_PICTURE_SHARE, _SCAN_SHARE, _DRAWING_PATHS, _STAMP_CHARACTERS = 0.04, 0.4, 12, 200


def read_page(page: Any) -> Page:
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

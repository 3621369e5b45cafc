"""What each page of a PDF says, and whether its text is enough.

An image of a page costs a model over a thousand tokens, so a page asks for one only if a person
sees something there that the text lacks: a picture, a chart, handwriting, or words that the text
layer garbles. Rules, shading, bullets and a logo on every page are no reason.
"""

import ctypes
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import pairwise, repeat
from typing import Any, NamedTuple

import pypdfium2 as pdfium
from pypdfium2 import raw

from multimodal_kit.media._formats import Page
from multimodal_kit.media._pdf_layout import Rules, TextSpan, rows_of
from multimodal_kit.media._pdf_tables import text_of
from multimodal_kit.media._pdf_text import Box, PageText, address, unchecked

# Shares of a page's area.
_PICTURE_SHARE, _DRAWING_SHARE, _SCAN_SHARE = 0.02, 0.01, 0.4
_STAMP_CHARACTERS = 200  # a scanner or a court often stamps a line of real text on a scan
_RULE_POINTS, _BULLET_POINTS = 3, 6  # anything thinner is a rule, and anything smaller a bullet
_SEGMENTS_READ = 250
_PALE = 3 * 200  # the sum of red, green and blue above which a fill is a table's shading

_GARBLED = "Its text layer is garbled, so the words that were read from it may be wrong."
_MISSING_SIGNS = "Some of its characters could not be read, and stand as \ufffd."
_AMBIGUOUS = "The columns of a table on it may be out of line."

_NOTES = {
    raw.FPDF_ANNOT_TEXT: "Note",
    raw.FPDF_ANNOT_FREETEXT: "Text box",
    raw.FPDF_ANNOT_CARET: "Insertion",
    raw.FPDF_ANNOT_FILEATTACHMENT: "Attached file, not read",
}
_MARKUP = {
    raw.FPDF_ANNOT_HIGHLIGHT: "Highlighted",
    raw.FPDF_ANNOT_UNDERLINE: "Underlined",
    raw.FPDF_ANNOT_SQUIGGLY: "Underlined",
    raw.FPDF_ANNOT_STRIKEOUT: "Struck out",
}


def pages_of(document: Any) -> Iterator[Page]:
    seen = Counter[Hashable]()
    for index in range(len(document)):
        with closing(document[index]) as page:
            found = _read(page, seen)
        yield found if index else found._replace(losses=tuple(_unread_parts(document)))


def _unread_parts(document: Any) -> Iterator[str]:
    if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
        yield "It is an XFA form, whose content only Adobe's programs show. Print it to a new PDF."
    if count := document.count_attachments():
        yield f"The files that are attached to the PDF ({count}) were not read."


def _read(page: Any, seen: Counter[Hashable]) -> Page:
    visible, words = page.get_bbox(), PageText(textpage := page.get_textpage())
    if (upright := -words.turns % 4 * 90) != page.get_rotation():
        page.set_rotation(upright)  # PDFium finds lines only in text that is shown upright
        words = PageText(textpage := page.get_textpage())
    graphics = _Graphics(page, visible, seen)
    rules = Rules(words.span_at("", box) for box in graphics.lines)
    spans, annotations = words.spans(visible, rules), _Annotations(page, textpage, words)
    flawed = [span for span in spans if "\ufffd" in span.text]
    garbled = [span for span in flawed if 3 * span.text.count("\ufffd") > max(len(span.text), 5)]
    is_scan = bool(garbled) and 4 * _length(garbled) > _length(spans)
    if is_scan:  # what is in a sound font stays
        spans = [s for s in spans if "\ufffd" not in s.text and re.search(r"\w{3}", s.text)]
    text, is_ambiguous = text_of(rows_of(spans, annotations.fields, rules), rules)
    unreliable = None
    if (is_scan and text) or _is_gibberish(text, words.unmapped_share):
        is_scan, unreliable = True, _GARBLED
    elif flawed and text and (garbled or re.search(r"\w\ufffd|\ufffd\w", text)):
        unreliable = _MISSING_SIGNS  # one that stands alone is an icon
    has_figure = graphics.has_figure() or (not text and graphics.has_rectangles())
    if is_ambiguous and not (unreliable or has_figure):  # a chart's labels are no table
        unreliable = _AMBIGUOUS
    is_scan |= graphics.image_share >= _SCAN_SHARE and len(text) < _STAMP_CHARACTERS and has_figure
    is_scan |= (has_figure or graphics.has_full_image) and not text
    pictured = has_figure or is_scan or annotations.are_drawn
    return Page(
        "\n".join([text, *annotations.notes]).strip(), pictured, is_scan, unreliable=unreliable
    )


def _length(spans: list[TextSpan]) -> int:
    return sum([len(span.text) for span in spans])


def _is_gibberish(text: str, unmapped_share: float) -> bool:
    """Whether a font's glyph numbers, or another alphabet's codes, were taken for Latin letters."""
    sample = text[:1500].lower()
    latin = sample.encode("latin-1", "ignore")
    plain, accented, vowels = (
        len(latin) - len(latin.translate(None, letters))
        for letters in (bytes(range(97, 123)), bytes(range(0xDF, 0x100)), b"aeiouy")
    )
    if accented > max(2 * plain, 20):
        return True
    if unmapped_share > 0.3:  # their codes may still be ASCII, as in old papers set with TeX
        return vowels < 0.28 * plain or plain < 0.4 * len(sample)
    return plain > max(len(sample) / 2, 100) and vowels < 0.2 * plain


class _Shape(NamedTuple):
    box: Box
    segments: int
    has_curves: bool


class _Graphics:
    """The images and paths on a page, without the logos and backgrounds that pages repeat."""

    def __init__(self, page: Any, visible: Box, seen: Counter[Hashable]) -> None:
        self._visible, self._seen = visible, seen
        self._area = max(_area(visible), 1)
        self.lines: list[Box] = []
        """Straight lines across or down, and the sides of outlined rectangles."""
        self.has_full_image = False
        self._images: list[Box] = []
        self._shapes: list[_Shape] = []
        self._rectangles: list[tuple[Box, Any]] = []
        self._new: set[Hashable] = set()
        self._numbers = [ctypes.c_float() for _ in range(4)]
        count = raw.FPDFPage_CountObjects(page)
        items = map(unchecked(raw.FPDFPage_GetObject), repeat(address(page.raw)), range(count))
        self._add_all(items, None)
        seen.update(self._new)
        self.image_share = sum(map(_area, self._images)) / self._area

    def has_figure(self) -> bool:
        if self.image_share >= _PICTURE_SHARE or len(self._images) >= 4 or self._has_bars():
            return True
        # A frame with round corners around text is a few segments, and so is an icon.
        intricate = [shape for shape in self._shapes if shape.segments > 30]
        if sum(_area(shape.box) for shape in intricate) >= _DRAWING_SHARE * self._area:
            return True
        slanted = [shape.box for shape in self._shapes if not shape.has_curves]
        has_arrows = len(set(slanted)) >= 2 and len(self._rectangles) >= 2
        has_plot = any(_area(box) >= _DRAWING_SHARE * self._area for box in slanted)
        return has_arrows or has_plot or len({shape.box for shape in self._shapes}) >= 6

    def has_rectangles(self) -> bool:
        """On a page with no text they are what there is to see, such as a QR code."""
        return sum(not _is_pale(path) for _, path in self._rectangles[:100]) >= 3

    def _has_bars(self) -> bool:
        """Whether rectangles of one thickness stand apart on one axis and differ in length."""
        axes = defaultdict[Hashable, dict[tuple[int, int, int], Any]](dict)
        for box, path in self._rectangles:
            left, bottom, right, top = map(round, box)
            axes["x", bottom, round((box[2] - box[0]) / 2)][left, right, top] = path
            axes["y", left, round((box[3] - box[1]) / 2)][bottom, top, right] = path
        for paths in axes.values():
            if len({end for _, _, end in paths}) >= 3:
                bars = sorted(bar for bar, path in paths.items() if not _is_pale(path))
                gaps = [after[0] - before[1] for before, after in pairwise(bars)]
                if len({end for _, _, end in bars}) >= 3 and min(gaps) >= -1 and max(gaps) > 1:
                    return True
        return False

    def _add_all(self, items: Iterable[int], matrix: Any) -> None:
        """`matrix` places the objects of a form on the page."""
        items = list(items)
        for item, kind in zip(items, map(unchecked(raw.FPDFPageObj_GetType), items), strict=True):
            if kind == raw.FPDF_PAGEOBJ_TEXT:
                continue
            handle = ctypes.cast(item, raw.FPDF_PAGEOBJECT)
            if kind == raw.FPDF_PAGEOBJ_FORM:
                indexes = range(raw.FPDFFormObj_CountObjects(handle))
                inner = map(unchecked(raw.FPDFFormObj_GetObject), repeat(item), indexes)
                self._add_all(inner, _matrix_of(handle, matrix))
                continue
            raw.FPDFPageObj_GetBounds(handle, *self._numbers)
            left, bottom, right, top = self._numbers
            box = left.value, bottom.value, right.value, top.value
            box = matrix.on_rect(*box) if matrix else box
            width, height = box[2] - box[0], box[3] - box[1]
            if kind == raw.FPDF_PAGEOBJ_IMAGE:
                if min(width, height) > _BULLET_POINTS or max(width, height) > 20 * _BULLET_POINTS:
                    self.has_full_image |= width * height >= _SCAN_SHARE * self._area
                    if self._is_new(box, _checksum(handle)):
                        self._images.append(box)
            elif kind == raw.FPDF_PAGEOBJ_PATH and min(width, height) > _RULE_POINTS:
                self._add_path(handle, box, matrix)
            elif kind == raw.FPDF_PAGEOBJ_PATH:
                self.lines.append(box)

    def _is_new(self, box: Box, detail: int) -> bool:
        left, bottom, right, top = self._visible
        if box[2] < left or box[0] > right or box[3] < bottom or box[1] > top:
            return False
        self._new.add(key := (*map(round, box), detail))
        # In the margins or behind everything it is decoration. Slides may build on one figure.
        margin = 0.15 * (top - bottom)
        is_inside = box[1] < top - margin and box[3] > bottom + margin
        return self._seen[key] < (3 if is_inside and _area(box) < 0.8 * self._area else 1)

    def _add_path(self, path: Any, box: Box, matrix: Any) -> None:
        count = raw.FPDFPath_CountSegments(path)
        if count == 5:
            self._add_rectangle(box, path)
            return
        outlines: list[list[tuple[float, float]]] = []
        x, y = self._numbers[:2]
        has_curves = False
        for index in range(min(count, _SEGMENTS_READ)):
            segment = raw.FPDFPath_GetPathSegment(path, index)
            raw.FPDFPathSegment_GetPoint(segment, x, y)
            kind = raw.FPDFPathSegment_GetType(segment)
            if kind == raw.FPDF_SEGMENT_BEZIERTO:
                has_curves = True
                break
            if kind == raw.FPDF_SEGMENT_MOVETO or not outlines:
                outlines.append([])
            outlines[-1].append((x.value, y.value))
        steps = [pair for outline in outlines for pair in pairwise(outline)]
        slopes = any(min(abs(a[0] - b[0]), abs(a[1] - b[1])) > 0.5 for a, b in steps)
        if has_curves or slopes:
            is_bullet = max(box[2] - box[0], box[3] - box[1]) <= _BULLET_POINTS and has_curves
            if not is_bullet and self._is_new(box, count):
                self._shapes.append(_Shape(box, count, has_curves))
            return
        placed = _matrix_of(
            path, matrix
        )  # a spreadsheet draws all the bars of a series as one path
        for outline in outlines:
            xs, ys = zip(*outline, strict=True)
            part = placed.on_rect(min(xs), min(ys), max(xs), max(ys))
            if min(part[2] - part[0], part[3] - part[1]) > _RULE_POINTS:
                self._add_rectangle(part, path)
            else:
                self.lines.append(part)

    def _add_rectangle(self, box: Box, path: Any) -> None:
        self._rectangles.append((box, path))
        fill, stroke = ctypes.c_int(), ctypes.c_int()
        raw.FPDFPath_GetDrawMode(path, fill, stroke)
        if stroke:
            left, bottom, right, top = box
            self.lines += [(x, bottom, x, top) for x in (left, right)]
            self.lines += [(left, y, right, y) for y in (bottom, top)]


def _area(box: Box) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])


def _checksum(image: Any) -> int:
    data = ctypes.create_string_buffer(raw.FPDFImageObj_GetImageDataRaw(image, None, 0))
    raw.FPDFImageObj_GetImageDataRaw(image, data, len(data))
    return zlib.crc32(data)


def _is_pale(path: Any) -> bool:
    colour = [ctypes.c_uint() for _ in range(4)]
    raw.FPDFPageObj_GetFillColor(path, *colour)
    return sum(part.value for part in colour[:3]) > _PALE


def _matrix_of(item: Any, outer: Any) -> Any:
    raw.FPDFPageObj_GetMatrix(item, found := raw.FS_MATRIX())
    matrix = pdfium.PdfMatrix.from_raw(found)
    return matrix.multiply(outer) if outer else matrix


class _Annotations:
    """The form values and notes on a page, which are no part of its text."""

    def __init__(self, page: Any, textpage: Any, words: PageText) -> None:
        self._form, self._textpage = page.formenv, textpage
        self.fields: list[TextSpan] = []
        self.notes: list[str] = []
        self.are_drawn = False
        """Some can only be seen: a signature, a stamp, ink, or which box a value stands in."""
        for index in range(raw.FPDFPage_GetAnnotCount(page)):
            annotation = raw.FPDFPage_GetAnnot(page, index)
            kind = raw.FPDFAnnot_GetSubtype(annotation)
            is_shown = kind not in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP) and not (
                raw.FPDFAnnot_GetFlags(annotation)
                & (raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW)
            )
            if is_shown and kind != raw.FPDF_ANNOT_WIDGET:
                self._add_note(annotation, kind)
            elif is_shown and (value := self._field_text(annotation)):
                self.fields.append(words.span_at(value, _rectangle(annotation)))
            raw.FPDFPage_CloseAnnot(annotation)

    def _field_text(self, widget: Any) -> str | None:
        form = self._form
        kind = raw.FPDFAnnot_GetFormFieldType(form, widget) if form else -1
        if kind < 0:  # a widget that no form lists, as in pages that were copied out of one
            name, value = _entry(widget, b"T"), _entry(widget, b"V")
        else:
            name = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, widget)
            name = name or _string(raw.FPDFAnnot_GetFormFieldName, form, widget).rpartition(".")[2]
            value = _string(raw.FPDFAnnot_GetFormFieldValue, form, widget)
        if kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
            is_checked = bool(raw.FPDFAnnot_IsChecked(form, widget))
            self.are_drawn |= is_checked
            if kind == raw.FPDF_FORMFIELD_RADIOBUTTON:
                name += f": {_string(raw.FPDFAnnot_GetFormFieldExportValue, form, widget)}"
            return f"[{'☑' if is_checked else '☐'} {name}]"
        if kind in (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX):
            chosen = [
                _string(raw.FPDFAnnot_GetOptionLabel, form, widget, option)
                for option in range(raw.FPDFAnnot_GetOptionCount(form, widget))
                if raw.FPDFAnnot_IsOptionSelected(form, widget, option)
            ]
            value = ", ".join(chosen) or value  # the value may be a code for the label
        elif kind == raw.FPDF_FORMFIELD_SIGNATURE:
            value = "signed" if raw.FPDFAnnot_HasKey(widget, b"V") else ""
        elif kind == raw.FPDF_FORMFIELD_TEXTFIELD and value:
            flags = raw.FPDFAnnot_GetFormFieldFlags(form, widget)
            value = "(hidden)" if flags & raw.FPDF_FORMFLAG_TEXT_PASSWORD else value
        self.are_drawn |= bool(value)
        return f"[{name or 'Field'}: {value}]" if value else None

    def _add_note(self, annotation: Any, kind: int) -> None:
        said, author = _entry(annotation, b"Contents"), _entry(annotation, b"T")
        title = _MARKUP.get(kind) or _NOTES.get(kind, "Note")
        title += f" by {author}" if author else ""
        if kind in _MARKUP:
            marked = " ".join(
                self._textpage.get_text_bounded(*box) for box in _marked_boxes(annotation)
            )
            said = f'"{" ".join(marked.split())}" {said}'.strip()
        elif kind not in _NOTES or kind == raw.FPDF_ANNOT_FREETEXT:
            self.are_drawn = True
        if said:
            self.notes.append(f"[{title}: {said}]")


def _marked_boxes(annotation: Any) -> Iterator[Box]:
    """The middle of each marked line, since the marks of close lines overlap."""
    count, quad = raw.FPDFAnnot_CountAttachmentPoints(annotation), raw.FS_QUADPOINTSF()
    for index in range(count):
        raw.FPDFAnnot_GetAttachmentPoints(annotation, index, quad)
        xs, ys = (quad.x1, quad.x2, quad.x3, quad.x4), (quad.y1, quad.y2, quad.y3, quad.y4)
        margin = (max(ys) - min(ys)) / 4
        yield min(xs) + 1, min(ys) + margin, max(xs) - 1, max(ys) - margin
    if not count:
        yield _rectangle(annotation)


def _rectangle(annotation: Any) -> Box:
    raw.FPDFAnnot_GetRect(annotation, found := raw.FS_RECTF())
    (left, right), (bottom, top) = (
        sorted([found.left, found.right]),
        sorted([found.bottom, found.top]),
    )
    return left, bottom, right, top


def _entry(annotation: Any, key: bytes) -> str:
    return _string(raw.FPDFAnnot_GetStringValue, annotation, key)


def _string(function: Any, *args: object) -> str:
    """The result, on one line, of a PDFium function that fills a buffer with UTF-16."""
    call = partial(function, *args)
    buffer = (raw.FPDF_WCHAR * (call(None, 0) // 2))()
    call(buffer, ctypes.sizeof(buffer))
    return " ".join(bytes(buffer)[:-2].decode("utf-16-le", "replace").split())

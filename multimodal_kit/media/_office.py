"""Word, Excel and PowerPoint files as text."""

import csv
import re
import zipfile
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from io import StringIO
from typing import Any, BinaryIO

from multimodal_kit._imports import needs_extra
from multimodal_kit.media._checks import decoding
from multimodal_kit.media._types import DOCX, XLSX

_PURPOSE = "Reading a DOCX, XLSX or PPTX file"


def unpacked_size(file: BinaryIO) -> int:
    with decoding("Office file"), zipfile.ZipFile(file) as archive:
        return sum(member.file_size for member in archive.infolist())


def sections(file: BinaryIO, mime_type: str) -> list[str]:
    """A document as Markdown, each slide as Markdown, or each sheet as CSV."""
    if mime_type == XLSX:
        return _sheets(file)
    with needs_extra("office", _PURPOSE):
        from markitdown import StreamInfo, converters
    converter = converters.DocxConverter() if mime_type == DOCX else converters.PptxConverter()  # type: ignore[no-untyped-call]
    with decoding("Office file"):
        text = converter.convert(file, StreamInfo()).markdown
    return re.split(r"(?=<!-- Slide number)", text)


def _sheets(file: BinaryIO) -> list[str]:
    # Not through markitdown, whose data frames turn "007" into 7 and "NA" into NaN.
    with needs_extra("office", _PURPOSE):
        from openpyxl import load_workbook
    with (
        decoding("Office file"),
        closing(load_workbook(file, read_only=True, data_only=True)) as book,
    ):
        return [f"## {sheet.title}\n{_csv(sheet)}" for sheet in book.worksheets]


def _csv(sheet: Any) -> str:
    out = StringIO()
    csv.writer(out, lineterminator="\n").writerows(_rows(sheet))
    return out.getvalue()


def _rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # exporters state them wrongly, which would cut rows off
    for row in sheet.iter_rows():
        cells = [_shown(cell.value, cell.number_format) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield cells


def _shown(value: object, number_format: str | None) -> str:
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, int | float) and not isinstance(value, bool):
        if "%" in (number_format or ""):
            return f"{value * 100:.13g}%"
        if re.fullmatch("00+", number_format or ""):  # a code that is shown with leading zeros
            return f"{value:0{len(number_format or '')}.0f}"
        return f"{value:.15g}"
    return "" if value is None else str(value)

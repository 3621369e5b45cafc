"""Word, Excel and PowerPoint files as text."""

import csv
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from datetime import datetime, time, timedelta
from io import StringIO
from typing import Any, BinaryIO

from multimodal_kit._imports import needs_extra
from multimodal_kit.media._checks import decoding
from multimodal_kit.media._types import DOCX, XLSX

_LITERALS = re.compile(r'"[^"]*"|[\\_*].')  # in a number format, what is only printed
_NO_RESULT = re.compile(rb"(?:</f>|<f [^<>]*/>)(?:<v ?/>|<v></v>)?</c>")
_PURPOSE = "Reading a DOCX, XLSX or PPTX file"


def unpacked_size(file: BinaryIO) -> int:
    with decoding("Office file"), zipfile.ZipFile(file) as archive:
        return sum(member.file_size for member in archive.infolist())


def has_drawings(file: BinaryIO) -> bool:
    with zipfile.ZipFile(file) as archive:
        return any(
            name.startswith(("word/media/", "xl/media/", "xl/charts/"))
            for name in archive.namelist()
        )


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
    with decoding("Office file"), ExitStack() as stack:
        books = [
            stack.enter_context(closing(load_workbook(file, read_only=True, data_only=results)))
            for results in ((True, False) if _lacks_results(file) else (True,))
        ]
        versions = zip(*(book.worksheets for book in books), strict=True)
        return [f"## {sheet[0].title}\n{_csv(sheet)}" for sheet in versions]


def _lacks_results(file: BinaryIO) -> bool:
    """A script saves formulas without their results, and those cells would look empty."""
    with zipfile.ZipFile(file) as archive:
        sheets = (name for name in archive.namelist() if name.startswith("xl/worksheets/"))
        return any(_NO_RESULT.search(archive.read(name)) for name in sheets)


def _csv(versions: Sequence[Any]) -> str:
    out = StringIO()
    csv.writer(out, lineterminator="\n").writerows(_rows(versions))
    return out.getvalue()


def _rows(versions: Sequence[Any]) -> Iterator[list[str]]:
    """From a sheet's values and, where they are needed, its formulas."""
    for sheet in versions:
        sheet.reset_dimensions()  # exporters state them wrongly, which would cut rows off
    for rows in zip(*(sheet.iter_rows() for sheet in versions), strict=True):
        cells = [
            _shown(formula.value if _is_missing(cell) else cell.value, cell.number_format or "")
            for cell, formula in zip(rows[0], rows[-1], strict=True)
        ]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield cells


def _is_missing(cell: Any) -> bool:
    return cell.value is None and cell.data_type == "n"  # a result of "" is of the type text


def _shown(value: object, number_format: str) -> str:
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds()), 3), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:02g}"
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, int | float) and not isinstance(value, bool):
        if "%" in number_format:
            scale = 100 if "%" in _LITERALS.sub("", number_format) else 1
            return f"{value * scale:.13g}%"
        if re.fullmatch("00+", number_format):  # a code that is shown with leading zeros
            return f"{value:0{len(number_format)}.0f}"
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    return "" if value is None else str(value)

"""Each sheet as CSV."""

import csv
import re
from collections.abc import Iterator, Sequence
from datetime import datetime, time, timedelta
from io import BytesIO, StringIO
from typing import Any
from zipfile import ZipFile

from openpyxl import load_workbook
from openpyxl.cell.read_only import EMPTY_CELL

_LITERALS = re.compile(r'"[^"]*"|[\\_*].')  # in a number format, what is only printed
_NO_RESULT = re.compile(rb"(?:</f>|<f [^<>]*/>)(?:<v ?/>|<v></v>)?</c>")


def sections(data: bytes) -> Iterator[Iterator[str]]:
    books = [
        load_workbook(BytesIO(data), read_only=True, data_only=results)
        for results in ((True, False) if _lacks_results(data) else (True,))
    ]
    return map(_lines, zip(*(book.worksheets for book in books), strict=True))


def _lacks_results(data: bytes) -> bool:
    """A script saves formulas without their results, and those cells would look empty."""
    with ZipFile(BytesIO(data)) as archive:
        sheets = (name for name in archive.namelist() if name.startswith("xl/worksheets/"))
        return any(_NO_RESULT.search(archive.read(name)) for name in sheets)


def _lines(versions: Sequence[Any]) -> Iterator[str]:
    """From a sheet's values and, where they are needed, its formulas."""
    yield f"## {versions[0].title}\n"
    for sheet in versions:
        sheet.reset_dimensions()  # exporters state them wrongly, which would cut rows off
    for rows in zip(*(sheet.iter_rows() for sheet in versions), strict=True):
        cells = [
            ""
            if cell is EMPTY_CELL
            else _shown(
                formula.value if _is_missing(cell) else cell.value, cell.number_format or ""
            )
            for cell, formula in zip(rows[0], rows[-1], strict=True)
        ]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            csv.writer(line := StringIO(), lineterminator="\n").writerow(cells)
            yield line.getvalue()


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

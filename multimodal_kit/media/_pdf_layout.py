"""Put the spans of text on a PDF page into lines, in the order of reading.

A PDF has no lines, cells or columns, only text at positions. The order in which it is drawn is
nearly always the order in which prose is read, in two columns too, so that order is kept.
Positions are used for what it cannot tell: which spans make one cell, and which cells one row.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import inf
from operator import attrgetter

_NUMBER = re.compile(r"[^\w]{0,4}\d[\d\W]*\w{0,3}\W?|[-–—]")
_YEAR = re.compile(r"(?:19|20)\d\d")
_BULLETS = frozenset("•◦▪■●○·➢►")
_MAX_CELL_LINES = 12  # a taller stack of lines beside another is a column of the page
_MAX_CELLS = 200  # in a row; more are the labels of a map or a plot
_BAND, _LARGEST_PAGE = 20, 14_400  # points
_Bands = dict[float, list[tuple[float, float, float]]]
_left = attrgetter("left")


@dataclass(slots=True, eq=False)
class TextSpan:
    """Words with no wide gap between them. Reading goes towards greater x, and y grows upwards."""

    text: str
    left: float
    right: float
    bottom: float
    top: float
    line_height: float
    gaps: Sequence[tuple[int, float, float]] = ()
    """Spaces that are wide enough to part the cells of a tight table: index, left and right."""

    @property
    def middle(self) -> float:
        return (self.bottom + self.top) / 2

    def is_number(self) -> bool:
        """With its sign, brackets or short unit. A dash stands for zero."""
        return len(self.text) < 30 and _NUMBER.fullmatch(self.text) is not None

    def is_amount(self) -> bool:
        """A number that is not a year, which is more likely the heading of a column."""
        return self.is_number() and not _YEAR.fullmatch(self.text)

    def is_level_with(self, other: "TextSpan") -> bool:
        overlap = min(self.top, other.top) - max(self.bottom, other.bottom)
        return overlap > 0.6 * min(self.line_height, other.line_height)

    def absorb(self, other: "TextSpan") -> None:
        self.text += " " + other.text
        self.gaps = ()
        self.left, self.right = min(self.left, other.left), max(self.right, other.right)
        self.bottom, self.top = min(self.bottom, other.bottom), max(self.top, other.top)

    def split(self) -> list["TextSpan"]:
        """Its parts between `gaps`."""
        edges = [(-1, 0.0, self.left), *self.gaps, (len(self.text), self.right, 0.0)]
        return [
            TextSpan(
                self.text[start + 1 : end], left, right, self.bottom, self.top, self.line_height
            )
            for (start, _, left), (end, right, _) in pairwise(edges)
        ]


Row = list[TextSpan]
"""Cells from first to last."""


class Rules:
    """The straight lines on a page, which may be the borders of cells."""

    def __init__(self, boxes: Iterable[TextSpan]) -> None:
        # Each is listed in every band of the page that it passes through, to be found quickly.
        self._upright: _Bands = {}
        self._level: _Bands = {}
        for box in boxes:
            if box.right - box.left < 3:
                self._add(self._upright, (box.left + box.right) / 2, box.bottom, box.top)
            else:
                self._add(self._level, box.middle, box.left, box.right)

    def __bool__(self) -> bool:
        """Lines across alone make no cells."""
        return bool(self._upright)

    def between(self, left: float, right: float, y: float) -> list[float]:
        """The x of each upright line that passes height `y` between `left` and `right`."""
        return self._find(self._upright, left, right, y)

    def enclose(self, span: TextSpan) -> bool:
        """Whether it is between borders and has a cell beside it, unlike text in a frame."""
        borders = sorted(self.between(-inf, inf, span.middle))
        cells = sum(right - left > span.line_height for left, right in pairwise(borders))
        return cells > 1 and borders[0] < span.left < borders[-1]

    def separate(self, upper: TextSpan, lower: TextSpan) -> bool:
        x = (lower.left + lower.right) / 2
        return bool(self._find(self._level, lower.middle, upper.bottom + upper.line_height / 2, x))

    @staticmethod
    def _add(bands: _Bands, place: float, start: float, end: float) -> None:
        if 4 < end - start < _LARGEST_PAGE:
            for band in range(int(start // _BAND), int(end // _BAND) + 1):
                bands.setdefault(band, []).append((place, start, end))

    @staticmethod
    def _find(bands: _Bands, low: float, high: float, at: float) -> list[float]:
        lines = bands.get(at // _BAND, ())
        return [place for place, start, end in lines if low < place < high and start < at < end]


def rows_of(spans: Sequence[TextSpan], fields: Sequence[TextSpan], rules: Rules) -> list[Row]:
    """The page's lines in the order of reading. A row of a table is one, however tall its cells.

    `spans` are in the order of drawing. `fields` are values of a form, which go beside their labels.
    """
    rows: list[Row] = []
    for block in _blocks(_join_bordered_lines(_join_bullets(spans), rules)):
        if not (rows and _add_as_column(rows, block)):
            _add_as_rows(rows, block)
    for field in fields:
        _add_field(rows, field)
    return rows


def _join_bullets(spans: Sequence[TextSpan]) -> list[TextSpan]:
    joined = list(spans[:1])
    for span in spans[1:]:
        last = joined[-1]
        is_item = last.text in _BULLETS and len(span.text) > 1 and not span.is_number()
        if (
            is_item
            and span.is_level_with(last)
            and 0 < span.left - last.left < 4 * span.line_height
        ):
            last.absorb(span)
            last.line_height = span.line_height
        else:
            joined.append(span)
    return joined


def _join_bordered_lines(spans: list[TextSpan], rules: Rules) -> list[TextSpan]:
    """Lines that were drawn one after another inside the borders of a cell are that cell."""
    if not rules:
        return spans
    joined = spans[:1]
    for span in spans[1:]:
        last = joined[-1]
        if (
            wraps([last], [span], spacing=2)
            and rules.enclose(last)
            and rules.enclose(span)
            and not rules.separate(last, span)
            and not rules.between(
                min(last.left, span.left), max(last.right, span.right), span.middle
            )
        ):
            last.absorb(span)
        else:
            joined.append(span)
    return joined


def _blocks(spans: Sequence[TextSpan]) -> Iterator[list[Row]]:
    """Lines that were drawn from the top down. A jump upwards starts another block."""
    block: list[Row] = []
    for span in spans:
        last = block[-1][-1] if block else None
        if last and span.top > last.bottom and span.is_level_with(last):
            if span.left >= last.right - last.line_height:
                block[-1].append(span)
                continue
            if _has_room(block[-1], span):
                block[-1] = sorted([*block[-1], span], key=_left)
                continue
        elif last and span.top > last.top:
            yield block
            block = []
        block.append([span])
    if block:
        yield block


def _has_room(row: Row, span: TextSpan) -> bool:
    return len(row) < _MAX_CELLS and not any(
        span.left < cell.right - 1 and cell.left < span.right - 1 for cell in row
    )


def _add_as_column(rows: list[Row], block: list[Row]) -> bool:
    """Put values that were drawn later, or column by column, in the rows that they stand in."""
    cells = [cell for line in block for cell in line]
    numbers = sum(map(TextSpan.is_number, cells))
    if numbers < 0.6 * len(cells):
        if any(len(cell.text) >= 40 for cell in cells):
            return False
        is_wrapped = len(block) < 3 or any(line[0].text[0].islower() for line in block)
        if numbers < 0.3 * len(cells) and is_wrapped:
            return False
    recent = sorted(rows[-_MAX_CELLS:], key=lambda row: row[0].middle)
    middles = [row[0].middle for row in recent]
    homes = []
    for line in block:
        slack = 0.3 * line[0].line_height
        start, end = (bisect_left(middles, line[0].middle + way * slack) for way in (-1, 1))
        level = [row for row in recent[start:end] if all(_has_room(row, cell) for cell in line)]
        homes.append(min(level, key=lambda row: _distance(row, line[0]), default=None))
    # What follows the column, such as a footer, may have been drawn in the same block.
    placed = max((n + 1 for n, home in enumerate(homes) if home), default=0)
    found = [home for home in homes if home]
    if len(found) < max(0.7 * placed, min(len(block), 2)):
        return False
    if sum(len(home) == 1 and len(home[0].text) > 50 for home in found) > len(found) / 2:
        return False  # these are lines of prose beside a figure
    for index, (line, home) in enumerate(zip(block, homes, strict=True)):
        if home:
            home[:] = sorted(home + line, key=_left)
        elif index < placed:
            _insert_by_height(rows, line)
        else:
            rows.append(line)
    return True


def _distance(row: Row, span: TextSpan) -> float:
    return min(max(span.left - cell.right, cell.left - span.right) for cell in row)


def _insert_by_height(rows: list[Row], line: Row) -> None:
    above = [n for n, row in enumerate(rows) if row[0].middle >= line[0].middle]
    rows.insert(min(above, key=lambda n: rows[n][0].middle, default=-1) + 1, line)


def _add_as_rows(rows: list[Row], block: list[Row]) -> None:
    """A block that starts beside the last lines goes on with a row whose cells have several lines."""
    first, start = block[0][0], len(rows)
    # The lines that make the row so far: left of the block, and each going on from the one above.
    while start and rows[start - 1][-1].right < first.left + 1:
        if start < len(rows):
            upper, lower = rows[start - 1], rows[start]
            is_above = upper[-1].bottom > first.top - 0.3 * first.line_height
            if not wraps(upper, lower, spacing=0.35 if is_above else 0.8):
                break
        start -= 1
    lines = rows[start:]
    if not 0 < len(lines) <= _MAX_CELL_LINES:
        rows += block
        return
    # The lines of the block's first cell, which may start above the row or end below it.
    count, edge = 1, max(line[-1].right for line in lines)
    while count < min(len(block), _MAX_CELL_LINES) and block[count][0].left > edge:
        if not wraps(block[count - 1], block[count], spacing=0.8):
            break
        count += 1
    if lines[0][-1].top > block[count - 1][0].bottom:
        rows[start:] = [_unwrapped(lines) + _unwrapped(block[:count])]
        block = block[count:]
    rows += block


def wraps(upper: Row, lower: Row, *, spacing: float) -> bool:
    """Whether `lower` starts with the next line of the last cell of `upper`.

    `spacing` is the most room that there may be between the two, in heights of a line.
    """
    cell, line = upper[-1], lower[0]
    return (
        line.left < cell.right
        and cell.left < line.right
        and -0.5 * line.line_height < cell.bottom - line.top < spacing * line.line_height
        and (len(upper) == 1 or upper[-2].right < line.left)
        and not (cell.is_number() and line.is_number())
    )


def _unwrapped(lines: list[Row]) -> Row:
    row = lines[0]
    for line in lines[1:]:
        row[-1].absorb(line[0])
        row += line[1:]
    return row


def _add_field(rows: list[Row], field: TextSpan) -> None:
    level = [row for row in rows if any(field.is_level_with(cell) for cell in row)]
    if level:
        row = min(level, key=lambda row: _distance(row, field))
        row[:] = sorted([*row, field], key=_left)
    else:
        _insert_by_height(rows, [field])

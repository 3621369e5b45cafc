"""Write the lines of a PDF page as text, with the tables among them in their columns.

A table comes out with `|` between its cells, and an empty cell keeps its place, since a number in
the wrong column is a wrong fact. Where the columns cannot be told for certain, that is reported,
and the page goes as an image too.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from math import inf

from multimodal_kit.media._pdf_layout import Row, Rules, TextSpan, wraps

_CURRENCIES, _SUFFIXES = frozenset("$€£¥₹"), frozenset([")", "%", ")%", "%)"])
_LIST_NUMBER = re.compile(r"[-*o]|\(?(?:\d{1,2}|[a-zA-Z]|[ivx]{1,4})[.)]|\d\d?(?:\.\d\d?)*\.?")
# An amount that stands so close to the cell before it that the two were taken for one.
_FUSED_AMOUNT = re.compile(r"(?:^\W*\d[\d,.]*\W? \W?| [$€£] ?\(?)[\d,.—-]+\W?$")
_LEADERS = re.compile(r"\.(?: ?\.){4,}")
_STRETCHED_SPACE = 2.5  # the widest, in heights of a line


def text_of(rows: list[Row], rules: Rules) -> tuple[str, bool]:
    """The page's text, and whether a number in a table may have been put in the wrong column."""
    lines, is_ambiguous = list[str](), False
    groups = list(_tables(_whole_cells(rows, rules), rules))
    for group in groups:
        if len(group) == 1 or (_is_stretched_prose(group) and not rules.enclose(group[0][0])):
            lines += map(_plain_line, group)
        else:
            table = _Table([_widened_to_borders(row, rules) for row in group] if rules else group)
            lines += table.lines()
            is_ambiguous |= table.is_ambiguous
    if rules:  # a ruled table that was drawn column by column may not have been put together
        ends = [(before[-1][-1], after[0][0]) for before, after in pairwise(groups)]
        is_ambiguous |= any(
            first.top > last.top and rules.enclose(first) and rules.enclose(last)
            for last, first in ends
        )
    text = "\n".join(lines)
    has_leaders = "...." in text or ". . . ." in text
    return _LEADERS.sub(" ... ", text).replace("  ", " ") if has_leaders else text, is_ambiguous


def _plain_line(row: Row) -> str:
    """Outside a table, a gap that is not very wide is a stretched space or follows a heading."""
    text = row[0].text
    for before, cell in pairwise(row):
        is_cell = cell.left - before.right > _STRETCHED_SPACE * cell.line_height or cell.is_number()
        text += (" | " if is_cell else " ") + cell.text
    return text


def _is_stretched_prose(rows: list[Row]) -> bool:
    """Justified lines in a typewriter's font have gaps as wide as a table's, but out of step."""
    pairs = [pair for row in rows for pair in pairwise(row)]
    spaces = sum(
        cell.text[0].islower() and cell.left - before.right < _STRETCHED_SPACE * cell.line_height
        for before, cell in pairs
    )
    starts = {round(cell.left) for _, cell in pairs}
    return spaces > 0.4 * len(pairs) and len(starts) > 0.7 * len(pairs)


def _whole_cells(rows: list[Row], rules: Rules) -> list[Row]:
    """Join what is one cell but was drawn as several spans."""
    whole: list[Row] = []
    for row in rows:
        last = whole[-1] if whole else []
        if len(row) > 1:
            whole.append(_join_fragments(row, rules))
        elif len(last) > 1 and len(last[-1].text) > 15 and wraps(last, row, spacing=0.5):
            last[-1].absorb(row[0])
        else:
            whole.append(row)
    return whole


def _join_fragments(row: Row, rules: Rules) -> Row:
    """A currency sign, a closing bracket and a list's number are often set apart, but are no cells."""
    sign_follows = row[-1].text[-1] in _CURRENCIES  # as in "12 €"
    is_list_item = len(row) == 2 and _LIST_NUMBER.fullmatch(row[0].text) and not row[1].is_number()
    row = row if sign_follows else _with_currency_signs(row)
    cells = row[:1]
    for cell in row[1:]:
        last = cells[-1]
        gap = (cell.left - last.right) / (cell.line_height or 1)
        is_suffix = cell.text in (_CURRENCIES if sign_follows else _SUFFIXES) and gap < 2
        if is_suffix and last.is_amount():
            last.text += cell.text
        elif rules and rules.between(last.right - 0.5, cell.left + 0.5, cell.middle):
            cells.append(cell)
        elif gap < (2.5 if is_list_item else 0.3) and not (last.is_number() and cell.is_number()):
            last.absorb(cell)
        else:
            cells.append(cell)
    return cells


def _with_currency_signs(row: Row) -> Row:
    """In accounts the sign stands at the left edge of its column, close to the number before it."""
    for cell, before in pairwise(reversed(row)):
        if before.text[-2:].strip() in _CURRENCIES and cell.is_number():
            cell.text, cell.left, cell.gaps = before.text[-1] + cell.text, before.right, ()
            before.text, before.gaps = before.text[:-2], ()
            before.right = max(before.right - 0.7 * before.line_height, before.left)
    return [cell for cell in row if cell.text]


def _widened_to_borders(row: Row, rules: Rules) -> Row:
    """Where lines part all of a row's cells, each reaches to its borders, however it is aligned."""
    lines = sorted(rules.between(-inf, inf, row[0].middle))
    places = [bisect_left(lines, (cell.left + cell.right) / 2) for cell in row]
    if len(row) > 1 and len(set(places)) == len(row):
        for cell, place in zip(row, places, strict=True):
            if 0 < place < len(lines) and lines[place] - lines[place - 1] > 4:
                cell.left, cell.right, cell.gaps = lines[place - 1] + 1.5, lines[place] - 1.5, ()
    return row


def _tables(rows: list[Row], rules: Rules) -> Iterator[list[Row]]:
    """Each table as its rows, and each other line by itself."""
    start = 0
    while start < len(rows):
        end = _table_end(rows, start, rules) if len(rows[start]) > 1 else start + 1
        yield rows[start:end]
        start = end


def _table_end(rows: list[Row], start: int, rules: Rules) -> int:
    end, last = start + 1, rows[start]  # `last` is the last row that has several cells
    left, right, floor = last[0].left, last[-1].right, min(cell.bottom for cell in last)
    usual_space = inf
    for index in range(start + 1, len(rows)):
        row, height = rows[index], last[-1].line_height
        first, space = row[0], floor - max(cell.top for cell in row)
        # A label that spans several rows may be lower than the row that is drawn after it.
        if first.bottom > last[-1].top or (space > 4 * height and not rules.enclose(first)):
            break
        if len(row) > 1:
            is_apart = index > end or space > usual_space + 0.6 * height
            if (
                is_apart
                and any(map(TextSpan.is_amount, last[1:]))
                and not any(map(TextSpan.is_amount, row))
            ):
                break  # the headings of another table
            end, last, usual_space = index + 1, row, space
            left, right = min(left, first.left), max(right, row[-1].right)
        elif rules.enclose(first) or (
            first.is_number() and 2 * first.left > left + right and space < 1.5 * height
        ):
            end = index + 1
        elif index - end > 3 or first.right - max(first.left, left) > 0.75 * (right - left):
            break  # prose, and not a heading inside the table or a label's second line
        floor = min(floor, *(cell.bottom for cell in row))
    return end


class _Table:
    """Finds the columns, which are the stretches of x that cells of different rows share."""

    def __init__(self, rows: list[Row]) -> None:
        self._rows = rows
        self._lefts: list[float] = []
        self._rights: list[float] = []
        self.is_ambiguous = False

    def lines(self) -> list[str]:
        if self._is_regular():
            return [" | ".join([cell.text for cell in row]) for row in self._rows]
        self._find_columns()
        grid = [self._placed(row) for row in self._rows]
        columns = self._join_split_columns(grid)
        self.is_ambiguous |= _has_stray_column(grid, columns)
        lines = []
        for row, cells in zip(self._rows, grid, strict=True):
            if len(row) == len(cells) == 1 and (columns[0] in cells or self._is_heading(row[0])):
                lines.append(row[0].text)
            else:
                texts = [f" {cells[n].text} " if n in cells else " " for n in columns]
                lines.append("|".join(texts).strip())
        return lines

    def _find_columns(self) -> None:
        # Numbers first and narrow cells first, so that a heading over two columns does not fuse them.
        cells = [cell for row in self._rows if len(row) > 1 or row[0].is_number() for cell in row]
        for cell in sorted(cells, key=lambda cell: (not cell.is_number(), cell.right - cell.left)):
            first, end = self._overlapped(cell)
            if first >= end:
                self._lefts.insert(first, cell.left)
                self._rights.insert(first, cell.right)
            elif first + 1 == end:
                self._lefts[first] = min(self._lefts[first], cell.left)
                self._rights[first] = max(self._rights[first], cell.right)

    def _overlapped(self, cell: TextSpan) -> tuple[int, int]:
        """The first column that a cell reaches into, and the one after its last."""
        return bisect_left(self._rights, cell.left), bisect_left(self._lefts, cell.right)

    def _is_heading(self, cell: TextSpan) -> bool:
        first, end = self._overlapped(cell)
        return end - first != 1 and not cell.is_number()

    def _is_regular(self) -> bool:
        """Whether every row has every cell, and the cells of each column are under one another."""
        if len(set(map(len, self._rows))) > 1:
            return False
        columns = list(zip(*self._rows, strict=True))
        lefts = [[cell.left for cell in column] for column in columns[1:]]
        rights = [[cell.right for cell in column] for column in columns]
        return all(
            max(before) < min(starts) and max(starts) < min(ends)
            for before, starts, ends in zip(rights, lefts, rights[1:], strict=False)
        )

    def _parted(self, row: Row) -> Iterator[TextSpan]:
        """The cells, with those cut apart that are neighbours set close together."""
        for cell in row:
            parts = cell.split() if cell.gaps else []
            if parts and len({self._overlapped(part)[0] for part in parts}) == len(parts):
                yield from parts
            else:
                yield cell

    def _placed(self, row: Row) -> dict[int, TextSpan]:
        cells: dict[int, TextSpan] = {}
        last = -1
        for cell in self._parted(row):
            first, end = self._overlapped(cell)
            column = min(max(first, min(last + 1, end - 1), last), len(self._lefts) - 1)
            self.is_ambiguous |= end - first > 1 and bool(_FUSED_AMOUNT.search(cell.text))
            if column == last:
                self.is_ambiguous |= cell.is_number() and cells[column].is_number()
                cells[column].absorb(cell)
            else:
                cells[column] = cell
            last = column
        return cells

    def _join_split_columns(self, grid: list[dict[int, TextSpan]]) -> list[int]:
        """Join neighbours that are one column, and return the numbers of the columns that are left.

        A heading that is set left or centred may not overlap the numbers that are set right under it.
        """
        rows_of: dict[int, set[int]] = {}
        for index, cells in enumerate(grid):
            for column in cells:
                rows_of.setdefault(column, set()).add(index)

        def join(column: int, home: int) -> None:
            for index in rows_of[column]:
                grid[index][home] = grid[index].pop(column)
            rows_of[home] |= rows_of.pop(column)

        for one, other in pairwise(sorted(rows_of)):
            is_bridged = any(grid[n][one].right > self._lefts[other] for n in rows_of[one])
            if is_bridged and rows_of[one].isdisjoint(rows_of[other]):
                join(one, other)
        for column in sorted(rows_of)[1:]:
            columns, own = sorted(rows_of), rows_of[column]
            place = columns.index(column)
            beside = [columns[n] for n in (place - 1, place + 1) if 0 < n < len(columns)]
            headless = [other for other in beside if max(own) < min(rows_of[other])]
            if headless and not any(grid[n][column].is_amount() for n in own):
                headless.sort(key=lambda other: self._gap(column, other))
                gaps = [self._gap(column, other) for other in headless]
                self.is_ambiguous |= len(gaps) > 1 and gaps[1] < 2 * gaps[0]
                join(column, headless[0])
        return sorted(rows_of)

    def _gap(self, one: int, other: int) -> float:
        return self._lefts[max(one, other)] - self._rights[min(one, other)]


def _has_stray_column(grid: list[dict[int, TextSpan]], columns: list[int]) -> bool:
    """Whether what were taken for two columns may be one, or a heading be over the wrong one."""
    rows_of = {n: {index for index, cells in enumerate(grid) if n in cells} for n in columns}
    amounts = {n: {index for index in rows_of[n] if grid[index][n].is_amount()} for n in columns}
    numeric = [column for column in columns[1:] if len(amounts[column]) > 1]
    if not numeric:
        return False
    body = min(min(amounts[column]) for column in numeric)
    has_bare_heading = any(max(rows_of[column]) < body for column in columns[1:])
    if has_bare_heading and any(min(rows_of[column]) >= body for column in numeric):
        return True
    return any(
        one in numeric and other in numeric and rows_of[one].isdisjoint(rows_of[other])
        for one, other in pairwise(columns)
    )

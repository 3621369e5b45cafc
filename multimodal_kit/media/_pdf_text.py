"""Read the characters of a PDF page as spans of text with their positions.

PDFium's own text has no columns, fuses a number with its exponent or with the next cell, and turns
Arabic ligatures round. So spans are made here from the characters' boxes. Asking for a box is what
takes the time, so a word in lower case is asked only for its first and its last.
"""

import ctypes
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count, groupby, pairwise, repeat
from math import cos, inf, pi, sin
from statistics import median, median_high, mode
from typing import Any

from pypdfium2 import raw

from multimodal_kit.media._pdf_layout import Rules, TextSpan

Box = tuple[float, float, float, float]
"""Left, bottom, right and top."""

_TOKEN = re.compile(r"([A-Za-z][a-z]*|[\ud800-\udbff][\udc00-\udfff]|[^ \r\n\t\xa0])")
# In heights of a line: a gap that parts words, one that may part cells, and one that does.
_WORD_GAP, _WIDE_GAP, _CELL_GAP = 0.2, 0.42, 0.8
_RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
_UNREADABLE = re.compile("[\0\x01\x03-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd\uffff]")
_ALEF_LAM = re.compile("^([اأإآ])ل")  # no font joins these two, so it is lam-alef turned round
_LEFT_TO_RIGHT_STRETCH = re.compile(r"L(?:[^R]*[LD])?|D(?:s?D)*%?")
_MAX_GAPS = 50
_BRACKETS = {bracket: pair for pair in ("()", "[]", "{}", "«»") for bracket in pair}
# Word gives the signs of these two fonts private-use codes: U+F000 plus their place in the font.
_SYMBOL = dict(
    zip(
        " !#%&()+,-./0123456789:;<=>?[]ABCDEFGHIKLMNOPQRSTUWXYZabcdefghijklmnopqrstuwxyz"
        "\xa2\xa3\xa5\xab\xac\xad\xae\xaf\xb0\xb1\xb3\xb4\xb7\xb8\xb9\xbb\xd2\xd3\xd4\xd6\xe5",
        " !#%&()+,−./0123456789:;<=>?[]ΑΒΧΔΕΦΓΗΙΚΛΜΝΟΠΘΡΣΤΥΩΞΨΖαβχδεφγηιϕκλμνοπθρστυωξψζ"
        "′≤∞↔←↑→↓°±≥×•÷≠≈®©™√∑",
        strict=True,
    )
)
_WINGDINGS = dict(zip("\xa8oqx\xfb\xfc\xfd\xfe\xe0\xe8", "☐☐☐☒✗✓☒☑→→", strict=True))


def unchecked(function: Any) -> Any:
    """A PDFium function of a handle, an index and perhaps a pointer, taking all as integers.

    Converting typed arguments is half the cost of a call, and a long PDF needs a million calls.
    """
    arguments = (ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)[: len(function.argtypes)]
    result = ctypes.c_int if function.restype is ctypes.c_int else ctypes.c_void_p
    return ctypes.cast(function, ctypes.PYFUNCTYPE(result, *arguments))


def address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


class PageText:
    """The text of one page, turned so that most of it runs along x.

    It is held as tokens, each a word in lower case or one other character, in parallel lists.
    """

    def __init__(self, textpage: Any) -> None:
        self._handle = textpage.raw
        self._text = text = self._characters()
        pieces = _TOKEN.split(text)
        offsets = list(accumulate(map(len, pieces)))
        self._tokens, self._separators = pieces[1::2], pieces[:-1:2]
        self._starts, ends = offsets[:-1:2], offsets[1::2]
        sample = self._starts[:: len(self._starts) // 40 + 1]
        self.turns = mode(map(self._quarter_turns, sample)) if sample else 0
        """By how many right angles, clockwise, most of the text is turned."""
        unmapped = sum(raw.FPDFText_HasUnicodeMapError(self._handle, at) == 1 for at in sample)
        self.unmapped_share = unmapped / max(len(sample), 1)
        """About how much of it is in fonts that do not say which letters their glyphs are."""
        for found in _UNREADABLE.finditer(text):
            self._tokens[bisect_left(self._starts, found.start())] = self._sign(found.start())
        self._lefts, self._bottoms, _, self._tops = self._edges(self._starts)
        self._rights = self._edges([end - 1 for end in ends])[2]
        letters = 0 if text.isascii() else len(_RIGHT_TO_LEFT.findall(text))
        self._is_bidirectional = letters > 0
        self._is_mirrored = letters > 0 and 2 * letters > sum(map(str.isalpha, text))
        if self._is_bidirectional:
            self._sort_lines_by_position()

    def spans(self, visible: Box, rules: Rules) -> list[TextSpan]:
        """Those inside `visible`, in the order of drawing."""
        page, spans = self.span_at("", visible), []
        for first, end, whole in self._stretches() if self._tokens else ():
            for span in self._cut(first, end, whole, rules):
                if self._is_mirrored:
                    span.left, span.right = -span.right, -span.left
                is_across = span.right > page.left and span.left < page.right
                if is_across and span.top > page.bottom and span.bottom < page.top:
                    spans.append(span)
        return spans

    def span_at(self, text: str, box: Box) -> TextSpan:
        """A span for something else on the page, turned and mirrored as the text is."""
        left, bottom, right, top = box
        for _ in range(self.turns):
            left, bottom, right, top = -top, left, -bottom, right
        if self._is_mirrored:
            left, right = -right, -left
        return TextSpan(text, left, right, bottom, top, top - bottom)

    def _characters(self) -> str:
        """A string whose indexes are PDFium's."""
        length = max(raw.FPDFText_CountChars(self._handle), 0)
        units = (ctypes.c_ushort * (2 * length + 1))()
        written = raw.FPDFText_GetText(self._handle, 0, length, units) - 1
        text = bytes(units)[: 2 * max(written, 0)].decode("utf-16-le", "replace")
        if len(text) == written == length:
            return text
        # It has left control characters out, or the halves of a surrogate pair have been joined.
        codes = map(raw.FPDFText_GetUnicode, repeat(self._handle), range(length))
        return "".join([chr(code) if code < 0x110000 else "\ufffd" for code in codes])

    def _quarter_turns(self, index: int) -> int:
        return round(float(raw.FPDFText_GetCharAngle(self._handle, index)) / (pi / 2)) % 4

    def _font(self, index: int) -> bytes:
        name = ctypes.create_string_buffer(128)
        raw.FPDFText_GetFontInfo(self._handle, index, name, len(name), None)
        return name.value.lower()

    def _edges(self, indexes: Sequence[int]) -> list[Sequence[float]]:
        """The left, bottom, right and top edges of these characters."""
        boxes = (raw.FS_RECTF * len(indexes))()
        start, size = ctypes.addressof(boxes), ctypes.sizeof(raw.FS_RECTF)
        places = range(start, start + size * len(indexes), size)
        handle = repeat(address(self._handle))
        list(map(unchecked(raw.FPDFText_GetLooseCharBox), handle, indexes, places))
        numbers = memoryview(bytes(boxes)).cast("f")
        edges: list[Sequence[float]] = [numbers[at::4] for at in (0, 3, 2, 1)]
        for _ in range(self.turns):
            edges = [[-y for y in edges[3]], edges[0], [-y for y in edges[1]], edges[2]]
        return edges

    def _origin(self, index: int) -> tuple[float, float]:
        """Where a character starts on its baseline."""
        across, up = ctypes.c_double(), ctypes.c_double()
        raw.FPDFText_GetCharOrigin(self._handle, index, across, up)
        x, y = across.value, up.value
        return ((x, y), (-y, x), (-x, -y), (y, -x))[self.turns]

    def _sign(self, index: int) -> str:
        """What a character that has no meaning in Unicode shows, or else U+FFFD."""
        text, font = self._text, self._font(index)
        signs = _SYMBOL if b"symbol" in font else _WINGDINGS if b"wingdings" in font else {}
        if sign := signs.get(chr(max(ord(text[index]) - 0xF000, 0))):
            return sign
        starts_line = text[index - 1 : index] in "\n" and text[index + 1 : index + 2] == " "
        return "•" if starts_line else "\ufffd"

    def _stretches(self) -> Iterator[tuple[int, int, TextSpan]]:
        """Each span, with its first token and the one after its last.

        This loop sees every token of the document, so its first branch does the least it can.
        """
        lefts, bottoms, tops, separators = self._lefts, self._bottoms, self._tops, self._separators
        # The span so far: its first token, its edges, and the tokens that follow wide gaps.
        first, start, end, floor, ceiling = 0, lefts[0], lefts[0], bottoms[0], tops[0]
        wide: list[int] = []
        level, word_gap, wide_gap, is_sideways = inf, 0.0, 0.0, False
        tokens = zip(count(), lefts, self._rights, bottoms, separators)
        for index, left, right, bottom, separator in tokens:
            if bottom == level and -wide_gap < left - end < (wide_gap if separator else word_gap):
                end = right
                continue
            gap, top, height = left - end, tops[index], ceiling - floor
            size = top - bottom
            small, large = (size, height) if size < height else (height, size)
            is_level = top - floor > 0.3 * small and ceiling - bottom > 0.3 * small
            is_stacked = index and left < end - 1 and start < right and bottom != level
            if is_stacked and self._goes_sideways(index):
                start, end, is_sideways = min(start, left), max(end, right), True
            elif not index or (is_level and not is_sideways and -large < gap < _CELL_GAP * large):
                if gap > _WIDE_GAP * large:
                    wide.append(index)
                    separators[index] = " "
                elif bottom != level and index:
                    separators[index] = self._step_mark(index, touches=gap < _WORD_GAP * large)
                if size > height:
                    floor, ceiling = bottom, top
                end = max(end, right)
            else:
                span = TextSpan("", start, end, floor, ceiling, height)
                yield first, index, self._filled(span, first, index, wide, is_sideways)
                first, start, end, floor, ceiling = index, left, right, bottom, top
                wide, is_sideways = [], False
            level = inf if is_sideways else bottom
            word_gap, wide_gap = _WORD_GAP * (ceiling - floor), _WIDE_GAP * (ceiling - floor)
        span, index = TextSpan("", start, end, floor, ceiling, ceiling - floor), len(separators)
        yield first, index, self._filled(span, first, index, wide, is_sideways)

    def _filled(
        self,
        span: TextSpan,
        first: int,
        end: int,
        wide: Sequence[int] = (),
        is_sideways: bool = False,
    ) -> TextSpan:
        """The span with the text of these tokens."""
        pieces = self._separators[first:end] * 2
        pieces[::2], pieces[1::2] = self._separators[first:end], self._tokens[first:end]
        pieces[0] = ""
        if is_sideways:
            pieces = self._sideways_pieces(first, end) or pieces
        elif self._is_bidirectional and _RIGHT_TO_LEFT.search("".join(pieces)):
            pieces = _logical_order([piece for piece in pieces if piece], self._is_mirrored)
        elif wide and not self._is_mirrored:
            lengths = [len(_tidy("".join(pieces[: 2 * (at - first)]))) for at in wide[:_MAX_GAPS]]
            span.gaps = [
                (length, self._rights[at - 1], self._lefts[at])
                for length, at in zip(lengths, wide, strict=False)
            ]
        span.text = _tidy("".join(pieces))
        if span.text in _WINGDINGS and b"wingdings" in self._font(self._starts[first]):
            span.text = _WINGDINGS[span.text]
        return span

    def _cut(self, first: int, end: int, span: TextSpan, rules: Rules) -> Sequence[TextSpan]:
        """Cells with no gap between them are parted by a border, or by a row of dots."""
        cuts, tokens, lefts, rights = [], self._tokens, self._lefts, self._rights
        if "....." in span.text and not span.text.endswith("."):
            dots = ["."] * 5
            cuts = [
                n for n in range(first + 5, end) if tokens[n] != "." and tokens[n - 5 : n] == dots
            ]
        way = -1 if self._is_mirrored else 1
        edges = sorted([way * span.left, way * span.right])
        if rules and (borders := rules.between(edges[0], edges[1], span.middle)):
            least = 0.08 * span.line_height
            cuts += [
                at
                for at in range(first + 1, end)
                if lefts[at] - rights[at - 1] > least
                and any(rights[at - 1] - 0.5 < way * x < lefts[at] + 0.5 for x in borders)
            ]
        if not cuts:
            return (span,)
        return [
            self._filled(replace(span, left=lefts[a], right=rights[b - 1], gaps=()), a, b)
            for a, b in pairwise(sorted({first, *cuts, end}))
        ]

    def _step_mark(self, index: int, *, touches: bool) -> str:
        """What goes before a token that is in another font or size than the last, or raised."""
        token, before = self._tokens[index], self._tokens[index - 1]
        # PDFium starts a new line at many such steps, which parts only words.
        separator = self._separators[index]
        space = " " * (not touches or " " in separator or (token.isalpha() and bool(separator)))
        if token.isdigit() or token in "+-−–":
            rise = self._origin(self._starts[index])[1] - self._origin(self._starts[index - 1])[1]
            size, size_before = (self._tops[at] - self._bottoms[at] for at in (index, index - 1))
            is_smaller = size < 0.9 * size_before
            if rise > (0.1 if is_smaller else 0.25) * size_before and (is_smaller or not space):
                return space + "^"
            if before.isdigit() and abs(rise) > 0.1 * size:
                return " "
        return space

    def _goes_sideways(self, index: int) -> bool:
        """Whether a token above or below the last goes on from it, as in an axis title or Japanese."""
        angles = [raw.FPDFText_GetCharAngle(self._handle, self._starts[index - n]) for n in (0, 1)]
        if abs(angles[0] - angles[1]) > 0.01:
            return False
        if 0.3 < (angles[0] - self.turns * pi / 2) % (2 * pi) < 2 * pi - 0.3:
            return True
        if self._tokens[index].isascii() or "\n" in self._separators[index]:
            return False
        width = self._rights[index] - self._lefts[index]
        is_under = 0 < self._bottoms[index - 1] - self._bottoms[index] < 2 * width
        return is_under and abs(self._lefts[index] - self._lefts[index - 1]) < width

    def _sideways_pieces(self, first: int, end: int) -> list[str] | None:
        """PDFium shuffles the parts of lines that run up or down, so their places give the order."""
        angle = raw.FPDFText_GetCharAngle(self._handle, self._starts[first]) - self.turns * pi / 2
        if abs(cos(angle)) > 0.01:
            return None
        last = [self._starts[at] + len(self._tokens[at]) - 1 for at in range(first, end)]
        _, bottoms, _, tops = self._edges(last)
        width = self._rights[first] - self._lefts[first] or 1
        stretches = []
        for at, bottom, top in zip(range(first, end), bottoms, tops, strict=True):
            line = round((self._lefts[at] - self._lefts[first]) / width)
            downwards = -line, -self._tops[at], -bottom, at
            stretches.append(downwards if sin(angle) > 0 else (line, self._bottoms[at], top, at))
        pieces = []
        for before, (line, start, _, at) in pairwise([min(stretches), *sorted(stretches)]):
            is_apart = line != before[0] or start - before[2] > 0.6 * _WORD_GAP * width
            pieces += [" " * is_apart, self._tokens[at]]
        return pieces

    def _sort_lines_by_position(self) -> None:
        """Put each line's tokens in their order from left to right, with one token to a glyph.

        With Arabic or Hebrew, PDFium's order is neither that of reading nor that of the page.
        """
        glyphs, lines = [], list[list[_Glyph]]()
        origins = list(map(self._origin, self._starts))
        for (x, y), indexes in groupby(range(len(origins)), origins.__getitem__):
            glyphs.append(self._glyph(list(indexes), x, y))
        baseline = height = 0.0
        for glyph in glyphs:
            height = max(height, glyph.top - glyph.bottom)
            if not lines or abs(glyph.baseline - baseline) > 0.55 * height:
                lines.append([])
                baseline, height = glyph.baseline, glyph.top - glyph.bottom
            elif len(lines[-1]) < 4:  # a line may start with a raised vowel mark
                baseline = median(each.baseline for each in (glyph, *lines[-1]))
            lines[-1].append(glyph)
        glyphs, self._separators = [], []
        for line in map(_levelled, lines):
            glyphs += line
            self._separators.append(" " if line[0].text.isascii() else "\n")
            for before, glyph in pairwise(line):
                gap = (glyph.left - before.right) / (glyph.top - glyph.bottom or 1)
                self._separators.append(" " * (gap > _WORD_GAP / 2))
        self._tokens, self._starts = [g.text for g in glyphs], [g.start for g in glyphs]
        self._lefts, self._rights = [g.left for g in glyphs], [g.right for g in glyphs]
        self._bottoms, self._tops = [g.bottom for g in glyphs], [g.top for g in glyphs]

    def _glyph(self, indexes: list[int], x: float, y: float) -> "_Glyph":
        """Tokens that start at one point are a ligature, or a letter with its vowel marks."""
        first = indexes[0]
        text = "".join(self._tokens[at] for at in indexes)
        if len(indexes) > 1 and _RIGHT_TO_LEFT.match(text) and text != "الله":
            # PDFium has reversed them. Where it gives each a part of the box, the first is rightmost.
            order = sorted(indexes, key=lambda at: (-self._lefts[at], -at))
            letters = sorted((self._tokens[at] for at in order), key=_is_mark)
            text = _ALEF_LAM.sub(r"ل\1", "".join(letters))
        left = min(x, *(self._lefts[at] for at in indexes))
        right = max(self._rights[at] for at in indexes)
        return _Glyph(
            text, self._starts[first], left, right, self._bottoms[first], self._tops[first], y
        )


@dataclass(slots=True)
class _Glyph:
    text: str
    start: int
    left: float
    right: float
    bottom: float
    top: float
    baseline: float


def _tidy(text: str) -> str:
    if text.isprintable() and "  " not in text:
        return text
    # The two codes are PDFium's marks for a hyphen at the end of a line.
    text = " ".join(text.replace("\x02", "-").replace("\ufffe", "-").split()) or "•"
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _is_mark(text: str) -> bool:
    return all(map(unicodedata.combining, text))


def _levelled(line: list[_Glyph]) -> list[_Glyph]:
    """From left to right, with each vowel mark on its letter, and all but exponents at one height."""
    letters = [glyph for glyph in line if not _is_mark(glyph.text)] or line
    letters.sort(key=lambda glyph: glyph.left + glyph.right)
    lefts = [glyph.left for glyph in letters]
    for mark in line if letters is not line else ():
        if _is_mark(mark.text):
            letters[max(bisect_left(lefts, (mark.left + mark.right) / 2) - 1, 0)].text += mark.text
    baseline = median(glyph.baseline for glyph in letters)
    height = median_high(glyph.top - glyph.bottom for glyph in letters)
    # Some programs give only the boxes of the ink, which are lower than a line is.
    height = min(max(glyph.top - glyph.bottom for glyph in letters), 2 * height)
    for glyph in letters:
        if abs(glyph.baseline - baseline) < 0.15 * height or not glyph.text.isascii():
            glyph.bottom, glyph.top = baseline - 0.2 * height, baseline + 0.8 * height
    return letters


def _logical_order(visual: list[str], is_page_right_to_left: bool) -> list[str]:
    """Glyphs in the order of reading, from their order on the page. It undoes Unicode's bidi rules."""
    kinds = "".join(
        "D" if glyph[0].isdigit()
        else "R" if _RIGHT_TO_LEFT.match(glyph) and glyph not in "٫٬"
        else "L" if glyph[0].isalpha()
        else "s" if glyph in ".,:/-+^٫٬"
        else "%" if glyph == "%"
        else " "
        for glyph in visual
    )  # fmt: skip
    latin = sum(len(glyph) for glyph, kind in zip(visual, kinds, strict=True) if kind == "L")
    if kinds.count("R") * (3 if is_page_right_to_left else 1) > latin:
        stretches = [(0, len(visual))]
    else:
        stretches = [found.span() for found in re.finditer(r"R(?:[^L]*R)?", kinds)]
    glyphs = list(visual)
    for start, end in stretches:
        # Latin words and numbers inside it keep their direction, so they are reversed twice.
        for found in _LEFT_TO_RIGHT_STRETCH.finditer(kinds, start, end):
            glyphs[found.start() : found.end()] = glyphs[found.start() : found.end()][::-1]
        glyphs[start:end] = glyphs[start:end][::-1]
    # Programs differ on whether a mirrored bracket is stored as it looks or as it reads.
    for index, glyph in enumerate(glyphs):
        if pair := _BRACKETS.get(glyph):
            before, after = ("".join(glyphs[at : at + 1])[:1] for at in (index - 1, index + 1))
            if not before.strip() and after.strip():
                glyphs[index] = pair[0]
            elif before.strip() and not after.isalnum():
                glyphs[index] = pair[1]
    return glyphs

"""What a reader gathers from one document, and how that is cut into pages.

A reader returns the document as one string. Whatever is not plain words (a picture, a loss, the
start of a slide) stands in that string as a short token, which `DocumentContent` gives out and later
resolves. Tokens are ordinary text to the libraries that we read with, so a reader can plant one in
a file's XML and find it again at the right place in the library's output.
"""

import re
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping

from multimodal_kit.limits import Limits
from multimodal_kit.media._formats import Page, check_limit

PAGE_CHARACTERS = 3000
# These are Unicode noncharacters, which are set aside for a program's internal use.
TOKEN = "\ufdd0"
PAGE_BREAK = "\ufdd2"
SCRIPT_TAGS = {"superscript": "sup", "subscript": "sub"}
_TOKENS = re.compile(f"{TOKEN}([a-z][0-9]+)\ufdd1")
_WORDS = re.compile(r"\w+")
_EMF_TEXT, _EMF_BITMAP = 84, 81  # EMR_EXTTEXTOUTW and EMR_STRETCHDIBITS
_EMF_GLYPH_NUMBERS = 0x10  # ETO_GLYPH_INDEX
_MAX_SEARCHES = 2000  # for words that are out of order, each of which scans the whole text


class DocumentContent:
    """The pictures, losses and attachments of the document that is being read."""

    def __init__(
        self, limits: Limits, read_embedded: "Callable[[bytes, DocumentContent], str]"
    ) -> None:
        self.limits = limits
        self.pictures: list[Callable[[], bytes]] = []
        """For each distinct picture, a function that loads it. Picture 1 is the first."""
        self.attachments = 0
        self.code_page: str | None = None
        self._read_embedded = read_embedded
        self._numbers: dict[Hashable, int] = {}
        self._values: dict[str, str] = {}

    def embedded(self, data: bytes) -> str:
        """The text of a whole file that this document includes, whatever its format."""
        return self._read_embedded(data, self)

    def verbatim(self, text: str) -> str:
        """A token for finished text, whose line breaks and indents a library would not keep."""
        return self._token("t", text)

    def picture(self, identity: Hashable, alt: str, load: Callable[[], bytes]) -> str:
        """The Markdown that stands for a picture. One that is repeated keeps its number."""
        if identity not in self._numbers:
            self.pictures.append(load)
            self._numbers[identity] = len(self.pictures)
        number = self._numbers[identity]
        return f"![{one_line(alt)}](picture-{number}){self._token('p', str(number))}"

    def picture_of(self, data: bytes, alt: str = "") -> str:
        """`picture`, for one that is loaded already."""
        picture, words = _from_metafile(data)
        return self.picture(picture, words or alt, lambda: picture)

    def loss(self, sentence: str) -> str:
        """A token that reports, on the page where it stands, something that could not be read."""
        return self._token("l", sentence)

    def expand(self, text: str) -> str:
        """Put the finished text in place of each `verbatim` token."""
        if TOKEN not in text:
            return text
        return _TOKENS.sub(lambda m: self._values.get(m[1], "") if m[1][0] == "t" else m[0], text)

    def completed(self, text: str, pieces: Iterable[str]) -> str:
        """Check `text` against the pieces of text that the file holds, and add those that it lacks.

        This is the net under every reader: text in a wrapper that no reader knows still arrives,
        and the caller hears that it is out of place.
        """
        if not (missing := missing_from(text, pieces)):
            return text
        loss = self.loss("Some of its text could not be put in its place, and stands at the end.")
        return f"{text}\n\n[Text from elsewhere in the file]{loss}\n" + "\n".join(missing)

    def check_length(self, characters: int) -> None:
        """A small file can repeat one long text without end."""
        check_limit(characters, "characters or more", self.limits, "max_decoded_bytes")

    def pages(self, text: str) -> list[Page]:
        """Cut a reader's result into pages, and resolve its tokens."""
        text = self.expand(text).replace("</sup><sup>", "").replace("</sub><sub>", "")
        self.check_length(len(text))
        sections = (section.strip("\n") for section in text.split(PAGE_BREAK))
        pages = [page for section in sections if section for page in self._paged(section + "\n")]
        first, *rest = pages or [Page("")]
        return [first._replace(code_page=self.code_page, attachments=self.attachments), *rest]

    def _paged(self, section: str) -> Iterator[Page]:
        pieces = _TOKENS.split(section)
        marks, offset = [], 0
        for before, name in zip(pieces[::2], pieces[1::2], strict=False):
            offset += len(before)
            if name in self._values:
                marks.append((offset, name[0], self._values[name]))
        marks.reverse()
        start = 0
        for text in cut("".join(pieces[::2])):
            here = []
            while marks and marks[-1][0] < start + len(text):
                here.append(marks.pop())
            pictures = tuple((at - start, int(value)) for at, kind, value in here if kind == "p")
            losses = tuple(dict.fromkeys(value for _, kind, value in here if kind == "l"))
            yield Page(text, pictured=bool(pictures), losses=losses, pictures=pictures)
            start += len(text)

    def _token(self, kind: str, value: str) -> str:
        name = f"{kind}{len(self._values)}"
        self._values[name] = value
        return f"{TOKEN}{name}\ufdd1"


def cut(text: str) -> Iterator[str]:
    """Pages that end at a line's end, or else between words."""
    start = 0
    while (end := start + PAGE_CHARACTERS) < len(text):
        half = end - PAGE_CHARACTERS // 2
        end = text.rfind("\n", half, end) + 1 or text.rfind(" ", half, end) + 1 or end
        yield text[start:end]
        start = end
    yield text[start:]


def missing_from(text: str, pieces: Iterable[str]) -> list[str]:
    """The pieces that have a word which `text` lacks.

    Nearly every piece stands unchanged just after the one before it, so this takes linear time.
    """
    missing: dict[str, None] = {}
    at, searches, vocabulary = 0, 0, None
    for piece in pieces:
        if (found := text.find(piece, at, at + len(piece) + 2000)) >= 0:
            at = found
            continue
        if TOKEN in piece:
            continue
        vocabulary = vocabulary or set(_WORDS.findall(text))
        words = _WORDS.findall(piece.replace("\xad", "").replace("\u200b", ""))
        unknown = [word for word in words if word not in vocabulary]
        if searches < _MAX_SEARCHES:  # a piece may be only part of a word
            searches += 1
            at = max(text.find(piece.strip(), at), at)
            unknown = [word for word in unknown if word not in text]
        if unknown:
            missing[piece.strip()] = None
    return list(missing)


def _from_metafile(data: bytes) -> tuple[bytes, str]:
    """A picture and its words. Office keeps a pasted table, chart or screenshot as an EMF.

    That format cannot be drawn here. One that only wraps a bitmap gives the bitmap, and any other
    gives its text. The records are those of Microsoft's [MS-EMF].
    """
    words, bitmaps, at, count = [], [], 0, 0
    while data[40:44] == b" EMF" and at + 64 <= len(data):
        kind, size = struct.unpack_from("<II", data, at)
        record = data[at : at + size].ljust(64, b"\0")
        if kind == _EMF_TEXT:
            length, start, options = struct.unpack_from("<III", record, 44)
            if not options & _EMF_GLYPH_NUMBERS:
                words.append(record[start : start + 2 * length].decode("utf-16-le", "replace"))
        elif kind == _EMF_BITMAP:
            start, length, pixels = struct.unpack_from("<III", record, 48)
            header = record[start : start + length]
            bitmaps.append(b"BM" + struct.pack("<8xI", 14 + len(header)) + header + record[pixels:])
        at, count = at + max(size, 8), count + 1
    is_wrapper = len(bitmaps) == 1 and not words and count < 50  # the others only set things up
    return bitmaps[0] if is_wrapper else data, " ".join(words)


def one_line(text: str) -> str:
    return " ".join(text.split())


def scripted(text: str, tag: str | None) -> str:
    """Text inside `<sup>` or `<sub>`, without which ten to the sixth would read as 106."""
    return f"<{tag}>{text}</{tag}>" if tag and text.strip() else text


def struck(text: str) -> str:
    """Text that is crossed out, without which an old price would run into the new one."""
    return f"~~{text}~~" if text.strip() else text


def comment(author: str | None, text: str, on: str = "") -> str:
    by = f" by {author.strip()}" if author and author.strip() else ""
    return f"[Comment{by}{on and f' on {on}'}: {one_line(text)}]"


def slide_start(number: int, *, hidden: bool) -> str:
    return f"{PAGE_BREAK}<!-- Slide number: {number}{' (hidden)' * hidden} -->"


def markdown_table(rows: Iterable[Iterable[str]]) -> str:
    """A table whose first row is its header, as Markdown requires."""
    cells = [[c.strip().replace("|", r"\|").replace("\n", "<br>") for c in row] for row in rows]
    width = max(map(len, cells), default=0)
    lines = [*cells[:1], ["---"] * width, *cells[1:]] if width else []
    return "\n".join(f"| {' | '.join(row + [''] * (width - len(row)))} |" for row in lines)


def _font(codes: Mapping[int, str]) -> dict[int, str]:
    """Office stores a symbol font's character either as its code or as U+F000 plus its code."""
    table = {first + n: sign for first, signs in codes.items() for n, sign in enumerate(signs)}
    return table | {0xF000 + code: sign for code, sign in table.items()}


_SYMBOL_FONTS = {
    "symbol": _font(
        {
            0x20: " !∀#∃%&∋()∗+,−./0123456789:;<=>?≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_",
            0x60: "‾αβχδεφγηιϕκλμνοπθρστυϖωξψζ{|}∼",
            0xA1: "ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊⟨®©™∑",
            0xF1: "⟩∫",
        }
    ),
    "wingdings": _font(
        {
            0x28: "☎✆✉✉",
            0x43: "👍👎☜☞",
            0x4A: "☺😐☹",
            0x6C: "●❍■□□❑❒⬧⧫◆❖⬥☒",
            0x81: "①②③④⑤⑥⑦⑧⑨⑩",
            0x8C: "❶❷❸❹❺❻❼❽❾❿",
            0x9F: "•○",
            0xA7: "▪☐",
            0xAB: "★",
            0xD8: "➢",
            0xDF: "←→↑↓↖↗↙↘←→↑↓↖↗↙↘⇦⇨⇧⇩⬄⇳",
            0xFB: "✗✓☒☑",
        }
    ),
    "wingdings 2": _font({0x4F: "✗✓☒☑☒☒", 0xA3: "☐"}),
}


def is_symbol_font(font: str | None) -> bool:
    return (font or "").lower() in _SYMBOL_FONTS


def in_font(text: str, font: str | None) -> str:
    """The characters that a font draws for `text`. An "m" in the Symbol font is a "μ"."""
    table = _SYMBOL_FONTS.get((font or "").lower())
    return text.translate(table) if table else text


_ROMAN = dict(m=1000, cm=900, d=500, cd=400, c=100, xc=90, l=50, xl=40, x=10, ix=9, v=5, iv=4, i=1)  # noqa: C408
_SEQUENCES = {
    "lowerLetter": "abcdefghijklmnopqrstuvwxyz",
    "russianLower": "абвгдежзиклмнопрстуфхцчшщыэюя",
    "decimalEnclosedCircle": "①②③④⑤⑥⑦⑧⑨⑩⑪⑫⑬⑭⑮⑯⑰⑱⑲⑳",
    "ideographTraditional": "甲乙丙丁戊己庚辛壬癸",
    "ganada": "가나다라마바사아자차카타파하",
    "aiueoFullWidth": "アイウエオカキクケコサシスセソタチツテト",
    "hebrew2": "אבגדהוזחטיכלמנסעפצקרשת",
    "arabicAbjad": "أبجدهوزحطيكلمنسعفصقرشتثخذضظغ",
}


def numeral(number: int, style: str) -> str:
    """A list item's number in one of Word's numbering styles, or else in decimal."""
    if not 0 < number < 4000:
        return str(number)
    if style in ("upperLetter", "upperRoman", "russianUpper"):
        return numeral(number, style.replace("upper", "lower").replace("Upper", "Lower")).upper()
    if letters := _SEQUENCES.get(style):
        rounds, index = divmod(number - 1, len(letters))
        return letters[index] * (rounds + 1)
    if style == "lowerRoman":
        text = ""
        for sign, value in _ROMAN.items():
            times, number = divmod(number, value)
            text += sign * times
        return text
    if "Counting" in style and number < 100:  # Chinese and Japanese
        tens, units = (" 一二三四五六七八九"[digit].strip() for digit in divmod(number, 10))
        return f"{tens.replace('一', '')}{'十' * bool(tens)}{units}"
    return f"{number:02}" if style == "decimalZero" else str(number)

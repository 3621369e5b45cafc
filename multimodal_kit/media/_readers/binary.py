"""Copies of DOC and XLS files in which the text is what is displayed.

Neither library that reads these formats looks at all of a font's settings, or at form fields. So
the bytes are patched before they are read. A patch cannot change the length of anything, so a
longer text goes into a list of values, and the file gets a short stand-in that holds its index.
The structures are those of Microsoft's [MS-DOC] and [MS-XLS].
"""

import re
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from io import BytesIO
from itertools import accumulate
from typing import NamedTuple

import olefile

from multimodal_kit.media._readers.content import in_font, is_symbol_font, scripted, struck

_HIDDEN, _DELETED, _FONT, _SYMBOL = 0x083C, 0x0800, 0x4A4F, 0x6A09  # settings of a DOC file's runs
_HAS_FIELD_DATA, _DATA_OFFSET = 0x0806, 0x6A03
_FIELD_STAND_IN = re.compile(r"¤¦(\d+)¦")
_FORM_FIELD = re.compile("\x13 *FORM(?:CHECKBOX|DROPDOWN) *\x01 *\x14?\x15")

_FONT_RECORD, _STYLE_RECORD, _STRINGS, _CONTINUE, _TEXT_CELL = 0x31, 0xE0, 0xFC, 0x3C, 0xFD
_NUMBER_CELL, _FLOAT_CELL, _FORMULA_CELL, _NUMBER_CELLS, _PASSWORD = 0x27E, 0x203, 0x06, 0xBD, 0x2F
_FIRST_STAND_IN = -536_870_000  # near the least whole number that a cell's short form can hold


def with_values(text: str, values: Sequence[str]) -> str:
    """Put the value of each of a DOC file's form fields in place of its stand-in."""
    return _FIELD_STAND_IN.sub(lambda m: "".join(values[int(m[1]) :][:1]), text) if values else text


def doc_as_shown(data: bytes, values: list[str]) -> bytes:
    """A DOC file with no hidden or deleted text, and with symbol fonts' letters as they are drawn.

    Each check box and drop-down list becomes a stand-in for `with_values` to replace.
    """
    with olefile.OleFileIO(copy := BytesIO(data), write_mode=True) as file:
        text = bytearray(file.openstream("WordDocument").read())
        table = file.openstream("1Table" if text[11] & 2 else "0Table").read()
        if text[11] & 1 or struct.unpack_from("<H", text, 2)[0] < 0xC1:  # locked, or before Word 97
            return data
        runs, fonts, pieces = (
            table[start : start + size]
            for start, size in (struct.unpack_from("<II", text, at) for at in (0xFA, 0x112, 0x1A2))
        )
        names, widths, before = _font_names(fonts), _character_widths(pieces), bytes(text)
        fields = []
        for start, end, settings in _formatted_runs(before, runs):
            width = widths[max(bisect_right(widths, (start, 2)) - 1, 0)][1]
            encoding = "utf-16-le" if width == 2 else "cp1252"
            symbol, font = settings.get(_SYMBOL), settings.get(_FONT)
            name = names.get(int.from_bytes((symbol or font or b"\xff\xff")[:2], "little"))
            is_hidden = any(
                settings.get(code) in (b"\x01", b"\x81") for code in (_HIDDEN, _DELETED)
            )
            if _HAS_FIELD_DATA in settings and _DATA_OFFSET in settings and not is_hidden:
                fields.append((start, encoding, int.from_bytes(settings[_DATA_OFFSET], "little")))
            elif is_hidden or is_symbol_font(name):
                old = text[start:end].decode(encoding, "replace")
                sign = symbol[2:].decode("utf-16-le", "replace") if symbol else ""
                # Soft hyphens are dropped afterwards. Control characters mark cells and fields.
                shown = "".join(
                    c if c < " " else "\xad" if is_hidden else in_font(sign or c, name) for c in old
                )
                shown = shown if width == 2 else shown.replace("μ", "\xb5")
                if len(encoded := shown.encode(encoding, "replace")) == end - start:
                    text[start:end] = encoded
        stored = file.openstream("Data").read() if fields and file.exists("Data") else b""
        for start, encoding, offset in fields if stored else ():
            width = len(" ".encode(encoding))
            near = start - 20 * width  # the field's name stands just before its data
            found = _FORM_FIELD.search(text[near : start + 4 * width].decode(encoding, "replace"))
            if found:
                stand_in = f"\xad¤¦{len(values)}¦".ljust(len(found[0]), "\xad").encode(encoding)
                values.append(_form_value(stored, offset))
                at = start - found[0].index("\x01") * width
                text[at : at + len(stand_in)] = stand_in
        if text == before:
            return data
        file.write_stream("WordDocument", bytes(text))
        return copy.getvalue()


def _font_names(table: bytes) -> dict[int, str]:
    names, at = dict[int, str](), 4
    while at < len(table):
        name = table[at + 40 : at + 1 + table[at]].decode("utf-16-le", "replace")
        names[len(names)], at = name.partition("\0")[0], at + 1 + table[at]
    return names


def _character_widths(table: bytes) -> list[tuple[int, int]]:
    """Where each piece of the text starts, and how many bytes each of its characters takes."""
    while table[0] == 1:
        table = table[3 + int.from_bytes(table[1:3], "little") :]
    count = (len(table) - 9) // 12
    starts = (struct.unpack_from("<I", table, 11 + 4 * count + 8 * n)[0] for n in range(count))
    return sorted(((at - 2**30) // 2, 1) if at & 2**30 else (at, 2) for at in starts)


def _formatted_runs(text: bytes, index: bytes) -> Iterator[tuple[int, int, dict[int, bytes]]]:
    """The first and last byte of each run that has formatting of its own, and its settings."""
    for (number,) in struct.iter_unpack("<I", index[(len(index) + 4) // 2 :]):
        page = text[number * 512 : number * 512 + 512]
        bounds = struct.unpack_from(f"<{page[511] + 1}I", page)
        for n in range(page[511]):
            if at := 2 * page[4 * len(bounds) + n]:
                rest, settings = page[at + 1 : at + 1 + page[at]], {}
                while len(rest) > 2:
                    code = int.from_bytes(rest[:2], "little")
                    size = (1, 1, 2, 4, 2, 2, rest[2] + 1, 3)[code >> 13]
                    settings[code], rest = rest[2 : 2 + size], rest[2 + size :]
                yield bounds[n], bounds[n + 1], settings


def _form_value(data: bytes, at: int) -> str:
    """What a check box or a drop-down list shows, from its FFData structure."""
    at += int.from_bytes(data[at + 4 : at + 6], "little")
    (bits,) = struct.unpack_from("<H", data, at + 4)
    at += 10

    def string(terminator: int = 2) -> str:
        nonlocal at
        start, size = at + 2, 2 * struct.unpack_from("<H", data, at)[0]
        at = start + size + terminator
        return data[start : start + size].decode("utf-16-le", "replace")

    string()  # its name
    (default,) = struct.unpack_from("<H", data, at)
    chosen = default if (result := bits >> 2 & 31) == 25 else result
    if bits & 3 == 1:
        return "[x]" if chosen else "[ ]"
    at += 2
    for _ in range(5):  # its format, help texts and macros
        string()
    (count,) = struct.unpack_from("<H", data, at + 2)
    at += 6
    return "".join([string(0) for _ in range(count)][chosen:][:1])


class _Font(NamedTuple):
    name: str = ""
    is_struck: bool = False
    script: str | None = None

    def shown(self, text: str) -> str:
        text = in_font(text, self.name)
        return scripted(struck(text) if self.is_struck else text, self.script)


def xls_as_shown(data: bytes, values: list[str]) -> tuple[bytes, bool]:
    """An XLS file in which each text that a font changes is a number for `cell_value` to look up.

    The second result says whether any numbers are struck out, since those are left as they are.
    """
    with olefile.OleFileIO(copy := BytesIO(data), write_mode=True) as file:
        book = bytearray(file.openstream("Workbook").read())
        fonts, styles, blocks = list[_Font](), list[_Font](), list[bytes]()
        general = []  # the styles that show a number as it is
        strings, has_struck_numbers, last = None, False, 0
        for at, kind, record in _records(bytes(book)):
            last = last if kind == _CONTINUE else kind
            if kind == _PASSWORD:
                break
            if kind == _FONT_RECORD:
                name = record[16:].decode("utf-16-le" if record[15] & 1 else "latin-1", "replace")
                font = _Font(name, bool(record[2] & 8), {1: "sup", 2: "sub"}.get(record[8]))
                fonts += [font] * (2 if len(fonts) == 4 else 1)  # no font has the index 4
            elif kind == _STYLE_RECORD:
                if all(font.shown("m") == "m" for font in fonts):
                    break
                if record[2:4] == b"\0\0":
                    general.append(len(styles))
                styles.append(fonts[int.from_bytes(record[:2], "little")])
            elif last == _STRINGS:
                blocks.append(record)
            elif kind == _TEXT_CELL:
                strings = strings or list(_shared_strings(blocks))
                style, index = struct.unpack_from("<HI", record, 4)
                units, runs = strings[index]
                starts = [(0, styles[style]), *((2 * n, fonts[font]) for n, font in runs)]
                ends = [start for start, _ in starts[1:]] + [len(units)]
                shown = "".join(
                    font.shown(units[start:end].decode("utf-16-le", "replace"))
                    for (start, font), end in zip(starts, ends, strict=True)
                )
                if shown != units.decode("utf-16-le", "replace"):
                    number = (_FIRST_STAND_IN + len(values)) << 2 | 2
                    cell = _NUMBER_CELL, len(record), record[:4], general[0], number
                    struct.pack_into("<HH4sHi", book, at, *cell)
                    values.append(shown)
            elif kind in (_NUMBER_CELL, _FLOAT_CELL, _FORMULA_CELL, _NUMBER_CELLS):
                places = range(4, len(record) - 2, 6) if kind == _NUMBER_CELLS else [4]
                used = (styles[int.from_bytes(record[n : n + 2], "little")] for n in places)
                has_struck_numbers |= any(font.is_struck for font in used)
        if values:
            file.write_stream("Workbook", bytes(book))
        return copy.getvalue(), has_struck_numbers


def cell_value(cell: str, values: Sequence[str]) -> str:
    """The text that a cell of `xls_as_shown` stands for, or else the cell itself."""
    index = int(cell) - _FIRST_STAND_IN if values and re.fullmatch(r"-\d{9}", cell) else -1
    return values[index] if 0 <= index < len(values) else cell


def _records(book: bytes) -> Iterator[tuple[int, int, bytes]]:
    at = 0
    while at + 4 <= len(book):
        kind, size = struct.unpack_from("<HH", book, at)
        yield at, kind, book[at + 4 : at + 4 + size]
        at += 4 + size


def _shared_strings(blocks: list[bytes]) -> Iterator[tuple[bytes, list[tuple[int, int]]]]:
    """Each string in UTF-16, with the first character and the font of each of its runs."""
    data, ends, at = b"".join(blocks), list(accumulate(map(len, blocks))), 8
    while at + 3 <= len(data):
        left, flags = struct.unpack_from("<HB", data, at)
        runs = int.from_bytes(data[at + 3 : at + 5], "little") if flags & 8 else 0
        at += 5 if flags & 8 else 3
        phonetic = int.from_bytes(data[at : at + 4], "little") if flags & 4 else 0
        at += flags & 4
        units, block = b"", bisect_left(ends, at)
        while True:
            width = 1 + (flags & 1)
            piece = data[at : min(at + left * width, ends[block])]
            units += piece if width == 2 else piece.decode("latin-1").encode("utf-16-le")
            at, left = at + len(piece), left - len(piece) // width
            if not left:
                break
            flags, at, block = data[at], at + 1, block + 1  # each block says its own width
        yield units, list(struct.iter_unpack("<HH", data[at : at + 4 * runs]))
        at += 4 * runs + phonetic

"""RTF as Markdown.

anydoc reads it. As for Word, what it would drop or misread (headers, comments, superscripts, symbol
fonts, form fields and hidden text) is first rewritten as plain text.
"""

import re
import struct
from typing import NamedTuple

from multimodal_kit.media._readers.content import DocumentContent, in_font, is_symbol_font, scripted
from multimodal_kit.media._readers.markdown import LIST_ITEM, Markdown, parse

_PIECE = re.compile(
    r"(?P<text>(?:\\u-?\d+ ?|\\'[0-9a-fA-F]{2}|[^\\{}]+)++)|\\(?P<word>[a-zA-Z]+)(?P<number>-?\d+)? ?|\\.|.",
    re.DOTALL,
)
_FONT = re.compile(r"\\f(\d+)(?:\\[a-z]+-?\d* ?|\{[^{}]*\}|\s)*+([\w ]+?) ?[;{]")
# The formatting before a list item's number. A bullet is an escaped character, or a lone "o".
_BEFORE_NUMBER = re.compile(r"(?:\\(?!u-?\d|tab)[a-z]+-?\d*|\s)*+(?=[(\[]?[0-9A-Za-z])(?!o[\\\s])")
_HEADER = re.compile(r"\n\n(\[Header\]\n.*?\[End of header\])", re.DOTALL)
_ASIDE = re.compile("(header|footer)[lrf]?|annotation|dptxbxtext")
_ASIDE_NAMES = {"annotation": "comment", "dptxbxtext": "text box"}
_FORM_FIELD = re.compile(r"\\(fftype|ffres|ffdefres)(\d+)|\\ffl (?P<entry>(?:\\.|[^\\{}])*)")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_ESCAPE = re.compile(r"\\u-?\d+ ?(?:\\'..|.)?|\\'..")
_WHOLE_WORD = re.compile(r"(?<!\S)[A-Za-z0-9]{2,}(?=[.,;:!?]?(?!\S))")
_NOT_TEXT = {
    "fonttbl",
    "stylesheet",
    "pict",
    "info",
    "listtext",
    "pntext",
    "fldinst",
    "listtable",
    "objdata",
    "sp",
    # These hold words that are not displayed, and have no `\*` to say so.
    *("colortbl", "xe", "tc", "pn", "nonesttables", "nonshppict", "template", "revtbl"),
}


class _Group(NamedTuple):
    out: list[str]
    is_text: bool = True
    script: str | None = None
    font: str | None = None
    is_hidden: bool = False
    is_optional: bool = False
    """It is inside a group that begins with `\\*`, which a reader may skip."""


def read_rtf(data: bytes, content: DocumentContent) -> str:
    source = data.decode("latin-1")
    fonts = dict(reversed(_FONT.findall(source[:100_000])))
    asides: list[tuple[str, list[str]]] = []
    group, outer, at = _Group(body := list[str]()), list[_Group](), 0
    is_numbered, displayed, field_value, field_depth = False, list[str](), "", 0
    while match := _PIECE.match(source, at):
        piece, word, number, at = match[0], match["word"], match["number"], match.end()
        if match["text"] and group.is_text:
            if not (group.is_hidden or group.is_optional or is_symbol_font(group.font)):
                displayed.append(piece)
            piece = _as_shown(piece, group)
        elif piece == "\\*":
            group = group._replace(is_optional=True)
        elif piece == "{":
            outer.append(group)
        elif piece == "}":
            if len(outer) <= 1:
                break
            group = outer.pop()
            if field_value and len(outer) < field_depth:
                piece, field_value = f"}}{{{field_value}}}", ""
        elif word == "field":
            field_depth = len(outer)
        elif word == "formfield" and not group.is_hidden:
            field_value = _form_value(source[at : _group_end(source, at)])
        elif word == "fldrslt" and field_value:  # some writers store what it shows as well
            group = group._replace(is_hidden=True)
        elif word == "shptxt":
            group = group._replace(is_text=True, is_optional=False)
        elif word == "shprslt":  # the same shape again, for older readers
            piece, at = "", _group_end(source, at)
        elif word == "bin":  # raw bytes follow
            size = max(int(number or 0), 0)
            piece, at = piece + source[at : at + size], at + size
        elif word and (aside := _ASIDE.fullmatch(word)):
            asides.append((aside[1] or _ASIDE_NAMES[word], []))
            group.out.append(piece)
            group, piece = _Group(asides[-1][1]), ""
        elif word == "listtext" and (start := _BEFORE_NUMBER.match(source, at)):
            piece, is_numbered = rf"{{\uc0\u{ord(LIST_ITEM) - 65536} }}", True
            at = start.end()
        elif word == "ls" and is_numbered:  # the number is written already, as it was displayed
            piece = ""
        elif word:
            is_numbered &= word not in ("par", "cell")
            group = _with_setting(group, word, number, fonts)
        group.out.append(piece)
    for kind, pieces in dict.fromkeys((kind, "".join(pieces)) for kind, pieces in asides):
        body.append(
            rf"\par\pard\plain [{kind.title()}]\par {{{pieces}}}\par\pard\plain [End of {kind}]"
        )
    text = Markdown(parse("".join([*body, r"\par}"]).encode("latin-1"), "rtf"), content).text()
    text = re.sub(r"\n\n\[(?:Header|Footer)\][\s\d]*\[End of \w+\]", "", text)  # a page number
    text = "\n\n".join([*_HEADER.findall(text), _HEADER.sub("", text)])
    return content.completed(text, filter(None, map(_plain_words, displayed)))


def _plain_words(piece: str) -> str:
    """The words of a piece that can be looked for without decoding it. Page numbers are not."""
    piece = piece.replace("\r", "").replace("\n", "")
    if "\\" in piece or not piece.isascii():
        piece = " ".join(_WHOLE_WORD.findall(_ESCAPE.sub("?x", piece)))
    return "" if piece.strip().isdigit() else piece.strip()


def _group_end(source: str, at: int) -> int:
    """The place of the brace that closes the group in which `at` lies."""
    depth = 1
    for match in _BRACE.finditer(source, at):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if not depth:
            return match.start()
    return len(source)


def _form_value(field: str) -> str:
    """What a check box or a drop-down list shows. A text field's result is ordinary text."""
    found = _FORM_FIELD.findall(field)
    settings = {name: int(number) for name, number, _ in found if name}
    chosen = settings.get("ffres", 25)
    chosen = settings.get("ffdefres", 0) if chosen == 25 else chosen  # 25 stands for the default
    if settings.get("fftype") == 1:
        return "[x]" if chosen else "[ ]"
    return "".join([entry for name, _, entry in found if not name][chosen:][:1])


def _with_setting(group: _Group, word: str, number: str | None, fonts: dict[str, str]) -> _Group:
    if word in _NOT_TEXT:
        return group._replace(is_text=False)
    if word in ("super", "sub", "up", "dn", "nosupersub"):
        script = None if word == "nosupersub" or number == "0" else "sup" if "up" in word else "sub"
        return group._replace(script=script)
    if word == "plain":
        return _Group(group.out, group.is_text, is_optional=group.is_optional)
    if word == "f":
        return group._replace(font=fonts.get(number or ""))
    return group._replace(is_hidden=number != "0") if word in ("v", "deleted") else group


def _as_shown(text: str, group: _Group) -> str:
    if group.is_hidden:
        return ""
    if is_symbol_font(group.font):
        text = re.sub(r"\\u(-?\d+) ?(?:\\'..|\?)?", lambda m: chr(int(m[1]) % 65536), text)
        text = re.sub(
            r"\\'(..)", lambda m: chr(int(m[1], 16)), text.replace("\r", "").replace("\n", "")
        )
        units = in_font(text, group.font).encode("utf-16-le", "replace")
        text = (
            r"{\uc0" + "".join(rf"\u{unit} " for (unit,) in struct.iter_unpack("<h", units)) + "}"
        )
    return scripted(text, group.script)

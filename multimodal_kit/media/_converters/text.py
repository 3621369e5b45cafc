"""A text file, however it was saved."""

import re

import chardet

_WIDE = re.compile(rb"\A\xff\xfe|\A\0{0,2}\xfe\xff|(?:[^\0]\0){4}")  # UTF-16 or UTF-32
_HEAD_START = {"Windows-1252": 0.01}  # in a near tie, a price list's "£" would be read as "Ł"


def decoded(data: bytes) -> tuple[str, str | None]:
    """The text, and its code page unless it is Unicode."""
    if not _WIDE.search(data, 0, 8192):
        data = data.replace(b"\0", b"")  # an export's padding, which would pass for UTF-16
    # The DOS, Mac and mainframe code pages would win some short Windows files.
    era = chardet.EncodingEra.MODERN_WEB
    guesses = chardet.detect_all(data, ignore_threshold=True, encoding_era=era, max_bytes=len(data))
    best = max(guesses, key=lambda it: it["confidence"] + _HEAD_START.get(it["encoding"] or "", 0))
    encoding = best["encoding"] or "cp1252"
    text = data.decode(encoding, "replace")
    code_page = None if text.isascii() or encoding.lower().startswith("utf") else encoding
    return text.replace("\r\n", "\n").replace("\r", "\n"), code_page

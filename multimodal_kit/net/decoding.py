"""Media that arrives as base64."""

from binascii import a2b_base64

_PIECE = 256 * 1024
_VARIANTS = "-_ \t\r\n"
_STANDARD = str.maketrans("-_", "+/", " \t\r\n")


def from_base64(text: str, start: int = 0) -> bytes:
    """Decode `text[start:]`, which may be wrapped, URL-safe or unpadded, or raise `ValueError`.

    It works in pieces, since one call for the whole would hold the GIL, and so stall the event
    loop even from a thread.
    """
    pieces, rest = [], ""
    for at in range(start, len(text), _PIECE):
        digits = rest + text[at : at + _PIECE]
        if any(map(digits.__contains__, _VARIANTS)):
            digits = digits.translate(_STANDARD)
        whole = len(digits) & ~3
        pieces.append(a2b_base64(digits[:whole], strict_mode=True))
        rest = digits[whole:]
    if rest := rest.rstrip("="):
        pieces.append(a2b_base64(rest.ljust(4, "="), strict_mode=True))
    return b"".join(pieces)

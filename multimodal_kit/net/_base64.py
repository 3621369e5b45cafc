"""Base64 in both directions, a piece at a time.

Providers carry media as base64 inside JSON. Encoding a request whole would hold several copies of
its media and stall the event loop, so the JSON is written with a gap for each `Base64`, and each
gap is filled in pieces as the socket takes them.
"""

import asyncio
import os
from binascii import a2b_base64, b2a_base64
from collections.abc import AsyncIterable, AsyncIterator, Iterator, Mapping, Sequence

from pydantic_core import PydanticSerializationError, to_json

from multimodal_kit.errors import ConfigurationError

PIECE = 3 * 64 * 1024  # a multiple of three, so that only the last piece is padded
_DECODED_AT_ONCE = 256 * 1024  # characters
_VARIANTS = "-_ \t\r\n"  # what URL-safe or wrapped base64 has, and the standard form has not
_STANDARD = str.maketrans("-_", "+/", " \t\r\n")


def base64_length(size: int) -> int:
    """How many characters `size` bytes take as base64, the form that providers' limits measure."""
    return (size + 2) // 3 * 4


class Base64:
    """Stands in a JSON body for the base64 of `data`, as a data URL if given a `mime_type`."""

    def __init__(self, data: bytes, mime_type: str | None = None) -> None:
        self.data = data
        self.prefix = f"data:{mime_type};base64," if mime_type else ""

    def __len__(self) -> int:
        return base64_length(len(self.data))


class RequestBody:
    """Bytes of a known length, which can be sent any number of times."""

    def __init__(self, segments: Sequence[bytes | Base64]) -> None:
        self._segments = segments
        self.size = sum(map(len, segments))

    def content(self) -> bytes | AsyncIterable[bytes]:
        """What httpx takes as a request's content: a small body whole, a large one in pieces."""
        return b"".join(self.pieces()) if self.size <= PIECE else self

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self.pieces():
            yield piece
            if len(piece) >= PIECE // 4:
                await asyncio.sleep(0)  # a fast socket never makes the sender wait

    def pieces(self) -> Iterator[bytes]:
        for segment in self._segments:
            data = segment.data if isinstance(segment, Base64) else segment
            for start in range(0, len(data), PIECE):
                piece = data[start : start + PIECE]
                yield piece if data is segment else b2a_base64(piece, newline=False)


def json_body(value: object) -> RequestBody:
    """Write JSON with a random mark for each `Base64`, and cut it there."""
    held: list[Base64] = []
    mark = ""

    def stand_in(item: object) -> object:
        nonlocal mark
        if isinstance(item, Mapping):
            return dict(item)
        if not isinstance(item, Base64):
            raise TypeError(f"{type(item).__name__} has no JSON form")
        held.append(item)
        mark = mark or f"<{os.urandom(16).hex()}>"
        return item.prefix + mark

    try:
        text = to_json(value, fallback=stand_in, inf_nan_mode="null")
    except (PydanticSerializationError, TypeError) as error:
        raise ConfigurationError(f"The request cannot be written as JSON: {error}") from error
    if not held:
        return RequestBody([text])
    first, *rest = text.split(mark.encode())
    segments: list[bytes | Base64] = [first]
    for pair in zip(held, rest, strict=True):
        segments += pair
    return RequestBody(segments)


def from_base64(text: str, start: int = 0) -> bytes:
    """Decode `text[start:]`, which may be wrapped, URL-safe or unpadded, or raise `ValueError`.

    It works in pieces, since one call for the whole would hold the GIL, and so stall the event
    loop even from a thread.
    """
    pieces, rest = [], ""
    for at in range(start, len(text), _DECODED_AT_ONCE):
        digits = rest + text[at : at + _DECODED_AT_ONCE]
        if any(map(digits.__contains__, _VARIANTS)):
            digits = digits.translate(_STANDARD)
        whole = len(digits) & ~3
        pieces.append(a2b_base64(digits[:whole], strict_mode=True))
        rest = digits[whole:]
    if rest := rest.rstrip("="):
        pieces.append(a2b_base64(rest.ljust(4, "="), strict_mode=True))
    return b"".join(pieces)

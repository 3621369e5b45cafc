"""WAV, which needs no decoder."""

import struct
import wave
from io import BytesIO
from typing import BinaryIO

from multimodal_kit.errors import MediaError
from multimodal_kit.messages import Measures

_UNKNOWN_SIZE = 0x7FFF0000  # and above, or 0: what a recorder writes while it still streams
_MAX_CHUNKS = 100


def wav(pcm: bytes, sample_rate: int) -> bytes:
    """A file of mono, 16-bit little-endian samples."""
    out = BytesIO()
    with wave.open(out, "wb") as file:
        file.setparams((1, 2, sample_rate, 0, "NONE", ""))
        file.writeframes(pcm)
    return out.getvalue()


def measure_wav(file: BinaryIO, size: int) -> Measures | None:
    """`None` if the header does not say. The `wave` module refuses float and 24-bit files."""
    byte_rate = 0
    file.seek(12)
    for _ in range(_MAX_CHUNKS):
        if len(header := file.read(8)) < 8:
            break
        name, length = struct.unpack("<4sI", header)
        start = file.tell()
        if name == b"fmt ":
            byte_rate = int.from_bytes(file.read(12)[8:], "little")
        elif name == b"data" and byte_rate:
            if start == size or size - start + 1 < length < _UNKNOWN_SIZE:
                raise MediaError("The recording is empty or cut off. Save or download it again.")
            seconds = min(length or size, size - start) / byte_rate
            return Measures(kind="audio", mime_type="audio/wav", duration=seconds)
        file.seek(start + length + length % 2)
    return None

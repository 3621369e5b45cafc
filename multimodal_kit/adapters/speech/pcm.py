"""Mono 16-bit audio, out of responses and into files."""

import asyncio
import io
import wave
from collections.abc import AsyncGenerator, AsyncIterator, Sized
from contextlib import aclosing
from typing import Self

from multimodal_kit import media
from multimodal_kit.events import AudioDelta
from multimodal_kit.messages import Attachment, Generated
from multimodal_kit.usage import Usage

_DECODED_RATE = 24_000
_LONGEST_HEADER = 4096

Speech = AsyncGenerator[AudioDelta | Usage, None]
"""Audio as it is made and, unless it was free, what it used."""


class Tally:
    """Gives the audio of some speech, and keeps count of its seconds and its usage."""

    def __init__(self, speech: Speech) -> None:
        self._speech, self.aclose = speech, speech.aclose
        self.seconds = 0.0
        self.usage: Usage | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> AudioDelta:
        while isinstance(item := await anext(self._speech), Usage):
            self.usage = item
        self.seconds += seconds_of(item.data, item.sample_rate)
        return item


def seconds_of(pcm: Sized, sample_rate: int) -> float:
    return len(pcm) / 2 / sample_rate


def recording(pcm: bytes, sample_rate: int) -> Attachment:
    seconds = seconds_of(pcm, sample_rate)
    return Attachment(media.wav(pcm, sample_rate), "audio/wav", duration=seconds)


async def recorded(speech: Speech) -> Generated:
    """All of the speech as one WAV file."""
    async with aclosing(Tally(speech)) as tally:
        audio = [delta async for delta in tally]
    rate = audio[0].sample_rate if audio else _DECODED_RATE
    file = await asyncio.to_thread(lambda: recording(b"".join(d.data for d in audio), rate))
    free = Usage.zero().model_copy(update={"output_audio_seconds": file.duration})
    return Generated([file], tally.usage or free)


async def decoded(file: bytes) -> AudioDelta:
    """A whole audio file of any common type."""

    def decode() -> bytes:
        return b"".join(media.decode_audio(io.BytesIO(file), sample_rate=_DECODED_RATE))

    return AudioDelta(data=await asyncio.to_thread(decode), sample_rate=_DECODED_RATE)


async def from_raw(
    chunks: AsyncIterator[bytes], sample_rate: int, start: bytes = b"", size: int | None = None
) -> AsyncGenerator[AudioDelta, None]:
    """Whole samples out of `start` and then chunks that are cut anywhere, `size` bytes at most."""
    held = start
    while True:
        whole = (len(held) if size is None else min(len(held), size)) & ~1
        if whole:
            yield AudioDelta(data=held[:whole], sample_rate=sample_rate)
            size = size and size - whole
        if not (chunk := await anext(chunks, b"")):
            return
        held = held[whole : whole + 1] + chunk


async def from_file(chunks: AsyncIterator[bytes], start: bytes) -> AsyncGenerator[AudioDelta, None]:
    """A mono 16-bit WAV plays as it arrives; any other file, once it is whole."""
    file, chunk = bytearray(), start
    while chunk:
        searching = len(file) < _LONGEST_HEADER
        file += chunk
        if searching and (header := _wav_header(file)):
            sample_rate, offset, size = header
            async for delta in from_raw(chunks, sample_rate, bytes(file[offset:]), size or None):
                yield delta
            return
        chunk = await anext(chunks, b"")
    if file:
        yield await decoded(bytes(file))


def _wav_header(start: bytearray) -> tuple[int, int, int] | None:
    """The rate, and the samples' offset and size. A streaming server states no size, or a huge one."""
    file = io.BytesIO(start)
    try:
        with wave.open(file) as reader:
            channels, width, sample_rate, frames, *_ = reader.getparams()
    except (wave.Error, EOFError):
        return None
    playable = (channels, width) == (1, 2) and sample_rate
    return (sample_rate, file.tell(), 2 * frames) if playable else None

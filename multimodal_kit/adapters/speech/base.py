"""What the speech adapters share: the base of hosted speakers, PCM, and transcripts.

Audio between the library's parts is always mono 16-bit PCM, in deltas that state their rate and
hold whole samples. Services send WAV, bare samples or compressed files, cut anywhere, and the
functions here turn each of those into such deltas. `HostedSpeaker` splits long text and adds up
its cost, so that a subclass makes just one request.
"""

import asyncio
import io
import re
import wave
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Sequence, Sized
from contextlib import aclosing
from decimal import Decimal
from typing import ClassVar, Self, Unpack

from multimodal_kit import media
from multimodal_kit.adapters.hosted import HostedAdapter, HostedOptions, spending
from multimodal_kit.adapters.pricing import Dollars
from multimodal_kit.errors import ConfigurationError, MediaError, ProviderError
from multimodal_kit.messages import Attachment, Finding, Generated, Reading
from multimodal_kit.messages.deltas import AudioDelta, PcmAligner
from multimodal_kit.net import Call
from multimodal_kit.usage import Usage

STALL_TIMEOUT = 30.0  # someone is listening, so a silent service is given up on early
_NOT_AUDIO = (b'{"', b"{\n ", b'["', b"<!DOCTYPE", b"<html")  # an error under a 200
_TEXT_BREAKS = (r"[.!?]\s|[。！？\n]", r"[,;:]\s|[，；：、]", r"\s")  # the best first
UNSPACED = "\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef"
"""The characters of Chinese and Japanese, which put no space between words."""
_DECODED_RATE = 24_000
_LONGEST_HEADER = 4096  # bytes of a WAV file before its samples

Speech = AsyncGenerator[AudioDelta | Usage, None]
"""Audio as it is made and, unless it was free, what it used."""


class MeteredSpeech:
    """Iterates over just the audio of a `Speech`, and notes its seconds and its usage."""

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


class SpeakerOptions(HostedOptions, total=False):
    voice: str | None
    max_characters: int | None
    character_price: Dollars | None


class HostedSpeaker(HostedAdapter, ABC):
    """Text longer than `max_characters` goes in several requests, cut between sentences.

    `character_price` is US dollars for a million characters, for a service that bills by them.
    """

    default_voice: ClassVar[str]
    default_max_characters: ClassVar[int]

    def __init__(
        self,
        model: str,
        *,
        voice: str | None = None,
        max_characters: int | None = None,
        character_price: Dollars | None = None,
        **options: Unpack[HostedOptions],
    ) -> None:
        options.setdefault("stall_timeout", STALL_TIMEOUT)
        super().__init__(model, **options)
        self.voice = voice or self.default_voice
        self.max_characters = max_characters or self.default_max_characters
        self._character_price = character_price
        if self.max_characters < 1:
            raise ConfigurationError("max_characters must be 1 or more.")

    @abstractmethod
    def speak(self, text: str, voice: str) -> Speech:
        """Make one request. Yield its audio, and the tokens that it used if the service says."""

    async def stream(self, text: str, *, voice: str | None = None) -> Speech:
        """Yield PCM as it arrives, and last what all of it used."""
        with spending() as used:
            for piece in _split_text(text, self.max_characters):
                async with aclosing(MeteredSpeech(self.speak(piece, voice or self.voice))) as audio:
                    try:
                        async for delta in audio:
                            yield delta
                    except MediaError as error:
                        raise ProviderError(
                            f"{self.id} did not answer with audio. {error}"
                        ) from error
                used.append(await self._billed(piece, audio))
        yield Usage.sum(used)

    async def synthesize(self, text: str, *, voice: str | None = None) -> Generated:
        """One WAV file, which is empty when the text has nothing to say."""
        return await recorded(self.stream(text, voice=voice))

    async def audio_from(self, call: Call, pcm_rate: int | None = None) -> Speech:
        """The audio of a response that is a file or, given `pcm_rate`, bare samples."""
        async with aclosing(self.service.stream(call)) as chunks:
            start = await anext(chunks, b"")
            if start.startswith(_NOT_AUDIO):
                raise self.service.failure(start)
            audio = (
                _stream_samples(chunks, pcm_rate, start)
                if pcm_rate
                else _stream_file(chunks, start)
            )
            async for delta in audio:
                yield delta

    async def _billed(self, text: str, spoken: MeteredSpeech) -> Usage:
        if not spoken.seconds:
            raise ProviderError(f"{self.id} gave no audio. Check that it is a speech model.")
        usage = spoken.usage or Usage(input_tokens=0, output_tokens=0)
        usage = usage.model_copy(update={"output_audio_seconds": spoken.seconds})
        if self._character_price is None:
            return await self.priced(usage)
        cost = Decimal(str(self._character_price)) * len(text) / 1_000_000
        return usage.model_copy(update={"cost": cost})


def _split_text(text: str, limit: int) -> Iterator[str]:
    """Pieces of at most `limit` characters, without those that have nothing to say."""
    start = 0
    while start < len(text):
        piece = text[start : start + limit]
        if start + limit < len(text):
            ends = ([match.end() for match in re.finditer(mark, piece)] for mark in _TEXT_BREAKS)
            piece = piece[: next(filter(None, ends), [limit])[-1]]
        start += len(piece)
        if any(map(str.isalnum, piece)):
            yield piece.strip()


def seconds_of(pcm: Sized, sample_rate: int) -> float:
    return len(pcm) / 2 / sample_rate


def recording(pcm: bytes, sample_rate: int) -> Attachment:
    """The samples as a WAV file."""
    seconds = seconds_of(pcm, sample_rate)
    return Attachment(media.wav(pcm, sample_rate), "audio/wav", duration=seconds)


async def recorded(speech: Speech) -> Generated:
    """All of the speech as one WAV file."""
    async with aclosing(MeteredSpeech(speech)) as metered:
        audio = [delta async for delta in metered]
    rate = audio[0].sample_rate if audio else _DECODED_RATE
    file = await asyncio.to_thread(lambda: recording(b"".join(d.data for d in audio), rate))
    free = Usage.zero().model_copy(update={"output_audio_seconds": file.duration})
    return Generated([file], metered.usage or free)


async def decoded(file: bytes) -> AudioDelta:
    """The samples of a whole audio file of any common type."""

    def decode() -> bytes:
        return b"".join(media.decode_audio(io.BytesIO(file), sample_rate=_DECODED_RATE))

    return AudioDelta(data=await asyncio.to_thread(decode), sample_rate=_DECODED_RATE)


async def _stream_samples(
    chunks: AsyncIterator[bytes], sample_rate: int, start: bytes = b"", size: int | None = None
) -> AsyncGenerator[AudioDelta, None]:
    """The samples in `start` and then `chunks`. What follows the first `size` bytes is not audio."""
    aligner, chunk = PcmAligner(), start or await anext(chunks, b"")
    while chunk:
        if size is not None:
            chunk, size = chunk[:size], max(0, size - len(chunk))
        if samples := aligner.feed(chunk):
            yield AudioDelta(data=samples, sample_rate=sample_rate)
        chunk = await anext(chunks, b"")


async def _stream_file(
    chunks: AsyncIterator[bytes], start: bytes
) -> AsyncGenerator[AudioDelta, None]:
    """A mono 16-bit WAV plays as it arrives; any other file, once it is whole."""
    file, chunk = bytearray(), start
    while chunk:
        searching = len(file) < _LONGEST_HEADER
        file += chunk
        if searching and (header := _wav_header(file)):
            sample_rate, offset, size = header
            async for delta in _stream_samples(
                chunks, sample_rate, bytes(file[offset:]), size or None
            ):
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


def language_code(language: str) -> str:
    """`pt` for `pt-BR`."""
    return re.split("[-_]", language)[0].lower()


def joined(stretches: Iterable[str]) -> str:
    """The texts with a space between them, except between two Chinese or Japanese characters."""
    return re.sub(
        f"(?<=[{UNSPACED}])\0(?=[{UNSPACED}])", "", "\0".join(filter(None, stretches))
    ).replace("\0", " ")


def whole_reading(segments: Sequence[Finding], language: str | None, usage: Usage) -> Reading:
    """A transcript of these segments. Its confidence is their mean, weighted by their length."""
    rated = [(len(s.text), s.confidence) for s in segments if s.text and s.confidence is not None]
    length = sum(size for size, _ in rated)
    return Reading(
        text=joined(segment.text for segment in segments),
        segments=tuple(segments),
        confidence=sum(size * confidence for size, confidence in rated) / length if rated else None,
        language=language,
        usage=usage,
    )

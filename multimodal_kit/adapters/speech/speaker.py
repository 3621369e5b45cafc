"""What hosted speakers share: splitting long text, joining its audio, and its cost."""

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from decimal import Decimal
from typing import ClassVar, Unpack

from multimodal_kit.adapters.hosted import HostedAdapter, HostedOptions
from multimodal_kit.adapters.pricing import Dollars
from multimodal_kit.adapters.speech.pcm import from_file, from_raw, recording, seconds_of
from multimodal_kit.errors import MediaError, ProviderError
from multimodal_kit.events import AudioDelta
from multimodal_kit.messages import Generated
from multimodal_kit.net import Call
from multimodal_kit.usage import Usage

STALL_TIMEOUT = 30.0  # someone is listening, so a silent service is given up on early
_NOT_AUDIO = (b'{"', b"{\n ", b'["', b"<!DOCTYPE", b"<html")  # an error under a 200
_BREAKS = (r"[.!?]\s|[。！？\n]", r"[,;:]\s|[，；：、]", r"\s")

Speech = AsyncGenerator[AudioDelta | Usage, None]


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

    @abstractmethod
    def speak(self, text: str, voice: str) -> Speech:
        """Make one request. Yield its audio, and the tokens that it used if the service says."""

    async def stream(self, text: str, *, voice: str | None = None) -> Speech:
        """Yield PCM as it arrives, and last what all of it used."""
        used: list[Usage] = []
        try:
            for piece in split_text(text, self.max_characters):
                async with aclosing(self._piece(piece, voice or self.voice, used)) as audio:
                    async for delta in audio:
                        yield delta
        except ProviderError as error:
            error.usage = Usage.sum(used) if used else None
            raise
        yield Usage.sum(used)

    async def synthesize(self, text: str, *, voice: str | None = None) -> Generated:
        """One WAV file, which is empty when the text has nothing to say."""
        items = [item async for item in self.stream(text, voice=voice)]
        audio = [item for item in items if isinstance(item, AudioDelta)]
        sample_rate = audio[0].sample_rate if audio else 24_000
        file = recording(b"".join(delta.data for delta in audio), sample_rate)
        return Generated([file], Usage.sum(item for item in items if isinstance(item, Usage)))

    async def audio_from(self, call: Call, pcm_rate: int | None = None) -> Speech:
        """The audio of a response that is a file or, given `pcm_rate`, bare samples."""
        async with aclosing(self.service.stream(call)) as chunks:
            start = await anext(chunks, b"")
            if start.startswith(_NOT_AUDIO):
                raise self.service.failure(start)
            audio = from_raw(chunks, pcm_rate, start) if pcm_rate else from_file(chunks, start)
            async for delta in audio:
                yield delta

    async def _piece(
        self, text: str, voice: str, used: list[Usage]
    ) -> AsyncGenerator[AudioDelta, None]:
        usage, seconds = Usage(input_tokens=0, output_tokens=0), 0.0
        try:
            async with aclosing(self.speak(text, voice)) as items:
                async for item in items:
                    if isinstance(item, Usage):
                        usage = item
                    else:
                        seconds += seconds_of(item.data, item.sample_rate)
                        yield item
        except MediaError as error:
            raise ProviderError(f"{self.id} did not answer with audio. {error}") from error
        if not seconds:
            raise ProviderError(f"{self.id} gave no audio. Check that it is a speech model.")
        usage = usage.model_copy(update={"output_audio_seconds": seconds})
        if self._character_price is None:
            used.append(await self.priced(usage))
        else:
            cost = Decimal(str(self._character_price)) * len(text) / 1_000_000
            used.append(usage.model_copy(update={"cost": cost}))


def split_text(text: str, limit: int) -> Iterator[str]:
    """Pieces of at most `limit` characters, without those that have nothing to say."""
    start = 0
    while start < len(text):
        piece = text[start : start + limit]
        if start + limit < len(text):
            ends = ([match.end() for match in re.finditer(mark, piece)] for mark in _BREAKS)
            piece = piece[: next(filter(None, ends), [limit])[-1]]
        start += len(piece)
        if any(map(str.isalnum, piece)):
            yield piece.strip()

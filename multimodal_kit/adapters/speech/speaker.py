"""What hosted speakers share: splitting long text, joining its audio, and its cost."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import aclosing
from decimal import Decimal
from typing import ClassVar, Unpack

from multimodal_kit.adapters.hosted import HostedAdapter, HostedOptions, spending
from multimodal_kit.adapters.pricing import Dollars
from multimodal_kit.adapters.speech.pcm import Speech, Tally, from_file, from_raw, recorded
from multimodal_kit.errors import ConfigurationError, MediaError, ProviderError
from multimodal_kit.messages import Generated
from multimodal_kit.net import Call
from multimodal_kit.usage import Usage

STALL_TIMEOUT = 30.0  # someone is listening, so a silent service is given up on early
_NOT_AUDIO = (b'{"', b"{\n ", b'["', b"<!DOCTYPE", b"<html")  # an error under a 200
_BREAKS = (r"[.!?]\s|[。！？\n]", r"[,;:]\s|[，；：、]", r"\s")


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
            for piece in split_text(text, self.max_characters):
                async with aclosing(Tally(self.speak(piece, voice or self.voice))) as audio:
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
            audio = from_raw(chunks, pcm_rate, start) if pcm_rate else from_file(chunks, start)
            async for delta in audio:
                yield delta

    async def _billed(self, text: str, spoken: Tally) -> Usage:
        if not spoken.seconds:
            raise ProviderError(f"{self.id} gave no audio. Check that it is a speech model.")
        usage = spoken.usage or Usage(input_tokens=0, output_tokens=0)
        usage = usage.model_copy(update={"output_audio_seconds": spoken.seconds})
        if self._character_price is None:
            return await self.priced(usage)
        cost = Decimal(str(self._character_price)) * len(text) / 1_000_000
        return usage.model_copy(update={"cost": cost})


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

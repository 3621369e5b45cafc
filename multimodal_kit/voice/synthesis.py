"""Speaking clauses with the first speaker that works."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from decimal import Decimal

from multimodal_kit.adapters.speech.pcm import Speech, Tally, decoded
from multimodal_kit.events import AudioDelta
from multimodal_kit.protocols import Priced, Speaker, with_price
from multimodal_kit.usage import Usage
from multimodal_kit.voice.journal import Journal
from multimodal_kit.voice.outbox import Outbox, described
from multimodal_kit.voice.setup import Setup


class Synthesis:
    """For one reply. A speaker that fails is left out of the rest of it, so the voice changes once."""

    def __init__(
        self, setup: Setup, journal: Journal, outbox: Outbox, check_cost: Callable[[], None]
    ) -> None:
        self._speakers, self._voice = list(setup.speakers), setup.voice
        self._journal, self._outbox, self._check_cost = journal, outbox, check_cost

    @property
    def mute(self) -> bool:
        return not self._speakers

    async def speak(self, text: str) -> AsyncGenerator[AudioDelta, None]:
        while self._speakers:
            try:
                if isinstance(self._speakers[0], Priced):
                    self._check_cost()
                async with aclosing(self._attempt(self._speakers[0], text)) as audio:
                    async for delta in audio:
                        yield delta
                return
            except Exception as error:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise asyncio.CancelledError from error  # it failed while being stopped
                self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        failed, self._voice = self._speakers.pop(0), None  # a voice's name suits one speaker only
        cause = f"{failed.id} could not speak: {described(error).message.rstrip('.')}."
        if self._speakers:
            following = self._speakers[0].id
            self._outbox.fell_back(f"{cause} Trying {following}.", following)
        else:
            self._outbox.fell_back(f"{cause} The rest of the reply is text only.")

    async def _attempt(self, speaker: Speaker, text: str) -> AsyncGenerator[AudioDelta, None]:
        with self._journal.span("synthesis", engine=speaker.id, characters=len(text)) as span:
            audio = Tally(_speech(speaker, text, self._voice))
            try:
                async with aclosing(audio):
                    async for delta in audio:
                        yield delta
            finally:
                if audio.usage or audio.seconds:
                    self._journal.charge(audio.usage or _unreported(speaker, audio.seconds), span)


def _speech(speaker: Speaker, text: str, voice: str | None) -> Speech:
    stream = getattr(speaker, "stream", None)
    return stream(text, voice=voice) if stream else _whole(speaker, text, voice)


async def _whole(speaker: Speaker, text: str, voice: str | None) -> Speech:
    made = await speaker.synthesize(text, voice=voice)
    yield made.usage
    yield await decoded(made.media[0].data)


def _unreported(speaker: Speaker, seconds: float) -> Usage:
    """A speaker without a price is free. One that has a price was cut off before it could tell."""
    usage = Usage(input_tokens=0, output_tokens=0, cost=Decimal(0), output_audio_seconds=seconds)
    if isinstance(speaker, Priced):
        return with_price(speaker, usage.model_copy(update={"estimated_calls": 1}))
    return usage

"""Doubles for testing spoken conversations with no models, no microphone and no waiting.

The detector takes any frame that is not all zeros for speech, so a test builds its audio from
`sound` and `silence`, and the recogniser's script says what the words were.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable

from multimodal_kit.adapters.speech.base import recorded, seconds_of
from multimodal_kit.events import AudioDelta
from multimodal_kit.messages import Generated, Reading
from multimodal_kit.protocols.voice import SAMPLE_RATE
from multimodal_kit.usage import Usage


def sound(seconds: float, sample_rate: int = SAMPLE_RATE) -> bytes:
    """Audio that `ScriptedDetector` takes for speech."""
    return b"\x00\x20" * round(seconds * sample_rate)


def silence(seconds: float, sample_rate: int = SAMPLE_RATE) -> bytes:
    return bytes(2 * round(seconds * sample_rate))


class ScriptedDetector:
    """Takes any frame that is not pure silence for speech."""

    async def open(self) -> Callable[[bytes], float]:
        return lambda frame: float(frame.count(0) < len(frame))


class ScriptedRecognizer:
    """Hears each utterance as the script's next step: text, `""` for a cough, or an exception.

    With `partials`, the first word comes as soon as there is audio. With `repeat`, the last step
    serves every later utterance. `heard` holds the audio of each that has ended.
    """

    def __init__(
        self,
        *script: str | Exception,
        partials: bool = False,
        repeat: bool = False,
        id: str = "scripted:recognizer",
    ) -> None:
        self.id = id
        self.heard: list[bytes] = []
        self._script, self._partials, self._repeat = list(script), partials, repeat

    async def recognize(
        self, audio: AsyncIterator[bytes], *, language: str | None = None
    ) -> AsyncGenerator[str | Reading, None]:
        if not self._script:
            raise AssertionError(f"{self.id} has no step left. Add one, or pass repeat=True.")
        step = self._script[0] if self._repeat and len(self._script) == 1 else self._script.pop(0)
        if isinstance(step, Exception):
            raise step
        pcm = await anext(audio, b"")
        if self._partials and step:
            yield step.split()[0]
        pcm += b"".join([chunk async for chunk in audio])
        self.heard.append(pcm)
        usage = Usage.zero().model_copy(
            update={"input_audio_seconds": seconds_of(pcm, SAMPLE_RATE)}
        )
        yield Reading(text=step, usage=usage)


class ScriptedSpeaker:
    """Makes `seconds_per_character` of sound at once, or raises `error`. `spoken` holds its texts."""

    def __init__(
        self,
        *,
        seconds_per_character: float = 0.06,
        sample_rate: int = SAMPLE_RATE,
        error: Exception | None = None,
        id: str = "scripted:speaker",
    ) -> None:
        self.id, self.error = id, error
        self.spoken: list[str] = []
        self._pace, self._rate = seconds_per_character, sample_rate

    async def stream(
        self, text: str, *, voice: str | None = None
    ) -> AsyncGenerator[AudioDelta, None]:
        await asyncio.sleep(0)  # a real call lets other tasks run
        if self.error:
            raise self.error
        self.spoken.append(text)
        yield AudioDelta(data=sound(len(text) * self._pace, self._rate), sample_rate=self._rate)

    async def synthesize(self, text: str, *, voice: str | None = None) -> Generated:
        return await recorded(self.stream(text))

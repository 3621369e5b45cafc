"""What the engines of a spoken conversation must do. Audio is mono, 16-bit little-endian PCM."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Protocol, runtime_checkable

from multimodal_kit.messages import Reading
from multimodal_kit.messages.deltas import AudioDelta
from multimodal_kit.protocols import Engine, Speaker
from multimodal_kit.usage import Usage

SAMPLE_RATE = 16_000
"""Of the audio that detectors and recognisers are given."""
FRAME_BYTES = 1024
"""What a detector judges at once: 32 ms."""


class VoiceDetector(Protocol):
    async def open(self) -> Callable[[bytes], float]:
        """A function for one microphone, from each frame in turn to the probability of speech.

        It runs on the event loop, so it must take well under a millisecond.
        """


@runtime_checkable
class Recognizer(Engine, Protocol):
    def recognize(
        self, audio: AsyncIterator[bytes], *, language: str | None = None
    ) -> AsyncGenerator[str | Reading, None]:
        """Hear one utterance while it is spoken.

        Yield the whole text so far whenever it changes, and one `Reading` after `audio` has ended.
        After a retryable `ProviderError` it is called again, with the audio from its start.
        """


class StreamingSpeaker(Speaker, Protocol):
    def stream(
        self, text: str, *, voice: str | None = None
    ) -> AsyncGenerator[AudioDelta | Usage, None]:
        """Yield speech as it is made and then, unless it was free, what it used."""

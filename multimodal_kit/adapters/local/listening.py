"""Listening without a streaming service: recognisers made of transcribers, and a voice detector.

A transcriber hears whole recordings only. `BatchRecognizer` lets any of them serve a conversation
by collecting each utterance first, and `LocalRecognizer` adds partial text, which is free on this
machine.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any

from multimodal_kit._imports import needs_extra
from multimodal_kit._tasks import cancel_and_wait
from multimodal_kit.adapters.local.speech import LocalTranscriber
from multimodal_kit.adapters.local.weights import Lazy
from multimodal_kit.adapters.speech.base import recording, seconds_of
from multimodal_kit.messages import Reading
from multimodal_kit.protocols import Transcriber
from multimodal_kit.protocols.voice import SAMPLE_RATE, Recognizer
from multimodal_kit.usage import Usage

_SHORTEST = 0.1  # seconds; less is a slip of the push-to-talk key
_GROWTH = 1.5  # each partial covers this much more than the last, so the work stays linear
_CONTEXT = 64  # samples of the frame before, which Silero wants again


class BatchRecognizer:
    """Transcribes each utterance once it has ended."""

    partial_after: float | None = None

    def __init__(self, transcriber: Transcriber) -> None:
        self.transcriber, self.id = transcriber, transcriber.id

    async def recognize(
        self, audio: AsyncIterator[bytes], *, language: str | None = None
    ) -> AsyncGenerator[str | Reading, None]:
        pcm, due = bytearray(), self.partial_after
        partial: asyncio.Task[Reading] | None = None
        try:
            async for chunk in audio:
                pcm += chunk
                if partial and partial.done():
                    yield partial.result().text
                    partial = None
                seconds = seconds_of(pcm, SAMPLE_RATE)
                if due is not None and seconds >= due and not partial:
                    partial = asyncio.create_task(self._transcribe(bytes(pcm), language))
                    due = max(seconds + 1, seconds * _GROWTH)
        finally:
            await cancel_and_wait(filter(None, [partial]))
        if seconds_of(pcm, SAMPLE_RATE) < _SHORTEST:
            yield Reading(text="", usage=Usage.zero())
        else:
            yield await self._transcribe(bytes(pcm), language)

    async def _transcribe(self, pcm: bytes, language: str | None) -> Reading:
        return await self.transcriber.transcribe(recording(pcm, SAMPLE_RATE), language=language)


class LocalRecognizer(BatchRecognizer):
    """Whisper on this machine. Partial text comes from hearing the utterance again as it grows.

    The first such pass starts `partial_after` seconds in. One that is still running holds up the
    final text, so `None` answers sooner on a slow machine.
    """

    def __init__(
        self, transcriber: LocalTranscriber | None = None, *, partial_after: float | None = 1.5
    ) -> None:
        super().__init__(transcriber or LocalTranscriber())
        self.partial_after = partial_after


def as_recognizer(engine: Recognizer | Transcriber) -> Recognizer:
    """The engine itself, or a recogniser made of it if it is a transcriber."""
    if isinstance(engine, Recognizer):
        return engine
    # A hosted service would bill each partial pass.
    return (
        LocalRecognizer(engine) if isinstance(engine, LocalTranscriber) else BatchRecognizer(engine)
    )


class SileroDetector:
    """Tells speech from noise with the model that ships inside faster-whisper.

    One copy of the model serves every microphone.
    """

    async def open(self) -> Callable[[bytes], float]:
        model = await _silero.get()
        import numpy as np

        # faster-whisper's own wrapper forgets the model's state after each call.
        window = np.zeros((1, _CONTEXT + 512), np.float32)
        state = {name: np.zeros((1, 1, 128), np.float32) for name in "hc"}

        def probability(frame: bytes) -> float:
            window[0, :_CONTEXT] = window[0, -_CONTEXT:]
            window[0, _CONTEXT:] = np.frombuffer(frame, "<i2") / 32768
            speech, state["h"], state["c"] = model.run(None, {"input": window, **state})
            return float(speech.item())

        return probability


def _load_silero() -> Any:
    with needs_extra("voice", "Detecting speech"):
        from faster_whisper.vad import get_vad_model
    return get_vad_model().session


_silero = Lazy(_load_silero)

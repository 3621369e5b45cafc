"""Text from speech, with faster-whisper."""

import asyncio
import io
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from multimodal_kit import media
from multimodal_kit._imports import needs_extra
from multimodal_kit.adapters.local.weights import Lazy
from multimodal_kit.adapters.speech.base import language_code, seconds_of, whole_reading
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.messages import Attachment, Finding, Reading
from multimodal_kit.usage import Usage

_RATE = 16_000
_WINDOW = 30  # seconds that Whisper hears at once


class LocalTranscriber:
    """Transcribes with one of OpenAI's Whisper repositories, or a CTranslate2 model's folder."""

    def __init__(self, model: str = "openai/whisper-base", *, threads: int | None = None) -> None:
        self.id = f"local:{model}"
        self._name = model
        self._threads = threads
        self._model = Lazy(self._load)

    async def transcribe(self, audio: Attachment, *, language: str | None = None) -> Reading:
        """Without a `language` (such as `en` or `pt-BR`), the first speech decides it."""
        whisper = await self._model.get()
        if language and language_code(language) not in whisper.supported_languages:
            known = ", ".join(whisper.supported_languages)
            raise ConfigurationError(f"This model has no language {language!r}: {known}.")
        language = language_code(language) if language else None
        pieces, segments, seconds = _pieces(audio), list[Finding](), 0.0
        while pcm := await asyncio.to_thread(next, pieces, b""):
            heard, language = await asyncio.to_thread(_hear, whisper, pcm, seconds, language)
            segments += heard
            seconds += seconds_of(pcm, _RATE)
        usage = Usage.zero().model_copy(update={"input_audio_seconds": seconds})
        return whole_reading(segments, language, usage)

    def _load(self) -> Any:
        with needs_extra("speech", "Local transcription"):
            from faster_whisper import WhisperModel
        folder = Path(self._name).expanduser()
        if not (folder / "model.bin").is_file():
            from multimodal_kit.adapters.local.weights import built_once

            folder = built_once(self._name, self._convert)
        return WhisperModel(str(folder), "cpu", compute_type="int8", cpu_threads=self._threads or 0)

    def _convert(self, folder: Path) -> None:
        from multimodal_kit.adapters.local.convert_whisper import convert
        from multimodal_kit.adapters.local.weights import download

        convert(self._name, partial(download, self._name), folder)


def _pieces(audio: Attachment) -> Iterator[bytes]:
    """PCM that fits Whisper's window. It is cut as it is decoded, since not every file can seek."""
    held = bytearray()
    for pcm in media.decode_audio(io.BytesIO(audio.data), sample_rate=_RATE):
        held += pcm
        while (seconds := seconds_of(held, _RATE)) > _WINDOW:
            file = io.BytesIO(media.wav(bytes(held), _RATE))
            _, end = media.split_audio(file, duration=seconds, max_seconds=_WINDOW)[0]
            cut = 2 * int(end * _RATE)
            yield bytes(held[:cut])
            del held[:cut]
    yield bytes(held)


def _hear(
    whisper: Any, pcm: bytes, offset: float, language: str | None
) -> tuple[list[Finding], str | None]:
    import numpy as np
    from faster_whisper.vad import get_speech_timestamps

    samples = np.frombuffer(pcm, "<i2").astype(np.float32) / 32768
    if not get_speech_timestamps(samples):  # Whisper invents words for silence
        return [], language
    segments, info = whisper.transcribe(samples, language=language, vad_filter=True)
    length = len(samples) / _RATE
    heard = [
        Finding(
            text=segment.text.strip(),
            confidence=math.exp(segment.avg_logprob),
            seconds=(offset + min(segment.start, length), offset + min(segment.end, length)),
        )
        for segment in segments
        if segment.text.strip()
    ]
    return heard, info.language if heard else language

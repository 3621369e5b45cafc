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
from multimodal_kit.adapters.local.loading import Lazy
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
        language = _language_code(language, whisper.supported_languages) if language else None
        pieces, segments, seconds = _pieces(audio), list[Finding](), 0.0
        while pcm := await asyncio.to_thread(next, pieces, b""):
            heard, language = await asyncio.to_thread(_hear, whisper, pcm, seconds, language)
            segments += heard
            seconds += len(pcm) / 2 / _RATE
        text = "".join(segment.text for segment in segments)
        weighted = sum(len(segment.text) * (segment.confidence or 0) for segment in segments)
        return Reading(
            text=text.strip(),
            segments=tuple(s.model_copy(update={"text": s.text.strip()}) for s in segments),
            confidence=weighted / len(text) if text else None,
            language=language,
            usage=Usage.zero().model_copy(update={"input_audio_seconds": seconds}),
        )

    def _load(self) -> Any:
        with needs_extra("speech", "Local transcription"):
            from faster_whisper import WhisperModel
        folder = Path(self._name).expanduser()
        if not (folder / "model.bin").is_file():
            from multimodal_kit.adapters.local.cache import built_once

            folder = built_once(self._name, self._convert)
        return WhisperModel(str(folder), "cpu", compute_type="int8", cpu_threads=self._threads or 0)

    def _convert(self, folder: Path) -> None:
        from multimodal_kit.adapters.local.cache import download
        from multimodal_kit.adapters.local.convert_whisper import convert

        convert(self._name, partial(download, self._name), folder)


def _language_code(language: str, known: list[str]) -> str:
    code = language.replace("_", "-").partition("-")[0].lower()
    if code not in known:
        raise ConfigurationError(f"This model has no language {language!r}: {', '.join(known)}.")
    return code


def _pieces(audio: Attachment) -> Iterator[bytes]:
    """PCM in pieces that fit Whisper's window, each ending at its last third's quietest moment."""
    import numpy as np

    start, end, moment = _WINDOW * _RATE * 2 // 3, _WINDOW * _RATE, _RATE // 10  # in samples
    held = bytearray()
    for pcm in media.decode_audio(io.BytesIO(audio.data), sample_rate=_RATE):
        held += pcm
        while len(held) > 2 * end:
            tail = np.frombuffer(held[2 * start : 2 * end], "<i2").astype(np.float32)
            quietest = int(np.abs(tail).reshape(-1, moment).sum(axis=1).argmin())
            cut = 2 * (start + quietest * moment + moment // 2)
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
            text=segment.text,
            confidence=math.exp(segment.avg_logprob),
            seconds=(offset + min(segment.start, length), offset + min(segment.end, length)),
        )
        for segment in segments
        if segment.text.strip()
    ]
    return heard, info.language if heard else language

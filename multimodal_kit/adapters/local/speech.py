"""Speech on this machine: faster-whisper transcribes it, and Piper speaks it.

Both work a short piece at a time, each in a thread. Memory then stays flat however long the
recording or the text is, and a cancel takes effect at the next piece.
"""

import asyncio
import io
import json
import math
import re
import textwrap
from collections.abc import AsyncGenerator, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from multimodal_kit import media
from multimodal_kit._imports import needs_extra
from multimodal_kit.adapters.local.weights import Lazy, built_once, download
from multimodal_kit.adapters.speech.base import language_code, recorded, seconds_of, whole_reading
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.messages import Attachment, Finding, Generated, Reading
from multimodal_kit.messages.deltas import AudioDelta
from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    from piper import PiperVoice

_WHISPER_RATE = 16_000
_WINDOW = 30  # seconds that Whisper hears at once

_VOICES = "rhasspy/piper-voices"
_VOICE_NAME = re.compile(r"(([a-z]+)_[A-Z]+)-(\w+)-(\w+)")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?![a-z])|(?<=[。！？])|\n")
_LONGEST_SENTENCE = 300  # characters; memory grows with the square of a sentence's length
_PAUSE = 0.15  # seconds after each sentence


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
        windows, segments, seconds = _windows(audio), list[Finding](), 0.0
        while pcm := await asyncio.to_thread(next, windows, b""):
            heard, language = await asyncio.to_thread(
                _transcribe_window, whisper, pcm, seconds, language
            )
            segments += heard
            seconds += seconds_of(pcm, _WHISPER_RATE)
        usage = Usage.zero().model_copy(update={"input_audio_seconds": seconds})
        return whole_reading(segments, language, usage)

    def _load(self) -> Any:
        with needs_extra("speech", "Local transcription"):
            from faster_whisper import WhisperModel
        folder = Path(self._name).expanduser()
        if not (folder / "model.bin").is_file():
            folder = built_once(self._name, self._convert)
        return WhisperModel(str(folder), "cpu", compute_type="int8", cpu_threads=self._threads or 0)

    def _convert(self, folder: Path) -> None:
        from multimodal_kit.adapters.local.convert_whisper import convert

        convert(self._name, partial(download, self._name), folder)


def _windows(audio: Attachment) -> Iterator[bytes]:
    """PCM that fits Whisper's window. It is cut as it is decoded, since not every file can seek."""
    held = bytearray()
    for pcm in media.decode_audio(io.BytesIO(audio.data), sample_rate=_WHISPER_RATE):
        held += pcm
        while (seconds := seconds_of(held, _WHISPER_RATE)) > _WINDOW:
            file = io.BytesIO(media.wav(bytes(held), _WHISPER_RATE))
            _, end = media.split_audio(file, duration=seconds, max_seconds=_WINDOW)[0]
            cut = 2 * int(end * _WHISPER_RATE)
            yield bytes(held[:cut])
            del held[:cut]
    yield bytes(held)


def _transcribe_window(
    whisper: Any, pcm: bytes, offset: float, language: str | None
) -> tuple[list[Finding], str | None]:
    import numpy as np
    from faster_whisper.vad import get_speech_timestamps

    samples = np.frombuffer(pcm, "<i2").astype(np.float32) / 32768
    if not get_speech_timestamps(samples):  # Whisper invents words for silence
        return [], language
    segments, info = whisper.transcribe(samples, language=language, vad_filter=True)
    length = len(samples) / _WHISPER_RATE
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


class LocalSpeaker:
    """Speaks with a Piper voice: a name such as `en_GB-cori-high`, or an `.onnx` file."""

    def __init__(self, voice: str = "en_US-ljspeech-medium", *, threads: int | None = None) -> None:
        self.id = f"local:{voice}"
        self._default = voice
        self._threads = threads
        self._voices: dict[str, Lazy[PiperVoice]] = {}

    async def synthesize(self, text: str, *, voice: str | None = None) -> Generated:
        """One WAV file, which is empty when the text has nothing to say."""
        return await recorded(self.stream(text, voice=voice))

    async def stream(
        self, text: str, *, voice: str | None = None
    ) -> AsyncGenerator[AudioDelta, None]:
        """Yield PCM a sentence at a time. Each is made only when it is asked for."""
        piper = await self._voice(voice)
        for sentence in _SENTENCE_END.split(text):
            for piece in textwrap.wrap(sentence, _LONGEST_SENTENCE):
                if pcm := await asyncio.to_thread(_speak, piper, piece):
                    yield AudioDelta(data=pcm, sample_rate=piper.config.sample_rate)

    async def _voice(self, name: str | None) -> "PiperVoice":
        name = name or self._default
        return await self._voices.setdefault(name, Lazy(partial(self._load, name))).get()

    def _load(self, name: str) -> "PiperVoice":
        with needs_extra("speech", "Local speech"):
            import onnxruntime  # type: ignore[import-untyped]
            from piper import PiperConfig, PiperVoice
        model, config = _voice_files(name)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads or 0
        return PiperVoice(
            session=onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]),
            config=PiperConfig.from_dict(json.loads(config.read_bytes())),
        )


def _voice_files(name: str) -> tuple[Path, Path]:
    model = Path(name).expanduser()
    config = Path(f"{model}.json")
    if model.is_file() and config.is_file():
        return model, config
    parts = _VOICE_NAME.fullmatch(name)
    if not parts:
        raise ConfigurationError(
            f"{name!r} is not a Piper voice. Name one from huggingface.co/{_VOICES}, such as "
            "'en_GB-cori-high', or give an .onnx file that has its .onnx.json beside it."
        )

    locale, language, speaker, quality = parts.groups()
    path = f"{language}/{locale}/{speaker}/{quality}/{name}.onnx"
    return download(_VOICES, path), download(_VOICES, f"{path}.json")


def _speak(piper: "PiperVoice", sentence: str) -> bytes:
    if not any(map(str.isalnum, sentence)):  # the voice makes noise of bare punctuation
        return b""
    pause = bytes(2 * int(_PAUSE * piper.config.sample_rate))
    return b"".join(chunk.audio_int16_bytes + pause for chunk in piper.synthesize(sentence))

"""Speech from text, with Piper."""

import asyncio
import json
import re
import textwrap
from collections.abc import AsyncGenerator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from multimodal_kit._imports import needs_extra
from multimodal_kit.adapters.local.weights import Lazy
from multimodal_kit.adapters.speech.base import recorded
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.events import AudioDelta
from multimodal_kit.messages import Generated

if TYPE_CHECKING:
    from piper import PiperVoice

_VOICES = "rhasspy/piper-voices"
_VOICE_NAME = re.compile(r"(([a-z]+)_[A-Z]+)-(\w+)-(\w+)")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?![a-z])|(?<=[。！？])|\n")
_LONGEST_SENTENCE = 300  # characters; memory grows with the square of a sentence's length
_PAUSE = 0.15  # seconds after each sentence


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
    from multimodal_kit.adapters.local.weights import download

    locale, language, speaker, quality = parts.groups()
    path = f"{language}/{locale}/{speaker}/{quality}/{name}.onnx"
    return download(_VOICES, path), download(_VOICES, f"{path}.json")


def _speak(piper: "PiperVoice", sentence: str) -> bytes:
    if not any(map(str.isalnum, sentence)):  # the voice makes noise of bare punctuation
        return b""
    pause = bytes(2 * int(_PAUSE * piper.config.sample_rate))
    return b"".join(chunk.audio_int16_bytes + pause for chunk in piper.synthesize(sentence))

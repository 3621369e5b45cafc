"""The `/audio` endpoints of OpenAI and of the servers that follow it."""

import asyncio
import io
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, Unpack

from multimodal_kit import media
from multimodal_kit.adapters.hosted import HostedAdapter, HostedOptions, spending
from multimodal_kit.adapters.speech import openai_facts
from multimodal_kit.adapters.speech.pcm import Speech
from multimodal_kit.adapters.speech.speaker import HostedSpeaker, SpeakerOptions
from multimodal_kit.adapters.speech.transcripts import whole_reading
from multimodal_kit.errors import ConfigurationError, MediaError
from multimodal_kit.messages import Attachment, Finding, Reading
from multimodal_kit.net import Call
from multimodal_kit.protocols.voice import SAMPLE_RATE
from multimodal_kit.usage import Usage

_EXTENSIONS = {
    "audio/flac": "flac",
    "audio/mpeg": "mp3",
    "audio/mp4": "m4a",
    "audio/ogg": "ogg",
    "audio/wav": "wav",
    "audio/webm": "webm",
}
_WAV_HEADER = 1024  # bytes, at most
_SHORTEST = 0.1  # seconds; OpenAI refuses less


class OpenAITranscriber(HostedAdapter):
    """Transcribes files. One of another type, or past `max_bytes` or `max_seconds`, goes as WAV
    pieces that are cut at silences. `prompt` tells the model the topic or spellings.

    `response_format` follows from the model's name unless it is given. With `"json"` there are no
    timestamps, and each piece is one segment.
    """

    default_provider = "openai"

    def __init__(
        self,
        model: str = "gpt-transcribe",
        *,
        prompt: str | None = None,
        response_format: Literal["json", "verbose_json"] | None = None,
        max_bytes: int = 25_000_000,
        max_seconds: float = 480,
        **options: Unpack[HostedOptions],
    ) -> None:
        super().__init__(model, **options)
        openai_facts.warn_if_retired(self)
        self._prompt, self._max_bytes, self._max_seconds = prompt, max_bytes, max_seconds
        self._format = response_format or ("verbose_json" if "whisper" in model.lower() else "json")
        self._piece_seconds = min(max_seconds, (max_bytes - _WAV_HEADER) / 2 / SAMPLE_RATE)
        if self._piece_seconds < 1:
            raise ConfigurationError("max_bytes and max_seconds must allow a second of audio.")

    async def transcribe(self, audio: Attachment, *, language: str | None = None) -> Reading:
        """`language` is a code such as `en` or `pt-BR`."""
        pieces, start = self._pieces(audio), 0.0
        segments, detected = list[Finding](), None
        with spending() as used:
            while piece := await asyncio.to_thread(next, pieces, None):
                seconds = piece.duration or 0
                if seconds >= _SHORTEST:
                    with (await self.service.send(self._call(piece, language))).reading() as answer:
                        if answer.get("error"):
                            raise self.service.failure(answer)
                        segments += _segments(answer, start, seconds)
                        detected = detected or openai_facts.detected_language(answer)
                        usage = openai_facts.transcription_usage(answer, seconds)
                    used.append(await self.priced(usage))
                start += seconds
        return whole_reading(segments, detected or language, Usage.sum(used))

    def _pieces(self, audio: Attachment) -> Iterator[Attachment]:
        """A file that will do as it is, or else its sound. A video's pictures are never sent."""
        file = io.BytesIO(audio.data)
        found = media.inspect(file, mime_type=audio.mime_type)
        if not (seconds := found.duration):
            raise MediaError(f"{self.id} needs a recording with sound, not {found.mime_type}.")
        fits = len(audio.data) <= self._max_bytes and seconds <= self._max_seconds
        if fits and found.mime_type in _EXTENSIONS:
            yield Attachment(audio.data, found.mime_type, duration=seconds)
        else:
            for span in media.split_audio(file, duration=seconds, max_seconds=self._piece_seconds):
                yield media.encode_audio(file, "audio/wav", sample_rate=SAMPLE_RATE, seconds=span)

    def _call(self, piece: Attachment, language: str | None) -> Call:
        form = {"model": self.model, "response_format": self._format}
        for name, value in openai_facts.hints(self.model, language, self._prompt).items():
            form[f"{name}[]" if isinstance(value, list) else name] = value
        # The service tells the type by the extension. The file's own name is nobody's business.
        file = replace(piece, filename=f"audio.{_EXTENSIONS[piece.mime_type]}")
        return Call("audio/transcriptions", form=form, files=[("file", file)])


class OpenAISpeaker(HostedSpeaker):
    """`/audio/speech`. `body` adds fields, such as `speed` or `instructions`.

    It asks for WAV, which states its own rate. `pcm_rate` asks for bare samples of that rate instead.
    """

    default_provider = "openai"
    default_voice = "alloy"
    default_max_characters = 4096

    def __init__(
        self,
        model: str,
        *,
        body: Mapping[str, Any] | None = None,
        pcm_rate: int | None = None,
        **options: Unpack[SpeakerOptions],
    ) -> None:
        super().__init__(model, **options)
        openai_facts.warn_if_retired(self)
        self._body = {"response_format": "pcm" if pcm_rate else "wav", **(body or {})}
        self._pcm_rate = pcm_rate
        if self._body["response_format"] == "pcm" and not pcm_rate:
            raise ConfigurationError("Bare samples do not state their rate. Pass pcm_rate.")

    def speak(self, text: str, voice: str) -> Speech:
        body = {**self._body, "model": self.model, "input": text, "voice": voice}
        return self.audio_from(Call("audio/speech", json=body), self._pcm_rate)


def _segments(answer: Mapping[str, Any], offset: float, seconds: float) -> Iterator[Finding]:
    for each in answer.get("segments") or [{"text": answer["text"], "start": 0, "end": seconds}]:
        if text := each["text"].strip():
            likelihood = each.get("avg_logprob")
            yield Finding(
                text=text,
                confidence=None if likelihood is None else math.exp(min(likelihood, 0)),
                seconds=(offset + each["start"], offset + each["end"]),
            )

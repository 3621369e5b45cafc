"""Gemini's speech models."""

from contextlib import aclosing
from typing import Unpack

from multimodal_kit.adapters.gemini import (
    DEFAULT_VOICE,
    GeminiDecoder,
    GeminiService,
    model_path,
    speech_config,
)
from multimodal_kit.adapters.speech.base import HostedSpeaker, SpeakerOptions, Speech
from multimodal_kit.errors import ContentFilterError, ProviderError
from multimodal_kit.messages.deltas import AudioDelta
from multimodal_kit.net import Call


class GeminiSpeaker(GeminiService, HostedSpeaker):
    """A Gemini text-to-speech model, with one of its prebuilt voices."""

    default_voice = DEFAULT_VOICE
    default_max_characters = 1000

    def __init__(
        self, model: str = "gemini-3.8-flash-tts", **options: Unpack[SpeakerOptions]
    ) -> None:
        super().__init__(model, **options)

    async def speak(self, text: str, voice: str) -> Speech:
        decoder = GeminiDecoder(self.service)
        async with aclosing(self.service.stream(self._call(text, voice))) as chunks:
            chunk = b"start"
            while chunk:
                chunk = await anext(chunks, b"")  # the decoder takes no bytes for the end
                for delta in await decoder.feed_large(chunk):
                    if isinstance(delta, AudioDelta):
                        yield delta
        if decoder.draft.finish_reason == "refusal":
            raise ContentFilterError(f"{self.id} refused to speak the text.")
        if decoder.draft.finish_reason == "length":
            raise ProviderError(
                f"{self.id} cut its speech off. Lower the adapter's max_characters."
            )
        yield decoder.usage()

    def _call(self, text: str, voice: str) -> Call:
        body = {
            "contents": [{"role": "user", "parts": [{"text": text}]}],
            "generationConfig": {
                "responseModalities": ["AUDIO"],
                "speechConfig": speech_config(voice),
            },
            **self.preset.body,
        }
        return Call(model_path(self.model, "streamGenerateContent?alt=sse"), json=body)

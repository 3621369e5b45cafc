"""Gemini's speech models."""

from contextlib import aclosing
from typing import Unpack
from urllib.parse import quote

from multimodal_kit.adapters.gemini.decode import GeminiDecoder
from multimodal_kit.adapters.speech.speaker import HostedSpeaker, SpeakerOptions, Speech
from multimodal_kit.errors import ContentFilterError, ProviderError
from multimodal_kit.events import AudioDelta
from multimodal_kit.net import Call


class GeminiSpeaker(HostedSpeaker):
    """A Gemini text-to-speech model, with one of its prebuilt voices."""

    default_provider = "gemini"
    key_header = "x-goog-api-key"
    default_voice = "Kore"
    default_max_characters = 1000

    def __init__(
        self, model: str = "gemini-3.8-flash-tts", **options: Unpack[SpeakerOptions]
    ) -> None:
        super().__init__(model, **options)

    async def speak(self, text: str, voice: str) -> Speech:
        decoder = GeminiDecoder(self.id, self.service.failure, self.service.max_event_bytes)
        async with aclosing(self.service.stream(self._call(text, voice))) as chunks:
            chunk = b"start"
            while chunk:
                chunk = await anext(chunks, b"")  # the decoder takes no bytes for the end
                for delta in decoder.feed(chunk):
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
        speech = {"voiceConfig": {"prebuiltVoiceConfig": {"voiceName": voice}}}
        model = quote(self.model.removeprefix("models/"), safe="")
        return Call(
            f"models/{model}:streamGenerateContent?alt=sse",
            json={
                "contents": [{"role": "user", "parts": [{"text": text}]}],
                "generationConfig": {"responseModalities": ["AUDIO"], "speechConfig": speech},
            },
        )

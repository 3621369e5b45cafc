"""Deepgram's live transcription and its Aura voices."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any, Unpack
from urllib.parse import urlencode

from multimodal_kit import net
from multimodal_kit.adapters.hosted import HostedAdapter, HostedOptions
from multimodal_kit.adapters.presets import Preset
from multimodal_kit.adapters.speech.base import (
    STALL_TIMEOUT,
    HostedSpeaker,
    SpeakerOptions,
    Speech,
    joined,
    seconds_of,
    whole_reading,
)
from multimodal_kit.messages import Finding, Reading
from multimodal_kit.protocols.voice import SAMPLE_RATE
from multimodal_kit.usage import Usage

Query = Mapping[str, Any]


class _Deepgram(HostedAdapter):
    default_provider = Preset("deepgram", "https://api.deepgram.com/v1", ("DEEPGRAM_API_KEY",))

    def credential(self) -> dict[str, str]:
        return {"authorization": f"Token {self.endpoint.key}"} if self.endpoint.key else {}


class DeepgramRecognizer(_Deepgram):
    """Live transcription, on one connection for each utterance.

    `query` adds parameters of Deepgram's own, such as `{"keyterm": ["Aura"], "mip_opt_out": True}`.
    """

    def __init__(
        self, model: str = "nova-3", *, query: Query | None = None, **options: Unpack[HostedOptions]
    ) -> None:
        options.setdefault("stall_timeout", STALL_TIMEOUT)
        super().__init__(model, **options)
        self._query = query or {}

    async def recognize(
        self, audio: AsyncIterator[bytes], *, language: str | None = None
    ) -> AsyncGenerator[str | Reading, None]:
        settled, seconds, all_sent = list[Finding](), 0.0, False

        async def outgoing() -> AsyncIterator[bytes | dict[str, Any]]:
            nonlocal seconds, all_sent
            async for chunk in audio:
                seconds += seconds_of(chunk, SAMPLE_RATE)
                yield chunk
            all_sent = True
            # Finalize is not always answered. This is: with the last results, and then Metadata.
            yield {"type": "CloseStream"}

        async with net.converse(self.service, self._path(language), outgoing()) as receive:
            while (event := await receive())["type"] != "Metadata" or not all_sent:
                if event["type"] == "Error":
                    raise self.service.failure(event.get("description"), 400)
                if event["type"] == "Results" and (heard := _finding(event)).text:
                    yield joined(finding.text for finding in [*settled, heard])
                    settled += [heard] if event.get("is_final") else []
            usage = Usage(input_tokens=0, output_tokens=0, input_audio_seconds=seconds)
            yield whole_reading(settled, language, await self.priced(usage))

    def _path(self, language: str | None) -> str:
        wanted = {
            "model": self.model,
            "language": language,
            "interim_results": True,
            "punctuate": True,
        }
        audio = {"encoding": "linear16", "sample_rate": SAMPLE_RATE, "channels": 1}
        return f"listen?{_encoded({**wanted, **self._query, **audio})}"


class DeepgramSpeaker(_Deepgram, HostedSpeaker):
    """An Aura voice. Each voice is a model, so `voice` names another model."""

    default_voice = ""
    default_max_characters = 2000

    def __init__(
        self,
        model: str = "aura-2-thalia-en",
        *,
        query: Query | None = None,
        **options: Unpack[SpeakerOptions],
    ) -> None:
        super().__init__(model, **options)
        self._query = query or {}

    def speak(self, text: str, voice: str) -> Speech:
        wanted = {"model": voice or self.model, "encoding": "linear16", "container": "wav"}
        call = net.Call(f"speak?{_encoded({**wanted, **self._query})}", json={"text": text})
        return self.audio_from(call)


def _finding(results: Mapping[str, Any]) -> Finding:
    best, start = (results["channel"]["alternatives"] or [{}])[0], results["start"]
    return Finding(
        text=best.get("transcript", "").strip(),
        confidence=best.get("confidence"),
        seconds=(start, start + results["duration"]),
    )


def _encoded(query: Query) -> str:
    given = {name: value for name, value in query.items() if value is not None}
    flags = {name: str(value).lower() for name, value in given.items() if isinstance(value, bool)}
    return urlencode(given | flags, doseq=True)

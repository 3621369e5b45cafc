"""Deepgram's live transcription and its Aura voices, on version 1 of its API.

While someone speaks, Deepgram sends guesses at the current stretch of audio, each replacing the
last, and then a final result for that stretch. A transcript is the final results in order.
"""

from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from itertools import groupby
from statistics import fmean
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

    def credential(self, key: str) -> dict[str, str]:
        return {"authorization": f"Token {key}"}


class DeepgramRecognizer(_Deepgram):
    """Live transcription, on one connection for each utterance.

    `query` adds parameters of Deepgram's own, such as `{"keyterm": ["Aura"], "mip_opt_out": True}`.
    With `{"diarize_model": "latest"}` each segment has a `speaker`.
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
        languages = Counter[str]()

        async def outgoing() -> AsyncIterator[bytes | dict[str, Any]]:
            nonlocal seconds, all_sent
            async for chunk in audio:
                seconds += seconds_of(chunk, SAMPLE_RATE)
                if chunk:  # an empty message would end the stream
                    yield chunk
            all_sent = True
            # Unlike Finalize, this is always answered: with the last results, and then Metadata.
            yield {"type": "CloseStream"}

        async with net.converse(self.service, self._path(language), outgoing()) as receive:
            while (event := await receive())["type"] != "Metadata" or not all_sent:
                if event["type"] == "Error":
                    raise self.service.failure(event.get("description"), 400)
                if event["type"] == "Results" and (heard := _findings(event)):
                    yield joined(finding.text for finding in [*settled, *heard])
                    if event.get("is_final"):
                        settled += heard
                        languages.update((_best(event).get("languages") or ())[:1])
            usage = Usage(input_tokens=0, output_tokens=0, input_audio_seconds=seconds)
            asked = None if language == "multi" else language
            detected = max(languages, key=languages.__getitem__, default=asked)
            yield whole_reading(settled, detected, await self.priced(usage))

    def _path(self, language: str | None) -> str:
        wanted = {
            "model": self.model,
            "language": language,
            "interim_results": True,
            "punctuate": True,
        }
        audio = {"encoding": "linear16", "sample_rate": SAMPLE_RATE, "channels": 1}
        return f"listen?{_query_string({**wanted, **self._query, **audio})}"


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
        call = net.Call(f"speak?{_query_string({**wanted, **self._query})}", json={"text": text})
        return self.audio_from(call)


def _best(results: Mapping[str, Any]) -> Any:
    return (results["channel"]["alternatives"] or [{}])[0]


def _findings(results: Mapping[str, Any]) -> list[Finding]:
    """What was said in one stretch: a finding for each turn, where speakers are told apart."""
    best, start = _best(results), results["start"]
    if not (text := best.get("transcript", "").strip()):
        return []
    turns = [list(run) for _, run in groupby(best.get("words") or (), key=_speaker)]
    if len(turns) > 1:
        return [_turn(words) for words in turns]
    whole = Finding(
        text=text,
        confidence=best.get("confidence"),
        seconds=(start, start + results["duration"]),
        speaker=_speaker(turns[0][0]) if turns else None,
    )
    return [whole]


def _turn(words: Sequence[Mapping[str, Any]]) -> Finding:
    return Finding(
        text=joined(word.get("punctuated_word") or word["word"] for word in words),
        confidence=fmean(word["confidence"] for word in words),
        seconds=(words[0]["start"], words[-1]["end"]),
        speaker=_speaker(words[0]),
    )


def _speaker(word: Mapping[str, Any]) -> str | None:
    return None if word.get("speaker") is None else str(word["speaker"])


def _query_string(query: Query) -> str:
    given = {name: value for name, value in query.items() if value is not None}
    flags = {name: str(value).lower() for name, value in given.items() if isinstance(value, bool)}
    return urlencode(given | flags, doseq=True)

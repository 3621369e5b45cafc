"""What OpenAI's file and Realtime speech APIs have in common."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from multimodal_kit.adapters.hosted import HostedAdapter
from multimodal_kit.adapters.speech.transcripts import language_code
from multimodal_kit.usage import Usage

# Models, the day that OpenAI has announced for their shutdown, and what follows them.
_SHUTDOWNS = (
    (r"tts-1|gpt-4o-mini-tts", "2027-01-06", "OpenAIRealtimeSpeaker()"),
    (r"whisper-1|gpt-4o(-mini)?-transcribe", "2027-02-26", "gpt-transcribe or gpt-live-transcribe"),
)


def warn_if_retired(adapter: HostedAdapter) -> None:
    """Other servers use the same names for models of their own, which stay."""
    if adapter.endpoint.official and adapter.preset.name == "openai":
        for models, day, successor in _SHUTDOWNS:
            if re.match(models, adapter.model):
                words = f"OpenAI's shutdown date for {adapter.model} is {day}. Use {successor}."
                warnings.warn(words, FutureWarning, stacklevel=3)


def hints(model: str, language: str | None, prompt: str | None) -> dict[str, Any]:
    """The current models take a list of languages and the others one, always without a region."""
    fields: dict[str, Any] = {"prompt": prompt} if prompt else {}
    if language:
        code = language_code(language)
        several = re.match("gpt-(live-)?transcribe", model)
        fields |= {"languages": [code]} if several else {"language": code}
    return fields


def transcription_usage(answer: Mapping[str, Any], seconds: float) -> Usage:
    """A model is billed by tokens or by seconds. `seconds` stands in where they are not given."""
    usage = answer.get("usage") or {}
    return Usage(
        input_tokens=usage.get("input_tokens", 0),
        output_tokens=usage.get("output_tokens", 0),
        input_audio_tokens=(usage.get("input_token_details") or {}).get("audio_tokens") or 0,
        input_audio_seconds=usage.get("seconds") or seconds,
    )


def detected_language(answer: Mapping[str, Any]) -> str | None:
    codes = [entry["code"] for entry in answer.get("languages") or ()]
    return next(iter(codes), answer.get("language"))

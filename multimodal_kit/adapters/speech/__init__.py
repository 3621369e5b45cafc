"""Hosted speech services, and what a live conversation needs of the local engines."""

from typing import TYPE_CHECKING

from multimodal_kit._imports import lazy_exports

if TYPE_CHECKING:
    from multimodal_kit.adapters.speech.deepgram import DeepgramRecognizer as DeepgramRecognizer
    from multimodal_kit.adapters.speech.deepgram import DeepgramSpeaker as DeepgramSpeaker
    from multimodal_kit.adapters.speech.gemini import GeminiSpeaker as GeminiSpeaker
    from multimodal_kit.adapters.speech.local import LocalRecognizer as LocalRecognizer
    from multimodal_kit.adapters.speech.openai import OpenAISpeaker as OpenAISpeaker
    from multimodal_kit.adapters.speech.openai import OpenAITranscriber as OpenAITranscriber
    from multimodal_kit.adapters.speech.realtime import (
        OpenAIRealtimeSpeaker as OpenAIRealtimeSpeaker,
    )
    from multimodal_kit.adapters.speech.realtime import OpenAIRecognizer as OpenAIRecognizer
    from multimodal_kit.adapters.speech.silero import SileroDetector as SileroDetector

_EXPORTS = {
    "deepgram": "DeepgramRecognizer DeepgramSpeaker",
    "gemini": "GeminiSpeaker",
    "local": "LocalRecognizer",
    "openai": "OpenAISpeaker OpenAITranscriber",
    "realtime": "OpenAIRealtimeSpeaker OpenAIRecognizer",
    "silero": "SileroDetector",
}
__all__ = " ".join(_EXPORTS.values()).split()
__getattr__ = lazy_exports(__name__, _EXPORTS)

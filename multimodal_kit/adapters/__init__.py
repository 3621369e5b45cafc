"""One adapter for each outside service. Each is imported on first use."""

from typing import TYPE_CHECKING

from multimodal_kit._imports import lazy_exports

if TYPE_CHECKING:
    from multimodal_kit.adapters.anthropic import Anthropic as Anthropic
    from multimodal_kit.adapters.catalog import MODELS as MODELS
    from multimodal_kit.adapters.embeddings import OpenAIEmbedder as OpenAIEmbedder
    from multimodal_kit.adapters.gemini import Gemini as Gemini
    from multimodal_kit.adapters.images.gemini import GeminiImages as GeminiImages
    from multimodal_kit.adapters.images.jimeng import Jimeng as Jimeng
    from multimodal_kit.adapters.images.openai import OpenAIImages as OpenAIImages
    from multimodal_kit.adapters.images.seedream import Seedream as Seedream
    from multimodal_kit.adapters.local.embedder import LocalEmbedder as LocalEmbedder
    from multimodal_kit.adapters.local.model import LocalModel as LocalModel
    from multimodal_kit.adapters.local.ocr import LocalOcr as LocalOcr
    from multimodal_kit.adapters.local.speaker import LocalSpeaker as LocalSpeaker
    from multimodal_kit.adapters.local.transcriber import LocalTranscriber as LocalTranscriber
    from multimodal_kit.adapters.ocr.azure import AzureRead as AzureRead
    from multimodal_kit.adapters.ocr.cloud_vision import CloudVision as CloudVision
    from multimodal_kit.adapters.ocr.document_ai import DocumentAI as DocumentAI
    from multimodal_kit.adapters.ocr.video import VideoIntelligence as VideoIntelligence
    from multimodal_kit.adapters.openai_chat import OpenAIChat as OpenAIChat
    from multimodal_kit.adapters.openai_responses import OpenAIResponses as OpenAIResponses
    from multimodal_kit.adapters.presets import PRESETS as PRESETS
    from multimodal_kit.adapters.presets import Preset as Preset
    from multimodal_kit.adapters.pricing import Price as Price
    from multimodal_kit.adapters.resolve import resolve_model as resolve_model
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
    "anthropic": "Anthropic",
    "catalog": "MODELS",
    "embeddings": "OpenAIEmbedder",
    "gemini": "Gemini",
    "images.gemini": "GeminiImages",
    "images.jimeng": "Jimeng",
    "images.openai": "OpenAIImages",
    "images.seedream": "Seedream",
    "local.embedder": "LocalEmbedder",
    "local.model": "LocalModel",
    "local.ocr": "LocalOcr",
    "local.speaker": "LocalSpeaker",
    "local.transcriber": "LocalTranscriber",
    "ocr.azure": "AzureRead",
    "ocr.cloud_vision": "CloudVision",
    "ocr.document_ai": "DocumentAI",
    "ocr.video": "VideoIntelligence",
    "openai_chat": "OpenAIChat",
    "openai_responses": "OpenAIResponses",
    "presets": "PRESETS Preset",
    "pricing": "Price",
    "resolve": "resolve_model",
    "speech.deepgram": "DeepgramRecognizer DeepgramSpeaker",
    "speech.gemini": "GeminiSpeaker",
    "speech.local": "LocalRecognizer",
    "speech.openai": "OpenAISpeaker OpenAITranscriber",
    "speech.realtime": "OpenAIRealtimeSpeaker OpenAIRecognizer",
    "speech.silero": "SileroDetector",
}
__all__ = " ".join(_EXPORTS.values()).split()
__getattr__ = lazy_exports(__name__, _EXPORTS)

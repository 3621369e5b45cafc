"""One adapter for each outside service. Each is imported on first use."""

from typing import TYPE_CHECKING

from multimodal_kit._imports import lazy_exports

if TYPE_CHECKING:
    from multimodal_kit.adapters.anthropic import Anthropic as Anthropic
    from multimodal_kit.adapters.catalog import MODELS as MODELS
    from multimodal_kit.adapters.embeddings import OpenAIEmbedder as OpenAIEmbedder
    from multimodal_kit.adapters.gemini import Gemini as Gemini
    from multimodal_kit.adapters.images import GeminiImages as GeminiImages
    from multimodal_kit.adapters.images import Jimeng as Jimeng
    from multimodal_kit.adapters.images import OpenAIImages as OpenAIImages
    from multimodal_kit.adapters.images import Seedream as Seedream
    from multimodal_kit.adapters.local import LocalEmbedder as LocalEmbedder
    from multimodal_kit.adapters.local import LocalModel as LocalModel
    from multimodal_kit.adapters.local import LocalOcr as LocalOcr
    from multimodal_kit.adapters.local import LocalSpeaker as LocalSpeaker
    from multimodal_kit.adapters.local import LocalTranscriber as LocalTranscriber
    from multimodal_kit.adapters.ocr import AzureRead as AzureRead
    from multimodal_kit.adapters.ocr import CloudVision as CloudVision
    from multimodal_kit.adapters.ocr import DocumentAI as DocumentAI
    from multimodal_kit.adapters.ocr import VideoIntelligence as VideoIntelligence
    from multimodal_kit.adapters.openai_chat import OpenAIChat as OpenAIChat
    from multimodal_kit.adapters.openai_responses import OpenAIResponses as OpenAIResponses
    from multimodal_kit.adapters.presets import PRESETS as PRESETS
    from multimodal_kit.adapters.presets import Preset as Preset
    from multimodal_kit.adapters.pricing import Price as Price
    from multimodal_kit.adapters.resolve import resolve_model as resolve_model
    from multimodal_kit.adapters.speech import DeepgramRecognizer as DeepgramRecognizer
    from multimodal_kit.adapters.speech import DeepgramSpeaker as DeepgramSpeaker
    from multimodal_kit.adapters.speech import GeminiSpeaker as GeminiSpeaker
    from multimodal_kit.adapters.speech import LocalRecognizer as LocalRecognizer
    from multimodal_kit.adapters.speech import OpenAIRealtimeSpeaker as OpenAIRealtimeSpeaker
    from multimodal_kit.adapters.speech import OpenAIRecognizer as OpenAIRecognizer
    from multimodal_kit.adapters.speech import OpenAISpeaker as OpenAISpeaker
    from multimodal_kit.adapters.speech import OpenAITranscriber as OpenAITranscriber
    from multimodal_kit.adapters.speech import SileroDetector as SileroDetector

_EXPORTS = {
    "anthropic": "Anthropic",
    "catalog": "MODELS",
    "embeddings": "OpenAIEmbedder",
    "gemini": "Gemini",
    "images": "GeminiImages Jimeng OpenAIImages Seedream",
    "local": "LocalEmbedder LocalModel LocalOcr LocalSpeaker LocalTranscriber",
    "ocr": "AzureRead CloudVision DocumentAI VideoIntelligence",
    "openai_chat": "OpenAIChat",
    "openai_responses": "OpenAIResponses",
    "presets": "PRESETS Preset",
    "pricing": "Price",
    "resolve": "resolve_model",
    "speech": (
        "DeepgramRecognizer DeepgramSpeaker GeminiSpeaker LocalRecognizer OpenAIRealtimeSpeaker "
        "OpenAIRecognizer OpenAISpeaker OpenAITranscriber SileroDetector"
    ),
}
__all__ = " ".join(_EXPORTS.values()).split()
__getattr__ = lazy_exports(__name__, _EXPORTS)

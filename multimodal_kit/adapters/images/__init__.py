"""Hosted services that make and edit images."""

from typing import TYPE_CHECKING

from multimodal_kit._imports import lazy_exports

if TYPE_CHECKING:
    from multimodal_kit.adapters.images.gemini import GeminiImages as GeminiImages
    from multimodal_kit.adapters.images.jimeng import Jimeng as Jimeng
    from multimodal_kit.adapters.images.openai import OpenAIImages as OpenAIImages
    from multimodal_kit.adapters.images.seedream import Seedream as Seedream

_EXPORTS = {
    "gemini": "GeminiImages",
    "jimeng": "Jimeng",
    "openai": "OpenAIImages",
    "seedream": "Seedream",
}
__all__ = list(_EXPORTS.values())
__getattr__ = lazy_exports(__name__, _EXPORTS)

"""Hosted services that read images and video."""

from typing import TYPE_CHECKING

from multimodal_kit._imports import lazy_exports

if TYPE_CHECKING:
    from multimodal_kit.adapters.ocr.azure import AzureRead as AzureRead
    from multimodal_kit.adapters.ocr.cloud_vision import CloudVision as CloudVision
    from multimodal_kit.adapters.ocr.document_ai import DocumentAI as DocumentAI
    from multimodal_kit.adapters.ocr.video import VideoIntelligence as VideoIntelligence

_EXPORTS = {
    "azure": "AzureRead",
    "cloud_vision": "CloudVision",
    "document_ai": "DocumentAI",
    "video": "VideoIntelligence",
}
__all__ = list(_EXPORTS.values())
__getattr__ = lazy_exports(__name__, _EXPORTS)

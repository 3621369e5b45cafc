"""Assets by key: ingestion, the registry, and what is derived from them."""

from multimodal_kit.assets._backend import Derived, Erasure, StorageBackend, UrlSigner
from multimodal_kit.assets.asset import Asset, AudioAsset, DocumentAsset, ImageAsset, VideoAsset
from multimodal_kit.assets.registry import AssetRegistry
from multimodal_kit.assets.source import Media, MediaInput

__all__ = [
    "Asset",
    "AssetRegistry",
    "AudioAsset",
    "Derived",
    "DocumentAsset",
    "Erasure",
    "ImageAsset",
    "Media",
    "MediaInput",
    "StorageBackend",
    "UrlSigner",
    "VideoAsset",
]

"""Assets by key: ingestion, the registry, and what is derived from them."""

from multimodal_kit.assets._backend import Derived, Erasure, StorageBackend
from multimodal_kit.assets.asset import (
    INERT_TYPE,
    Asset,
    AudioAsset,
    DocumentAsset,
    ImageAsset,
    UrlSigner,
    VideoAsset,
    file_name,
)
from multimodal_kit.assets.keys import LIBRARY_PREFIX
from multimodal_kit.assets.registry import AssetRegistry
from multimodal_kit.assets.source import Media, MediaInput, is_url

__all__ = [
    "INERT_TYPE",
    "LIBRARY_PREFIX",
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
    "file_name",
    "is_url",
]

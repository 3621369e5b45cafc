"""What models, engines and caches must do. Implement these to bring your own."""

from multimodal_kit.protocols.engines import (
    Embedder,
    Engine,
    ImageGenerator,
    OcrEngine,
    Speaker,
    Transcriber,
    VideoAnalyzer,
)
from multimodal_kit.protocols.models import ModelAdapter, Priced, with_price
from multimodal_kit.protocols.uploads import FileHost, ProviderFile, UploadCache

__all__ = [
    "Embedder",
    "Engine",
    "FileHost",
    "ImageGenerator",
    "ModelAdapter",
    "OcrEngine",
    "Priced",
    "ProviderFile",
    "Speaker",
    "Transcriber",
    "UploadCache",
    "VideoAnalyzer",
    "with_price",
]

"""Models and engines that run on this machine. Each loads on first use."""

from typing import TYPE_CHECKING

from multimodal_kit._imports import lazy_exports

if TYPE_CHECKING:
    from multimodal_kit.adapters.local.embedder import LocalEmbedder
    from multimodal_kit.adapters.local.model import LocalModel
    from multimodal_kit.adapters.local.ocr import LocalOcr
    from multimodal_kit.adapters.local.speaker import LocalSpeaker
    from multimodal_kit.adapters.local.transcriber import LocalTranscriber
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "embedder": "LocalEmbedder",
            "model": "LocalModel",
            "ocr": "LocalOcr",
            "speaker": "LocalSpeaker",
            "transcriber": "LocalTranscriber",
        },
    )

__all__ = ["LocalEmbedder", "LocalModel", "LocalOcr", "LocalSpeaker", "LocalTranscriber"]

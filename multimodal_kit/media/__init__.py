"""Bytes to bytes: inspect, fit and convert files.

Everything here blocks, and is safe to call from several threads at once. A file argument must be
seekable, is read from its start and is left open; give each thread its own.
"""

from typing import TYPE_CHECKING

from multimodal_kit._imports import lazy_exports

if TYPE_CHECKING:
    from multimodal_kit.media._audio import Resampler, decode_audio, encode_audio, split_audio
    from multimodal_kit.media._documents import document_pages
    from multimodal_kit.media._images import encode_image, open_image, render_image
    from multimodal_kit.media._inspect import inspect
    from multimodal_kit.media._pdf import cut_page, sub_pdf
    from multimodal_kit.media._recordings import without_place
    from multimodal_kit.media._thumbnail import thumbnail
    from multimodal_kit.media._types import PDF
    from multimodal_kit.media._values import Cut, Page
    from multimodal_kit.media._video import Frame, sample_frames
    from multimodal_kit.media._wav import wav
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "_audio": "Resampler decode_audio encode_audio split_audio",
            "_documents": "document_pages",
            "_images": "encode_image open_image render_image",
            "_inspect": "inspect",
            "_pdf": "cut_page sub_pdf",
            "_recordings": "without_place",
            "_thumbnail": "thumbnail",
            "_types": "PDF",
            "_values": "Cut Page",
            "_video": "Frame sample_frames",
            "_wav": "wav",
        },
    )

__all__ = [
    "PDF",
    "Cut",
    "Frame",
    "Page",
    "Resampler",
    "cut_page",
    "decode_audio",
    "document_pages",
    "encode_audio",
    "encode_image",
    "inspect",
    "open_image",
    "render_image",
    "sample_frames",
    "split_audio",
    "sub_pdf",
    "thumbnail",
    "wav",
    "without_place",
]

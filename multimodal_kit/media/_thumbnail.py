"""A small picture of a file, that any browser shows and that can hold no script."""

from typing import BinaryIO

from multimodal_kit import media
from multimodal_kit.media._types import PDF
from multimodal_kit.messages import Attachment, Measures, Size
from multimodal_kit.messages.capabilities import scaled


def thumbnail(
    file: BinaryIO, measures: Measures, *, max_side: int, page: int = 1
) -> Attachment | None:
    """A JPEG or PNG of an image, a video or a PDF's page; `None` for anything else."""

    def size(full: Size) -> Size:
        return scaled(full, max_side / max(full))

    if measures.kind == "image":
        file.seek(0)
        cut = media.Cut(None, size((measures.width or 1, measures.height or 1)))
        return media.render_image(
            file.read(), [cut], types=("image/jpeg", "image/png"), max_bytes=2**30, page=page
        )[0]
    if measures.kind == "video":
        moment = min((measures.duration or 0) / 2, 1)  # past a fade-in
        return (
            media.sample_frames(file, seconds=(moment, moment), count=1, size=size).frames[0].image
        )
    return media.render_page(file, page, size=size) if measures.mime_type == PDF else None

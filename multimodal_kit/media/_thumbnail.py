"""A small picture of a file, that any browser shows and that can hold no script."""

from typing import BinaryIO

from multimodal_kit import media
from multimodal_kit.media._formats import PDF
from multimodal_kit.messages import Attachment, Measures, Size
from multimodal_kit.messages.capabilities import scaled

_TYPES, _ANY = ("image/jpeg", "image/png"), 2**30


def thumbnail(
    file: BinaryIO, measures: Measures, *, max_side: int, page: int = 1
) -> Attachment | None:
    """A JPEG or PNG of an image, a video or a PDF's page; `None` for anything else."""

    def size(full: Size) -> Size:
        return scaled(full, max_side / max(full))

    def whole(full: Size) -> list[media.Cut]:
        return [media.Cut(None, size(full))]

    if measures.kind == "video":
        moment = min((measures.duration or 0) / 2, 1)  # past a fade-in
        sample = media.sample_frames(file, seconds=(moment, moment), count=1, size=size)
        return sample.frames[0].image
    if measures.kind == "image":
        file.seek(0)
        cuts = whole((measures.width or 1, measures.height or 1))
        return media.render_image(file.read(), cuts, types=_TYPES, max_bytes=_ANY, page=page)[0]
    if measures.mime_type == PDF:
        return media.cut_page(file, page, whole, types=_TYPES, max_bytes=_ANY)[0]
    return None

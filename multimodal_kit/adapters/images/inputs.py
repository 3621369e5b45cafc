"""Pictures as a service takes them: upright, without metadata, within its limits. These block."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from io import BytesIO
from math import ceil
from typing import TYPE_CHECKING

from multimodal_kit import media
from multimodal_kit.errors import MediaError
from multimodal_kit.messages import Attachment, Size
from multimodal_kit.messages.capabilities import scaled

if TYPE_CHECKING:
    from PIL.Image import Image

_PNG, _JPEG = "image/png", "image/jpeg"


@dataclass(frozen=True, kw_only=True)
class InputLimits:
    """What a service takes. Bytes are measured as base64."""

    max_images: int = 16
    max_side: int = 3072
    min_side: int = 1
    max_ratio: float = float("inf")
    """Of the long side to the short one. A narrower or smaller picture gets a white margin."""
    max_bytes: int = 20_000_000
    max_total_bytes: int = 60_000_000
    transparency: bool = False
    """Whether it respects an alpha channel. If not, pictures are given a background."""


def fit_inputs(
    images: Sequence[Attachment], area: "Image | None", limits: InputLimits
) -> tuple[list[Attachment], "Image | None"]:
    """The pictures, and the area to change (white on black) at the size of the first of them."""
    share = min(limits.max_bytes, limits.max_total_bytes // max(len(images), 1))
    fitted = [_shrunk(image.data, replace(limits, max_bytes=share)) for image in images]
    if area:
        from multimodal_kit.adapters.images.masks import stretched

        area = _on_canvas(stretched(area, _size(fitted[0])), limits, "black")
    return [_padded(image, limits) for image in fitted], area


def png(picture: "Image") -> Attachment:
    return Attachment(media.encode_image(picture), _PNG, None, *picture.size)


def measured(data: bytes) -> Attachment:
    """An image with its true type and upright size."""
    found = media.inspect(BytesIO(data))
    if found.kind != "image":
        raise MediaError(f"An image is needed, but the file is {found.mime_type}.")
    return Attachment(data, found.mime_type, None, found.width, found.height)


def _shrunk(data: bytes, limits: InputLimits) -> Attachment:
    original = measured(data)
    size = scaled(_size(original), limits.max_side / max(_size(original)))
    # Results are edited again and again, and JPEG would lose a little each time.
    if original.mime_type not in (_JPEG, "image/heic"):
        exact = _lossless(data, size, limits.transparency)
        if len(exact.data) * 4 / 3 <= limits.max_bytes:
            return exact
    cuts = [media.Cut(None, size)]
    return media.render_image(data, cuts, types=[_JPEG], max_bytes=limits.max_bytes)[0]


def _lossless(data: bytes, size: Size, transparency: bool) -> Attachment:
    if transparency:
        return png(media.open_image(data).resize(size, reducing_gap=3))
    return media.render_image(data, [media.Cut(None, size)], types=[_PNG], max_bytes=2**40)[0]


def _padded(image: Attachment, limits: InputLimits) -> Attachment:
    if min(_size(image)) >= _least_side(_size(image), limits):
        return image
    padded = png(_on_canvas(media.open_image(image.data), limits, "white"))
    return padded if len(padded.data) * 4 / 3 <= limits.max_bytes else _shrunk(padded.data, limits)


def _on_canvas(picture: "Image", limits: InputLimits, colour: str) -> "Image":
    from PIL import ImageOps

    across, down = (max(0, _least_side(picture.size, limits) - side) for side in picture.size)
    margins = (across // 2, down // 2, across - across // 2, down - down // 2)
    return ImageOps.expand(picture, margins, colour)


def _least_side(size: Size, limits: InputLimits) -> int:
    return max(limits.min_side, ceil(max(size) / limits.max_ratio))


def _size(image: Attachment) -> Size:
    return image.width or 1, image.height or 1

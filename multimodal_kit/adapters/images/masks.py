"""From a mask, as people and tools make them, to the area to change: white on black. These block."""

from functools import reduce
from typing import cast

from PIL import Image, ImageChops, ImageStat

from multimodal_kit import media
from multimodal_kit.errors import MediaError
from multimodal_kit.messages import Size

_SAMPLE = (128, 128)


def changed_area(data: bytes, marks: str | None = None) -> Image.Image:
    """`marks` is how the area is shown: white, black, transparent or painted.

    `None` finds out, and `"plain"` is transparent if any of the mask is, and else white.
    """
    mask = media.open_image(data)
    alpha = _alpha(mask)
    marks = marks or _convention(mask, alpha)
    if marks == "plain":
        marks = "transparent" if alpha else "white"
    if marks in ("transparent", "painted"):
        area = _two_tone(alpha or Image.new("L", mask.size, 255))
    else:
        levels = reduce(ImageChops.lighter, mask.split()[:3])  # red on black is as good as white
        if alpha:
            unmarked = Image.new("L", mask.size, 0 if marks == "white" else 255)
            levels = Image.composite(levels, unmarked, alpha)
        _refuse_photograph(levels)
        area = _two_tone(levels)
    if marks in ("transparent", "black"):
        area = ImageChops.invert(area)
    if area.getbbox() is None:
        raise MediaError(f"The mask marks nothing: no part of it is {marks}.")
    return area


def stretched(area: Image.Image, size: Size) -> Image.Image:
    """Segmenting tools give masks at a size of their own, often a square one."""
    shapes = area.width / area.height, size[0] / size[1]
    if max(shapes) > 1.1 and min(shapes) < 1 / 1.1:
        raise MediaError(
            "Of the mask and the image, one is wide and the other tall. Make the mask from the "
            "upright image, with its EXIF rotation applied."
        )
    return _two_tone(area.resize(size, Image.Resampling.BILINEAR))


def with_hole(area: Image.Image) -> Image.Image:
    """Black, and transparent where the change goes."""
    mask = Image.new("RGBA", area.size)
    mask.putalpha(ImageChops.invert(area))
    return mask


def _alpha(mask: Image.Image) -> Image.Image | None:
    """Canvases and screenshots save an alpha channel even when all of it is opaque."""
    alpha = mask.getchannel("A") if mask.mode == "RGBA" else None
    return alpha if alpha and _extremes(alpha)[0] < 250 else None


def _convention(mask: Image.Image, alpha: Image.Image | None) -> str:
    if alpha is None:
        return "white"
    solid = _two_tone(alpha).resize(_SAMPLE, Image.Resampling.NEAREST)
    inner = solid.crop((1, 1, _SAMPLE[0] - 1, _SAMPLE[1] - 1))
    solid_edge = solid.histogram()[255] - inner.histogram()[255]
    if solid_edge > sum(_SAMPLE) or solid.getbbox() is None:
        return "transparent"  # a hole in something that reaches the edges
    colours = ImageStat.Stat(mask.resize(_SAMPLE, Image.Resampling.NEAREST).convert("RGB"), solid)
    if max(colours.stddev) > 8:
        return "transparent"  # the picture itself, cut out
    if max(colours.mean) - min(colours.mean) > 48:
        return "painted"  # a coloured brush on an empty layer
    raise MediaError(
        "The mask is a plain shape on a transparent ground, and either could be the area to "
        "change. Give mask_marks: 'painted' for the shape, or 'transparent' for the ground."
    )


def _two_tone(levels: Image.Image) -> Image.Image:
    """Split midway between the extremes, which suits labels of 0 and 1 and faint brushes too."""
    low, high = _extremes(levels)
    middle = (low + high) / 2 if high > low else 127
    return levels.point(lambda level: 255 * (level > middle))


def _refuse_photograph(levels: Image.Image) -> None:
    low, high = _extremes(levels)
    margin = (high - low) // 5 + 1
    if sum(levels.histogram()[low + margin : high - margin + 1]) > levels.width * levels.height / 2:
        raise MediaError(
            "The mask looks like an ordinary picture. A mask is white on black, or transparent, "
            "where the change goes."
        )


def _extremes(band: Image.Image) -> tuple[int, int]:
    return cast(tuple[int, int], band.getextrema())

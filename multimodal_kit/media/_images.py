"""Decode images for tools, and make the renditions that models are sent.

A rendition shows what a viewer would: it is upright, in sRGB and opaque. It has no metadata, since
a photo's tags tell where it was taken. Most of a turn's CPU time can go here, so a picture is
shrunk first, by its decoder if it can be, and only the small result is turned and converted.
"""

import re
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from math import ceil, exp, sqrt
from typing import Any, cast

from PIL import Image, ImageChops, ImageFilter, ImageMath, ImageOps

from multimodal_kit.errors import MediaError, MediaLimitError, UnsupportedMediaError
from multimodal_kit.media._formats import Cut, decoding
from multimodal_kit.media._image_files import (
    decoded,
    opened,
    orientation,
    quick_png_of,
    square_size,
    turn_to,
    upright_size,
)
from multimodal_kit.media._workers import on_all_cores
from multimodal_kit.messages import Attachment
from multimodal_kit.messages.capabilities import Size, scaled

_Box = tuple[float, float, float, float]
_WHITE, _GREY, _DARK = 255, 128, 32
_PQ, _HLG = HDR_TRANSFERS = 16, 18  # their numbers in ITU-T H.273, which files use
_PAPER_WHITE = 203  # nits, as in ITU-R BT.2408
_KNEE = 0.7  # of paper white; brighter light is compressed
_TO_SRGB_PRIMARIES = {
    9: ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187)),  # 2020
    12: ((1.2249, -0.2249, 0), (-0.0421, 1.0421, 0), (-0.0196, -0.0786, 1.0983)),  # Display P3
}
_COLOUR_CODES = re.compile(
    rb"colr(?:nclx\0(.)\0(.)|prof|rICC)|\0\0\0\x04cICP(.)(.)|IDAT|mdat", re.S
)
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class _Encoding:
    format: str
    options: dict[str, Any]
    max_side: int = 65_000

    @property
    def mime_type(self) -> str:
        return f"image/{self.format.lower()}"


_LOSSLESS = [
    _Encoding("PNG", {"compress_level": 4}, max_side=2**31),
    _Encoding("WEBP", {"lossless": True, "method": 1}, max_side=16_383),
]
_LOSSY = [
    _Encoding("JPEG", {"quality": 85}),
    _Encoding("JPEG", {"quality": 65}),
    _Encoding("WEBP", {"quality": 80, "method": 2}, max_side=16_383),
]


def open_image(data: bytes, *, page: int = 1) -> Image.Image:
    """Decode at full size: upright, in sRGB, as RGB or (with transparency) RGBA, no metadata."""
    with opened(data) as source:
        turn_to(source, page)
        turn = orientation(source)
        image = _turned(_to_srgb(_pixels(source, data), source.info.get("icc_profile")), turn)
        image = image.convert("RGBA" if image.mode == "RGBA" else "RGB")
    image.info = {}
    return image


def encode_image(image: Image.Image) -> bytes:
    """A lossless, upright file: PNG, or TIFF for the modes that PNG lacks (CMYK, LAB, I, F)."""
    if not (image.width and image.height):
        raise MediaError(f"The image is empty ({image.width}x{image.height} pixels).")
    with decoding("image"):
        image = ImageOps.exif_transpose(image)  # a copy, so the caller's image is left alone
    image.info = {
        key: value for key, value in image.info.items() if key in ("icc_profile", "transparency")
    }
    if image.mode in ("CMYK", "LAB", "I", "F"):
        return _save(image, _Encoding("TIFF", {}))
    if image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B"):
        image = _eight_bit(image)
    return _save(image, _Encoding("PNG", {"compress_level": 1}))


def render_image(
    data: bytes, cuts: Sequence[Cut], *, types: Collection[str], max_bytes: int, page: int = 1
) -> list[Attachment]:
    """One rendition for each cut: upright, opaque, in sRGB, without metadata and one of `types`.

    Each has its cut's size unless `max_bytes`, measured as base64, forces a smaller one. `page`
    picks an animation's frame or a TIFF's page, which is padded to the shape of the first.
    """
    if not cuts:
        return []
    with opened(data) as source:
        full = square_size(source)
        turn_to(source, page)
        turn = orientation(source)
        boxes = [_stored_box(cut, full, turn) for cut in cuts]
        sizes = [upright_size(cut.size, turn) for cut in cuts]
        shrink = _draft(source, boxes, sizes)
        image = _flatten(_pixels(source, data))
        profile, was_jpeg = source.info.get("icc_profile"), source.format == "JPEG"
        if source.format == "TIFF" and image.size != full:
            image = _padded(image, full)
            shrink = image.width / full[0], image.height / full[1]
    del source

    def rendition(stored: _Box, size: Size) -> Attachment:
        left, top, right, bottom = stored
        box = (left * shrink[0], top * shrink[1], right * shrink[0], bottom * shrink[1])
        lossless = not was_jpeg and is_graphic(image, box)
        piece = _turned(_to_srgb(_resized(image, size, box), profile), turn)
        return fit(piece, lossless=lossless, types=types, max_bytes=max_bytes)

    return on_all_cores(rendition, list(zip(boxes, sizes, strict=True)))


def _pixels(source: Image.Image, data: bytes) -> Image.Image:
    """The current frame in square pixels of eight bits."""
    image = _eight_bit(decoded(source, data))
    if source.format in ("AVIF", "HEIF", "PNG") and (codes := _hdr_codes(data)):
        source.info.pop("icc_profile", None)  # it describes the same curve
        image = tone_mapped(image, *codes)
    return _resized(image, square_size(source), (0, 0, *source.size))


def _padded(page: Image.Image, shape: Size) -> Image.Image:
    """The page in that shape. It keeps its pixels unless that would take a huge sheet."""
    zoom = min(max(page.width / shape[0], page.height / shape[1]), 2)
    sheet = ceil(shape[0] * zoom), ceil(shape[1] * zoom)
    return ImageOps.pad(page, sheet, color="white", centering=(0, 0))


def _turned(image: Image.Image, turn: int) -> Image.Image:
    return image.transpose(TURNS[turn]) if turn in TURNS else image


def _stored_box(cut: Cut, stored: Size, turn: int) -> _Box:
    """A cut's region in the pixels as the file stores them, so that only the result is turned."""
    width, height = upright_size(stored, turn)
    left, top, right, bottom = cut.region or (0, 0, width, height)
    left, top, right, bottom = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
    if left >= right or top >= bottom or min(cut.size) < 1:
        raise MediaError(f"{cut} holds nothing of the image, which is {width}x{height} pixels.")
    if turn in (2, 3, 6, 7):
        left, right = width - right, width - left
    if turn in (3, 4, 7, 8):
        top, bottom = height - bottom, height - top
    return (top, left, bottom, right) if turn > 4 else (left, top, right, bottom)


def _draft(source: Image.Image, boxes: list[_Box], sizes: list[Size]) -> tuple[float, float]:
    """Have the decoder skip detail that no cut needs. Returns the scale across and down."""
    width, height = source.size
    needed = max(
        max(size[0] / (box[2] - box[0]), size[1] / (box[3] - box[1]))
        for box, size in zip(boxes, sizes, strict=True)
    )
    if needed >= 1:
        return 1, 1
    drafted = source.draft(None, (ceil(width * needed), ceil(height * needed)))
    return (drafted[1][2] / width, drafted[1][3] / height) if drafted else (1, 1)


def _resized(image: Image.Image, size: Size, box: _Box) -> Image.Image:
    box = (box[0], box[1], min(box[2], image.width), min(box[3], image.height))
    if size == image.size and box == (0, 0, *size):
        return image
    # When shrinking, Hamming is as sharp as bicubic in two thirds of the time.
    shrinking = size[0] < box[2] - box[0]
    method = Image.Resampling.HAMMING if shrinking else Image.Resampling.BICUBIC
    return image.resize(size, method, box, reducing_gap=3)


def is_graphic(image: Image.Image, box: _Box | None = None) -> bool:
    """Whether most pixels equal their neighbour, as in screenshots and never in photographs."""
    left, top, right, bottom = box or (0, 0, *image.size)
    box = (left, top, min(right, image.width), min(bottom, image.height))
    rows = image.resize((ceil(right - left), 61), Image.Resampling.NEAREST, box)
    steps = ImageChops.difference(rows, ImageChops.offset(rows, 1, 0))
    unchanged = steps.convert("RGB").convert("L", (1, 1, 1, 0)).histogram()[0]
    return unchanged > 0.6 * rows.width * rows.height or rows.getcolors(16) is not None


def fit(
    image: Image.Image, *, lossless: bool, types: Collection[str], max_bytes: int
) -> Attachment:
    """Encode an L or RGB image, giving up quality and then pixels until it is small enough."""
    image.info = {}
    size = image.size
    while True:
        smaller = _resized(image, size, (0, 0, *image.size))
        lengths = []
        for encoding in _encodings(lossless, types, size):
            is_quick = lossless and encoding.format == "PNG" and sys.platform == "linux"
            data = quick_png_of(smaller) if is_quick else _save(smaller, encoding)
            lengths.append(4 * ceil(len(data) / 3))
            if lengths[-1] <= max_bytes:
                return Attachment(data, encoding.mime_type, width=size[0], height=size[1])
        if size == (1, 1):
            raise MediaLimitError(f"No image fits in {max_bytes} bytes. Raise max_image_bytes.")
        size = scaled(size, 0.9 * sqrt(max(max_bytes, 0) / min(lengths)))


def _encodings(lossless: bool, types: Collection[str], size: Size) -> Iterator[_Encoding]:
    """What to try, best first: one format that suits the picture, then one that is smaller."""
    exact, lossy = (
        [each for each in group if each.mime_type in types and max(size) <= each.max_side]
        for group in (_LOSSLESS, _LOSSY)
    )
    if not exact and not lossy:
        raise UnsupportedMediaError(
            f"An image can be sent as JPEG, PNG or WebP, but only {sorted(types)} are taken."
        )
    if lossless or not lossy:
        yield from exact[:1]
    yield from lossy[:2]


class _Yielding(BytesIO):
    """Pillow keeps the GIL while it encodes a JPEG into memory, which stalls the event loop."""

    def write(self, block: Any) -> int:
        time.sleep(0)
        return super().write(block)


def _save(image: Image.Image, encoding: _Encoding) -> bytes:
    out = _Yielding()
    image.save(out, encoding.format, **encoding.options)
    return out.getvalue()


def _eight_bit(image: Image.Image) -> Image.Image:
    """The image as L, RGB, RGBA or CMYK, still in its own colour space."""
    if image.mode.startswith(("I", "F")):
        return _levels(image)
    if image.mode == "La":
        image = image.convert("LA")
    if image.has_transparency_data:
        mode = "RGBA"
    else:
        mode = {"1": "L", "L": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    return image if image.mode == mode else image.convert(mode)


def _levels(image: Image.Image) -> Image.Image:
    """Deep greys on their customary scale if they use it, else stretched to show what is there."""
    values = image.convert("F") if image.mode in ("I", "F") else image.convert("I").convert("F")
    if image.mode == "F":  # gaps in measured data are NaN or infinite
        finite = ImageMath.lambda_eval(lambda a: a["equal"](a["v"] - a["v"], 0) * 255, v=values)
        values = Image.composite(values, Image.new("F", values.size), finite.convert("L"))
    low, high = cast(tuple[float, float], values.getextrema())
    if low >= 0 and image.mode == "F" and high <= 1.01:
        low, high = 0, 1
    elif low >= 0 and image.mode in ("I", "F") and high <= 255:
        low, high = 0, 255
    elif low >= 0 and image.mode != "F" and (4095 < high <= 65535 or low == high):
        low, high = 0, 65535
    scale = 255 / (high - low or 1)
    return values.point(lambda value: value * scale + (0.5 - low * scale)).convert("L")


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """A result of `_eight_bit` as L, RGB or RGBA in sRGB."""
    if profile:
        from PIL import ImageCms

        try:
            source = ImageCms.ImageCmsProfile(BytesIO(profile))
            if not (source.profile.profile_description or "").startswith("sRGB"):
                mode = "RGBA" if image.mode == "RGBA" else "RGB"
                target = ImageCms.createProfile("sRGB")
                image = ImageCms.profileToProfile(image, source, target, outputMode=mode) or image
        except (OSError, ImageCms.PyCMSError):
            pass  # viewers, too, ignore a profile that is broken or is for other channels
    return image.convert("RGB") if image.mode == "CMYK" else image


def _hdr_codes(data: bytes) -> tuple[int, int] | None:
    """The transfer curve and the primaries of an HDR photo. Pillow tells neither.

    They are in the first note on colour. A later one is for a gain map, over an ordinary picture.
    """
    found = _COLOUR_CODES.search(data, 0, 2**16)
    codes = [code[0] for code in found.groups() if code] if found else []
    return (codes[1], codes[0]) if codes and codes[1] in HDR_TRANSFERS else None


def tone_mapped(image: Image.Image, transfer: int, primaries: int) -> Image.Image:
    """An HDR picture in sRGB. Taken as it is stored, its white would be grey and its colours dull."""
    image = image if image.mode in ("RGB", "RGBA") else image.convert("RGB")
    return image.filter(_tone_map(transfer, primaries))


@cache
def _tone_map(transfer: int, primaries: int) -> ImageFilter.Color3DLUT:
    matrix = _TO_SRGB_PRIMARIES.get(primaries, ((1, 0, 0), (0, 1, 0), (0, 0, 1)))
    light_of = cache(_pq_nits if transfer == _PQ else _hlg_scene_light)

    def srgb(*signal: float) -> tuple[float, ...]:
        red, green, blue = map(light_of, signal)
        gain = 1.0
        if transfer == _HLG:  # as a display of 1,000 nits shows it
            gain = 1000 * (0.2627 * red + 0.678 * green + 0.0593 * blue) ** 0.2
        return tuple(_srgb_level(gain * (r * red + g * green + b * blue)) for r, g, b in matrix)

    return ImageFilter.Color3DLUT.generate(33, srgb)


def _srgb_level(nits: float) -> float:
    light = max(nits, 0) / _PAPER_WHITE
    if light > _KNEE:
        light = 1 - (1 - _KNEE) * exp((_KNEE - light) / (1 - _KNEE))
    return 12.92 * light if light <= 0.0031308 else 1.055 * light ** (1 / 2.4) - 0.055


def _pq_nits(signal: float) -> float:
    """The curve of SMPTE ST 2084."""
    power = signal ** (1 / 78.84375)
    return float(10_000 * (max(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** 6.277395)


def _hlg_scene_light(signal: float) -> float:
    """The curve of ITU-R BT.2100."""
    if signal <= 0.5:
        return signal**2 / 3
    return (exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12


def _flatten(image: Image.Image) -> Image.Image:
    """Put an RGBA image on a background against which all of it can be seen."""
    if image.mode != "RGBA":
        return image
    alpha = image.getchannel("A")
    if alpha.getextrema() == (255, 255):
        return image.convert("RGB")
    flat = Image.new("RGB", image.size, (_background(image),) * 3)
    flat.paste(image, mask=alpha)
    return flat


def _background(image: Image.Image) -> int:
    """White, unless that would swallow shapes. Only their outlines touch the background."""
    small = image.reduce(max(1, round((image.width * image.height) ** 0.5 / 500)))
    outline = small.getchannel("A").filter(ImageFilter.FIND_EDGES).point(lambda v: 255 * (v > 16))
    inner = (1, 1, max(1, small.width - 1), max(1, small.height - 1))  # the filter skips the rim
    tones = small.convert("L").crop(inner).histogram(outline.crop(inner))
    few = sum(tones) / 200
    if sum(tones[220:]) <= few:
        return _WHITE
    return _DARK if sum(tones[:90]) <= few else _GREY

"""Open, check and measure image files, and read and write PNG quickly.

A file is checked when it is added, so that a damaged one fails at once and not in a later turn.
Decoding a large photo only for that would double its cost, so each format has the cheapest check
that shows that it is whole.
"""

import re
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from io import BytesIO
from typing import Any

from PIL import ExifTags, Image, ImageChops

from multimodal_kit._imports import needs_extra
from multimodal_kit.errors import LimitError, MediaError, MediaLimitError
from multimodal_kit.limits import Limits
from multimodal_kit.media import _workers
from multimodal_kit.media._formats import (
    HEAD_BYTES,
    RAW,
    SVG,
    check_limit,
    check_page,
    decoding,
    signature_type,
)
from multimodal_kit.messages import Measures

_PLUGINS = {
    f"image/{name.lower()}": name for name in ("Jpeg", "Png", "WebP", "Gif", "Bmp", "Tiff", "Avif")
}
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_JPEG_END = b"\xff\xd9"
_MAX_BOXES = 20
_SENSOR_MOSAIC = 32803
_PNG_MODES = {b"\x08\x02\0\0\0": "RGB", b"\x08\x06\0\0\0": "RGBA"}  # 8 bits, not interlaced
_STRIP_BYTES = 200_000
_STORED_BLOCK = 0xFFFF  # the most that an uncompressed block of zlib holds


@contextmanager
def opened(data: bytes, limits: Limits | None = None) -> Iterator[Image.Image]:
    """An image whose pixels are not yet decoded. Failures inside the block are `MediaError`s."""
    with decoding("image"):
        try:
            yield _open(data, limits)
        except Image.DecompressionBombError as error:
            raise MediaLimitError(
                "The image has more pixels than Pillow decodes in this format. "
                "Use a smaller file, or raise PIL.Image.MAX_IMAGE_PIXELS."
            ) from error


def _open(data: bytes, limits: Limits | None = None) -> Image.Image:
    # `Image.open` would apply Pillow's process-wide pixel limit in place of ours, and would need
    # the HEIC plugin registered for the whole application.
    mime_type = signature_type(data[:HEAD_BYTES])
    reader: Any
    if mime_type == SVG:
        from multimodal_kit.media._rasterise import svg

        return _open(_workers.run(svg, data, limits=limits))
    if _is_raw(mime_type, data):
        from multimodal_kit.media._rasterise import raw_photo

        return Image.frombytes("RGB", *_workers.run(raw_photo, data, limits=limits))
    if mime_type == "image/heic":
        with needs_extra("heic", "Reading a HEIC image"):
            from pillow_heif import HeifImageFile as reader
    elif name := _PLUGINS.get(mime_type or ""):
        reader = getattr(import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")
    else:
        raise MediaError(
            "The file is not a JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF, HEIC or SVG image. "
            "Convert it to one of these."
        )
    image: Image.Image = reader(BytesIO(data))
    return image


def _is_raw(mime_type: str | None, data: bytes) -> bool:
    """Most RAW formats are TIFF files, whose first picture is only a thumbnail."""
    if mime_type != "image/tiff":
        return mime_type == RAW
    tags, names = Image.Exif(), ExifTags.Base
    with suppress(Exception):  # opening it as a TIFF will say what is wrong
        tags.load(data)
        is_thumbnail = tags.get(names.NewSubfileType, 0) & 1 or names.ImageWidth not in tags
        return bool(
            names.DNGVersion in tags
            or (names.SubIFDs in tags and is_thumbnail)
            or tags.get(names.PhotometricInterpretation) == _SENSOR_MOSAIC
        )
    return False


def decoded(image: Image.Image, data: bytes) -> Image.Image:
    """The pixels of the current frame of an image that `opened` made from `data`."""
    if (
        sys.platform == "linux"
        and data.startswith(b"\x89PNG")
        and (mode := _PNG_MODES.get(data[24:29]))
        and not image.info.keys() & {"transparency", "loop"}
    ):
        return _quick_png(data, mode, image.size)
    image.load()
    return image


def _quick_png(data: bytes, mode: str, size: tuple[int, int]) -> Image.Image:
    """On Linux, Pillow's wheels inflate with the system's slow zlib.

    So ISA-L inflates a strip at a time, and Pillow gets it as a zlib stream that is not compressed,
    and only undoes the rows' filters. That saves a third of the time.
    """
    from isal import isal_zlib

    (width, height), image = size, Image.new(mode, size, None)
    inflater, packed = isal_zlib.decompressobj(), _png_stream(data)
    row_bytes = 1 + len(mode) * width
    strip_rows = _STRIP_BYTES // row_bytes + 1
    above = bytes(row_bytes)  # a filter refers to the row above, so each strip starts with that
    for top in range(0, height, strip_rows):
        count = min(strip_rows, height - top)
        stream, missing = [b"\x78\x01", *_stored(above)], count * row_bytes
        while missing:
            piece = inflater.unconsumed_tail or next(packed, b"")
            rows = inflater.decompress(piece, missing)
            if not (piece or rows):
                raise EOFError("its pixels end early")
            stream += _stored(rows)
            missing -= len(rows)
        strip = Image.frombytes(mode, (width, count + 1), b"".join(stream), "zip", mode)
        image.paste(strip, (0, top - 1))
        above = b"\0" + strip.crop((0, count, width, count + 1)).tobytes()
    return image


def _stored(data: bytes) -> Iterator[bytes]:
    for start in range(0, len(data), _STORED_BLOCK):
        block = data[start : start + _STORED_BLOCK]
        yield struct.pack("<xHH", len(block), len(block) ^ _STORED_BLOCK)
        yield block


def _png_stream(data: bytes) -> Iterator[bytes]:
    """The compressed pixels, in small pieces."""
    at = 8
    while at + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        end = at + 8 + length
        for start in range(at + 8, end, _STORED_BLOCK) if kind == b"IDAT" else ():
            yield data[start : min(start + _STORED_BLOCK, end)]
        at = end + 4


def quick_png_of(image: Image.Image) -> bytes:
    """An L or RGB image as a PNG of about the size of Pillow's, in a sixth of the time. Linux only.

    Pillow tries every filter on every row. Here the whole picture is deflated by ISA-L as it is,
    which suits text, and as each row's difference from the one above, which suits shades.
    """
    from isal import isal_zlib

    width, height = image.size
    row_bytes = 1 + len(image.mode) * width

    def deflated(pixels: Image.Image, row_filter: bytes) -> bytes:
        rows = bytearray(1) + pixels.tobytes("raw", image.mode, row_bytes)[:-1]
        rows[::row_bytes] = row_filter * height
        return isal_zlib.compress(rows, 2)

    def chunk(kind: bytes, data: bytes = b"") -> bytes:
        return len(data).to_bytes(4) + kind + data + isal_zlib.crc32(kind + data).to_bytes(4)

    steps = ImageChops.subtract_modulo(image, image.crop((0, -1, width, height - 1)))
    stream = min(deflated(image, b"\0"), deflated(steps, b"\2"), key=len)
    header = struct.pack(">IIBB3x", width, height, 8, {"L": 0, "RGB": 2}[image.mode])
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", stream) + chunk(b"IEND")


def frame_count(image: Image.Image) -> int:
    """Pages or animation frames. The other pictures in a HEIC are bursts and depth maps."""
    return 1 if image.format == "HEIF" else getattr(image, "n_frames", 1)


def turn_to(image: Image.Image, page: int) -> None:
    if page != 1:
        check_page(page, frame_count(image))
        image.seek(page - 1)


def orientation(image: Image.Image) -> int:
    """The EXIF turn, from 1 to 8, that is still to be made. Ask before the pixels are loaded."""
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    try:
        # PNG's own method decodes the image to look for late EXIF, which browsers ignore.
        turn = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # viewers show a picture whose EXIF is broken
        return 1
    return int(turn) if turn and turn in range(1, 9) else 1


def upright_size(size: tuple[int, int], turn: int) -> tuple[int, int]:
    return (size[1], size[0]) if turn > 4 else size


def square_size(image: Image.Image) -> tuple[int, int]:
    """Its size in square pixels. A fax has half or twice as many dots to the inch down as across."""
    across, down = map(float, image.info.get("dpi", (1, 1)) if image.format == "TIFF" else (1, 1))
    if not 1.5 * min(across, down) < max(across, down) < 2.5 * min(across, down):
        return image.size
    finest = max(across, down)
    return round(image.width * finest / across), round(image.height * finest / down)


def measure_image(data: bytes, mime_type: str, limits: Limits) -> Measures:
    if not _is_raw(mime_type, data):
        return _measure(data, mime_type, limits)
    # A RAW file that cannot be developed is kept for tools. No model is shown its thumbnail.
    try:
        if find_spec("rawpy"):
            return _measure(data, RAW, limits)
    except LimitError:
        raise
    except MediaError:
        pass
    return Measures(kind="file", mime_type=RAW)


def _measure(data: bytes, mime_type: str, limits: Limits) -> Measures:
    with opened(data, limits) as image:
        check_limit(image.width * image.height, "pixels", limits, "max_pixels")
        pixels_start = image.fp.tell() if image.format == "JPEG" else 0  # type: ignore[attr-defined]
        width, height = upright_size(square_size(image), orientation(image))
        count = frame_count(image)
        if image.format == "JPEG":
            _check_jpeg(data, pixels_start)
        elif image.format == "PNG":
            image.verify()  # every chunk has a checksum
        elif image.format == "TIFF":
            _check_tiff(image, len(data), limits)
        elif not (image.format == "HEIF" and _boxes_are_whole(data)):
            if (image.format == "GIF" and not data.endswith(b"\0;")) or image.format == "AVIF":
                image.seek(count - 1)
            image.load()
    several = {"pages" if mime_type == "image/tiff" else "frames": count} if count > 1 else {}
    return Measures.model_validate(
        {"kind": "image", "mime_type": mime_type, "width": width, "height": height, **several}
    )


def _check_jpeg(data: bytes, pixels_start: int) -> None:
    marker = _JPEG_MARKER.search(data, pixels_start)
    if marker and marker[0] == _JPEG_END:
        # One unbroken scan cannot fail to decode, so only the tables before it need a trial.
        data = data[:pixels_start] + _JPEG_END
    trial = _open(data)
    trial.draft("L", (1, 1))
    trial.load()


def _boxes_are_whole(data: bytes) -> bool:
    """Whether a HEIC ends where its pixels' box or a later one does. Decoding it takes far longer."""
    at, kinds = 0, list[bytes]()
    while (size := int.from_bytes(data[at : at + 4])) and len(kinds) < _MAX_BOXES:
        kinds.append(data[at + 4 : at + 8])
        at += int.from_bytes(data[at + 8 : at + 16]) if size == 1 else size
    return at == len(data) and b"mdat" in kinds


def _check_tiff(image: Any, size: int, limits: Limits) -> None:
    check_limit(image.n_frames, "pages", limits, "max_pages")
    image.load()
    tags = ExifTags.Base
    for index in range(1, image.n_frames):
        image.seek(index)
        check_limit(image.width * image.height, "pixels", limits, "max_pixels")
        starts = image.tag_v2.get(tags.StripOffsets) or image.tag_v2[tags.TileOffsets]
        counts = image.tag_v2.get(tags.StripByteCounts) or image.tag_v2[tags.TileByteCounts]
        if starts[-1] + counts[-1] > size:
            raise EOFError(f"page {index + 1} is incomplete")

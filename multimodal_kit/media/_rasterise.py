"""Make pixels from the images that have none ready: SVG drawings and cameras' RAW files.

This runs in a worker process, because a tiny drawing can overflow the renderer's stack or keep it
busy for minutes, and a RAW file takes hundreds of megabytes to develop.
"""

import re
from contextlib import suppress
from functools import cache
from io import BytesIO
from math import sqrt
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast
from xml.etree import ElementTree

from PIL import ImageFont

from multimodal_kit._imports import needs_extra

_NAMESPACE = "http://www.w3.org/2000/svg"
_PIXELS_PER_UNIT = {"": 1, "px": 1, "pt": 4 / 3, "pc": 16, "mm": 3.78, "cm": 37.8, "in": 96}
_MIN_SIDE, _MAX_SIDE, _MAX_PIXELS = 1024, 16_000, 16_000_000
_FULL_RAW_PIXELS = 40_000_000  # more would not be developed within the default memory limit
_EMBEDDED = re.compile(r"data:[\w/+;= -]*,")
_FRAGMENT = re.compile(r"#[^/\\]*\Z")


def raw_photo(data: bytes) -> tuple[tuple[int, int], bytes]:
    """The size and RGB pixels of the photo, upright and with the camera's white balance."""
    with needs_extra("raw", "Reading a RAW photo"):
        import rawpy

    with rawpy.imread(BytesIO(data)) as photo:
        pixels = photo.postprocess(
            demosaic_algorithm=rawpy.DemosaicAlgorithm.PPG,  # far quicker than the default
            use_camera_wb=True,
            half_size=photo.sizes.width * photo.sizes.height > _FULL_RAW_PIXELS,
        )
    if pixels.shape[2] == 1:  # from a monochrome sensor
        pixels = pixels.repeat(3, 2)
    return (pixels.shape[1], pixels.shape[0]), pixels.tobytes()


def svg(data: bytes) -> bytes:
    """A PNG of the drawing, large enough for small text to be read. It uses no other file but fonts."""
    with needs_extra("svg", "Reading an SVG image"):
        import resvg_py

    root = ElementTree.fromstring(data.lstrip())
    if root.tag == "svg":  # copied out of a web page
        root.set("xmlns", _NAMESPACE)
    _drop_outside_links(root)
    width, height = _pixel_size(root)
    source = ElementTree.tostring(root, encoding="unicode")
    with TemporaryDirectory() as folder:
        # Pillow's own font is for machines that have none, as slim containers do.
        spare = Path(folder, "spare.ttf")
        spare.write_bytes(_spare_font().font_bytes)
        sans = _installed("Arial", "arial", "LiberationSans-Regular", "DejaVuSans")
        return resvg_py.svg_to_bytes(
            svg_string=source,
            width=width,
            height=height,
            dpi=96,
            font_files=[str(spare)],
            font_family=sans,
            sans_serif_family=sans,
            serif_family=_installed(
                "Times New Roman", "times", "LiberationSerif-Regular", "DejaVuSans"
            ),
            monospace_family=_installed("Courier New", "cour", "DejaVuSansMono"),
        )


def _spare_font() -> ImageFont.FreeTypeFont:
    return cast(ImageFont.FreeTypeFont, ImageFont.load_default(12))


@cache
def _installed(*files: str) -> str | None:
    """The family of the first font found. The renderer drops text whose font is missing."""
    for name in files:
        with suppress(OSError):
            return ImageFont.truetype(f"{name}.ttf").getname()[0]
    return _spare_font().getname()[0]


def _drop_outside_links(root: ElementTree.Element) -> None:
    """The renderer would read any other link as a path on this machine."""
    for element in root.iter():
        is_image = element.tag.rpartition("}")[2] == "image"
        for name, link in element.items():
            inside = _EMBEDDED.match(link) or (not is_image and _FRAGMENT.match(link))
            if name.rpartition("}")[2] == "href" and not inside:
                del element.attrib[name]


def _pixel_size(root: ElementTree.Element) -> tuple[int, int]:
    width, height = _length(root.get("width", "")), _length(root.get("height", ""))
    if not (width and height):
        box = root.get("viewBox", "").replace(",", " ").split()
        width, height = map(float, box[2:]) if len(box) == 4 else (1, 1)
    longest = max(width, height)
    zoom = min(
        max(1, _MIN_SIDE / longest), _MAX_SIDE / longest, sqrt(_MAX_PIXELS / (width * height))
    )
    return max(1, round(width * zoom)), max(1, round(height * zoom))


def _length(text: str) -> float:
    """Pixels, or 0 for a length that depends on the page around the drawing."""
    match = re.fullmatch(r"(\d*\.?\d+)([a-z]*)", text.strip())
    return float(match[1]) * _PIXELS_PER_UNIT.get(match[2], 0) if match else 0

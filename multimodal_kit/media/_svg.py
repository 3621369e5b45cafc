"""Draw an SVG using nothing but its own bytes and the system's fonts."""

import re
import sys
from math import sqrt
from typing import Any
from xml.etree import ElementTree

from multimodal_kit._imports import needs_extra

_NAMESPACE = "http://www.w3.org/2000/svg"
_PIXELS_PER_UNIT = {"": 1, "px": 1, "pt": 4 / 3, "pc": 16, "mm": 3.78, "cm": 37.8, "in": 96}
_MIN_SIDE, _MAX_SIDE, _MAX_PIXELS = 1024, 16_000, 16_000_000
# The renderer's own choices are those of Windows and macOS; without them it would draw no text.
_LINUX_FONTS = {
    "serif_family": "DejaVu Serif",
    "sans_serif_family": "DejaVu Sans",
    "monospace_family": "DejaVu Sans Mono",
}
_FONTS: dict[str, Any] = _LINUX_FONTS if sys.platform == "linux" else {}
_EMBEDDED = re.compile(r"data:[\w/+;= -]*,")
_FRAGMENT = re.compile(r"#[^/\\]*\Z")


def rasterise(data: bytes) -> bytes:
    """A PNG of the drawing, large enough for small text to be read."""
    with needs_extra("svg", "Reading an SVG image"):
        import resvg_py

    root = ElementTree.fromstring(data.lstrip())
    if root.tag == "svg":  # copied out of a web page
        root.set("xmlns", _NAMESPACE)
    _drop_outside_links(root)
    width, height = _pixel_size(root)
    source = ElementTree.tostring(root, encoding="unicode")
    return bytes(
        resvg_py.svg_to_bytes(svg_string=source, width=width, height=height, dpi=96, **_FONTS)
    )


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

"""Text from pictures, with RapidOCR.

RapidOCR finds separate runs of text. A model can read a table or a receipt only if each row's cells
stay together, so the runs are grouped into rows here, allowing for a page that leans.
"""

import asyncio
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import TYPE_CHECKING, Any

from multimodal_kit import media
from multimodal_kit._imports import needs_extra
from multimodal_kit.adapters.local.weights import Lazy, default_threads
from multimodal_kit.adapters.ocr.base import bounding_box
from multimodal_kit.messages import Attachment, Finding, Reading
from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    from PIL.Image import Image

_MAX_SIDE = 2000  # RapidOCR shrinks anything larger
_OVERLAP = 200  # between the bands of a long screenshot; more than a line's height
_TILT_SAMPLES = 30_000
_MIN_SIDE = 736  # RapidOCR enlarges the shorter side to this
_MARGIN = 64


@dataclass(frozen=True)
class _Cell:
    """A run of text. Its corners go clockwise from the top left, in pixels."""

    text: str
    confidence: float
    corners: Sequence[tuple[float, float]]

    @property
    def width(self) -> float:
        return math.dist(self.corners[0], self.corners[1])

    @property
    def height(self) -> float:
        return math.dist(self.corners[0], self.corners[3])

    @property
    def tilt(self) -> float:
        (left, top), (right, other_top) = self.corners[:2]
        return math.atan2(other_top - top, right - left)

    def level(self, tilt: float = 0) -> float:
        """How far down its middle is, on a page that leans by `tilt`."""
        return fmean(y * math.cos(tilt) - x * math.sin(tilt) for x, y in self.corners)


class LocalOcr:
    """Reads printed text with the models in RapidOCR's wheel. Nothing is downloaded."""

    id = "local:rapidocr"

    def __init__(self, *, threads: int | None = None) -> None:
        self._threads = threads
        self._engine = Lazy(self._load)
        self._one_at_a_time = threading.Lock()

    async def read(self, image: Attachment) -> Reading:
        """Each segment is a row, from top to bottom, with its cells from left to right."""
        return await asyncio.to_thread(self._read, await self._engine.get(), image)

    def _load(self) -> Any:
        threads = self._threads or default_threads()  # the runtime would overlook a CPU quota
        return import_rapidocr()(
            params={
                "Global.log_level": "critical",
                "Global.use_cls": False,  # it turns some lines of an upright page upside down
                "EngineConfig.onnxruntime.intra_op_num_threads": threads,
            }
        )

    def _read(self, engine: Any, image: Attachment) -> Reading:
        with self._one_at_a_time:
            picture = _decode(image)
            cells = list(_find_cells(engine, picture))
        rows = _rows(cells, _tilt(picture, cells)) if cells else []
        lines = tuple(_line(row, picture.size) for row in rows)
        return Reading(
            text="\n".join(line.text for line in lines),
            segments=lines,
            confidence=fmean(cell.confidence for cell in cells) if cells else None,
            usage=Usage.zero().model_copy(update={"input_images": 1}),
        )


def import_rapidocr() -> Any:
    """The engine's class."""
    with needs_extra("ocr", "Local OCR"):
        # RapidOCR would miss its runtime only when it first reads.
        import onnxruntime  # type: ignore[import-untyped]  # noqa: F401
        from rapidocr import RapidOCR
    return RapidOCR


def _decode(image: Attachment) -> "Image":
    from PIL import Image

    picture = media.open_image(image.data).convert("RGBA")
    page = Image.new("RGB", picture.size, "white")
    page.paste(picture, mask=picture)
    return page


def _without_margins(picture: "Image") -> tuple[int, int, int, int]:
    """Where the content is. The detector misses a few small lines in a wide expanse of one colour."""
    from PIL import Image, ImageChops

    paper = picture.crop((0, 0, 1, 1)).resize(picture.size, Image.Resampling.NEAREST)
    content = ImageChops.difference(picture, paper).getbbox() or (0, 0, 1, 1)

    def widened(start: int, end: int, limit: int) -> tuple[int, int]:
        length = min(max(end - start + 2 * _MARGIN, _MIN_SIDE + 1), limit)
        start = min(max((start + end - length) // 2, 0), limit - length)
        return start, start + length

    left, right = widened(content[0], content[2], picture.width)
    top, bottom = widened(content[1], content[3], picture.height)
    return left, top, right, bottom


def _find_cells(engine: Any, page: "Image") -> Iterator[_Cell]:
    """Read a tall picture in bands, as shrinking it whole would blur its text."""
    region = _without_margins(page)
    picture = page.crop(region)
    width, height = picture.size
    band = height if height <= 2 * width else max(_MAX_SIDE, width)
    for top in range(0, max(1, height - _OVERLAP), max(1, band - _OVERLAP)):
        bottom = min(top + band, height)
        # Padding a narrow strip is far cheaper than letting the engine enlarge it.
        least = min(max(width, bottom - top) // 2, _MIN_SIDE) + 1
        piece = picture.crop((0, top, max(width, least), max(bottom, top + least)))
        found = engine(piece)
        first = top + _OVERLAP / 2 if top else -math.inf
        last = bottom - _OVERLAP / 2 if bottom < height else math.inf
        for index, text in enumerate(getattr(found, "txts", None) or ()):
            corners = [(x + region[0], y + region[1] + top) for x, y in found.boxes[index].tolist()]
            cell = _Cell(text.strip(), float(found.scores[index]), corners)
            if cell.text and first <= cell.level() - region[1] < last:
                yield cell


def _tilt(picture: "Image", cells: Sequence[_Cell]) -> float:
    """The angle by which the page leans, in radians.

    Boxes give it to a degree or two, which across a wide table is a whole row. So it is refined to
    the angle at which the letters' upper and lower edges line up most sharply.
    """
    import numpy as np

    longest = sorted(cells, key=lambda cell: -cell.width / cell.height)[: len(cells) // 3 + 1]
    rough = median(cell.tilt for cell in longest)
    found = []
    for cell in cells:
        (left, top), (right, bottom) = np.min(cell.corners, 0), np.max(cell.corners, 0)
        patch = picture.crop((left, top, right + 1, bottom + 2)).convert("L")
        contrast = np.abs(np.diff(np.asarray(patch, np.int16), axis=0))
        found.append(np.argwhere(contrast >= contrast.max() / 2) + np.array([top, left]))
    edges = np.concatenate(found)
    ys, xs = edges[:: len(edges) // _TILT_SAMPLES + 1].T

    def sharpness(tilt: float) -> float:
        levels = ys * math.cos(tilt) - xs * math.sin(tilt)
        return float(np.square(np.bincount((levels - levels.min()).astype(int) // 2)).sum())

    return max((rough + math.radians(step / 10) for step in range(-40, 41)), key=sharpness)


def _rows(cells: Sequence[_Cell], tilt: float) -> list[list[_Cell]]:
    rows: list[list[_Cell]] = []
    for cell in sorted(cells, key=lambda cell: cell.level(tilt)):
        start = rows[-1][0] if rows else None
        if start and cell.level(tilt) - start.level(tilt) < min(cell.height, start.height) / 2:
            rows[-1].append(cell)
        else:
            rows.append([cell])
    return [sorted(row, key=lambda cell: cell.corners[0]) for row in rows]


def _line(row: Sequence[_Cell], size: tuple[int, int]) -> Finding:
    return Finding(
        text=" ".join(cell.text for cell in row),
        confidence=fmean(cell.confidence for cell in row),
        box=bounding_box([corner for cell in row for corner in cell.corners], *size),
    )

"""Drawing an image, a page of a PDF or a picture inside a document at the size that a model takes.

One that is very long is cut into overlapping tiles, since shrinking it would make its text unreadable.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from math import ceil
from typing import BinaryIO, TypeVar

from multimodal_kit import media
from multimodal_kit.assets import Asset
from multimodal_kit.errors import MediaError
from multimodal_kit.messages import Attachment, ImageTokens, Size
from multimodal_kit.messages.capabilities import scaled

T = TypeVar("T")
Region = tuple[int, int, int, int]

_TALL, _WIDE = 2.5, 5  # past these proportions, shrinking to fit would make text unreadable
_TILE_SHAPES = (4, 3, 2, 1.5, 1, 0.6)  # length over breadth, longest first
_OVERLAP = 0.06  # so that a line of text is whole in at least one tile
MAX_TILES = 24
_PICTURES_A_BATCH = 24


@dataclass(frozen=True)
class Layout:
    tiles: tuple[tuple[Region, Size], ...]
    scale: float
    squeezed: bool = False
    """It needed more tiles than it may have, so it is smaller than is readable."""


@dataclass(frozen=True)
class ImageFrame:
    """What one image may be for one model."""

    formula: ImageTokens
    max_side: int

    def fit(self, size: Size) -> Size:
        return self.formula.fit(scaled(size, self.max_side / max(size)))

    def lay_out(self, region: Region, max_tiles: int) -> Layout:
        left, top, right, bottom = region
        size = right - left, bottom - top
        breadth, length = sorted(size)
        whole = Layout(((region, self.fit(size)),), self._scale(breadth, length))
        if length < breadth * (_TALL if size[1] > size[0] else _WIDE):
            return whole
        # A thin strip is cut no finer than a strip of ordinary breadth would be.
        unit = max(breadth, min(self.max_side, length) // 2)
        readable = 0.85 * self._scale(breadth, int(unit * _TILE_SHAPES[-1]))
        if whole.scale >= 0.8 * readable:
            return whole
        spans = (int(unit * shape) for shape in _TILE_SHAPES)
        span = next(span for span in spans if self._scale(breadth, span) >= readable)
        needed = ceil((length / span - _OVERLAP) / (1 - _OVERLAP))
        return self._tiled(region, max(1, min(needed, max_tiles)), needed > max_tiles)

    def _tiled(self, region: Region, count: int, squeezed: bool) -> Layout:
        left, top, right, bottom = region
        breadth, length = sorted((right - left, bottom - top))
        span = ceil(length / (count - (count - 1) * _OVERLAP))
        starts = [(length - span) * n // max(count - 1, 1) for n in range(count)]
        if bottom - top == length:
            size, regions = (
                (breadth, span),
                [(left, top + s, right, top + s + span) for s in starts],
            )
        else:
            size, regions = (
                (span, breadth),
                [(left + s, top, left + s + span, bottom) for s in starts],
            )
        shown = self.fit(size)
        return Layout(tuple((tile, shown) for tile in regions), self._scale(*size), squeezed)

    def _scale(self, *size: int) -> float:
        width, height = size[0], max(size[1], 1)
        return max(self.fit((width, height))) / max(width, height)


async def render(
    asset: Asset, layout: Layout, types: Sequence[str], max_bytes: int, pages: Sequence[int]
) -> list[Attachment]:
    """Each tile of each page."""
    cuts = [
        media.Cut(None if region == whole(asset) else region, size) for region, size in layout.tiles
    ]

    def draw(file: BinaryIO) -> list[Attachment]:
        # Read in the thread, so that the originals that wait for one take no memory.
        tiles = partial(media.render_image, file.read(), cuts, types=types, max_bytes=max_bytes)
        return [tile for page in pages for tile in tiles(page=page)]

    return await asset.process(draw)


def whole(image: Asset) -> Region:
    return 0, 0, image.info.width or 1, image.info.height or 1


class Pdf:
    """Draws pages from one reading of the file, which may be large and far away."""

    def __init__(self, asset: Asset) -> None:
        self._asset, self._data, self._reading = asset, b"", asyncio.Lock()

    async def draw(
        self, page: int, lay_out: Callable[[Region], Layout], types: Sequence[str], max_bytes: int
    ) -> list[Attachment]:
        """The page's image, or its tiles if it is very long."""

        def cuts(size: Size) -> list[media.Cut]:
            return [media.Cut(*tile) for tile in lay_out((0, 0, *size)).tiles]

        async with self._reading:
            self._data = self._data or await self._asset.read()
        work = partial(
            media.cut_page, BytesIO(self._data), page, cuts, types=types, max_bytes=max_bytes
        )
        return await _in_thread(self._asset, work)


class EmbeddedPictures:
    """Draws the pictures of a document that is not a PDF, by the numbers that its pages give."""

    def __init__(self, document: Asset) -> None:
        self._document, self._limits = document, document.registry.backend.limits
        self._files: dict[int, bytes] = {}
        self._sizes: dict[int, Size] = {}

    async def size(self, number: int) -> Size:
        """Raises `MediaError` if it cannot be drawn, as a Windows metafile or a damaged one cannot."""
        if number not in self._sizes:
            inspect = partial(media.inspect, BytesIO(await self._file(number)), limits=self._limits)
            found = await _in_thread(self._document, inspect)
            if found.kind != "image":
                raise MediaError(f"Picture {number} of {self._document.key} cannot be drawn.")
            self._sizes[number] = found.width or 1, found.height or 1
        return self._sizes[number]

    async def draw(
        self, number: int, lay_out: Callable[[Region], Layout], types: Sequence[str], max_bytes: int
    ) -> list[Attachment]:
        """The picture, or its tiles if it is very long."""
        region = 0, 0, *await self.size(number)
        cuts = [media.Cut(None if r == region else r, to) for r, to in lay_out(region).tiles]
        work = partial(
            media.render_image, await self._file(number), cuts, types=types, max_bytes=max_bytes
        )
        return await _in_thread(self._document, work)

    async def _file(self, number: int) -> bytes:
        if number not in self._files:  # the document is read again for each batch
            numbers, mime_type = range(number, number + _PICTURES_A_BATCH), self._document.mime_type
            files = await self._document.process(
                lambda file: media.document_pictures(file, mime_type, numbers, self._limits)
            )
            self._files = dict(zip(numbers, files, strict=True))
        return self._files[number]


async def _in_thread(asset: Asset, work: Callable[[], T]) -> T:
    """Like `Asset.process`, for work on bytes that are loaded already."""
    home = asset.registry
    return await media.run_in_thread(work, user=home.namespace.owner_id, limits=home.backend.limits)

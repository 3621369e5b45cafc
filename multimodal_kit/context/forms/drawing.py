"""An image, or a page of a PDF, drawn in tiles."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from io import BytesIO
from typing import BinaryIO

from multimodal_kit import media
from multimodal_kit.assets import Asset
from multimodal_kit.context.layout import Layout, Region
from multimodal_kit.messages import Attachment, Size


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
        self._asset, self._data = asset, b""

    async def draw(
        self, page: int, lay_out: Callable[[Region], Layout], types: Sequence[str], max_bytes: int
    ) -> list[Attachment]:
        """The page's image, or its tiles if it is very long."""

        def cuts(size: Size) -> list[media.Cut]:
            return [media.Cut(*tile) for tile in lay_out((0, 0, *size)).tiles]

        self._data = self._data or await self._asset.read()
        return await asyncio.to_thread(
            media.cut_page, BytesIO(self._data), page, cuts, types=types, max_bytes=max_bytes
        )

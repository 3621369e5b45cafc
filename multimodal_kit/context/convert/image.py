"""Turn an image into what one model can take.

A model that sees gets a rendition of the size that it works at. A very long image goes in tiles,
which keep its text readable, and a TIFF or an animation goes page by page. A model that cannot see
gets the text that OCR finds. Renditions are kept with the asset, so each is made once.
"""

import hashlib
from collections.abc import Sequence

from multimodal_kit.assets import Derived
from multimodal_kit.context.convert.base import (
    ConversionBuilder,
    ConversionRequest,
    ConvertedMedia,
    Cost,
)
from multimodal_kit.context.convert.drawing import Layout, render, whole
from multimodal_kit.context.convert.readings import ADD_OCR, ocr_of
from multimodal_kit.messages import Attachment, Size
from multimodal_kit.messages.capabilities import scaled

_CAPTION_TOKENS = 12
_ANIMATION_FRAMES = 4


def pixels_cost(request: ConversionRequest) -> Cost | None:
    """The cost of showing the image, where that is known without decoding it."""
    if request.wants_ocr:
        return None
    layout = _layout(request)
    pages = len(_pages(request, layout))
    images = pages * len(layout.tiles)
    return Cost(pages * _tokens(request, layout) + _CAPTION_TOKENS * images * (images > 1), images)


async def show_image(request: ConversionRequest) -> ConvertedMedia:
    builder, layout, ocr = ConversionBuilder(request), _layout(request), request.target.ocr
    pages, name, shown = _pages(request, layout), None, None
    if request.sees:
        name, shown = await _add_pixels(builder, layout, pages)
    elif ocr is None:
        raise request.unsupported(ADD_OCR)
    else:
        builder.notes.append("not shown, only the text in it")
        if not request.view.as_text:
            builder.step_down("text", "The model cannot see images, so it got OCR text.")
    if ocr and request.wants_ocr:
        for page in pages:
            reading = await ocr_of(
                request.asset, ocr, request.target.meter, page, request.view.region
            )
            if reading.text.strip() or not request.sees:
                builder.add_text(reading.text or "(no text found)", "ocr", reading.doubts)
    if not request.view.pages and len(pages) < (count := request.asset.info.pages or 1):
        builder.step_down(
            "omitted",
            f"Pages {len(pages) + 1}-{count} did not fit.",
            note=f"pages 1-{len(pages)} only",
        )
    names = [name] if name else []
    if ocr and request.wants_ocr:
        names.append(await _keep_words(builder))
    return ConvertedMedia(
        "rendition" if name else "text",
        builder.items,
        builder.cost,
        ", ".join(builder.notes),
        tuple(names),
        shown,
        builder.degradations,
    )


def _derived_name(kind: str, recipe: str) -> str:
    return f"{kind}/{hashlib.sha256(recipe.encode()).hexdigest()[:16]}"


async def _keep_words(builder: ConversionBuilder) -> str:
    """Keep the text just as it is sent, and return its name for the trace."""
    words = "\n".join(item for item in builder.items if isinstance(item, str))
    name = _derived_name("words", words)

    async def make() -> Derived:
        return Derived(text=words)

    await builder.request.asset.derive(name, make)
    return name


async def _add_pixels(
    builder: ConversionBuilder, layout: Layout, pages: Sequence[int]
) -> tuple[str, Size | None]:
    """Returns the renditions' name, and the size in which the model gives coordinates."""
    request = builder.request
    types, max_bytes = request.image_types, request.target.capabilities.max_image_bytes
    name = _derived_name("image", repr((layout.tiles, pages, types, max_bytes)))

    async def make() -> Derived:
        return Derived(await render(request.asset, layout, types, max_bytes, pages))

    tiles = request.sendable(name, (await request.asset.derive(name, make)).pieces)
    shown, full = (tiles[0].width or 1, tiles[0].height or 1), whole(request.asset)[2:]
    scale = layout.scale * max(shown) / max(layout.tiles[0][1])
    if layout.squeezed or shown != layout.tiles[0][1]:
        builder.step_down("shrunk", "It was shrunk to fit the model's limits.")
    builder.add(*(tiles if len(tiles) == 1 else _captioned(request, tiles, layout, pages, scale)))
    shown = scaled(full, scale) if len(layout.tiles) > 1 else shown
    if request.view.pages:
        builder.notes.append(f"page {pages[0]}")
    in_pixels = request.target.capabilities.coordinates == "pixels"
    if request.view.region:
        builder.notes.append("zoomed in, but give coordinates in the whole image")
    elif shown != full and in_pixels:
        builder.notes.append(f"shown at {shown[0]}x{shown[1]}")
    return name, None if request.view.region else shown


def _captioned(
    request: ConversionRequest,
    tiles: Sequence[Attachment],
    layout: Layout,
    pages: Sequence[int],
    scale: float,
) -> list[str | Attachment]:
    unit, items = "frame" if request.asset.info.frames else "page", list[str | Attachment]()
    places = ((page, region) for page in pages for region, _ in layout.tiles)
    across, down, is_tiled = scale, scale, len(layout.tiles) > 1
    if request.target.capabilities.coordinates == "thousandths":
        across, down = (1000 / side for side in whole(request.asset)[2:])
    for tile, (page, (left, top, _, _)) in zip(tiles, places, strict=True):
        facts = [f"{unit} {page}"] * (len(pages) > 1)
        facts += [f"tile at x={round(left * across)} y={round(top * down)}"] * is_tiled
        items += [f"[{', '.join(facts)}]", tile]
    return items


def _layout(request: ConversionRequest) -> Layout:
    return request.lay_out(request.view.region or whole(request.asset))


def _tokens(request: ConversionRequest, layout: Layout) -> int:
    return sum(request.target.capabilities.image_tokens.count(size) for _, size in layout.tiles)


def _pages(request: ConversionRequest, layout: Layout) -> list[int]:
    """A TIFF's first pages, or frames from across an animation: as many as there is room for."""
    info = request.asset.info
    if request.view.pages or not (info.pages or info.frames):
        return list(request.view.pages or [1])
    images = request.target.capabilities.max_images * request.scale / len(layout.tiles)
    room = max(1, int(min(images, request.tokens / (_tokens(request, layout) + _CAPTION_TOKENS))))
    if info.pages:
        return list(range(1, min(info.pages, room) + 1))
    frames = info.frames or 1
    count = min(frames, room, _ANIMATION_FRAMES)
    return [1 + number * (frames - 1) // max(count - 1, 1) for number in range(count)]

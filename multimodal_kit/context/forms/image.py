"""An image: fitted, in tiles if it is very long, or as the text in it."""

import asyncio
import hashlib
from collections.abc import Sequence
from dataclasses import replace

from multimodal_kit import media
from multimodal_kit.assets import Asset, Derived
from multimodal_kit.context.forms.reading import ADD_OCR, doubts, fenced_within, read_with
from multimodal_kit.context.forms.showing import Ask, Cost, Showing
from multimodal_kit.context.layout import MAX_TILES, Frame, Layout, Region
from multimodal_kit.limits import MB
from multimodal_kit.messages import AreaTokens, Attachment, Reading
from multimodal_kit.messages.capabilities import scaled
from multimodal_kit.protocols import OcrEngine
from multimodal_kit.usage import Usage

_CAPTION_TOKENS = 12
_FOR_OCR = Frame(AreaTokens(max_pixels=4_000_000, max_side=2400), 2400)


def pixels_cost(ask: Ask) -> Cost | None:
    """The cost of showing the image, where that is known without decoding it."""
    if _wants_text(ask):
        return None
    tiles = _layout(ask).tiles
    tokens = sum(ask.target.capabilities.image_tokens.count(size) for _, size in tiles)
    return Cost(tokens + _CAPTION_TOKENS * len(tiles) * (len(tiles) > 1), len(tiles))


async def show_image(ask: Ask) -> Showing:
    ocr = ask.target.ocr
    if ask.target.capabilities.vision and not ask.view.as_text:
        showing = await _pixels(ask)
        if not (ocr and _wants_text(ask)):
            return showing
        reading = await read_image(ask, ocr)
        if not reading.text.strip():
            return showing
        text, cut = fenced_within(ask, reading.text, "ocr", ask.tokens - showing.cost.tokens)
        items = [*showing.items, text]
        notes = [*showing.degradations, *cut, *doubts(ask, reading)]
        return replace(showing, items=items, cost=ask.cost_of(items), degradations=notes)
    if ocr is None:
        raise ask.unsupported(ADD_OCR)
    reading = await read_image(ask, ocr)
    text, notes = fenced_within(ask, reading.text or "(no text found)", "ocr", ask.tokens)
    notes += doubts(ask, reading)
    if not ask.view.as_text:
        notes.insert(0, ask.degraded("text", "The model cannot see images, so it got OCR text."))
    note = "not shown, only the text in it"
    return Showing("text", [text], ask.cost_of([text]), note, degradations=notes)


async def read_image(ask: Ask, ocr: OcrEngine) -> Reading:
    region, page = _region(ask), _page(ask)

    async def read() -> Reading:
        layout = _FOR_OCR.lay_out(region, 4 * MAX_TILES)
        tiles = await _render(ask.asset, layout, ["image/jpeg", "image/png"], 8 * MB, page)
        return _joined([await ocr.read(tile) for tile in tiles])

    return await read_with(ocr, ask.asset, ask.target.meter, f"{region}/{page}", read)


def _joined(readings: Sequence[Reading]) -> Reading:
    """One reading for overlapping tiles, in which a line that two of them hold stands once."""
    if len(readings) == 1:
        return readings[0]
    lines: list[str] = []
    for reading in readings:
        new = reading.text.splitlines()
        shared = next((n for n in (4, 3, 2, 1) if lines[-n:] == new[:n]), 0)
        lines += new[shared:]
    unsure = tuple(dict.fromkeys(doubt for reading in readings for doubt in reading.doubts))
    return Reading(text="\n".join(lines), doubts=unsure, usage=Usage.sum(r.usage for r in readings))


async def _pixels(ask: Ask) -> Showing:
    layout, page, types = _layout(ask), _page(ask), ask.image_types
    max_bytes = ask.target.capabilities.max_image_bytes
    recipe = repr((layout.tiles, page, types, max_bytes)).encode()
    name = f"image/{hashlib.sha256(recipe).hexdigest()[:16]}"

    async def render() -> Derived:
        return Derived(await _render(ask.asset, layout, types, max_bytes, page))

    tiles = ask.sendable(name, (await ask.asset.derive(name, render)).pieces)
    info, notes = ask.asset.info, []
    first = tiles[0].width or 1, tiles[0].height or 1
    scale = layout.scale * max(first) / max(layout.tiles[0][1])
    if layout.squeezed or first != layout.tiles[0][1]:
        notes.append(ask.degraded("shrunk", "It was shrunk to fit the model's limits."))
    if (info.pages or 1) > 1 and not ask.view.pages:
        notes.append(ask.degraded("omitted", f"Pages 2-{info.pages} were not shown."))
    items: list[str | Attachment] = list(tiles)
    shown = first
    if len(tiles) > 1:
        items = _captioned(tiles, layout, scale)
        shown = scaled(_whole(ask)[2:], scale)
    note = _note(ask, shown, len(tiles))
    size = None if ask.view.region else shown
    return Showing("rendition", items, ask.cost_of(items), note, (name,), size, notes)


def _captioned(tiles: Sequence[Attachment], layout: Layout, scale: float) -> list[str | Attachment]:
    items: list[str | Attachment] = []
    for tile, ((left, top, _, _), _) in zip(tiles, layout.tiles, strict=True):
        items += [f"[tile at x={round(left * scale)} y={round(top * scale)}]", tile]
    return items


def _note(ask: Ask, shown: tuple[int, int], tiles: int) -> str:
    facts = [f"page {_page(ask)}"] if (ask.asset.info.pages or 1) > 1 else []
    if ask.view.region:
        facts.append("zoomed in, but give coordinates in the whole image")
    elif shown != _whole(ask)[2:]:
        facts.append(f"shown at {shown[0]}x{shown[1]}")
    if tiles > 1:
        facts.append(f"in {tiles} tiles")
    return ", ".join(facts)


async def _render(
    asset: Asset, layout: Layout, types: Sequence[str], max_bytes: int, page: int
) -> list[Attachment]:
    whole = 0, 0, asset.info.width, asset.info.height
    cuts = [media.Cut(None if region == whole else region, size) for region, size in layout.tiles]
    data = await asset.read()
    return await asyncio.to_thread(
        media.render_image, data, cuts, types=types, max_bytes=max_bytes, page=page
    )


def _wants_text(ask: Ask) -> bool:
    capabilities = ask.target.capabilities
    helped = ask.target.ocr is not None and not capabilities.reads_small_print
    return helped or ask.view.as_text or not capabilities.vision


def _layout(ask: Ask) -> Layout:
    allowed = min(MAX_TILES, ask.target.capabilities.max_images)
    return ask.frame.lay_out(_region(ask), max(1, int(allowed * ask.scale)))


def _whole(ask: Ask) -> Region:
    return 0, 0, ask.asset.info.width or 1, ask.asset.info.height or 1


def _region(ask: Ask) -> Region:
    return ask.view.region or _whole(ask)


def _page(ask: Ask) -> int:
    return ask.view.pages[0] if ask.view.pages else 1

"""An image: fitted, in tiles if it is very long, page by page, or as the text in it."""

import hashlib
from collections.abc import Sequence

from multimodal_kit.assets import Derived
from multimodal_kit.context.forms.drawing import render, whole
from multimodal_kit.context.forms.keeping import Draft
from multimodal_kit.context.forms.reading import ADD_OCR, ocr_of
from multimodal_kit.context.forms.showing import Ask, Cost, Showing
from multimodal_kit.context.layout import Layout
from multimodal_kit.messages import Attachment, Size
from multimodal_kit.messages.capabilities import scaled

_CAPTION_TOKENS = 12
_ANIMATION_FRAMES = 4


def pixels_cost(ask: Ask) -> Cost | None:
    """The cost of showing the image, where that is known without decoding it."""
    if ask.wants_ocr:
        return None
    layout = _layout(ask)
    pages = len(_pages(ask, layout))
    images = pages * len(layout.tiles)
    return Cost(pages * _tokens(ask, layout) + _CAPTION_TOKENS * images * (images > 1), images)


async def show_image(ask: Ask) -> Showing:
    draft, layout, ocr = Draft(ask), _layout(ask), ask.target.ocr
    pages, name, shown = _pages(ask, layout), None, None
    if ask.sees:
        name, shown = await _add_pixels(draft, layout, pages)
    elif ocr is None:
        raise ask.unsupported(ADD_OCR)
    else:
        draft.notes.append("not shown, only the text in it")
        if not ask.view.as_text:
            draft.step_down("text", "The model cannot see images, so it got OCR text.")
    if ocr and ask.wants_ocr:
        for page in pages:
            reading = await ocr_of(ask.asset, ocr, ask.target.meter, page, ask.view.region)
            if reading.text.strip() or not ask.sees:
                draft.add_text(reading.text or "(no text found)", "ocr", reading.doubts)
    if not ask.view.pages and len(pages) < (count := ask.asset.info.pages or 1):
        draft.step_down(
            "omitted",
            f"Pages {len(pages) + 1}-{count} did not fit.",
            note=f"pages 1-{len(pages)} only",
        )
    names = [name] if name else []
    if ocr and ask.wants_ocr:
        names.append(await _keep_words(draft))
    return Showing(
        "rendition" if name else "text",
        draft.items,
        draft.cost,
        ", ".join(draft.notes),
        tuple(names),
        shown,
        draft.degradations,
    )


async def _keep_words(draft: Draft) -> str:
    """Keep the text just as it is sent, and return its name for the trace."""
    words = "\n".join(item for item in draft.items if isinstance(item, str))
    name = f"words/{hashlib.sha256(words.encode()).hexdigest()[:16]}"

    async def make() -> Derived:
        return Derived(text=words)

    await draft.ask.asset.derive(name, make)
    return name


async def _add_pixels(
    draft: Draft, layout: Layout, pages: Sequence[int]
) -> tuple[str, Size | None]:
    """Returns the renditions' name, and the size in which the model gives coordinates."""
    ask = draft.ask
    types, max_bytes = ask.image_types, ask.target.capabilities.max_image_bytes
    name = f"image/{hashlib.sha256(repr((layout.tiles, pages, types, max_bytes)).encode()).hexdigest()[:16]}"

    async def make() -> Derived:
        return Derived(await render(ask.asset, layout, types, max_bytes, pages))

    tiles = ask.sendable(name, (await ask.asset.derive(name, make)).pieces)
    shown, full = (tiles[0].width or 1, tiles[0].height or 1), whole(ask.asset)[2:]
    scale = layout.scale * max(shown) / max(layout.tiles[0][1])
    if layout.squeezed or shown != layout.tiles[0][1]:
        draft.step_down("shrunk", "It was shrunk to fit the model's limits.")
    draft.add(*(tiles if len(tiles) == 1 else _captioned(ask, tiles, layout, pages, scale)))
    shown = scaled(full, scale) if len(layout.tiles) > 1 else shown
    if ask.view.pages:
        draft.notes.append(f"page {pages[0]}")
    if ask.view.region:
        draft.notes.append("zoomed in, but give coordinates in the whole image")
    elif shown != full:
        draft.notes.append(f"shown at {shown[0]}x{shown[1]}")
    return name, None if ask.view.region else shown


def _captioned(
    ask: Ask, tiles: Sequence[Attachment], layout: Layout, pages: Sequence[int], scale: float
) -> list[str | Attachment]:
    unit, items = "frame" if ask.asset.info.frames else "page", list[str | Attachment]()
    places = ((page, region) for page in pages for region, _ in layout.tiles)
    for tile, (page, (left, top, _, _)) in zip(tiles, places, strict=True):
        facts = [f"{unit} {page}"] * (len(pages) > 1)
        facts += [f"tile at x={round(left * scale)} y={round(top * scale)}"] * (
            len(layout.tiles) > 1
        )
        items += [f"[{', '.join(facts)}]", tile]
    return items


def _layout(ask: Ask) -> Layout:
    return ask.lay_out(ask.view.region or whole(ask.asset))


def _tokens(ask: Ask, layout: Layout) -> int:
    return sum(ask.target.capabilities.image_tokens.count(size) for _, size in layout.tiles)


def _pages(ask: Ask, layout: Layout) -> list[int]:
    """A TIFF's first pages, or frames from across an animation: as many as there is room for."""
    info = ask.asset.info
    if ask.view.pages or not (info.pages or info.frames):
        return list(ask.view.pages or [1])
    images = ask.target.capabilities.max_images * ask.scale / len(layout.tiles)
    room = max(1, int(min(images, ask.tokens / (_tokens(ask, layout) + _CAPTION_TOKENS))))
    if info.pages:
        return list(range(1, min(info.pages, room) + 1))
    frames = info.frames or 1
    count = min(frames, room, _ANIMATION_FRAMES)
    return [1 + number * (frames - 1) // max(count - 1, 1) for number in range(count)]

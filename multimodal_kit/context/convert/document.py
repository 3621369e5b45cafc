"""A document: as a PDF, or page by page as text, with images of the pages that need them."""

from collections.abc import Sequence

from multimodal_kit import media
from multimodal_kit.assets.pages import pages_of
from multimodal_kit.context.convert.base import (
    OPENING_TOKENS,
    ConversionBuilder,
    ConversionRequest,
    ConvertedMedia,
    Cost,
    cached,
)
from multimodal_kit.context.convert.drawing import Pdf
from multimodal_kit.context.convert.text import ADD_OCR, ocr_of
from multimodal_kit.context.labels import fenced
from multimodal_kit.context.tokens import clip, text_tokens
from multimodal_kit.messages import Attachment

_SCAN_TOKENS = 500  # a guess at the text on a scanned page


async def show_document(request: ConversionRequest) -> ConvertedMedia:
    cost = (
        None
        if request.view.pages or request.excerpt
        else _native_cost(request, len(_numbers(request)), request.asset.size)
    )
    if cost is None:
        return await cached(request, _build)
    original = Attachment(await request.asset.read(), media.PDF, f"{request.asset.key}.pdf")
    return ConvertedMedia("original", request.sendable("original", [original]), cost)


async def _build(builder: ConversionBuilder) -> None:
    request, numbers = builder.request, _numbers(builder.request)
    if request.view.pages and _native_cost(request, len(numbers), 0):
        part = await request.asset.process(lambda file: media.sub_pdf(file, numbers))
        if cost := _native_cost(request, len(numbers), len(part)):
            builder.add(Attachment(part, media.PDF, f"{request.asset.key}.pdf"), cost=cost)
            builder.notes.append(f"pages {_ranges(numbers)}")
            return
    pages, shown, unseen = await pages_of(request.asset), list[int](), list[int]()
    pdf = Pdf(request.asset)
    if request.recalls and not request.view.pages and _is_too_long(request, pages):
        await _add_opening(builder, pdf, pages)
        return
    for number in numbers:
        page = pages[number - 1]
        pictures, words = (
            await _pictures(request, pdf, number, page),
            await _words(builder, pdf, number, page),
        )
        items = _page_items(request, number, page, pictures, words)
        if whole := builder.fits(request.cost_of(items)):
            builder.add(*items)
        elif shown:
            break
        else:  # the first page goes in any case; its pictures shrink with the request if they must
            builder.add(*pictures)
            builder.add_text(words, "text", tokens=max(builder.tokens_left, request.tokens // 2))
        shown.append(number)
        if page.pictured and not pictures:
            unseen.append(number)
        if not whole:
            break
    _report(builder, pages, shown, unseen)


def _is_too_long(request: ConversionRequest, pages: Sequence["media.Page"]) -> bool:
    """By estimate, so that no page is drawn or read only to be left out."""
    image_tokens = request.target.image_tokens if request.sees else 0
    pictures = sum(page.pictured for page in pages) if request.sees else 0
    scans = sum(page.scanned for page in pages) if request.target.ocr and request.wants_ocr else 0
    tokens = sum(text_tokens(page.text) for page in pages) + scans * _SCAN_TOKENS
    too_many = pictures > request.target.capabilities.max_images
    return len(pages) > 1 and (too_many or tokens + pictures * image_tokens > request.tokens)


async def _add_opening(builder: ConversionBuilder, pdf: Pdf, pages: Sequence["media.Page"]) -> None:
    """The first page, to say what the document is. It stays the same whatever is asked."""
    request, first = builder.request, pages[0]
    if not (request.sees or request.target.ocr or any(p.text and not p.scanned for p in pages)):
        raise request.unsupported(f"Its pages are scans. {ADD_OCR}")
    pictures = await _pictures(request, pdf, 1, first) if first.scanned else []
    words = await _words(builder, pdf, 1, first)
    opening = clip(words, min(OPENING_TOKENS, request.tokens // 4))
    builder.add(*_page_items(request, 1, first, pictures, opening))
    builder.shown_until = int(opening == words and (bool(pictures) or not first.pictured))
    builder.step_down(
        "omitted",
        f"Its {len(pages)} pages do not fit, so the model gets the first, and for each message "
        "those that match.",
        note=f"too long to show whole, page 1 here{request.how_to_see_more}",
    )


def _report(
    builder: ConversionBuilder,
    pages: Sequence["media.Page"],
    shown: Sequence[int],
    unseen: Sequence[int],
) -> None:
    request = builder.request
    unread = (
        [] if request.target.ocr else [number for number in unseen if pages[number - 1].scanned]
    )
    if (
        unread
        and not request.excerpt
        and not any(pages[n - 1].text and n not in unread for n in shown)
    ):
        raise request.unsupported(f"Its pages are scans. {ADD_OCR}")
    if request.asset.mime_type == media.PDF and not (request.view.as_text or request.excerpt):
        has_images = any(isinstance(item, Attachment) for item in builder.items)
        reason = f"The model cannot take this PDF as it is, so it got text{' and page images' * has_images}."
        builder.step_down("converted" if has_images else "text", reason)
    if code_page := pages[0].code_page:
        builder.step_down(
            "converted",
            f"It is not Unicode, and was read as {code_page}. If letters are wrong, save it as UTF-8.",
        )
    if unread:
        builder.step_down(
            "omitted", f"Pages {_ranges(unread)} are scans and were not read. {ADD_OCR}"
        )
    if lost := [n for n in unseen if not pages[n - 1].scanned and not request.view.as_text]:
        builder.step_down(
            "omitted",
            f"The pictures on pages {_ranges(lost)} were not shown.",
            note="without its pictures",
        )
    if request.excerpt:
        if len(shown) < len(pages):
            which = "an even spread" if request.excerpt.spread else "those that match"
            builder.step_down(
                "omitted",
                f"Of its {len(pages)} pages the model got {which}: {_ranges(shown)}.",
                note=f"pages {_ranges(shown)} only, {which}{request.how_to_see_more}",
            )
    elif left_out := _numbers(request)[len(shown) :]:
        builder.shown_until = None if request.view.pages else len(shown)
        note = f"pages {_ranges(shown)} only{request.how_to_see_more}"
        builder.step_down("omitted", f"Pages {_ranges(left_out)} did not fit.", note=note)


def _is_drawn(request: ConversionRequest, number: int, page: "media.Page") -> bool:
    """Whether the model is to see the page's pictures."""
    if request.excerpt:
        return request.sees and number in request.excerpt.drawn
    return request.sees and bool(page.pictured or request.view.pages)


async def _pictures(
    request: ConversionRequest, pdf: Pdf, number: int, page: "media.Page"
) -> list[str | Attachment]:
    if not (request.asset.mime_type == media.PDF and _is_drawn(request, number, page)):
        return []
    max_bytes = request.target.capabilities.max_image_bytes
    return [
        f"[page {number}]",
        *await pdf.draw(number, request.lay_out, request.image_types, max_bytes),
    ]


def _page_items(
    request: ConversionRequest,
    number: int,
    page: "media.Page",
    pictures: list[str | Attachment],
    words: str,
) -> list[str | Attachment]:
    if not words:
        state = "is a scan that could not be read" if page.scanned else "is blank"
        return pictures or [f"[page {number} {state}]"]
    via = "text" if words == page.text else "ocr"
    via = f"page {number}" if (request.asset.info.pages or 1) > 1 else via
    return [*pictures, fenced(words, request.asset.key, via)]


async def _words(builder: ConversionBuilder, pdf: Pdf, number: int, page: "media.Page") -> str:
    request = builder.request
    needs_text = request.wants_ocr or not _is_drawn(request, number, page)
    if not (page.scanned and request.target.ocr and needs_text):
        return page.text
    reading = await ocr_of(request.asset, request.target.ocr, request.target.meter, number, pdf=pdf)
    builder.doubt(reading.doubts)
    return reading.text or page.text


def _numbers(request: ConversionRequest) -> list[int]:
    chosen = request.excerpt.pages if request.excerpt else request.view.pages
    return list(chosen or range(1, (request.asset.info.pages or 1) + 1))


def _native_cost(request: ConversionRequest, pages: int, size: int) -> Cost | None:
    capabilities = request.target.capabilities
    if request.asset.mime_type != media.PDF or pages > capabilities.max_pages:
        return None
    cost = request.native_cost(media.PDF, pages * capabilities.page_tokens, size)
    # Providers count pages and images against one limit.
    return (
        cost._replace(
            images=pages
            * capabilities.max_images
            // max(capabilities.max_pages, capabilities.max_images)
        )
        if cost
        else None
    )


def _ranges(numbers: Sequence[int]) -> str:
    """Such as `1-3, 7`."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)

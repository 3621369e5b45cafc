"""A document: as a PDF, or page by page as text, with images of the pages that need them."""

from collections.abc import Sequence

from multimodal_kit import media
from multimodal_kit.assets.pages import pages_of
from multimodal_kit.context.forms.drawing import Pdf
from multimodal_kit.context.forms.keeping import Draft, kept
from multimodal_kit.context.forms.reading import ADD_OCR, ocr_of
from multimodal_kit.context.forms.showing import Ask, Cost, Showing
from multimodal_kit.context.labels import fenced
from multimodal_kit.messages import Attachment


async def show_document(ask: Ask) -> Showing:
    cost = None if ask.view.pages else _native_cost(ask, len(_numbers(ask)), ask.asset.size)
    if cost is None:
        return await kept(ask, _build)
    original = Attachment(await ask.asset.read(), media.PDF, f"{ask.asset.key}.pdf")
    return Showing("original", ask.sendable("original", [original]), cost)


async def _build(draft: Draft) -> None:
    ask, numbers = draft.ask, _numbers(draft.ask)
    if ask.view.pages and _native_cost(ask, len(numbers), 0):
        part = await ask.asset.process(lambda file: media.sub_pdf(file, numbers))
        if cost := _native_cost(ask, len(numbers), len(part)):
            draft.add(Attachment(part, media.PDF, f"{ask.asset.key}.pdf"), cost=cost)
            draft.notes.append(f"pages {_ranges(numbers)}")
            return
    pages, shown, unseen = await pages_of(ask.asset), list[int](), list[int]()
    pdf = Pdf(ask.asset)
    for number in numbers:
        page = pages[number - 1]
        pictures, words = (
            await _pictures(ask, pdf, number, page),
            await _words(draft, pdf, number, page),
        )
        items = _page_items(ask, number, page, pictures, words)
        if whole := draft.fits(ask.cost_of(items)):
            draft.add(*items)
        elif shown:
            break
        else:  # the first page goes in any case; its pictures shrink with the request if they must
            draft.add(*pictures)
            draft.add_text(words, "text", tokens=max(draft.tokens_left, ask.tokens // 2))
        shown.append(number)
        if page.pictured and not pictures:
            unseen.append(number)
        if not whole:
            break
    _report(draft, pages, shown, unseen)


def _report(
    draft: Draft, pages: Sequence["media.Page"], shown: Sequence[int], unseen: Sequence[int]
) -> None:
    ask = draft.ask
    unread = [] if ask.target.ocr else [number for number in unseen if pages[number - 1].scanned]
    if unread and not any(pages[n - 1].text and n not in unread for n in shown):
        raise ask.unsupported(f"Its pages are scans. {ADD_OCR}")
    if ask.asset.mime_type == media.PDF and not ask.view.as_text:
        has_images = any(isinstance(item, Attachment) for item in draft.items)
        reason = f"The model cannot take this PDF as it is, so it got text{' and page images' * has_images}."
        draft.step_down("converted" if has_images else "text", reason)
    if code_page := pages[0].code_page:
        draft.step_down(
            "converted",
            f"It is not Unicode, and was read as {code_page}. If letters are wrong, save it as UTF-8.",
        )
    if unread:
        draft.step_down(
            "omitted", f"Pages {_ranges(unread)} are scans and were not read. {ADD_OCR}"
        )
    if lost := [n for n in unseen if not pages[n - 1].scanned and not ask.view.as_text]:
        draft.step_down(
            "omitted",
            f"The pictures on pages {_ranges(lost)} were not shown.",
            note="without its pictures",
        )
    if left_out := _numbers(ask)[len(shown) :]:
        note = f"pages {_ranges(shown)} only{ask.how_to_see_more}"
        draft.step_down("omitted", f"Pages {_ranges(left_out)} did not fit.", note=note)


async def _pictures(ask: Ask, pdf: Pdf, number: int, page: "media.Page") -> list[str | Attachment]:
    if not (ask.asset.mime_type == media.PDF and ask.sees and (page.pictured or ask.view.pages)):
        return []
    max_bytes = ask.target.capabilities.max_image_bytes
    return [f"[page {number}]", *await pdf.draw(number, ask.lay_out, ask.image_types, max_bytes)]


def _page_items(
    ask: Ask, number: int, page: "media.Page", pictures: list[str | Attachment], words: str
) -> list[str | Attachment]:
    if not words:
        state = "is a scan that could not be read" if page.scanned else "is blank"
        return pictures or [f"[page {number} {state}]"]
    via = "text" if words == page.text else "ocr"
    via = f"page {number}" if (ask.asset.info.pages or 1) > 1 else via
    return [*pictures, fenced(words, ask.asset.key, via)]


async def _words(draft: Draft, pdf: Pdf, number: int, page: "media.Page") -> str:
    ask = draft.ask
    if not (page.scanned and ask.target.ocr and ask.wants_ocr):
        return page.text
    reading = await ocr_of(ask.asset, ask.target.ocr, ask.target.meter, number, pdf=pdf)
    draft.doubt(reading.doubts)
    return reading.text or page.text


def _numbers(ask: Ask) -> list[int]:
    return list(ask.view.pages or range(1, (ask.asset.info.pages or 1) + 1))


def _native_cost(ask: Ask, pages: int, size: int) -> Cost | None:
    able = ask.target.capabilities
    if ask.asset.mime_type != media.PDF or pages > able.max_pages:
        return None
    cost = ask.native_cost(media.PDF, pages * able.page_tokens, size)
    # Providers count pages and images against one limit.
    return (
        cost._replace(images=pages * able.max_images // max(able.max_pages, able.max_images))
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

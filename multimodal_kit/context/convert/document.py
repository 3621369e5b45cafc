"""How a document reaches a model.

A PDF goes as it is to a model that takes it. Otherwise it goes page by page as text, with an image
of each page whose text does not tell all. Any other document goes as text with its pictures in their
places. The text comes first there, and the pictures share the room that is left. Whatever is left
out or could not be read is told to both the model and the caller.
"""

import asyncio
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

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
from multimodal_kit.context.convert.drawing import EmbeddedPictures, Pdf
from multimodal_kit.context.convert.readings import ADD_OCR, ocr_of
from multimodal_kit.context.labels import fenced, ranges
from multimodal_kit.context.tokens import clip, text_tokens
from multimodal_kit.errors import MediaError, MissingExtraError
from multimodal_kit.messages import Attachment, Size

Items = list[str | Attachment]

_SCAN_TOKENS = 500  # a guess at the text on a scanned page
_PLACING_TOKENS = 40  # of a picture's caption, and of the fence that opens again after it
_SMALLEST_SIDE = 512  # to which pictures shrink so that more of them fit
_SPACER_SIDE = 8  # a picture that is thinner is a rule or a spacer
_MAX_OCR_PICTURES = 40  # in one conversion, since each takes time or money
_PAGES_AT_ONCE = 4  # so that each worker has one to draw
_NOT_WORDS = re.compile(r"!\[[^\n]*?\]\(picture-\d+\)|<!-- Slide number[^>]*>|\W")


async def show_document(request: ConversionRequest) -> ConvertedMedia:
    asset, cost = request.asset, None
    if not (request.view.pages or request.excerpt):
        cost = _native_cost(request, asset.info.pages or 1, asset.size)
    if cost is None:
        return _with_page_numbers(request, await cached(request, _build))
    # Providers refuse an encrypted PDF, even one that opens with no password.
    data = await asset.process(lambda file: media.unlocked_pdf(file.read()))
    original = Attachment(data, media.PDF, f"{asset.key}.pdf")
    return ConvertedMedia("original", request.sendable("original", [original]), cost)


def _with_page_numbers(request: ConversionRequest, converted: ConvertedMedia) -> ConvertedMedia:
    """A model cites a PDF that was cut from a longer one by the places of its pages in the cut."""
    items = [
        replace(item, pages=tuple(_numbers(request)))
        if isinstance(item, Attachment) and item.mime_type == media.PDF
        else item
        for item in converted.items
    ]
    return replace(converted, items=items)


async def _build(builder: ConversionBuilder) -> None:
    request, numbers = builder.request, _numbers(builder.request)
    if request.view.pages and _native_cost(request, len(numbers), 0):
        part = await request.asset.process(lambda file: media.sub_pdf(file, numbers))
        if cost := _native_cost(request, len(numbers), len(part)):
            builder.add(Attachment(part, media.PDF, f"{request.asset.key}.pdf"), cost=cost)
            builder.notes.append(f"pages {ranges(numbers)}")
            return
    pages = await pages_of(request.asset)
    may_open = request.recalls and not (request.view.pages or request.excerpt)
    if may_open and _is_too_long(request, pages):
        await _add_opening(builder, pages)
        shown = [1]
    else:
        if request.asset.mime_type == media.PDF:
            shown = await _add_pdf_pages(builder, pages)
        else:
            shown = await _TextWithPictures(builder, pages).add()
        _report_missing_pages(builder, len(pages), shown)
    _report_losses(builder, pages, shown)


def _is_too_long(request: ConversionRequest, pages: Sequence["media.Page"]) -> bool:
    """By estimate, so that no page is drawn or read only to be left out."""
    draws_pages = request.sees and request.asset.mime_type == media.PDF
    images = sum(page.pictured for page in pages) if draws_pages else 0
    scans = sum(page.scanned for page in pages) if request.target.ocr and request.wants_ocr else 0
    tokens = sum(text_tokens(page.text) for page in pages) + scans * _SCAN_TOKENS
    tokens += images and images * request.target.image_tokens
    too_many = images > request.target.capabilities.max_images
    return len(pages) > 1 and (too_many or tokens > request.tokens)


async def _add_opening(builder: ConversionBuilder, pages: Sequence["media.Page"]) -> None:
    """The first page, to say what the document is. It stays the same whatever is asked."""
    request, first, pdf = builder.request, pages[0], Pdf(builder.request.asset)
    if not (request.sees or request.target.ocr or any(p.text and not p.scanned for p in pages)):
        raise request.unsupported(f"Its pages are scans. {ADD_OCR}")
    image = await _page_image(request, pdf, 1, first) if first.scanned else []
    words = await _page_words(builder, pdf, 1, first)
    opening = clip(words, min(OPENING_TOKENS, request.tokens // 4))
    builder.add(*_page_items(request, 1, first, image, opening))
    builder.shown_until = int(opening == words and (bool(image) or not first.pictured))
    builder.step_down(
        "omitted",
        f"Its {len(pages)} pages do not fit, so the model gets the first, and for each message "
        "those that match.",
        note=f"too long to show whole, so page 1 only{request.how_to_see_more}",
    )


async def _add_pdf_pages(builder: ConversionBuilder, pages: Sequence["media.Page"]) -> list[int]:
    """Add pages for as long as they fit, and return their numbers."""
    request, pdf = builder.request, Pdf(builder.request.asset)
    shown, undrawn = list[int](), list[int]()
    numbers, ahead = _numbers(request), list[Items | BaseException]()
    for at, number in enumerate(numbers):
        page = pages[number - 1]
        ahead = ahead or await asyncio.gather(
            *(
                _page_image(request, pdf, n, pages[n - 1])
                for n in numbers[at : at + _PAGES_AT_ONCE]
            ),
            return_exceptions=True,  # a page that cannot be drawn matters only if it is reached
        )
        if isinstance(image := ahead.pop(0), BaseException):
            raise image
        words = await _page_words(builder, pdf, number, page)
        items = _page_items(request, number, page, image, words)
        if whole := builder.fits(request.cost_of(items)):
            builder.add(*items)
        elif shown:
            break
        else:  # the first page goes in any case; its image shrinks with the request if it must
            builder.add(*image)
            builder.add_text(words, "text", tokens=max(builder.tokens_left, request.tokens // 2))
        shown.append(number)
        if page.pictured and not image:
            undrawn.append(number)
        if not whole:
            break
    _report_undrawn(builder, pages, shown, undrawn)
    return shown


def _report_undrawn(
    builder: ConversionBuilder,
    pages: Sequence["media.Page"],
    shown: Sequence[int],
    undrawn: Sequence[int],
) -> None:
    request = builder.request
    unread = [] if request.target.ocr else [n for n in undrawn if pages[n - 1].scanned]
    has_words = any(pages[n - 1].text and n not in unread for n in shown)
    if unread and not has_words and not request.excerpt:
        raise request.unsupported(f"Its pages are scans. {ADD_OCR}")
    if not (request.view.as_text or request.excerpt):
        has_images = any(isinstance(item, Attachment) for item in builder.items)
        got = "text and page images" if has_images else "text"
        reason = f"The model cannot take this PDF as it is, so it got {got}."
        builder.step_down("converted" if has_images else "text", reason)
    if unread:
        reason = f"Pages {ranges(unread)} are scans and were not read. {ADD_OCR}"
        builder.step_down("omitted", reason)
    typed = [number for number in undrawn if not pages[number - 1].scanned]
    _report_by_page(builder, ((n, why) for n in typed if (why := pages[n - 1].unreliable)))
    if (lost := [n for n in typed if not pages[n - 1].unreliable]) and not request.view.as_text:
        reason = f"The pictures on pages {ranges(lost)} were not shown."
        builder.step_down("omitted", reason, note="without its pictures")


def _is_drawn(request: ConversionRequest, number: int, page: "media.Page") -> bool:
    """Whether the model is to see the page's pictures."""
    if request.excerpt:
        return request.sees and number in request.excerpt.drawn
    return request.sees and bool(page.pictured or request.view.pages)


async def _page_image(
    request: ConversionRequest, pdf: Pdf, number: int, page: "media.Page"
) -> Items:
    if not _is_drawn(request, number, page):
        return []
    max_bytes = request.target.capabilities.max_image_bytes
    tiles = await pdf.draw(number, request.lay_out, request.image_types, max_bytes)
    return [f"[page {number}]", *tiles]


async def _page_words(builder: ConversionBuilder, pdf: Pdf, number: int, page: "media.Page") -> str:
    request = builder.request
    needs_text = request.wants_ocr or not _is_drawn(request, number, page)
    if not (page.scanned and request.target.ocr and needs_text):
        return page.text
    reading = await ocr_of(request.asset, request.target.ocr, request.target.meter, number, pdf=pdf)
    builder.doubt(reading.doubts)
    return reading.text or page.text


def _page_items(
    request: ConversionRequest, number: int, page: "media.Page", image: Items, words: str
) -> Items:
    if not words:
        state = "is a scan that could not be read" if page.scanned else "is blank"
        return image or [f"[page {number} {state}]"]
    return [
        *image,
        _fenced_page(request, number, words, "text" if page.text.startswith(words) else "ocr"),
    ]


def _fenced_page(request: ConversionRequest, number: int, words: str, via: str = "text") -> str:
    has_pages = (request.asset.info.pages or 1) > 1
    return fenced(words, request.asset.key, f"page {number}" if has_pages else via)


class _TextWithPictures:
    """The pages of a document that is not a PDF. A picture that is repeated is shown once."""

    def __init__(self, builder: ConversionBuilder, pages: Sequence["media.Page"]) -> None:
        self._builder, self._request, self._pages = builder, builder.request, pages
        self._pictures = EmbeddedPictures(builder.request.asset)
        self._text_tokens = 0
        """Of the pages that are still to be added, for which the pictures must leave room."""
        self._waiting: set[int] = set()
        self._outcomes: dict[str, list[int]] = defaultdict(list)
        """For each thing that can become of a picture, the pages on which it did."""
        self._ocr_count = 0

    async def add(self) -> list[int]:
        """Add the pages that fit, and return their numbers."""
        builder, request = self._builder, self._request
        costs = self._choose_pages()
        self._text_tokens = sum(costs.values())
        self._waiting = {picture for n in costs for _, picture in self._pages[n - 1].pictures}
        for number, tokens in costs.items():
            page = self._pages[number - 1]
            if tokens > request.tokens:  # the first page goes in any case
                builder.add_text(page.text, "text")
                self._outcomes["unseen"] += [number] * page.pictured
            elif page.text:
                builder.add(*await self._page(number, page))
            elif number == 1 or request.view.pages:
                builder.add(f"[page {number} is blank]")
            self._text_tokens -= tokens
        self._report()
        return list(costs)

    def _choose_pages(self) -> dict[int, int]:
        """The tokens of the text of each page that fits."""
        request, room = self._request, self._request.tokens
        costs = {
            number: text_tokens(_fenced_page(request, number, text)) if text else 0
            for number in _numbers(request)
            for text in [self._pages[number - 1].text]
        }
        can_show = request.sees or request.target.ocr
        if (
            can_show
            and sum(costs.values()) > room
            and any(self._pages[n - 1].pictures for n in costs)
        ):
            room -= room // 4  # since the text is cut anyway
        chosen = dict[int, int]()
        for number, tokens in costs.items():
            if (room := room - tokens) < 0 and chosen:
                break
            chosen[number] = tokens
        return chosen

    async def _page(self, number: int, page: "media.Page") -> Items:
        """A picture follows the line that marks its place, so that no row of a table is split."""
        items, start, pictures = Items(), 0, Items()
        for offset, picture in page.pictures:
            if picture not in self._waiting:
                continue
            if shown := await self._picture(number, picture, self._request.cost_of(pictures)):
                if offset >= start:
                    end = page.text.find("\n", offset) + 1 or len(page.text)
                    items.append(_fenced_page(self._request, number, page.text[start:end]))
                    start = end
                items += shown
                pictures += shown
            self._waiting.remove(picture)
        if rest := page.text[start:].lstrip("\n") if start else page.text:
            items.append(_fenced_page(self._request, number, rest))
        return items

    async def _picture(self, number: int, picture: int, on_page: Cost) -> Items:
        """The picture or its OCR, if there is room beside `on_page` and the text to come."""
        request, items = self._request, Items()
        taken = on_page._replace(tokens=on_page.tokens + self._text_tokens + _PLACING_TOKENS)
        has_room = self._builder.fits(taken._replace(images=taken.images + 1))
        draws = has_room and _is_drawn(request, number, self._pages[number - 1])
        ocr = request.target.ocr if self._ocr_count < _MAX_OCR_PICTURES else None
        if not (draws or (ocr and self._builder.fits(taken))):
            self._outcomes["unseen"].append(number)
            return []
        try:
            size = await self._pictures.size(picture)
            if min(size) < _SPACER_SIDE:
                return []
            if draws:
                items = await self._drawn(number, picture, size, taken)
        except (MediaError, MissingExtraError):
            self._outcomes["undrawable"].append(number)
            return []
        outcome = "seen" if items else "unseen"
        if ocr and (request.wants_ocr or not items):
            self._ocr_count += 1
            reading = await ocr_of(
                request.asset, ocr, request.target.meter, picture, pdf=self._pictures
            )
            words = [fenced(reading.text, request.asset.key, f"ocr of picture-{picture}")]
            if reading.text.strip() and self._fits(taken, [*items, *words]):
                self._builder.doubt(reading.doubts)
                items, outcome = [*items, *words], "seen" if items else "read"
        self._outcomes[outcome].append(number)
        return items

    async def _drawn(self, number: int, picture: int, size: Size, taken: Cost) -> Items:
        """As large as its share of the room allows."""
        request, capabilities = self._request, self._request.target.capabilities
        share = (self._builder.tokens_left - taken.tokens) // len(self._waiting)
        frame, tiles = request.frame, len(request.lay_out((0, 0, *size)).tiles)
        while True:
            sizes = [shown for _, shown in frame.lay_out((0, 0, *size), tiles).tiles]
            tokens = sum(map(capabilities.image_tokens.count, sizes))
            if tokens <= share or frame.max_side <= _SMALLEST_SIDE:
                break
            frame = replace(frame, max_side=max(frame.max_side * 4 // 5, _SMALLEST_SIDE))
        cost = taken._replace(tokens=taken.tokens + tokens, images=taken.images + len(sizes))
        if not self._builder.fits(cost):
            return []
        lay_out = partial(frame.lay_out, max_tiles=tiles)
        images = await self._pictures.draw(
            picture, lay_out, request.image_types, capabilities.max_image_bytes
        )
        if not self._fits(taken, images):
            return []
        if sizes[0] != request.lay_out((0, 0, *size)).tiles[0][1]:
            self._outcomes["shrunk"].append(number)
        return [f"[picture-{picture}]", *images]

    def _fits(self, taken: Cost, items: Sequence[str | Attachment]) -> bool:
        return self._builder.fits(
            Cost(*map(sum, zip(taken, self._request.cost_of(items), strict=True)))
        )

    def _report(self) -> None:
        builder, request = self._builder, self._request
        outcomes = defaultdict(list, {name: sorted(set(n)) for name, n in self._outcomes.items()})
        unseen = outcomes["unseen"]
        has_words = any(_NOT_WORDS.sub("", page.text) for page in self._pages)
        if unseen and not (has_words or request.sees or request.target.ocr):
            raise request.unsupported(f"It has only pictures. {ADD_OCR}")
        if pages := outcomes["shrunk"]:
            builder.step_down(
                "shrunk", f"The pictures on pages {ranges(pages)} were made smaller to fit."
            )
        if pages := outcomes["undrawable"]:
            builder.step_down(
                "omitted",
                f"Pictures on pages {ranges(pages)} are damaged or in a format that cannot be "
                "drawn, such as EMF. To include them, save the document as a PDF.",
                note=f"pictures on pages {ranges(pages)} cannot be shown",
            )
        if request.view.as_text:
            return
        if pages := outcomes["read"]:
            reason = f"Of the pictures on pages {ranges(pages)} the model got only the text."
            builder.step_down("text", reason)
        if unseen:
            remedy = "" if request.sees or request.target.ocr else f" {ADD_OCR}"
            more = request.how_to_see_more if request.sees else ""
            note = f"pictures on pages {ranges(unseen)} not shown{more}"
            reason = f"The pictures on pages {ranges(unseen)} were not shown.{remedy}"
            builder.step_down("omitted", reason, note=note)
            if request.sees and not (request.view.pages or request.excerpt):
                builder.shown_until = unseen[0] - 1  # so that recall brings them when they match


def _report_missing_pages(builder: ConversionBuilder, count: int, shown: Sequence[int]) -> None:
    request = builder.request
    if request.excerpt:
        if len(shown) < count:
            which = "an even spread" if request.excerpt.spread else "those that match"
            builder.step_down(
                "omitted",
                f"Of its {count} pages the model got {which}: {ranges(shown)}.",
                note=f"{which}, pages {ranges(shown)} only{request.how_to_see_more}",
            )
    elif left_out := _numbers(request)[len(shown) :]:
        if builder.shown_until is None and not request.view.pages:
            builder.shown_until = len(shown)
        note = f"pages {ranges(shown)} only{request.how_to_see_more}"
        builder.step_down("omitted", f"Pages {ranges(left_out)} did not fit.", note=note)


def _report_losses(
    builder: ConversionBuilder, pages: Sequence["media.Page"], shown: Sequence[int]
) -> None:
    """What the reader of the file could not read, or had to guess."""
    if code_page := pages[0].code_page:
        reason = f"It is not Unicode, and was read as {code_page}. If letters are wrong, save it as UTF-8."
        builder.step_down("converted", reason, note=f"read as {code_page}, which is a guess")
    if pages[0].attachments and not builder.request.asset.info.members:  # as stored by 0.1.0
        reason = "Its attachments were not unpacked. Add the file again to include them."
        builder.step_down("omitted", reason, note="without its attachments")
    _report_by_page(builder, ((n, loss) for n in shown for loss in pages[n - 1].losses))


def _report_by_page(builder: ConversionBuilder, sentences: Iterable[tuple[int, str]]) -> None:
    """Tell the model and the caller each sentence once, with the pages that it is about."""
    numbers = defaultdict(list)
    for number, sentence in sentences:
        numbers[sentence].append(number)
    for sentence, pages in numbers.items():
        has_pages = (builder.request.asset.info.pages or 1) > 1
        told = (
            f"Page{'s' * (len(pages) > 1)} {ranges(pages)}: {sentence}" if has_pages else sentence
        )
        builder.step_down("omitted", told, note=told[0].lower() + told[1:].rstrip("."))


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

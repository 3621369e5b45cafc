"""The text of assets, for recall and search: pages, transcripts, OCR and captions.

What an engine reads is stored with its asset, so it is paid for once. The index over that text is
kept in memory for the whole store, by content, and is emptied when the content is erased.
"""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

from multimodal_kit import media
from multimodal_kit.assets import Asset
from multimodal_kit.assets.pages import pages_of
from multimodal_kit.context.convert.drawing import EmbeddedPictures, Pdf
from multimodal_kit.context.convert.readings import (
    caption_of,
    ocr_of,
    reading_name,
    timed_lines,
    transcribe_next_piece,
    transcript_of,
)
from multimodal_kit.context.tokens import text_tokens
from multimodal_kit.errors import LimitError, MediaError, MultimodalKitError
from multimodal_kit.metering import UsageMeter
from multimodal_kit.protocols import Captioner, Engine, OcrEngine, Transcriber
from multimodal_kit.recall import Corpus
from multimodal_kit.storage.cache import Cache

CAPTION = 0
"""The place of a picture's caption, among places that are page numbers."""
_STRETCH_SECONDS = 45
_RECORDING_READINGS = 16  # what ten minutes of sound count as, against the allowance
_CAPTION_READINGS = 6  # a vision model takes as long as that many readings by OCR
_BYTES_PER_CHARACTER = 4  # of the text and its index


class Section(NamedTuple):
    """A page of a document, or a stretch of a recording."""

    tokens: int
    end: float = 0
    """The second at which a stretch ends."""
    pictured: bool = False
    scanned: bool = False
    is_doubtful: bool = False
    """Its text may mislead without its picture, as a table with empty cells does."""


class AssetText:
    """All that has been read of one file."""

    def __init__(self) -> None:
        self.erase()

    def erase(self) -> None:
        self.corpus = Corpus()
        self.sections: dict[int, Section] = {}
        """By page number, or by the second at which a stretch starts."""
        self.unread: list[int] | None = None
        """The numbers of the pages or embedded pictures that still need an engine, or 1 for a
        recording. `None` until the file has been opened."""
        self.pages_of_pictures: dict[int, int] = {}
        self.is_captioned = False
        self.looked_up: set[str] = set()
        """The paid engines whose stored readings have been looked for."""

    @property
    def first_words(self) -> str:
        passages = zip(self.corpus.places, self.corpus.texts, strict=True)
        return min(passages, key=lambda passage: passage[0], default=(0, ""))[1][:400]


class AssetTexts:
    """One `AssetText` for each file that a session's index holds, or that was searched lately."""

    def __init__(self, cache_bytes: int) -> None:
        self._in_use = WeakValueDictionary[str, AssetText]()
        self._recent = Cache[str, AssetText](cache_bytes)

    def of(self, content_id: str) -> AssetText:
        return self._in_use.setdefault(content_id, AssetText())

    def keep(self, content_id: str, text: AssetText) -> None:
        size = sum(map(len, text.corpus.texts)) * _BYTES_PER_CHARACTER
        self._recent.put(content_id, text, size + 1000)

    def forget(self, content_ids: Sequence[str]) -> None:
        for content_id in content_ids:
            if text := self._in_use.get(content_id):
                text.erase()


def is_paid(engine: object) -> bool:
    """Whether an engine says that it has prices, as every hosted one does."""
    return hasattr(engine, "cost") or any(map(is_paid, getattr(engine, "engines", ())))


class TextReader:
    """Reads assets into their `AssetText`, with at most `allowance` new readings by engines.

    Without `use_paid`, a paid engine's stored readings are used, but it is not called.
    """

    def __init__(
        self,
        ocr: OcrEngine | None,
        transcriber: Transcriber | None,
        meter: UsageMeter,
        allowance: int,
        *,
        use_paid: bool,
    ) -> None:
        self._ocr, self._transcriber, self._meter = ocr, transcriber, meter
        self._use_paid = use_paid
        self.allowance = allowance
        self.postponed = 0
        """Images, scanned pages and recordings that were left for another time."""
        self.unpaid = 0
        """Those that only a paid engine could read."""
        self.unreadable = 0
        """Those with no engine, or on which it failed."""
        self.failure: str | None = None

    def has_work(self, kind: str, text: AssetText) -> bool:
        """Whether `read` would do anything. If not, what is left unread is counted here."""
        if kind == "document" and text.unread is None:
            return True
        left = 1 if text.unread is None else len(text.unread)
        engine = self._ocr if kind in ("image", "document") else self._transcriber
        if left and engine is None:
            self.unreadable += left
        elif left and engine and engine.id in text.looked_up and not self._may_call(engine):
            self.unpaid += left
        else:
            return left > 0
        return False

    async def read(self, asset: Asset, text: AssetText) -> None:
        """One asset that is damaged, or an engine that is down, does not spoil the rest."""
        try:
            if text.unread is None:
                await _open(asset, text)
            if asset.kind in ("audio", "video"):
                await self._transcribe(asset, text)
            else:
                await self._scan(asset, text)
        except MultimodalKitError as error:
            self.unreadable += 1
            self._failed(error)
            if isinstance(error, MediaError) and not isinstance(error, LimitError):
                text.unread = []  # it would fail again

    async def caption(self, asset: Asset, text: AssetText, model: Captioner) -> None:
        if not await self._take(model, asset, "caption", cost=_CAPTION_READINGS):
            return
        try:
            caption = await caption_of(asset, model, self._meter)
        except MultimodalKitError as error:
            text.is_captioned = not getattr(error, "is_outage", isinstance(error, LimitError))
            self._failed(error)
            return
        if not text.is_captioned:
            text.is_captioned = True
            text.corpus.add(CAPTION, caption)

    async def _scan(self, asset: Asset, text: AssetText) -> None:
        if (ocr := self._ocr) is None:
            self.unreadable += len(text.unread or ())
            return
        drawer: Pdf | EmbeddedPictures | None = None
        if asset.kind == "document":
            drawer = Pdf(asset) if asset.mime_type == media.PDF else EmbeddedPictures(asset)
        for piece in list(text.unread or ()):
            if not await self._take(ocr, asset, piece, paid=not self._may_call(ocr)):
                continue
            try:
                words = (await ocr_of(asset, ocr, self._meter, piece, pdf=drawer)).text
            except MediaError:
                self.unreadable, words = self.unreadable + 1, ""
            if text.unread and piece in text.unread:  # another session may have read it too
                text.unread.remove(piece)
                page = text.pages_of_pictures.get(piece, piece)
                text.corpus.add(page, words, from_ocr=True)
                if section := text.sections.get(page):
                    tokens = section.tokens + text_tokens(words)
                    text.sections[page] = section._replace(tokens=tokens)
        text.looked_up.add(ocr.id)

    async def _transcribe(self, asset: Asset, text: AssetText) -> None:
        engine = self._transcriber
        if engine is None or not text.unread:
            return
        text.looked_up.add(engine.id)
        while not await asset.derived(reading_name(engine, 1)):
            if not await self._take(engine, asset, 1, paid=not self._may_call(engine)):
                return
            self.allowance -= int(_RECORDING_READINGS * min((asset.info.duration or 0) / 600, 1))
            if not await transcribe_next_piece(asset, engine, self._meter):
                break
        lines = timed_lines(await transcript_of(asset, engine, self._meter))
        if text.unread:
            text.unread = []
            _add_stretches(text, lines, asset.info.duration or 0)

    def _may_call(self, engine: Engine) -> bool:
        return self._use_paid or not is_paid(engine)

    async def _take(
        self, engine: Engine, asset: Asset, piece: object, paid: bool = False, cost: int = 1
    ) -> bool:
        """Whether this reading may be asked for: it is stored already, or there is allowance."""
        if await asset.derived(reading_name(engine, piece)):
            return True
        if paid:
            self.unpaid += 1
        elif self.allowance <= 0:
            self.postponed += 1
        else:
            self.allowance -= cost
            return True
        return False

    def _failed(self, error: MultimodalKitError) -> None:
        self.failure = str(error)
        if not isinstance(error, MediaError):
            self.allowance = 0  # an outage or a spending limit would stop the others too


async def _open(asset: Asset, text: AssetText) -> None:
    """Take in what needs no engine, and list what does."""
    info = asset.info
    if info.kind == "document":
        pages = await pages_of(asset)
        corpus, sections = await asyncio.to_thread(_indexed, pages)
        if text.unread is None:
            text.corpus, text.sections = corpus, sections
            text.pages_of_pictures = {
                picture: number
                for number, page in enumerate(pages, 1)
                for _, picture in page.pictures
            }
            scans = (number for number, page in sections.items() if page.scanned)
            text.unread = list(scans if info.mime_type == media.PDF else text.pages_of_pictures)
    elif info.kind == "image":
        text.unread = list(range(1, (info.pages or 1) + 1))
    else:
        text.unread = [1] if info.kind == "audio" or info.has_audio else []


def _indexed(pages: Sequence["media.Page"]) -> tuple[Corpus, dict[int, Section]]:
    corpus, sections = Corpus(), {}
    for number, page in enumerate(pages, 1):
        corpus.add(number, page.text)
        is_doubtful = page.unreliable is not None
        pictured = page.pictured or is_doubtful or bool(page.pictures)
        sections[number] = Section(text_tokens(page.text), 0, pictured, page.scanned, is_doubtful)
    return corpus, sections


def _add_stretches(text: AssetText, lines: Sequence[tuple[float, str]], duration: float) -> None:
    stretches: dict[int, list[str]] = {}
    start = -_STRETCH_SECONDS
    for at, said in lines:
        start = int(at) if at - start >= _STRETCH_SECONDS else start
        stretches.setdefault(start, []).append(said)
    ends = [*list(stretches)[1:], int(duration) + 1]
    for (start, sentences), end in zip(stretches.items(), ends, strict=False):
        words = " ".join(sentences)
        text.corpus.add(start, words)
        text.sections[start] = Section(text_tokens(words) + 4 * len(sentences), end)

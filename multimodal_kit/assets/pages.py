"""A document's pages of text, which are read once and kept with the file."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

from pydantic_core import from_json, to_json

from multimodal_kit import media
from multimodal_kit.assets._backend import Derived, StorageBackend
from multimodal_kit.assets.asset import Asset
from multimodal_kit.errors import StorageError
from multimodal_kit.messages import Attachment

READER_VERSION = 2
"""Part of the name of all that is kept of a document. Raise it when the readers' output improves,
and stored documents are read again."""
_PAGES_A_PIECE = 200  # each is written or parsed in one call, which the event loop must wait for


async def pages_of(document: Asset) -> "list[media.Page]":
    """Exactly as many pages as the document's label says."""
    limits, mime_type = document.registry.backend.limits, document.mime_type

    async def make() -> Derived:
        return await document.process(
            lambda file: _packed(media.document_pages(file, mime_type, limits))
        )

    pieces = (await document.derive(_name(mime_type), make)).pieces
    if len(pieces) == 1 and len(pieces[0].data) < 100_000:  # quicker than starting a thread's job
        return _unpacked(pieces, document.info.pages or 1)
    return await asyncio.to_thread(_unpacked, pieces, document.info.pages or 1)


async def keep_pages(
    backend: StorageBackend, content_id: str, mime_type: str, pages: "Sequence[media.Page]"
) -> None:
    """Keep the pages that were read while the file was being added."""
    with suppress(StorageError):  # the file is stored, and they can be read from it again
        await backend.derived.get_or_make(
            content_id, _name(mime_type), lambda: asyncio.to_thread(_packed, pages)
        )


def _name(mime_type: str) -> str:
    """With the type, because equal bytes are stored once but may be added as HTML and as text."""
    return f"page-texts/{READER_VERSION}/{mime_type}"


def _packed(pages: "Sequence[media.Page]") -> Derived:
    starts = range(0, len(pages), _PAGES_A_PIECE)
    return Derived(
        [Attachment(to_json(pages[at : at + _PAGES_A_PIECE]), "application/json") for at in starts]
    )


def _unpacked(pieces: Sequence[Attachment], count: int) -> "list[media.Page]":
    """A label never changes, but newer readers may make more or fewer pages than it says."""
    stored = (media.Page(*page) for piece in pieces for page in from_json(piece.data))
    pages = [
        page._replace(
            pictured=page.pictured or bool(page.unreliable),  # either way it needs its image
            losses=tuple(page.losses),
            pictures=tuple((at, n) for at, n in page.pictures),
        )
        for page in stored
    ]
    if len(pages) <= count:
        return pages + [media.Page("")] * (count - len(pages))
    bounds = (len(pages) * n // count for n in range(count + 1))
    return [_joined(pages[start:end]) for start, end in pairwise(bounds)]


def _joined(pages: "Sequence[media.Page]") -> "media.Page":
    whole, *rest = pages
    for page in rest:
        moved = ((len(whole.text) + at, number) for at, number in page.pictures)
        whole = whole._replace(
            text=whole.text + page.text,
            pictured=whole.pictured or page.pictured,
            losses=(*whole.losses, *page.losses),
            pictures=(*whole.pictures, *moved),
        )
    return whole

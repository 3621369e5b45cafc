"""A document's pages of text, which are read once and kept."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from pydantic_core import from_json, to_json

from multimodal_kit import media
from multimodal_kit.assets._backend import Derived, StorageBackend
from multimodal_kit.assets.asset import Asset
from multimodal_kit.errors import StorageError
from multimodal_kit.messages import Attachment

_NAME = "page-texts"
_PAGES_A_PIECE = 200  # each is written or parsed in one call, which the event loop must wait for


async def pages_of(document: Asset) -> "list[media.Page]":
    limits = document.registry.backend.limits

    async def make() -> Derived:
        return await document.process(
            lambda file: _packed(media.document_pages(file, document.mime_type, limits))
        )

    pieces = (await document.derive(_NAME, make)).pieces
    return await asyncio.to_thread(_unpacked, pieces, document.info.pages or 1)


async def keep_pages(
    backend: StorageBackend, content_id: str, pages: "Sequence[media.Page]"
) -> None:
    """For pages that have been read already."""
    with suppress(StorageError):  # the file is stored, and they can be read from it again
        await backend.derived.get_or_make(
            content_id, _NAME, lambda: asyncio.to_thread(_packed, pages)
        )


def _packed(pages: "Sequence[media.Page]") -> Derived:
    starts = range(0, len(pages), _PAGES_A_PIECE)
    return Derived(
        [Attachment(to_json(pages[at : at + _PAGES_A_PIECE]), "application/json") for at in starts]
    )


def _unpacked(pieces: Sequence[Attachment], count: int) -> "list[media.Page]":
    """As many as the label says, though a later converter may have made more or fewer."""
    pages = [media.Page(*page) for piece in pieces for page in from_json(piece.data)]
    pages += [media.Page("")] * (count - len(pages))
    rest = "".join(page.text for page in pages[count - 1 :])
    return [*pages[: count - 1], pages[count - 1]._replace(text=rest)]

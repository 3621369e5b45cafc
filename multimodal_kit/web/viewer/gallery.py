"""Assets and renditions as a page shows them."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from io import BytesIO
from typing import Self

from multimodal_kit import media
from multimodal_kit.agent import find_references
from multimodal_kit.assets import Asset, AssetRegistry
from multimodal_kit.assets._ingest import LIBRARY_PREFIX
from multimodal_kit.messages import Attachment, ContentPart, Kind, Measures, Message
from multimodal_kit.sessions import Session
from multimodal_kit.web.viewer import html
from multimodal_kit.web.viewer.context import ViewerRequest, link
from multimodal_kit.web.viewer.html import Child, Html, absent, badge, tag


@dataclass(frozen=True)
class Transcript:
    show: Callable[[str], Awaitable[Html]]
    """Gives the markup for a key."""
    assets: AssetRegistry | None
    """Where references in text are looked up."""
    max_characters: int | None = None

    async def messages(self, messages: Iterable[Message]) -> list[Html]:
        return [await self.message(message) for message in messages]

    async def message(self, message: Message) -> Html:
        marks = badge("interrupted", "cancelled") if message.interrupted else None
        return tag(
            "article.message",
            tag("header", message.role, " ", marks),
            tag("div.parts", [await self.part(part) for part in message.parts]),
            data_role=message.role,
        )

    async def part(self, part: ContentPart) -> Child:
        if part.type == "text":
            return await self.text(part.text)
        if part.type == "reasoning":
            words = self._prose(part.text or "The provider keeps it private.")
            return tag("details", tag("summary", "Reasoning"), words)
        if part.type == "tool_call":
            arguments = part.malformed or json.dumps(part.arguments, ensure_ascii=False)
            return tag("pre.call", tag("b", part.name), " ", self._clipped(arguments))
        if part.type == "tool_result":
            failed = badge("error", "error") if part.is_error else None
            title = tag("p.result", tag("code", part.name), " returned ", failed)
            return [title, *[await self.part(inner) for inner in part.content]]
        return await self.show(part.key)

    async def text(self, text: str) -> list[Child]:
        pieces, done = list[Child](), 0
        for found in await find_references(text, self.assets) if self.assets else ():
            pieces += [self._prose(text[done : found.start]), await self.show(found.asset.key)]
            done = found.end
        return [*pieces, self._prose(text[done:])]

    def _prose(self, text: str) -> Html | None:
        return tag("p.prose", self._clipped(text.strip()), dir="auto") if text.strip() else None

    def _clipped(self, text: str) -> str:
        shown = text[: self.max_characters]
        return text if shown == text else f"{shown}… ({len(text) - len(shown):,} more characters)"


SIDES = {"small": 256, "medium": 1024, "large": 4096}
"""Of thumbnails. Each is kept with its asset, so there are few."""
_PLAYED_OR_DRAWN: tuple[Kind, ...] = ("image", "audio", "video")
_BROWSERS_SHOW = ("image/jpeg", "image/png", "image/webp", "image/gif")


@dataclass(frozen=True)
class Gallery:
    """The assets as one turn saw them. A library's keys mean what they did in that turn."""

    visit: ViewerRequest
    session: Session
    trace_id: str | None

    @classmethod
    async def of(cls, visit: ViewerRequest, session: Session, trace_id: str | None) -> Self:
        traced = await visit.store.session_of(trace_id) if trace_id else None
        if traced is None or (traced.user, traced.id) != (session.user, session.id):
            return cls(visit, session, None)
        return cls(visit, traced, trace_id)

    @property
    def transcript(self) -> Transcript:
        return Transcript(self.show, self.session.assets)

    async def find(self, key: str) -> Asset | Html:
        """The asset, or the notice that stands in its place."""
        if asset := (await self.session.assets.find([key])).get(key):
            return self.permitted(asset)
        if key.startswith(LIBRARY_PREFIX) and self.trace_id is None:
            return absent(
                "not-captured", "No trace says which library held ", tag("code", key), "."
            )
        return html.gone(key)

    def permitted(self, asset: Asset) -> Asset | Html:
        if self.visit.access.media(asset):
            return asset
        return absent("not-permitted", "You may not see ", tag("code", asset.key), ".")

    async def show(self, key: str) -> Html:
        found = await self.find(key)
        return self.original(found) if isinstance(found, Asset) else found

    def original(self, asset: Asset) -> Html:
        address = self.address(asset)
        shown = _shown(asset.info, address, asset.key, exact=False)
        return tag("figure", shown, html.caption(asset.info, _download(address, asset.key)))

    async def piece(self, asset: Asset, name: str, number: int, file: Attachment) -> Html:
        """One of the files of a rendition."""
        address, label = self.address(asset, name, str(number)), f"{asset.key} as sent"
        shown = _shown(await measured(file), address, label, exact=True)
        facts = tag("small", html.measures(file), _download(address, label))
        return tag("figure", shown, tag("figcaption", facts))

    def address(self, asset: Asset, rendition: str = "", piece: str = "") -> str:
        session, visit = self.session, self.visit
        claims = session.user, session.id, self.trace_id or "", asset.key, rendition, piece
        return link("media", token=visit.signer.sign(claims, visit.address_seconds))


async def measured(file: Attachment) -> Measures:
    kind = next((kind for kind in _PLAYED_OR_DRAWN if file.mime_type.startswith(kind)), None)
    if kind is None:
        return await asyncio.to_thread(media.inspect, BytesIO(file.data))
    return Measures(kind=kind, mime_type=file.mime_type, width=file.width, height=file.height)


def _shown(info: Measures, address: str, name: str, *, exact: bool) -> Child:
    """With `exact`, a picture is these very bytes and not a thumbnail of them."""
    small, large = f"{address}&side=medium", f"{address}&side=large"
    if info.kind in ("audio", "video"):
        poster = small if info.kind == "video" and not exact else None
        return tag(
            info.kind,
            src=address,
            controls=True,
            preload="metadata",
            poster=poster,
            aria_label=name,
        )
    if info.mime_type == media.PDF or (info.kind == "image" and (info.pages or 1) > 1):
        pages = (
            _zoomable(f"{small}&page={page}", f"{large}&page={page}", f"{name}, page {page}", info)
            for page in range(1, (info.pages or 1) + 1)
        )
        return tag("div.pages", pages)
    if info.kind == "image":
        whole = address if info.mime_type in _BROWSERS_SHOW else large
        return _zoomable(whole if exact else small, whole, name, info)
    return html.badge(info.kind, info.kind)


def _download(address: str, name: str) -> Child:
    return [" · ", tag("a", "save", href=address, download=True, aria_label=f"Save {name}")]


def _zoomable(small: str, large: str, name: str, info: Measures) -> Html:
    width, height = info.width or 620, info.height or 877  # a page is taken for A4 until it loads
    picture = tag("img", src=small, alt=name, loading="lazy", width=width, height=height)
    return tag(
        "a.zoom", picture, href=large, style=f"--ratio:{width / height:.4f};--width:{width}px"
    )

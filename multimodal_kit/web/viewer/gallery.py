"""Assets and renditions as a page shows them."""

import asyncio
from dataclasses import dataclass
from io import BytesIO
from typing import Self

from multimodal_kit import media
from multimodal_kit.assets import Asset
from multimodal_kit.assets.keys import LIBRARY_PREFIX
from multimodal_kit.messages import Attachment, Kind, Measures
from multimodal_kit.sessions import Session
from multimodal_kit.storage import trace_rows
from multimodal_kit.web.viewer import figures
from multimodal_kit.web.viewer.figures import absent
from multimodal_kit.web.viewer.markup import Child, Html, tag
from multimodal_kit.web.viewer.transcript import Transcript
from multimodal_kit.web.viewer.visit import Visit, link

SIDES = {"small": 256, "medium": 1024, "large": 4096}
"""Of thumbnails. Each is kept with its asset, so there are few."""
_PLAYED_OR_DRAWN: tuple[Kind, ...] = ("image", "audio", "video")
_BROWSERS_SHOW = ("image/jpeg", "image/png", "image/webp", "image/gif")


@dataclass(frozen=True)
class Gallery:
    """The assets as one turn saw them. A library's keys mean what they did in that turn."""

    visit: Visit
    session: Session
    trace_id: str | None

    @classmethod
    async def of(cls, visit: Visit, session: Session, trace_id: str | None) -> Self:
        store = visit.store
        row = await store.vault.db.read(trace_rows.library_seen, trace_id) if trace_id else None
        if row is None:
            return cls(visit, session, None)
        return cls(visit, store.session(session.id, user=session.user, library=row[0]), trace_id)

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
        return figures.gone(key)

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
        return tag("figure", shown, figures.caption(asset.info, _download(address, asset.key)))

    async def piece(self, asset: Asset, name: str, number: int, file: Attachment) -> Html:
        """One of the files of a rendition."""
        address, label = self.address(asset, name, str(number)), f"{asset.key} as sent"
        shown = _shown(await measured(file), address, label, exact=True)
        facts = tag("small", figures.measures(file), _download(address, label))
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
    return figures.badge(info.kind, info.kind)


def _download(address: str, name: str) -> Child:
    return [" · ", tag("a", "save", href=address, download=True, aria_label=f"Save {name}")]


def _zoomable(small: str, large: str, name: str, info: Measures) -> Html:
    width, height = info.width or 620, info.height or 877  # a page is taken for A4 until it loads
    picture = tag("img", src=small, alt=name, loading="lazy", width=width, height=height)
    return tag(
        "a.zoom", picture, href=large, style=f"--ratio:{width / height:.4f};--width:{width}px"
    )

"""Assets and renditions on the viewer's pages, and the route that serves their bytes.

A page holds a signed address for each file. The address names the trace too, because a library's
key may have stood for another file in another turn.
"""

import asyncio
from dataclasses import dataclass, field
from io import BytesIO
from typing import TYPE_CHECKING, Self

from multimodal_kit import media
from multimodal_kit.assets import LIBRARY_PREFIX, Asset
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.messages import Attachment, Kind, Measures, View
from multimodal_kit.sessions import Session
from multimodal_kit.web.serving import bytes_response, full_side, media_response
from multimodal_kit.web.viewer import html
from multimodal_kit.web.viewer.context import ErrorPage, ViewerRequest, link
from multimodal_kit.web.viewer.html import Child, Html, absent, tag
from multimodal_kit.web.viewer.rendering import MessageRenderer

if TYPE_CHECKING:
    from starlette.responses import Response

_THUMBNAIL_SIDES = {"small": 256, "medium": 1024, "large": 4096}
"""There are few sizes, because each thumbnail that is made is stored with its asset."""
_NATIVE_KINDS: tuple[Kind, ...] = ("image", "audio", "video")
_Region = tuple[int, int, int, int]
_BROWSERS_SHOW = ("image/jpeg", "image/png", "image/webp", "image/gif")


# Putting media on a page.


@dataclass(frozen=True)
class Gallery:
    """Shows a session's assets as the turn `trace_id` saw them, if the visitor may see them."""

    request: ViewerRequest
    session: Session
    trace_id: str | None
    _found: dict[str, Asset | None] = field(default_factory=dict)

    @classmethod
    async def of(cls, request: ViewerRequest, session: Session, trace_id: str | None) -> Self:
        """The gallery of a turn. Without a saved trace, the turn's library is not known."""
        traced = await request.store.session_of(trace_id) if trace_id else None
        if traced is None or (traced.user, traced.id) != (session.user, session.id):
            return cls(request, session, None)
        return cls(request, traced, trace_id)

    @property
    def renderer(self) -> MessageRenderer:
        return MessageRenderer(self.show, self.session.assets)

    async def asset(self, key: str) -> Asset | None:
        """Also one that a rewind has set aside, whoever may see it."""
        if key not in self._found:
            assets = self.session.assets
            self._found[key] = (await assets.find([key])).get(key)
            if self._found[key] is None:
                self._found.update({each.key: each for each in await assets.list(rewound=True)})
        return self._found[key]

    async def find(self, key: str) -> Asset | Html:
        """The asset, or the notice that stands in its place."""
        if asset := await self.asset(key):
            return self.permitted(asset)
        if key.startswith(LIBRARY_PREFIX) and self.trace_id is None:
            return absent(
                "not-captured", "No trace says which library held ", tag("code", key), "."
            )
        return html.deleted_notice(key)

    def permitted(self, asset: Asset) -> Asset | Html:
        if self.request.access.media(asset):
            return asset
        return absent("not-permitted", "You may not see ", tag("code", asset.key), ".")

    async def show(self, key: str, view: View | None = None) -> Html:
        found = await self.find(key)
        return self.original(found, view) if isinstance(found, Asset) else found

    def original(
        self, asset: Asset, view: View | None = None, marked: _Region | None = None
    ) -> Html:
        """The piece of it that `view` names, or all of it with a frame around the region `marked`."""
        address, info, piece = self.address(asset), asset.info, html.piece_of(view)
        if view and view.region and asset.kind == "image":
            shown: Child = _region(info, address, f"{asset.key}, {piece}", view.region, view.pages)
        elif marked and asset.kind == "image" and (info.pages or 1) == 1:
            shown = _picture(info, address, asset.key, exact=False, over=_frame(info, marked))
        else:
            shown = _player_or_picture(info, address, asset.key, exact=False, view=view)
        only = piece and tag("small.piece-of", f"Only {piece}")
        return tag("figure", shown, html.caption(info, _download(address, asset.key)), only)

    async def piece(self, asset: Asset, name: str, number: int, file: Attachment) -> Html:
        """The figure for one of a rendition's files."""
        address, label = self.address(asset, name, str(number)), f"{asset.key} as sent"
        shown = _player_or_picture(await measured(file), address, label, exact=True)
        facts = tag("small", html.measures(file), _download(address, label))
        return tag("figure", shown, tag("figcaption", facts))

    def address(self, asset: Asset, rendition: str = "", piece: str = "") -> str:
        session, request = self.session, self.request
        claims = session.user, session.id, self.trace_id or "", asset.key, rendition, piece
        return link("media", token=request.signer.sign(claims, request.address_seconds))


async def measured(file: Attachment) -> Measures:
    """The kind and size of a rendition's file. Only a document has to be opened for that."""
    kind = next((kind for kind in _NATIVE_KINDS if file.mime_type.startswith(kind)), None)
    if kind is None:
        return await asyncio.to_thread(media.inspect, BytesIO(file.data))
    return Measures(kind=kind, mime_type=file.mime_type, width=file.width, height=file.height)


def _player_or_picture(
    info: Measures, address: str, name: str, *, exact: bool, view: View | None = None
) -> Child:
    """The element that shows a file. With `exact`, a picture is the file itself and not a thumbnail."""
    small = f"{address}&side=medium"
    if info.kind in ("audio", "video"):
        stretch = "#t={:g},{:g}".format(*view.seconds) if view and view.seconds else ""
        return tag(
            info.kind,
            src=address + stretch,
            controls=True,
            preload="metadata",
            poster=small if info.kind == "video" and not exact else None,
            aria_label=name,
        )
    if info.mime_type == media.PDF or (info.kind == "image" and (info.pages or 1) > 1):
        large = f"{address}&side={'full' if info.kind == 'image' else 'large'}"
        width, height = info.width or 620, info.height or 877  # taken for A4 until it loads
        numbers = view.pages if view and view.pages else range(1, (info.pages or 1) + 1)
        pages = (
            _zoomable(
                f"{small}&page={page}",
                f"{large}&page={page}",
                f"{name}, page {page}",
                (width, height),
                tag("small.page", str(page), aria_hidden="true"),
            )
            for page in numbers
        )
        return tag("div.pages", pages)
    if info.kind == "image":
        return _picture(info, address, name, exact=exact)
    return html.badge(info.kind, info.kind)


def _picture(info: Measures, address: str, name: str, *, exact: bool, over: Child = None) -> Html:
    whole = address if info.mime_type in _BROWSERS_SHOW else f"{address}&side=full"
    small = whole if exact else f"{address}&side=medium"
    return _zoomable(small, whole, name, (info.width or 1, info.height or 1), over)


def _region(
    info: Measures, address: str, name: str, region: _Region, pages: tuple[int, ...] | None
) -> Html:
    left, top, right, bottom = _within(info, region)
    address += f"&region={left},{top},{right},{bottom}&page={pages[0] if pages else 1}"
    return _zoomable(address, address, name, (max(right - left, 1), max(bottom - top, 1)), None)


def _frame(info: Measures, region: _Region) -> Html:
    left, top, right, bottom = _within(info, region)
    width, height = info.width or 1, info.height or 1
    margins = top / height, 1 - right / width, 1 - bottom / height, left / width
    return tag("span.region", style="inset:{:.2%} {:.2%} {:.2%} {:.2%}".format(*margins))


def _within(info: Measures, region: _Region) -> _Region:
    left, top, right, bottom = region
    return max(left, 0), max(top, 0), min(right, info.width or 1), min(bottom, info.height or 1)


def _download(address: str, name: str) -> Child:
    return [" · ", tag("a", "save", href=address, download=True, aria_label=f"Save {name}")]


def _zoomable(small: str, large: str, name: str, size: tuple[int, int], over: Child) -> Html:
    width, height = size
    picture = tag("img", src=small, alt=name, loading="lazy", width=width, height=height)
    shape = f"--ratio:{width / height:.4f};--width:{width}px"
    return tag("a.zoom", picture, over, href=large, style=shape)


# Serving the addresses that a gallery gave out.


async def serve_media(request: ViewerRequest) -> "Response":
    """Serve a signed address. The visitor's access is checked again, so a leaked one is of no use."""
    claims = request.signer.verify(request.param("token") or "")
    if claims is None or len(claims) != 6:
        raise ErrorPage(410, "Expired", "This address has expired. Reload the page.")
    user, session_id, trace_id, key, rendition, piece = claims
    session = request.store.session(session_id, user=request.user(user))
    if (asset := await (await Gallery.of(request, session, trace_id)).asset(key)) is None:
        raise ErrorPage(404, "Deleted", "This file was deleted or has expired.")
    if not request.access.media(asset):
        raise ErrorPage(403, "Not permitted", "You may not see this file.")
    side, page = _THUMBNAIL_SIDES.get(request.param("side") or ""), request.number("page", 1)
    if rendition:
        return await _serve_rendition(request, asset, rendition, int(piece), side, page)
    if asset.kind == "image" and (region := request.param("region")):
        return await _serve_region(request, asset, region, page)
    if request.param("side") == "full":
        side = full_side(asset)
    return await media_response(request.http, asset, thumbnail=side, page=page)


async def _serve_region(request: ViewerRequest, asset: Asset, text: str, page: int) -> "Response":
    """Part of a picture, at its own size. It is not stored, since any part may be asked for."""
    try:
        left, top, right, bottom = map(int, text.split(","))
    except ValueError:
        raise ConfigurationError("region= takes left, top, right and bottom in pixels.") from None
    left, top, right, bottom = region = _within(asset.info, (left, top, right, bottom))
    cut, types = media.Cut(region, (right - left, bottom - top)), ("image/jpeg", "image/png")
    (file,) = await asset.process(
        lambda file: media.render_image(file.read(), [cut], types=types, max_bytes=2**30, page=page)
    )
    return bytes_response(request.http, file.data, file.mime_type)


async def _serve_rendition(
    request: ViewerRequest, asset: Asset, name: str, number: int, side: int | None, page: int
) -> "Response":
    kept = await asset.derived(name)
    file = kept.pieces[number] if kept and number < len(kept.pieces) else None
    if file and side:
        file = await asyncio.to_thread(
            media.thumbnail, BytesIO(file.data), await measured(file), max_side=side, page=page
        )
    if file is None:
        raise ErrorPage(404, "Not captured", "The store no longer holds what was sent.")
    return bytes_response(request.http, file.data, file.mime_type)

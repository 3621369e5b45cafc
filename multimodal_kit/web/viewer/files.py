"""The bytes behind a page's short-lived addresses."""

import asyncio
from io import BytesIO

from starlette.responses import Response

from multimodal_kit import media
from multimodal_kit.assets import Asset
from multimodal_kit.web.serving import bytes_response, media_response
from multimodal_kit.web.viewer.gallery import SIDES, Gallery, measured
from multimodal_kit.web.viewer.visit import Refusal, Visit


async def serve_media(visit: Visit) -> Response:
    """The visitor's access is checked again, so an address is of no use to anyone else."""
    claims = visit.signer.verify(visit.asked("token") or "")
    if claims is None or len(claims) != 6:
        raise Refusal(410, "Expired", "This address has expired. Reload the page.")
    user, session_id, trace_id, key, rendition, piece = claims
    session = visit.store.session(session_id, user=visit.user(user))
    asset = await (await Gallery.of(visit, session, trace_id)).session.assets.get(key)
    if not visit.access.media(asset):
        raise Refusal(403, "Not permitted", "You may not see this file.")
    side, page = SIDES.get(visit.asked("side") or ""), visit.number("page", 1)
    if rendition:
        return await _piece(visit, asset, rendition, int(piece), side, page)
    return await media_response(visit.request, asset, thumbnail=side, page=page)


async def _piece(
    visit: Visit, asset: Asset, name: str, number: int, side: int | None, page: int
) -> Response:
    kept = await asset.derived(name)
    file = kept.pieces[number] if kept and number < len(kept.pieces) else None
    if file and side:
        file = await asyncio.to_thread(
            media.thumbnail, BytesIO(file.data), await measured(file), max_side=side, page=page
        )
    if file is None:
        raise Refusal(404, "Not captured", "The store no longer holds what was sent.")
    return bytes_response(visit.request, file.data, file.mime_type)

"""Uploads, and media by signed URL."""

import asyncio
from typing import TYPE_CHECKING
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response

from multimodal_kit._spool import spool
from multimodal_kit._tasks import uninterrupted
from multimodal_kit.assets import Asset, Media
from multimodal_kit.limits import MB
from multimodal_kit.web.admission import number
from multimodal_kit.web.failures import Refusal
from multimodal_kit.web.gateway.visit import Visit, json_response
from multimodal_kit.web.serving import Signer, media_response

if TYPE_CHECKING:
    from multimodal_kit.web.gateway.app import Gateway

_SIDES = (128, 256, 512, 1024, 2048)  # each one that is asked for is kept


async def upload(visit: Visit) -> Response:
    visit.take_slot()
    session, request = await visit.session(), visit.connection
    mime_type = request.headers.get("content-type", "")
    if mime_type.lower().startswith("multipart/form-data"):
        raise Refusal(
            "unsupported_media",
            "Send the file itself as the body, not a form, with its name in ?filename=.",
        )
    with spool() as file:
        unwritten = bytearray()
        async for chunk in visit.body("max_upload_bytes", "Send a smaller file."):
            unwritten += chunk
            if len(unwritten) >= MB:
                await uninterrupted(asyncio.to_thread(file.write, unwritten))
                unwritten.clear()
        await uninterrupted(asyncio.to_thread(file.write, unwritten))
        filename = request.query_params.get("filename")
        asset = await session.assets.add(Media(file, filename=filename, mime_type=mime_type))
    return json_response(linked(visit, asset), 201)


async def link(visit: Visit) -> Response:
    session = await visit.session()
    return json_response(
        linked(visit, await session.assets.get(visit.connection.path_params["key"]))
    )


def linked(visit: Visit, asset: Asset) -> dict[str, object]:
    root = quote(visit.connection.scope.get("root_path", "").rstrip("/"))
    return {"asset": asset.info, "url": root + visit.gateway.media_path(asset)}


def signed_path(signer: Signer, asset: Asset, seconds: float) -> str:
    home = asset.registry.space
    return "/media/" + signer.sign(
        ["media", home.owner, home.name, asset.key, _birth(asset)], seconds
    )


async def download(gateway: "Gateway", request: Request) -> Response:
    asset = await _granted(gateway, request.path_params["token"])
    side, page = number(request.query_params, "thumbnail"), number(request.query_params, "page")
    if side is not None and side not in _SIDES:
        raise Refusal("bad_request", f"thumbnail is one of {', '.join(map(str, _SIDES))}.")
    response = await media_response(
        request, asset, thumbnail=side, page=1 if page is None else page
    )
    if response.status_code == 404:
        raise Refusal("not_found", "There is no picture of this file, or of this page.")
    return response


async def _granted(gateway: "Gateway", token: str) -> Asset:
    match gateway.signer.verify(token):
        case ["media", owner, conversation, key, birth]:
            gateway.allowances.downloads.take(owner)
            store = gateway.store
            home = (
                store.session(conversation, user=owner).assets
                if conversation
                else store.library(owner)
            )
            # Not `get`, whose error would tell the link's holder of other keys.
            asset = (await home.find([key])).get(key)
            if asset and _birth(asset) == birth:
                return asset
            raise Refusal("asset_not_found", "The file was deleted or has expired.")
    raise Refusal("refused", "This link has expired or is not valid. Ask for a new one.")


def _birth(asset: Asset) -> str:
    """A conversation that is deleted and begun again gives out the same keys for other files."""
    return f"{asset.created_at.timestamp()}/{asset.digest[:12]}"

"""The routes over what is stored: conversations, their files, and erasing either.

An upload is spooled as it arrives, so memory does not grow with the file. A download needs no
authentication: its URL is signed, expires, and names one file as it was when the URL was made.
"""

import asyncio
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response

from multimodal_kit._spool import spool
from multimodal_kit._tasks import uninterrupted
from multimodal_kit.assets import Asset, Erasure, Media
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.limits import MB
from multimodal_kit.web.admission import RequestRefused, whole_number
from multimodal_kit.web.gateway.context import GatewayRequest, GatewayState, json_response
from multimodal_kit.web.serving import media_response

_THUMBNAIL_SIDES = (128, 256, 512, 1024, 2048)  # few, because each that is made is stored
_MESSAGES_A_PAGE = 200  # messages
_PROVIDER_STATE = {"parts": {"__all__": {"echo"}}}


# Conversations.


async def user(request: GatewayRequest) -> Response:
    return json_response({"user": request.user, "voice": request.gateway.voice is not None})


async def conversations(request: GatewayRequest) -> Response:
    after = request.connection.query_params.get("after")
    try:
        page = await request.gateway.store.maintenance.sessions(user=request.user, after=after)
    except ConfigurationError:
        if after is None:
            raise
        raise RequestRefused("bad_request", "after takes the `next` of the page before.") from None
    fields = "id", "created_at", "updated_at", "turns", "busy"
    found = [{name: getattr(summary, name) for name in fields} for summary in page.items]
    return json_response({"conversations": found, "next": page.next})


async def history(request: GatewayRequest) -> Response:
    """The latest messages, or those before the index `before`.

    System messages are left out, because they are the application's own.
    """
    session = await request.session()
    earlier = [message for message in await session.messages() if message.role != "system"]
    earlier = earlier[: whole_number(request.connection.query_params, "before")]
    messages = earlier[-_MESSAGES_A_PAGE:]
    assets = await session.assets.find(part.key for message in messages for part in message.media)
    return json_response(
        {
            "messages": [
                m.model_dump(exclude=_PROVIDER_STATE, exclude_none=True) for m in messages
            ],
            "start": len(earlier) - len(messages),
            "assets": {key: asset_with_url(request, asset) for key, asset in assets.items()},
            "pending": await session.pending(),
        }
    )


# Files.


async def upload(request: GatewayRequest) -> Response:
    request.take_slot()
    session, connection = await request.session(), request.connection
    mime_type = connection.headers.get("content-type", "")
    if mime_type.lower().startswith("multipart/form-data"):
        raise RequestRefused(
            "unsupported_media",
            "Send the file itself as the body, not a form, with its name in ?filename=.",
        )
    with spool() as file:
        unwritten = bytearray()
        async for chunk in request.body("max_upload_bytes", "Send a smaller file."):
            unwritten += chunk
            if len(unwritten) >= MB:
                await uninterrupted(asyncio.to_thread(file.write, unwritten))
                unwritten.clear()
        await uninterrupted(asyncio.to_thread(file.write, unwritten))
        filename = connection.query_params.get("filename")
        asset = await session.assets.add(Media(file, filename=filename, mime_type=mime_type))
    return json_response(asset_with_url(request, asset), 201)


async def link(request: GatewayRequest) -> Response:
    session = await request.session()
    return json_response(
        asset_with_url(request, await session.assets.get(request.connection.path_params["key"]))
    )


def asset_with_url(request: GatewayRequest, asset: Asset) -> dict[str, object]:
    root = quote(request.connection.scope.get("root_path", "").rstrip("/"))
    return {"asset": asset.info, "url": root + signed_path(request.gateway, asset)}


def signed_path(gateway: GatewayState, asset: Asset, seconds: float | None = None) -> str:
    home = asset.registry.namespace
    claims = ["media", home.owner, home.name, asset.key, _fingerprint(asset)]
    return "/media/" + gateway.signer.sign(claims, seconds or gateway.limits.link_seconds)


async def download(gateway: GatewayState, request: Request) -> Response:
    asset = await _asset_for_token(gateway, request.path_params["token"])
    side, page = (
        whole_number(request.query_params, "thumbnail"),
        whole_number(request.query_params, "page"),
    )
    if side is not None and side not in _THUMBNAIL_SIDES:
        raise RequestRefused(
            "bad_request", f"thumbnail is one of {', '.join(map(str, _THUMBNAIL_SIDES))}."
        )
    response = await media_response(
        request, asset, thumbnail=side, page=1 if page is None else page
    )
    if response.status_code == 404:
        raise RequestRefused("not_found", "There is no picture of this file, or of this page.")
    return response


async def _asset_for_token(gateway: GatewayState, token: str) -> Asset:
    match gateway.signer.verify(token):
        case ["media", owner, conversation, key, fingerprint]:
            gateway.user_limits.downloads.take(owner)
            store = gateway.store
            home = (
                store.session(conversation, user=owner).assets
                if conversation
                else store.library(owner)
            )
            # Not `get`, whose error would tell the link's holder of other keys.
            asset = (await home.find([key])).get(key)
            if asset and _fingerprint(asset) == fingerprint:
                return asset
            raise RequestRefused("asset_not_found", "The file was deleted or has expired.")
    raise RequestRefused("refused", "This link has expired or is not valid. Ask for a new one.")


def _fingerprint(asset: Asset) -> str:
    """Tells this file from a later one with the same key, as after a conversation is deleted and
    begun again.
    """
    return f"{asset.created_at.timestamp()}/{asset.digest[:12]}"


# Erasure.


async def delete_asset(request: GatewayRequest) -> Response:
    session = await request.session()
    return _erased(await session.assets.delete(request.connection.path_params["key"]))


async def delete_conversation(request: GatewayRequest) -> Response:
    session = await request.session()
    request.gateway.running.abort_here(request.user, session.id)
    return _erased(await session.delete())


async def delete_user(request: GatewayRequest) -> Response:
    request.gateway.running.abort_here(request.user, None)
    return _erased(await request.gateway.store.delete_user(request.user))


def _erased(erasure: Erasure) -> Response:
    return json_response({"assets": erasure.assets, "pending_at_providers": len(erasure.pending)})

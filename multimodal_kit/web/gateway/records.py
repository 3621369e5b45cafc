"""The routes over what is stored: conversations, their files, the library, and erasing any of them.

A download needs no authentication: its URL is signed, expires, and names one file as it was when
the URL was made.
"""

import json
from contextlib import suppress
from urllib.parse import quote

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response

from multimodal_kit._tasks import maybe_await
from multimodal_kit.assets import Asset, AssetRegistry, Erasure
from multimodal_kit.context import HistoryView
from multimodal_kit.errors import ConfigurationError, MultimodalKitError
from multimodal_kit.sessions import Session
from multimodal_kit.sessions.listing import SessionSummary
from multimodal_kit.web.admission import RequestRefused, whole_number
from multimodal_kit.web.gateway.context import GatewayRequest, GatewayState, json_response
from multimodal_kit.web.gateway.forms import ForkForm, RewindForm, TitleForm
from multimodal_kit.web.serving import full_side, media_response

_THUMBNAIL_SIDES = (128, 256, 512, 1024, 2048)  # few, because each that is made is stored
_MESSAGES_A_PAGE = _ASSETS_A_PAGE = 200
_LISTED = ("id", "title", "created_at", "updated_at", "turns", "busy", "forked_from")
_FAILURE = "gateway.failure"  # a name in the session's state
_PROVIDER_STATE = {"parts": {"__all__": {"echo"}}}


# Conversations.


async def user(request: GatewayRequest) -> Response:
    gateway, speaks = request.gateway, True
    try:
        gateway.agent.router.check_outputs(("text", "audio"))
    except ConfigurationError:
        speaks = False
    return json_response(
        {
            "user": request.user,
            "voice": gateway.voice is not None,
            "speech": speaks,
            "library": await request.library_owner() is not None,
        }
    )


async def conversations(request: GatewayRequest) -> Response:
    after = request.connection.query_params.get("after")
    try:
        page = await request.gateway.store.maintenance.sessions(user=request.user, after=after)
    except ConfigurationError:
        if after is None:
            raise
        raise RequestRefused("bad_request", "after takes the `next` of the page before.") from None
    return json_response({"conversations": [*map(_listed, page.items)], "next": page.next})


def _listed(summary: SessionSummary | None) -> dict[str, object] | None:
    """A conversation as a user sees it. Its metadata and its cost are the application's own."""
    return {name: getattr(summary, name) for name in _LISTED} if summary else None


async def history(request: GatewayRequest) -> Response:
    """The latest messages, or those before the index `before`.

    System messages are left out, because they are the application's own.
    """
    session, query = await request.session(), request.connection.query_params
    # Read first, so that messages which are not said to be busy are never those of half a turn.
    summary = await session.info()
    earlier = [message for message in await session.messages() if message.role != "system"]
    earlier = earlier[: whole_number(query, "before")]
    messages = earlier[-_MESSAGES_A_PAGE:]
    assets = await session.assets.find(part.key for message in messages for part in message.media)
    stored, ids = await session.history(), {message.id for message in messages}
    return json_response(
        {
            "conversation": _listed(summary),
            "messages": [
                m.model_dump(exclude=_PROVIDER_STATE, exclude_none=True) for m in messages
            ],
            "start": len(earlier) - len(messages),
            "details": {
                row.message.id: {
                    "trace_id": row.trace_id,
                    "finish_reason": row.finish_reason,
                    "withdrawn": row.withdrawn,
                }
                for row in stored.rows
                if row.message.id in ids
            },
            "assets": {key: asset_with_url(request, asset) for key, asset in assets.items()},
            "pending": await session.pending(),
            "deferred": list(stored.deferred),
            "failure": await _failure(session, stored),
            "received": [key for key in query.getlist("sent") if stored.has_received(key)],
        }
    )


async def rename(request: GatewayRequest) -> Response:
    session = await request.session()
    await session.update(title=(await request.form(TitleForm)).title)
    return json_response(_listed(await session.info()))


async def rewind(request: GatewayRequest) -> Response:
    request.take_slot()  # it waits for a turn that is running
    session, form = await request.session(), await request.form(RewindForm)
    return _erased(await session.rewind(form.message_id, erase=form.erase))


async def fork(request: GatewayRequest) -> Response:
    session, form = await request.session(), await request.form(ForkForm)
    target = await request.session(form.id)
    if await session.info() is None:
        raise RequestRefused("not_found", "There is no such conversation to fork.")
    request.gateway.user_limits.turns.take(request.user)  # it copies the whole log
    await session.fork(target.id, before=form.before)
    return json_response(_listed(await target.info()), 201)


async def note_failure(session: Session, code: str, request_id: str) -> None:
    """Keep why the last message has no whole answer, for a client that comes back later.

    The error's text is not kept, because it may quote what the user erases afterwards.
    """
    with suppress(MultimodalKitError):  # the turn's own error matters more
        history = await session.history()
        if history.rows:  # or else it was deleted, and writing would bring it back
            failure = [history.rows[-1].message.id, code, request_id]
            await session.set_state(_FAILURE, json.dumps(failure))


async def _failure(session: Session, history: HistoryView) -> dict[str, str] | None:
    if noted := await session.get_state(_FAILURE):
        after, code, request_id = json.loads(noted)
        if history.rows and history.rows[-1].message.id == after:
            return {"code": code, "request_id": request_id}
    return None


# The library.


async def library(request: GatewayRequest) -> Response:
    home = await _library(request)
    keys, start = (
        await home.list_keys(),
        whole_number(request.connection.query_params, "after") or 0,
    )
    end = start + _ASSETS_A_PAGE
    found = await home.find(keys[start:end])
    return json_response(
        {
            "assets": [
                asset_with_url(request, asset)
                for key in keys[start:end]
                if (asset := found.get(key))
            ],
            "aliases": await home.aliases(),
            "next": end if end < len(keys) else None,
        }
    )


async def upload_to_library(request: GatewayRequest) -> Response:
    request.take_slot()
    home = await _library(request, editing=True)
    file = await request.file(alias=request.connection.query_params.get("alias"))
    return json_response(asset_with_url(request, await home.add(file)), 201)


async def delete_from_library(request: GatewayRequest) -> Response:
    home = await _library(request, editing=True)
    return _erased(await home.delete(request.connection.path_params["key"]))


async def _library(request: GatewayRequest, *, editing: bool = False) -> AssetRegistry:
    """A library may be a whole team's, so the right to see it is not the right to change it."""
    if (owner := await request.library_owner()) is None:
        raise RequestRefused("not_found", "You have no library.")
    may_edit = request.gateway.may_edit_library or (lambda user: False)
    if editing and not await maybe_await(may_edit(request.user)):
        raise RequestRefused("refused", "You may not change the library (may_edit_library).")
    return request.gateway.store.library(owner)


# Files.


async def upload(request: GatewayRequest) -> Response:
    request.take_slot()
    session = await request.session()
    return json_response(
        asset_with_url(request, await session.assets.add(await request.file())), 201
    )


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
    asset = await asset_for_token(gateway, request.path_params["token"])
    query = request.query_params
    side, page = _thumbnail_side(query, asset), whole_number(query, "page")
    response = await media_response(
        request, asset, thumbnail=side, page=1 if page is None else page
    )
    if response.status_code == 404:
        raise RequestRefused("not_found", "There is no picture of this file, or of this page.")
    return response


def _thumbnail_side(query: QueryParams, asset: Asset) -> int | None:
    if query.get("thumbnail") == "full":
        return full_side(asset) or _THUMBNAIL_SIDES[-1]
    side = whole_number(query, "thumbnail")
    if side is not None and side not in _THUMBNAIL_SIDES:
        sides = ", ".join(map(str, _THUMBNAIL_SIDES))
        raise RequestRefused("bad_request", f"thumbnail is one of {sides} and full.")
    return side


async def asset_for_token(gateway: GatewayState, token: str) -> Asset:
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

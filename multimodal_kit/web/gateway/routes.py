"""The routes that start and stop turns."""

import asyncio
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, closing, suppress
from typing import TYPE_CHECKING, BinaryIO
from urllib.parse import quote

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from multimodal_kit import media
from multimodal_kit._spool import spool
from multimodal_kit._tasks import cancel_and_wait, uninterrupted
from multimodal_kit.agent import RunOptions, TurnStream
from multimodal_kit.assets import Asset, Erasure, Media
from multimodal_kit.errors import ConfigurationError, MissingExtraError
from multimodal_kit.events import AssetAdded, AudioDelta, Degraded, Event, TurnEnd, TurnStart
from multimodal_kit.limits import MB
from multimodal_kit.messages import AssetInfo, Degradation
from multimodal_kit.sessions import Session
from multimodal_kit.web.admission import Refusal, described, failure_response, number
from multimodal_kit.web.gateway.context import GatewayRequest, json_response
from multimodal_kit.web.gateway.forms import ResumeForm, StreamForm, TurnForm, prompt_of
from multimodal_kit.web.serving import Signer, media_response, until_disconnect

if TYPE_CHECKING:
    from multimodal_kit.web.gateway.app import Gateway


_AHEAD = 64  # unsent events at which the turn waits for its client
_HEADERS = {
    "content-type": "application/x-ndjson",
    "cache-control": "no-store, no-transform",
    "content-encoding": "identity",  # compressing middleware would hold events back
    "x-accel-buffering": "no",
    "x-content-type-options": "nosniff",
}
Item = Event | Exception | None
"""An exception or `None` is the last."""


def line(event: BaseModel) -> str:
    """JSON without the characters that some readers take for a line's end."""
    text = event.model_dump_json()
    for separator in "" if text.isascii() else "\x85\u2028\u2029":
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text


class Relay(Response):
    """The turn runs in a task of its own, so that it can outlast its client."""

    def __init__(self, events: AsyncGenerator[Event, None], visit: GatewayRequest) -> None:
        self.init_headers(_HEADERS)
        self._events, self._request_id = events, visit.request_id
        self._limits, self._finish = visit.gateway.limits, visit.gateway.finish_turns
        self._queue = asyncio.Queue[Item](_AHEAD)
        self._ended = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        turn = asyncio.create_task(self._run())
        try:
            with suppress(OSError):  # the client has left, or has stopped reading
                await until_disconnect(receive, self._write(scope, receive, send))
            while self._finish and not self._ended:
                self._lines(await self._take())  # for nobody, but a failure is still logged
        finally:
            await cancel_and_wait([turn])

    async def _run(self) -> None:
        last = None
        try:
            async with aclosing(self._events):
                async for event in self._events:
                    await self._queue.put(event)
        except Exception as error:
            last = error
        await self._queue.put(last)

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def deliver(message: Message) -> None:
            async with asyncio.timeout(self._limits.client_timeout):
                await send(message)

        items = await self._opening()
        if items and isinstance(items[-1], Exception) and all(map(_is_preamble, items[:-1])):
            await failure_response(items[-1], self._request_id)(scope, receive, deliver)
            return
        await deliver({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        while True:
            # A space before JSON changes nothing, so each line is still an event.
            body = self._lines(items) if items else b" "
            await deliver(
                {"type": "http.response.body", "body": body, "more_body": not self._ended}
            )
            if self._ended:
                return
            items = []
            with suppress(TimeoutError):
                async with asyncio.timeout(self._limits.keep_alive):
                    items = await self._take()

    async def _opening(self) -> list[Item]:
        """Wait a little for the model's first output, so that a failure can have its status."""
        items: list[Item] = []
        with suppress(TimeoutError):
            async with asyncio.timeout(self._limits.keep_alive):
                while all(map(_is_preamble, items)):
                    items += await self._take()
        return items

    async def _take(self) -> list[Item]:
        """All that is waiting, and at least one item."""
        items = [await self._queue.get()]
        items += [self._queue.get_nowait() for _ in range(self._queue.qsize())]
        self._ended = not isinstance(items[-1], BaseModel)
        return items

    def _lines(self, items: list[Item]) -> bytes:
        events = (described(x, self._request_id) if isinstance(x, Exception) else x for x in items)
        return "".join([f"{line(event)}\n" for event in events if event is not None]).encode()


def _is_preamble(item: Item) -> bool:
    return isinstance(item, TurnStart | AssetAdded | Degraded)


_RATE = 24_000
_CHUNK = _RATE  # bytes: half a second


async def turn_events(stream: TurnStream, *, spoken: bool) -> AsyncGenerator[Event, None]:
    """Speech that arrived whole is played just before `TurnEnd`, when the session is free."""
    streamed, speaking = set[str](), False
    async with stream:
        async for event in stream:
            if isinstance(event, AudioDelta):
                speaking = True
            elif speaking and isinstance(event, AssetAdded) and _is_speech(event.asset):
                streamed.add(event.asset.key)
                speaking = False
            elif spoken and isinstance(event, TurnEnd) and event.finish_reason != "abort":
                for asset in event.reply.assets:
                    if _is_speech(asset.info) and asset.key not in streamed:
                        async with aclosing(_played(asset)) as deltas:
                            async for delta in deltas:
                                yield delta
            yield event


def _is_speech(asset: AssetInfo) -> bool:
    return asset.kind == "audio" and asset.tool == "model"


async def _played(asset: Asset) -> AsyncGenerator[Event, None]:
    try:
        async with asset.open() as file:
            with closing(_chunks(file)) as chunks:
                while pcm := await uninterrupted(asyncio.to_thread(next, chunks, b"")):
                    yield AudioDelta(data=pcm, sample_rate=_RATE)
    except MissingExtraError as error:
        reason = f"The speech is stored, but was not streamed. {error}"
        yield Degraded(degradation=Degradation(kind="fallback", reason=reason, key=asset.key))


def _chunks(file: BinaryIO) -> Generator[bytes, None, None]:
    pcm = b""
    for piece in media.decode_audio(file, sample_rate=_RATE):
        pcm += piece
        if len(pcm) >= _CHUNK:
            yield pcm
            pcm = b""
    yield pcm


async def stream(visit: GatewayRequest) -> Response:
    visit.take_slot()
    form = await visit.form(StreamForm)
    session = await visit.session(form.conversation_id)
    prompt = await prompt_of(form.parts, session, visit.gateway.limits)
    turn = visit.gateway.agent.stream(prompt, session=session, **await _options(visit, form))
    return _relayed(visit, form, session, turn)


async def resume(visit: GatewayRequest) -> Response:
    visit.take_slot()
    form = await visit.form(ResumeForm)
    session = await visit.session(form.conversation_id)
    turn = visit.gateway.agent.resume_stream(session, form.decisions, **await _options(visit, form))
    return _relayed(visit, form, session, turn)


async def abort(visit: GatewayRequest) -> Response:
    return json_response({"aborted": abort_turns(visit, (await visit.session()).id)})


def abort_turns(visit: GatewayRequest, conversation: str | None) -> int:
    """Stop this worker's turns and calls in one of the user's conversations, or of them all."""
    turns = [
        turn
        for turn, session in visit.gateway.running.items()
        if session.user == visit.user and conversation in (None, session.id)
    ]
    for turn in turns:
        turn.abort()
    return len(turns)


async def _options(visit: GatewayRequest, form: TurnForm) -> RunOptions:
    try:
        visit.gateway.agent.router.check_outputs(form.output_modalities)
    except ConfigurationError as error:  # here it is the client's mistake, not the server's
        raise Refusal("bad_request", str(error)) from None
    return RunOptions(
        deps=await visit.deps(),
        output_modalities=form.output_modalities,
        request_id=visit.request_id,
        idempotency_key=form.idempotency_key,
    )


def _relayed(visit: GatewayRequest, form: TurnForm, session: Session, turn: TurnStream) -> Response:
    visit.gateway.allowances.turns.take(visit.user)
    visit.track(turn, session)
    return Relay(turn_events(turn, spoken="audio" in form.output_modalities), visit)


_SIDES = (128, 256, 512, 1024, 2048)  # each one that is asked for is kept


async def upload(visit: GatewayRequest) -> Response:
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


async def link(visit: GatewayRequest) -> Response:
    session = await visit.session()
    return json_response(
        linked(visit, await session.assets.get(visit.connection.path_params["key"]))
    )


def linked(visit: GatewayRequest, asset: Asset) -> dict[str, object]:
    root = quote(visit.connection.scope.get("root_path", "").rstrip("/"))
    return {"asset": asset.info, "url": root + visit.gateway.media_path(asset)}


def signed_path(signer: Signer, asset: Asset, seconds: float) -> str:
    home = asset.registry.namespace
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


_PAGE = 200  # messages
_PROVIDER_STATE = {"parts": {"__all__": {"echo"}}}


async def user(visit: GatewayRequest) -> Response:
    return json_response({"user": visit.user, "voice": visit.gateway.voice is not None})


async def conversations(visit: GatewayRequest) -> Response:
    after = visit.connection.query_params.get("after")
    try:
        page = await visit.gateway.store.maintenance.sessions(user=visit.user, after=after)
    except ConfigurationError:
        if after is None:
            raise
        raise Refusal("bad_request", "after takes the `next` of the page before.") from None
    fields = "id", "created_at", "updated_at", "turns", "busy"
    found = [{name: getattr(summary, name) for name in fields} for summary in page.items]
    return json_response({"conversations": found, "next": page.next})


async def history(visit: GatewayRequest) -> Response:
    """The latest messages, or those before an index. System messages are the application's own."""
    session = await visit.session()
    earlier = [message for message in await session.messages() if message.role != "system"]
    earlier = earlier[: number(visit.connection.query_params, "before")]
    messages = earlier[-_PAGE:]
    assets = await session.assets.find(part.key for message in messages for part in message.media)
    return json_response(
        {
            "messages": [
                m.model_dump(exclude=_PROVIDER_STATE, exclude_none=True) for m in messages
            ],
            "start": len(earlier) - len(messages),
            "assets": {key: linked(visit, asset) for key, asset in assets.items()},
            "pending": await session.pending(),
        }
    )


async def delete_asset(visit: GatewayRequest) -> Response:
    session = await visit.session()
    return _erased(await session.assets.delete(visit.connection.path_params["key"]))


async def delete_conversation(visit: GatewayRequest) -> Response:
    session = await visit.session()
    abort_turns(visit, session.id)
    return _erased(await session.delete())


async def delete_user(visit: GatewayRequest) -> Response:
    abort_turns(visit, None)
    return _erased(await visit.gateway.store.delete_user(visit.user))


def _erased(erasure: Erasure) -> Response:
    return json_response({"assets": erasure.assets, "pending_at_providers": len(erasure.pending)})

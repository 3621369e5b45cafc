"""The routes that start, resume and abort turns, and the stream of events that answers them.

Events go out as lines of JSON. The status is held back until the model's first output, so an early
failure still gets a real HTTP error. A short queue stands between the turn and the client, so a
slow reader slows the turn and does not fill memory.
"""

import asyncio
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, closing, suppress
from typing import BinaryIO

from pydantic import BaseModel
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from multimodal_kit import media
from multimodal_kit._tasks import cancel_and_wait, in_daemon_thread, uninterrupted
from multimodal_kit.agent import RunOptions, TurnStream
from multimodal_kit.assets import Asset
from multimodal_kit.errors import ConfigurationError, MissingExtraError
from multimodal_kit.events import AssetAdded, AudioDelta, Degraded, Event, TurnEnd, TurnStart
from multimodal_kit.messages import AssetInfo, Degradation
from multimodal_kit.sessions import Session
from multimodal_kit.web.admission import RequestRefused, error_event, failure_response
from multimodal_kit.web.gateway.context import GatewayRequest, json_response
from multimodal_kit.web.gateway.forms import ResumeForm, StreamForm, TurnForm, prompt_of
from multimodal_kit.web.serving import until_disconnect

_MAX_UNSENT = 64  # unsent events at which the turn waits for its client
_HEADERS = {
    "content-type": "application/x-ndjson",
    "cache-control": "no-store, no-transform",
    "content-encoding": "identity",  # compressing middleware would hold events back
    "x-accel-buffering": "no",
    "x-content-type-options": "nosniff",
}
_RATE = 24_000
_CHUNK = _RATE  # bytes: half a second
_Item = Event | Exception | None
"""What is queued for the client. An exception, or `None` for success, ends the stream."""


# The routes.


async def stream(request: GatewayRequest) -> Response:
    request.take_slot()
    form = await request.form(StreamForm)
    session = await request.session(form.conversation_id)
    prompt = await prompt_of(form.parts, session, request.gateway.limits)
    turn = request.gateway.agent.stream(prompt, session=session, **await _options(request, form))
    return _respond(request, form, session, turn)


async def resume(request: GatewayRequest) -> Response:
    request.take_slot()
    form = await request.form(ResumeForm)
    session = await request.session(form.conversation_id)
    turn = request.gateway.agent.resume_stream(
        session, form.decisions, approvals_only=True, **await _options(request, form)
    )
    return _respond(request, form, session, turn)


async def abort(request: GatewayRequest) -> Response:
    return json_response({"aborted": await request.gateway.running.abort(await request.session())})


async def _options(request: GatewayRequest, form: TurnForm) -> RunOptions:
    try:
        request.gateway.agent.router.check_outputs(form.output_modalities)
    except ConfigurationError as error:  # here it is the client's mistake, not the server's
        raise RequestRefused("bad_request", str(error)) from None
    return RunOptions(
        deps=await request.deps(),
        output_modalities=form.output_modalities,
        request_id=request.request_id,
        idempotency_key=form.idempotency_key,
    )


def _respond(
    request: GatewayRequest, form: TurnForm, session: Session, turn: TurnStream
) -> Response:
    request.gateway.user_limits.turns.take(request.user)
    request.track(turn, session)
    return TurnResponse(turn_events(turn, spoken="audio" in form.output_modalities), request)


# Sending a turn's events.


class TurnResponse(Response):
    """Streams a turn's events. The turn runs in a task of its own, so that it can outlast its client."""

    def __init__(self, events: AsyncGenerator[Event, None], request: GatewayRequest) -> None:
        self.init_headers(_HEADERS)
        self._events, self._request_id = events, request.request_id
        self._limits, self._finish = request.gateway.limits, request.gateway.finish_turns
        self._queue = asyncio.Queue[_Item](_MAX_UNSENT)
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

        items = await self._first_items()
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

    async def _first_items(self) -> list[_Item]:
        """Wait a little for the model's first output, so that a failure can have its status."""
        items: list[_Item] = []
        with suppress(TimeoutError):
            async with asyncio.timeout(self._limits.keep_alive):
                while all(map(_is_preamble, items)):
                    items += await self._take()
        return items

    async def _take(self) -> list[_Item]:
        """All that is waiting, and at least one item."""
        items = [await self._queue.get()]
        items += [self._queue.get_nowait() for _ in range(self._queue.qsize())]
        self._ended = not isinstance(items[-1], BaseModel)
        return items

    def _lines(self, items: list[_Item]) -> bytes:
        events = (
            error_event(x, self._request_id) if isinstance(x, Exception) else x for x in items
        )
        return "".join([f"{json_line(event)}\n" for event in events if event is not None]).encode()


def _is_preamble(item: _Item) -> bool:
    """Whether an event can come before the model has given anything."""
    return isinstance(item, TurnStart | AssetAdded | Degraded)


def json_line(event: BaseModel) -> str:
    """An event's JSON, with the characters escaped that some readers take for the end of a line."""
    text = event.model_dump_json()
    for separator in "" if text.isascii() else "\x85\u2028\u2029":
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text


# Streaming speech that arrived whole.


async def turn_events(stream: TurnStream, *, spoken: bool) -> AsyncGenerator[Event, None]:
    """A turn's events, with `AudioDelta`s added for speech that the model did not stream.

    They come just before `TurnEnd`, when the turn has already freed its session.
    """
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
                        async with aclosing(_speech_deltas(asset)) as deltas:
                            async for delta in deltas:
                                yield delta
            yield event


def _is_speech(asset: AssetInfo) -> bool:
    return asset.kind == "audio" and asset.tool == "model"


async def _speech_deltas(asset: Asset) -> AsyncGenerator[Event, None]:
    try:
        async with asset.open() as file:
            with closing(_chunks(file)) as chunks:
                while pcm := await uninterrupted(in_daemon_thread(lambda: next(chunks, b""))):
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

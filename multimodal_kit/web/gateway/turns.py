"""The routes that start, resume, follow and abort turns, and the stream of events that answers them.

Events go out as lines of JSON. The status is held back until the model's first output, so an early
failure still gets a real HTTP error. A short queue stands between the turn and the client, so a
slow reader slows the turn and does not fill memory.
"""

import asyncio
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, closing, suppress
from typing import Any, BinaryIO, TypeVar

from pydantic import BaseModel
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from multimodal_kit import media
from multimodal_kit._tasks import cancel_and_wait, in_daemon_thread, uninterrupted
from multimodal_kit.agent import Agent, RunContext, RunOptions, TurnStream
from multimodal_kit.assets import Asset
from multimodal_kit.context import HistoryView
from multimodal_kit.errors import ConfigurationError, MissingExtraError, ToolError
from multimodal_kit.events import (
    AssetAdded,
    AudioDelta,
    Degraded,
    Event,
    PartialOutput,
    ToolFinished,
    TurnEnd,
    TurnError,
    TurnStart,
)
from multimodal_kit.messages import AssetInfo, Degradation
from multimodal_kit.sessions import Session
from multimodal_kit.web.admission import RequestRefused, error_event, failure_response
from multimodal_kit.web.gateway.context import GatewayRequest, GatewayState, TurnFeed, json_response
from multimodal_kit.web.gateway.forms import ResultForm, ResumeForm, StreamForm, TurnForm, prompt_of
from multimodal_kit.web.gateway.records import note_failure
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
_AnyTurnForm = TypeVar("_AnyTurnForm", bound=TurnForm)
_Item = Event | Exception | None
"""What is queued for the client. An exception, or `None` for success, ends the stream."""


# The routes.


async def stream(request: GatewayRequest) -> Response:
    form, session, agent, options = await _admitted(request, StreamForm)
    prompt = await prompt_of(form.parts, session, request.gateway.limits)
    return _respond(request, form, session, agent.stream(prompt, session=session, **options))


async def retry(request: GatewayRequest) -> Response:
    """Go on from where history stands, as after a failure or a rewind."""
    form, session, agent, options = await _admitted(request, TurnForm)
    return _respond(request, form, session, agent.stream(session=session, **options))


async def resume(request: GatewayRequest) -> Response:
    form, session, agent, options = await _admitted(request, ResumeForm)
    turn = agent.resume_stream(session, form.decisions, approvals_only=True, **options)
    return _respond(request, form, session, turn)


async def follow(request: GatewayRequest) -> Response:
    """The events of the turn that this worker is running in the conversation, from its start."""
    feed = request.gateway.feeds.get((await request.session()).namespace)
    if feed is None:
        return Response(None, 204, {"cache-control": "no-store"})
    request.take_slot()
    return TurnResponse(feed.events(), request, finish=False)


async def abort(request: GatewayRequest) -> Response:
    return json_response({"aborted": await request.gateway.running.abort(await request.session())})


async def _admitted(
    request: GatewayRequest, kind: type[_AnyTurnForm]
) -> tuple[_AnyTurnForm, Session, Agent[Any], RunOptions]:
    request.take_slot()
    form = await request.form(kind)
    session = await request.session(form.conversation_id)
    agent = await request.agent(session)
    try:
        agent.router.check_outputs(form.output_modalities)
    except ConfigurationError as error:  # here it is the client's mistake, not the server's
        raise RequestRefused("bad_request", str(error)) from None
    options = RunOptions(
        deps=await request.deps(),
        output_modalities=form.output_modalities,
        request_id=request.request_id,
        idempotency_key=form.idempotency_key,
    )
    return form, session, agent, options


def _respond(
    request: GatewayRequest, form: TurnForm, session: Session, turn: TurnStream
) -> Response:
    request.gateway.user_limits.turns.take(request.user)
    spoken = "audio" in form.output_modalities
    return TurnResponse(shared(turn, request, session, spoken=spoken), request)


# The result of a deferred call.


def result_path(gateway: GatewayState, run: RunContext, seconds: float) -> str:
    """The token names the call's message too, because a provider may give a call's id again."""
    message_id = _last_response_id(run.turn.history)
    if run.call_id is None or message_id is None:
        raise ConfigurationError("result_path takes the RunContext that a tool was given.")
    claims = ["result", run.user, run.session.id, message_id, run.call_id]
    return "/results/" + gateway.signer.sign(claims, seconds)


def result_grant(gateway: GatewayState, token: str) -> list[str]:
    """The user, conversation, message and call for which a token was made."""
    match gateway.signer.verify(token):
        case ["result", *grant]:
            return grant
    raise RequestRefused("refused", "This address for a result has expired or is not valid.")


async def late_result(
    request: GatewayRequest, conversation: str, message_id: str, call_id: str
) -> Response:
    request.take_slot()
    session = await request.session(conversation)
    history = await session.history()
    if _last_response_id(history) != message_id or call_id not in history.open_calls:
        raise RequestRefused(
            "history",
            "The call has its result already, or the conversation has gone on without it.",
        )
    results = {call_id: await _result_in(request, session)}
    agent, deps = await request.agent(session), await request.deps()
    turn = agent.resume_stream(session, results, deps=deps, request_id=request.request_id)
    return _ResultResponse(shared(turn, request, session), request)


def _last_response_id(history: HistoryView) -> str | None:
    responses = (row.message for row in reversed(history.rows) if row.message.role == "assistant")
    return next((message.id for message in responses), None)


async def _result_in(request: GatewayRequest, session: Session) -> object:
    """A JSON body is a form, and any other is the file itself."""
    if not request.connection.headers.get("content-type", "").startswith("application/json"):
        return await request.file()
    form = await request.form(ResultForm)
    if form.parts is None:
        return ToolError(form.error)
    inputs = await prompt_of(form.parts, session, request.gateway.limits)
    texts = [item for item in inputs if isinstance(item, str)]
    return "\n".join(texts) if len(texts) == len(inputs) else inputs


class _ResultResponse(Response):
    """Answers as soon as the result is stored, and then runs the rest of the turn.

    The sender is a job, which need not wait for the model and may not read what the model says.
    """

    def __init__(self, events: AsyncGenerator[Event, None], request: GatewayRequest) -> None:
        super().__init__(None, 202, {"cache-control": "no-store"})
        self._events, self._request_id = events, request.request_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events):
            async for event in self._events:
                if isinstance(event, ToolFinished):
                    break
            else:
                raise RequestRefused("session_busy", "The turn was stopped. Send the result again.")
            with suppress(OSError):
                await super().__call__(scope, receive, send)
            try:
                async for _ in self._events:
                    pass
            except Exception as error:
                error_event(error, self._request_id)  # which logs the server's own faults


# What other clients of the conversation learn of a turn.


async def shared(
    stream: TurnStream, request: GatewayRequest, session: Session, *, spoken: bool = False
) -> AsyncGenerator[Event, None]:
    """A turn's events. Other clients can follow or abort it, and learn later that it failed."""
    request.track(stream, session)
    feeds, feed, code = request.gateway.feeds, TurnFeed(), "cancelled"
    try:
        async with aclosing(turn_events(stream, spoken=spoken)) as events:
            async for event in events:
                if isinstance(event, TurnStart):  # from here on it holds the session
                    feeds[session.namespace] = feed
                if not isinstance(event, AudioDelta | PartialOutput):  # these are large
                    feed.add(event)
                yield event
    except Exception as error:
        code = TurnError.of(error).code
        if stream.turn.has_input:
            await note_failure(session, code, request.request_id)
        raise
    finally:
        if not feed.has_ended:
            feed.add(TurnError(code=code, message="The turn did not finish."))
        if feeds.get(session.namespace) is feed:
            del feeds[session.namespace]


# Sending a turn's events.


class TurnResponse(Response):
    """Streams a turn's events. The turn runs in a task of its own, so that it can outlast its client."""

    def __init__(
        self, events: AsyncGenerator[Event, None], request: GatewayRequest, *, finish: bool = True
    ) -> None:
        """Without `finish`, the events are dropped when the client leaves, whatever `finish_turns` is."""
        self.init_headers(_HEADERS)
        self._events, self._request_id = events, request.request_id
        self._limits, self._finish = request.gateway.limits, finish and request.gateway.finish_turns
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
        if items and isinstance(items[-1], Exception) and all(map(is_preamble, items[:-1])):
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
                while all(map(is_preamble, items)):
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


def is_preamble(item: _Item) -> bool:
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

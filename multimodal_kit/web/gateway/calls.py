"""A spoken conversation over a WebSocket.

A browser cannot put credentials in a socket's headers, and an address would be logged. So a client
asks for a ticket over HTTP, and sends it as the socket's first message.
"""

import asyncio
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BaseModel, Field, RootModel
from starlette.responses import Response
from starlette.websockets import WebSocket, WebSocketDisconnect

from multimodal_kit._value import Value
from multimodal_kit.errors import MultimodalKitError
from multimodal_kit.events import TurnError, TurnStart
from multimodal_kit.web.admission import Refusal, described, from_client, masked
from multimodal_kit.web.gateway.context import REQUEST_ID, GatewayRequest, json_response
from multimodal_kit.web.gateway.forms import Decisions, Part, parsed, prompt_of
from multimodal_kit.web.gateway.routes import line
from multimodal_kit.web.serving import race

if TYPE_CHECKING:
    from multimodal_kit.voice import VoiceSession
    from multimodal_kit.web.gateway.app import Gateway

_TICKET_SECONDS = 30
_START_SECONDS = 10  # for which a socket may stay without a ticket
_NORMAL, _POLICY, _FAULT = 1000, 1008, 1011


class Start(Value):
    type: Literal["start"]
    ticket: str = Field(repr=False)
    sample_rate: int = Field(16_000, ge=8_000, le=192_000)


class Typed(Value):
    type: Literal["send", "attach"]
    parts: list[Part]


class Played(Value):
    type: Literal["played"]
    reply: int
    seconds: float = Field(ge=0, allow_inf_nan=False)


class Resume(Value):
    type: Literal["resume"]
    decisions: Decisions


class Button(Value):
    type: Literal["press", "release", "interrupt"]


Command = RootModel[Annotated[Typed | Played | Resume | Button, Field(discriminator="type")]]


async def ticket(visit: GatewayRequest) -> Response:
    claims = ["voice", visit.user, (await visit.session()).id]
    return json_response({"ticket": visit.gateway.signer.sign(claims, _TICKET_SECONDS)})


async def answer(gateway: "Gateway", socket: WebSocket) -> None:
    request_id = socket.scope[REQUEST_ID]
    call, code = _Call(gateway, socket), _NORMAL
    with suppress(WebSocketDisconnect):
        await socket.accept(headers=[(b"x-request-id", request_id.encode())])
        try:
            await call.run()
        except WebSocketDisconnect:
            raise
        except Exception as error:
            code = _POLICY if isinstance(error, Refusal) else _FAULT
            await call.send(described(error, request_id))
        await socket.close(code)


class _Call:
    _visit: GatewayRequest
    _voice: "VoiceSession"

    def __init__(self, gateway: "Gateway", socket: WebSocket) -> None:
        self._gateway, self._socket, self._limits = gateway, socket, gateway.limits
        self._aborted = asyncio.Event()

    def abort(self) -> None:
        self._aborted.set()

    async def run(self) -> None:
        gateway = self._gateway
        start = parsed(Start, await self._receive(_START_SECONDS), self._limits)
        match gateway.signer.verify(start.ticket):
            case ["voice", user, conversation] if gateway.voice:
                gateway.allowances.requests.take(user)
            case _:
                raise Refusal(
                    "refused", "This ticket has expired or is not valid. Ask for another."
                )
        with ExitStack() as held:
            self._visit = visit = GatewayRequest(gateway, self._socket, user, held)
            visit.take_slot()
            session = await visit.session(conversation)
            visit.track(self, session)
            self._voice = gateway.voice(
                gateway.agent, session, sample_rate=start.sample_rate, deps=await visit.deps()
            )
            async with self._voice:
                listening = self._listen(start.sample_rate)
                await race(listening, self._speak(), self._aborted.wait(), self._time_out())

    async def send(self, event: BaseModel) -> None:
        try:
            async with asyncio.timeout(self._limits.client_timeout):
                await self._socket.send_text(line(event))
        except (TimeoutError, RuntimeError):  # it does not read, or the server has closed it
            raise WebSocketDisconnect(_POLICY) from None

    async def _time_out(self) -> None:
        await asyncio.sleep(self._limits.max_call_seconds)
        raise self._too_long()

    async def _speak(self) -> None:
        async for event in self._voice:
            if isinstance(event, TurnStart):
                self._gateway.allowances.turns.take(self._visit.user)
            elif isinstance(event, TurnError):
                event = masked(event, self._visit.request_id)
            await self.send(event)

    async def _listen(self, sample_rate: int) -> None:
        seconds = 0.0  # a client can send audio faster than it is spoken
        while True:
            message = await self._receive(self._limits.client_timeout)
            if isinstance(message, bytes):
                seconds += len(message) / 2 / sample_rate
                if seconds > self._limits.max_call_seconds:
                    raise self._too_long()
                await self._voice.feed(message)
                continue
            try:
                await self._obey(message)
            except (Refusal, MultimodalKitError) as error:
                await self.send(described(error, self._visit.request_id))

    async def _obey(self, message: str) -> None:
        command = parsed(Command, message, self._limits).root
        voice = self._voice
        if isinstance(command, Played):
            voice.played(command.reply, command.seconds)
            return
        self._gateway.allowances.requests.take(self._visit.user)
        if isinstance(command, Typed):
            prompt = await prompt_of(command.parts, voice.session, self._limits)
            await (voice.send if command.type == "send" else voice.attach)(prompt)
        elif isinstance(command, Resume):
            await voice.resume(command.decisions)
        else:
            getattr(voice, command.type)()

    async def _receive(self, timeout: float) -> str | bytes:
        message = await from_client(self._socket.receive(), timeout)
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect(_NORMAL)
        data: str | bytes = message.get("text") or message.get("bytes") or b""
        if len(data) > (most := self._limits.max_request_bytes):
            raise Refusal(
                "too_large",
                f"A message is over {most:,} bytes (GatewayLimits.max_request_bytes). Upload large "
                "files first, and send their keys.",
            )
        return data

    def _too_long(self) -> Refusal:
        return Refusal(
            "limit",
            f"A call lasts up to {self._limits.max_call_seconds:g} s "
            "(GatewayLimits.max_call_seconds). Call again to carry on.",
        )

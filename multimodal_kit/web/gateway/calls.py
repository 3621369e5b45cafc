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
from multimodal_kit.web.admission import RequestRefused, error_event, masked, within_timeout
from multimodal_kit.web.gateway.context import (
    REQUEST_ID,
    GatewayRequest,
    GatewayState,
    json_response,
)
from multimodal_kit.web.gateway.forms import Decisions, InputPart, parsed, prompt_of
from multimodal_kit.web.gateway.turns import json_line
from multimodal_kit.web.serving import race

if TYPE_CHECKING:
    from multimodal_kit.voice import VoiceSession

_TICKET_SECONDS = 30
_START_SECONDS = 10  # for which a socket may stay without a ticket
_NORMAL, _POLICY, _FAULT = 1000, 1008, 1011


class StartCommand(Value):
    type: Literal["start"]
    ticket: str = Field(repr=False)
    sample_rate: int = Field(16_000, ge=8_000, le=192_000)


class SendCommand(Value):
    type: Literal["send", "attach"]
    parts: list[InputPart]


class PlayedCommand(Value):
    type: Literal["played"]
    reply: int
    seconds: float = Field(ge=0, allow_inf_nan=False)


class ResumeCommand(Value):
    type: Literal["resume"]
    decisions: Decisions


class ButtonCommand(Value):
    type: Literal["press", "release", "interrupt"]


Command = RootModel[
    Annotated[
        SendCommand | PlayedCommand | ResumeCommand | ButtonCommand, Field(discriminator="type")
    ]
]


async def ticket(request: GatewayRequest) -> Response:
    claims = ["voice", request.user, (await request.session()).id]
    return json_response({"ticket": request.gateway.signer.sign(claims, _TICKET_SECONDS)})


async def answer(gateway: GatewayState, socket: WebSocket) -> None:
    request_id = socket.scope[REQUEST_ID]
    call, code = _VoiceCall(gateway, socket), _NORMAL
    with suppress(WebSocketDisconnect):
        await socket.accept(headers=[(b"x-request-id", request_id.encode())])
        try:
            await call.run()
        except WebSocketDisconnect:
            raise
        except Exception as error:
            code = _POLICY if isinstance(error, RequestRefused) else _FAULT
            await call.send(error_event(error, request_id))
        await socket.close(code)


class _VoiceCall:
    _request: GatewayRequest
    _voice: "VoiceSession"

    def __init__(self, gateway: GatewayState, socket: WebSocket) -> None:
        self._gateway, self._socket, self._limits = gateway, socket, gateway.limits
        self._aborted = asyncio.Event()

    def abort(self) -> None:
        self._aborted.set()

    async def run(self) -> None:
        gateway = self._gateway
        start = parsed(StartCommand, await self._receive(_START_SECONDS), self._limits)
        match gateway.signer.verify(start.ticket):
            case ["voice", user, conversation] if gateway.voice:
                gateway.user_limits.requests.take(user)
            case _:
                raise RequestRefused(
                    "refused", "This ticket has expired or is not valid. Ask for another."
                )
        with ExitStack() as cleanup:
            self._request = request = GatewayRequest(gateway, self._socket, user, cleanup)
            request.take_slot()
            session = await request.session(conversation)
            request.track(self, session)
            self._voice = gateway.voice(
                await request.agent(session),
                session,
                sample_rate=start.sample_rate,
                deps=await request.deps(),
            )
            async with self._voice:
                listening = self._receive_input(start.sample_rate)
                await race(listening, self._send_events(), self._aborted.wait(), self._time_out())

    async def send(self, event: BaseModel) -> None:
        try:
            async with asyncio.timeout(self._limits.client_timeout):
                await self._socket.send_text(json_line(event))
        except (TimeoutError, RuntimeError):  # it does not read, or the server has closed it
            raise WebSocketDisconnect(_POLICY) from None

    async def _time_out(self) -> None:
        await asyncio.sleep(self._limits.max_call_seconds)
        raise self._too_long()

    async def _send_events(self) -> None:
        async for event in self._voice:
            if isinstance(event, TurnStart):
                self._gateway.user_limits.turns.take(self._request.user)
            elif isinstance(event, TurnError):
                event = masked(event, self._request.request_id)
            await self.send(event)

    async def _receive_input(self, sample_rate: int) -> None:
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
                await self._handle(message)
            except (RequestRefused, MultimodalKitError) as error:
                await self.send(error_event(error, self._request.request_id))

    async def _handle(self, message: str) -> None:
        command = parsed(Command, message, self._limits).root
        voice = self._voice
        if isinstance(command, PlayedCommand):
            voice.played(command.reply, command.seconds)
            return
        self._gateway.user_limits.requests.take(self._request.user)
        if isinstance(command, SendCommand):
            prompt = await prompt_of(command.parts, voice.session, self._limits)
            await (voice.send if command.type == "send" else voice.attach)(prompt)
        elif isinstance(command, ResumeCommand):
            await voice.resume(command.decisions)
        else:
            getattr(voice, command.type)()

    async def _receive(self, timeout: float) -> str | bytes:
        message = await within_timeout(self._socket.receive(), timeout)
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect(_NORMAL)
        data: str | bytes = message.get("text") or message.get("bytes") or b""
        if len(data) > (most := self._limits.max_request_bytes):
            raise RequestRefused(
                "too_large",
                f"A message is over {most:,} bytes (GatewayLimits.max_request_bytes). Upload large "
                "files first, and send their keys.",
            )
        return data

    def _too_long(self) -> RequestRefused:
        return RequestRefused(
            "limit",
            f"A call lasts up to {self._limits.max_call_seconds:g} s "
            "(GatewayLimits.max_call_seconds). Call again to carry on.",
        )

"""A turn's events as an NDJSON response."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from pydantic import BaseModel
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from multimodal_kit._tasks import cancel_and_wait
from multimodal_kit.events import AssetAdded, Degraded, Event, TurnStart
from multimodal_kit.web.failures import described, failure_response
from multimodal_kit.web.gateway.visit import Visit
from multimodal_kit.web.serving import until_disconnect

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

    def __init__(self, events: AsyncGenerator[Event, None], visit: Visit) -> None:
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

"""One request and its response, on an owned connection or the application's client."""

import asyncio
import logging
from base64 import b64encode
from collections.abc import AsyncIterator
from contextlib import suppress
from contextvars import ContextVar
from time import monotonic

import httpx

from multimodal_kit.errors import redact
from multimodal_kit.limits import MB
from multimodal_kit.net.pools import Pool

BROKEN = (httpx.HTTPError, httpx.StreamError, OSError)
"""What a failed connection raises. `TimeoutError` is an `OSError`."""

_sending = ContextVar("sending", default=False)


def _hide_signatures(record: logging.LogRecord) -> bool:
    """An httpx client logs each URL whole. This changes only the lines about our requests."""
    if _sending.get():
        record.msg, record.args = redact(record.getMessage()), ()
    return True


logging.getLogger("httpx").addFilter(_hide_signatures)


def basic_auth(url: httpx.URL) -> str:
    """The Authorization header for the name and password in a URL."""
    return "Basic " + b64encode(f"{url.username}:{url.password}".encode()).decode()


class Exchange:
    """`start` it, `read` until that gives no bytes, and always `aclose` it."""

    def __init__(self, request: httpx.Request, carrier: Pool | httpx.AsyncClient) -> None:
        self._request, self._carrier = request, carrier
        self._transport: httpx.AsyncBaseTransport | None = None
        self._response: httpx.Response | None = None
        self._chunks: AsyncIterator[bytes]
        self._reader: asyncio.Task[object] | None = None
        self._waiting_since = 0.0
        self._watchdog: asyncio.TimerHandle | None = None
        self._stalled = self.reused = False

    async def start(self, *, client_auth: bool = True, reuse: bool = True) -> httpx.Response:
        if isinstance(self._carrier, Pool):
            idle = await self._carrier.reuse(self._request.url) if reuse else None
            self.reused = idle is not None
            self._transport = idle or await self._carrier.create(self._request.url)
            response = await self._transport.handle_async_request(self._request)
        else:
            auth = httpx.USE_CLIENT_DEFAULT if client_auth else httpx.Auth()
            token = _sending.set(True)
            try:
                response = await self._carrier.send(
                    self._request, stream=True, follow_redirects=False, auth=auth
                )
            finally:
                _sending.reset(token)
        self._response = response
        self.headers = dict(response.headers.items())
        if "content-encoding" in self.headers or response.is_stream_consumed:
            self._chunks = response.aiter_bytes()
        else:
            assert isinstance(response.stream, httpx.AsyncByteStream)
            self._chunks = aiter(response.stream)
        return response

    def watch(self, seconds: float) -> None:
        """Make a `read` that waits this long raise `TimeoutError`.

        One timer looks in now and then, since setting one for each read would double its cost.
        """
        waited = monotonic() - self._waiting_since if self._reader else 0
        if self._reader and waited >= seconds:
            self._stalled = True
            self._reader.cancel()
        else:
            loop = asyncio.get_running_loop()
            self._watchdog = loop.call_later(seconds - waited, self.watch, seconds)

    async def read(self) -> bytes:
        self._reader = reader = asyncio.current_task()
        self._waiting_since = monotonic()
        try:
            async for chunk in self._chunks:
                if chunk:
                    return chunk
            return b""
        except asyncio.CancelledError:
            if self._stalled and reader and reader.uncancel() == 0:
                raise TimeoutError from None
            raise
        finally:
            self._reader = None

    async def read_all(self, limit: int) -> bytes:
        """The rest of the body; it stops once past `limit`."""
        chunks, size = [], 0
        while size <= limit and (chunk := await self.read()):
            chunks.append(chunk)
            size += len(chunk)
        if size > 4 * MB:  # a large join lets go of the GIL
            return await asyncio.to_thread(b"".join, chunks)
        return b"".join(chunks)

    async def drain(self) -> None:
        """Read what follows a stream's last event, so that the connection can be used again."""
        with suppress(*BROKEN):
            async with asyncio.timeout(0.25):
                await self.read_all(4096)

    async def aclose(self) -> None:
        """A connection with an unread response is closed; any other is kept for the next call."""
        if self._watchdog:
            self._watchdog.cancel()
        try:
            if self._response:
                with suppress(*BROKEN):
                    await self._response.aclose()
        except BaseException:
            self._response = None
            raise
        finally:
            if self._transport and self._response and isinstance(self._carrier, Pool):
                await self._carrier.give_back(self._request.url, self._transport)
            elif self._transport:
                await self._transport.aclose()

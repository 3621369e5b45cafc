"""One request and its response, on an owned connection or the application's client."""

import asyncio
import logging
import ssl
from base64 import b64encode
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from threading import Lock
from time import monotonic
from urllib.request import getproxies, proxy_bypass

import httpx

from multimodal_kit._imports import needs_extra
from multimodal_kit.errors import ConfigurationError, redact
from multimodal_kit.limits import MB
from multimodal_kit.net.connection import Connection

_KEEP_ALIVE = 30.0
_ONE_CONNECTION = httpx.Limits(max_connections=1, keepalive_expiry=_KEEP_ALIVE)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_loading = Lock()


@cache
def _ssl_context(secure: bool) -> ssl.SSLContext:
    # httpx wants a context even for plain HTTP; one that trusts nobody is quick to make.
    return httpx.create_ssl_context() if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def origin(url: httpx.URL) -> tuple[str, bytes, int | None]:
    return url.scheme, url.raw_host, url.port


def route(url: httpx.URL) -> tuple[ssl.SSLContext, httpx.Proxy | None]:
    proxies = {} if url.host in _LOOPBACK else getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    with _loading:
        context = _ssl_context(url.scheme == "https")
    if not proxy or proxy_bypass(url.netloc.decode()):
        return context, None
    try:
        return context, httpx.Proxy(proxy if "://" in proxy else f"http://{proxy}")
    except (ValueError, httpx.InvalidURL):
        raise ConfigurationError(
            "The proxy that HTTPS_PROXY, HTTP_PROXY or ALL_PROXY names is not a URL that httpx "
            "can use. Correct it, or pass an http_client."
        ) from None


class Pool:
    """The idle connections of one loop, by origin."""

    def __init__(self, *, fast: bool = False, direct: bool = False) -> None:
        self._fast, self._direct = fast, direct
        self._routes: dict[object, tuple[ssl.SSLContext, httpx.Proxy | None]] = {}
        self._idle: dict[object, deque[tuple[float, httpx.AsyncBaseTransport]]] = defaultdict(deque)
        self.closed = False

    async def reuse(self, url: httpx.URL) -> httpx.AsyncBaseTransport | None:
        idle = self._idle[origin(url)]
        while idle:
            _, transport = idle.pop()
            if not isinstance(transport, Connection) or transport.reusable:
                return transport
            await transport.aclose()
        return None

    async def create(self, url: httpx.URL) -> httpx.AsyncBaseTransport:
        server = origin(url)
        if server not in self._routes:
            instant = url.scheme == "http" and url.host in _LOOPBACK
            self._routes[server] = route(url) if instant else await asyncio.to_thread(route, url)
        context, proxy = self._routes[server]
        proxy = None if self._direct else proxy
        if not (self._fast or proxy):
            return Connection(url, context, _KEEP_ALIVE)
        if not self._fast:
            return httpx.AsyncHTTPTransport(verify=context, proxy=proxy, limits=_ONE_CONNECTION)
        with needs_extra("fast", "fast=True"):
            from httpx_aiohttp import AiohttpTransport
        return AiohttpTransport(verify=context, proxy=proxy, limits=_ONE_CONNECTION)

    async def give_back(self, url: httpx.URL, transport: httpx.AsyncBaseTransport) -> None:
        if self.closed:
            return await transport.aclose()
        idle, now = self._idle[origin(url)], monotonic()
        idle.append((now, transport))
        while idle and idle[0][0] < now - _KEEP_ALIVE:  # left over from a burst
            await idle.popleft()[1].aclose()
        return None

    async def close_idle(self, url: httpx.URL) -> None:
        idle = self._idle[origin(url)]
        while idle:
            await idle.pop()[1].aclose()

    async def aclose(self) -> None:
        self.closed = True
        for idle in list(self._idle.values()):
            while idle:
                await idle.pop()[1].aclose()


# Adapters share them, so one that is made for each request still finds a warm connection, and
# one that is dropped without `aclose` leaves nothing of its own behind.
_pools: dict[tuple[asyncio.AbstractEventLoop, bool], tuple[Pool, AsyncGenerator[None, None]]] = {}


async def loop_pool(*, fast: bool) -> Pool:
    """The running loop's pool, which is closed when the loop ends."""
    key = asyncio.get_running_loop(), fast
    if entry := _pools.get(key):
        return entry[0]
    for other in list(_pools):
        if other[0].is_closed():
            _pools.pop(other, None)
    pool = Pool(fast=fast)
    lifetime = _lifetime(pool)
    _pools[key] = pool, lifetime
    await anext(lifetime)
    return pool


async def _lifetime(pool: Pool) -> AsyncGenerator[None, None]:
    """A loop has no shutdown hook, but it closes its suspended generators before it ends."""
    try:
        yield
    finally:
        await pool.aclose()


TRANSPORT_ERRORS = (httpx.HTTPError, httpx.StreamError, OSError)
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
        with suppress(*TRANSPORT_ERRORS):
            async with asyncio.timeout(0.25):
                await self.read_all(4096)

    async def aclose(self) -> None:
        """A connection with an unread response is closed; any other is kept for the next call."""
        if self._watchdog:
            self._watchdog.cancel()
        try:
            if self._response:
                with suppress(*TRANSPORT_ERRORS):
                    await self._response.aclose()
        except BaseException:
            self._response = None
            raise
        finally:
            if self._transport and self._response and isinstance(self._carrier, Pool):
                await self._carrier.give_back(self._request.url, self._transport)
            elif self._transport:
                await self._transport.aclose()

"""How a request reaches its server: on a pooled connection, or through the application's client.

The pool is a stack of idle connections for each origin, so taking one costs the same however many
are open. httpx's pool looks at every connection for every request, which dominates the CPU time
of a few hundred streams at once. A connection is an `HttpConnection`, unless a proxy, a recorder
or `fast=True` calls for another httpx transport, which is then limited to one connection.
"""

import asyncio
import logging
import ssl
import sys
from base64 import b64encode
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from threading import Lock
from time import monotonic
from typing import cast
from urllib.request import getproxies, proxy_bypass

import httpx

from multimodal_kit._imports import needs_extra
from multimodal_kit.errors import ConfigurationError, redact
from multimodal_kit.limits import CONNECT_TIMEOUT
from multimodal_kit.net.connection import HttpConnection

TRANSPORT_ERRORS = (httpx.HTTPError, httpx.StreamError, OSError)
"""What a failed connection raises. `TimeoutError` is an `OSError`."""
CONNECT_TIMEOUT_ONLY = httpx.Timeout(None, connect=CONNECT_TIMEOUT).as_dict()
"""A request's `timeout` extension. Its sender puts a deadline on everything after connecting."""
USER_AGENT = "multimodal-kit"

_KEEP_ALIVE = 30.0  # seconds
_ROUND_TRIP = 1.0  # seconds: a connection that is lost later than this was in use
_ONE_CONNECTION = httpx.Limits(max_connections=1, keepalive_expiry=_KEEP_ALIVE)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")

Origin = tuple[str, bytes, int | None]


def origin(url: httpx.URL) -> Origin:
    return url.scheme, url.raw_host, url.port


def is_web_url(url: httpx.URL) -> bool:
    return url.scheme in ("http", "https") and bool(url.host) and (url.port or 0) <= 65535


def basic_auth(url: httpx.URL) -> str:
    """The Authorization header for the name and password in a URL."""
    return "Basic " + b64encode(f"{url.username}:{url.password}".encode()).decode()


class ConnectionPool:
    """The connections of one event loop. `direct` ignores the environment's proxy."""

    def __init__(self, *, fast: bool = False, direct: bool = False) -> None:
        self._fast, self._direct = fast, direct
        self._routes: dict[Origin, tuple[ssl.SSLContext, httpx.Proxy | None]] = {}
        self._idle: dict[Origin, deque[tuple[float, httpx.AsyncBaseTransport]]] = defaultdict(deque)
        self._closed = False

    async def send(self, request: httpx.Request, *, reuse: bool = True) -> httpx.Response:
        """Return at the response's headers. Closing the response frees its connection.

        A server may close an idle connection just as it is reused, with a 408 or with no word;
        llama.cpp often does. The request then goes again at once on a new connection. One that
        must never be sent twice needs `reuse=False`.
        """
        server = origin(request.url)
        if reuse and (idle := await self._take_idle(server)):
            began = monotonic()
            try:
                response = await self._send_on(idle, server, request)
            except (httpx.NetworkError, httpx.RemoteProtocolError):
                if monotonic() - began > _ROUND_TRIP:
                    raise
            else:
                if response.status_code != 408 or monotonic() - began > _ROUND_TRIP:
                    return response
                await response.aclose()
        return await self._send_on(await self._new_connection(request.url), server, request)

    async def close_idle(self, server: Origin) -> None:
        idle = self._idle[server]
        while idle:
            await idle.pop()[1].aclose()

    async def aclose(self) -> None:
        """Close the idle connections now, and the others as their responses are closed."""
        self._closed = True
        for server in list(self._idle):
            await self.close_idle(server)

    async def _send_on(
        self, connection: httpx.AsyncBaseTransport, server: Origin, request: httpx.Request
    ) -> httpx.Response:
        try:
            response = await connection.handle_async_request(request)
        except BaseException:
            await connection.aclose()
            raise
        body = cast(httpx.AsyncByteStream, response.stream)
        response.stream = _PooledBody(body, connection, partial(self._release, server, connection))
        return response

    async def _take_idle(self, server: Origin) -> httpx.AsyncBaseTransport | None:
        idle = self._idle[server]
        while idle:
            since, connection = idle.pop()
            unobserved = isinstance(connection, HttpConnection) and _httpx_is_instrumented()
            if _is_reusable(connection) and monotonic() - since < _KEEP_ALIVE and not unobserved:
                return connection
            await connection.aclose()
        return None

    async def _new_connection(self, url: httpx.URL) -> httpx.AsyncBaseTransport:
        server = origin(url)
        if server not in self._routes:
            instant = url.scheme == "http" and url.host in _LOOPBACK
            self._routes[server] = route(url) if instant else await asyncio.to_thread(route, url)
        context, proxy = self._routes[server]
        proxy = None if self._direct else proxy
        if self._fast:
            with needs_extra("fast", "fast=True"):
                from httpx_aiohttp import AiohttpTransport
            return AiohttpTransport(verify=context, proxy=proxy, limits=_ONE_CONNECTION)
        if proxy or _httpx_is_instrumented():
            return httpx.AsyncHTTPTransport(verify=context, proxy=proxy, limits=_ONE_CONNECTION)
        return HttpConnection(context)

    async def _release(self, server: Origin, connection: httpx.AsyncBaseTransport) -> None:
        if self._closed or not _is_reusable(connection):
            await connection.aclose()
            return
        idle, now = self._idle[server], monotonic()
        idle.append((now, connection))
        while idle and idle[0][0] < now - _KEEP_ALIVE:  # left over from a burst
            await idle.popleft()[1].aclose()


class _PooledBody(httpx.AsyncByteStream):
    """A response's body, which gives its connection back to the pool when it is closed."""

    def __init__(
        self,
        body: httpx.AsyncByteStream,
        connection: httpx.AsyncBaseTransport,
        release: Callable[[], Awaitable[None]],
    ) -> None:
        self._body, self._connection, self._release = body, connection, release

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self._body)

    async def aclose(self) -> None:
        try:
            with suppress(*TRANSPORT_ERRORS):
                await self._body.aclose()
        except BaseException:  # cancelled half way, so the connection's state is unknown
            await self._connection.aclose()
            raise
        await self._release()


def _is_reusable(connection: httpx.AsyncBaseTransport) -> bool:
    """The other transports reconnect by themselves when they must."""
    return not isinstance(connection, HttpConnection) or connection.reusable


def _httpx_is_instrumented() -> bool:
    """Whether a recorder, mock or tracer has replaced the method by which httpx sends.

    vcrpy, pytest-httpx and OpenTelemetry do that to httpx's transport, and respx to the pool under
    it. A call that went around them would be missing from traces, or be billed during a test.
    """
    senders: list[object] = [httpx.AsyncHTTPTransport.handle_async_request]
    if pool := getattr(sys.modules.get("httpcore"), "AsyncConnectionPool", None):
        senders.append(pool.handle_async_request)
    return any(
        hasattr(sender, "__wrapped__") or not sender.__module__.startswith(("httpx.", "httpcore."))
        for sender in senders
    )


# Adapters share the pools, so one that is made for each request still finds a warm connection, and
# one that is dropped without `aclose` leaves nothing of its own behind.
_pools: dict[
    tuple[asyncio.AbstractEventLoop, bool], tuple[ConnectionPool, AsyncGenerator[None, None]]
] = {}


async def loop_pool(*, fast: bool) -> ConnectionPool:
    """The running loop's pool, which is closed when the loop ends."""
    key = asyncio.get_running_loop(), fast
    if entry := _pools.get(key):
        return entry[0]
    for other in list(_pools):
        if other[0].is_closed():
            _pools.pop(other, None)
    pool = ConnectionPool(fast=fast)
    lifetime = _close_with_loop(pool)
    _pools[key] = pool, lifetime
    await anext(lifetime)
    return pool


async def _close_with_loop(pool: ConnectionPool) -> AsyncGenerator[None, None]:
    """A loop has no shutdown hook, but it closes its suspended generators before it ends."""
    try:
        yield
    finally:
        await pool.aclose()


_loading_certificates = Lock()


def route(url: httpx.URL) -> tuple[ssl.SSLContext, httpx.Proxy | None]:
    """The TLS settings and the environment's proxy for a URL. Finding them can block."""
    proxies = {} if url.host in _LOOPBACK else getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    with _loading_certificates:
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


@cache
def _ssl_context(secure: bool) -> ssl.SSLContext:
    # httpx wants a context even for plain HTTP; one that trusts nobody is quick to make.
    context = httpx.create_ssl_context() if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["http/1.1"])
    return context


_sending = ContextVar("sending", default=False)


async def send_with_client(
    client: httpx.AsyncClient, request: httpx.Request, *, client_auth: bool = True
) -> httpx.Response:
    """`ConnectionPool.send`, through a client that the application gave."""
    auth = httpx.USE_CLIENT_DEFAULT if client_auth else httpx.Auth()
    token = _sending.set(True)
    try:
        return await client.send(request, stream=True, follow_redirects=False, auth=auth)
    finally:
        _sending.reset(token)


def _hide_signatures(record: logging.LogRecord) -> bool:
    """An httpx client logs each URL whole. This changes only the lines about our requests."""
    if _sending.get():
        record.msg, record.args = redact(record.getMessage()), ()
    return True


logging.getLogger("httpx").addFilter(_hide_signatures)

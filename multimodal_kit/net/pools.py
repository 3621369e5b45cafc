"""Owned connections, kept apart for each event loop.

httpx's pool looks at every connection for every request, which is slow with hundreds of streams.
Here each connection is a transport of its own, and the idle ones wait on a stack.
"""

import asyncio
import ssl
from collections import defaultdict, deque
from collections.abc import AsyncGenerator
from functools import cache
from threading import Lock
from time import monotonic
from urllib.request import getproxies, proxy_bypass

import httpx

from multimodal_kit._imports import needs_extra
from multimodal_kit.errors import ConfigurationError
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

"""One httpcore connection on asyncio's own streams, behind httpx's transport.

httpcore's default backend makes a cancel scope, yields to the loop and re-registers its socket for
each read and write, which is over a quarter of the CPU time of a call or a paced stream.
"""

import asyncio
import ssl
from typing import Any

import anyio
import httpcore
import httpx
from anyio.abc import ByteStream

_SMALL_WRITE = 64 * 1024
_LOST = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError)


class Connection(httpx.AsyncHTTPTransport):
    """It connects on first use. Being httpx's class, it is seen by recorders and tracers."""

    def __init__(self, url: httpx.URL, context: ssl.SSLContext, keep_alive: float) -> None:
        super().__init__(verify=context)
        self._connection = _Http(
            httpcore.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port).origin,
            ssl_context=context,
            keepalive_expiry=keep_alive,
            network_backend=_Backend(),
        )
        self._pool = self._connection  # type: ignore[assignment]

    @property
    def reusable(self) -> bool:
        return self._connection.is_available() and not self._connection.has_expired()


class _Http(httpcore.AsyncHTTPConnection):
    """Taking one of httpcore's locks yields to the loop, three times a request. asyncio's do not."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_connection" and value:
            value._state_lock = asyncio.Lock()
        super().__setattr__(name, asyncio.Lock() if name == "_request_lock" else value)


class _Backend(httpcore.AsyncNetworkBackend):
    async def connect_tcp(
        self, host: str, port: int, timeout: float | None = None, *_: Any, **__: Any
    ) -> httpcore.AsyncNetworkStream:
        try:
            async with asyncio.timeout(timeout):
                pair = await asyncio.open_connection(host, port, happy_eyeballs_delay=0.25)
        except OSError as error:
            raise _not_connected(error) from error
        return _Stream(_Socket(*pair))


class _Socket(ByteStream):
    """In anyio's shape, for its TLS: asyncio's own holds a 256 KB buffer for each connection."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    async def receive(self, max_bytes: int = 65536) -> bytes:
        if data := await self.reader.read(max_bytes):
            return data
        raise anyio.EndOfStream

    async def send(self, item: bytes) -> None:
        self.writer.write(item)
        await self.writer.drain()

    async def send_eof(self) -> None:
        self.writer.write_eof()

    async def aclose(self) -> None:
        self.writer.transport.abort()


class _Stream(httpcore.AsyncNetworkStream):
    """Reads and writes have no timeouts here, because each attempt has its own."""

    def __init__(self, socket: _Socket) -> None:
        self._socket = socket
        self._stream: ByteStream = socket
        self._unsent = b""

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        if self._unsent:
            await self._flush()
        try:
            return await self._stream.receive(max_bytes)
        except anyio.EndOfStream:
            return b""
        except _LOST as error:
            raise httpcore.ReadError(str(error)) from error

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        """Small writes wait for the next read, so that headers and body go in one packet."""
        self._unsent += buffer
        if len(self._unsent) > _SMALL_WRITE:
            await self._flush()

    async def _flush(self) -> None:
        data, self._unsent = self._unsent, b""
        try:
            await self._stream.send(data)
        except _LOST as error:
            raise httpcore.WriteError(str(error)) from error

    async def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore.AsyncNetworkStream:
        try:
            from anyio.streams.tls import TLSStream

            async with asyncio.timeout(timeout):
                self._stream = await TLSStream.wrap(
                    self._socket,
                    server_side=False,
                    hostname=server_hostname,
                    ssl_context=ssl_context,
                    standard_compatible=False,
                )
        except BaseException as error:
            await self.aclose()
            if isinstance(error, (*_LOST, anyio.EndOfStream)):
                raise _not_connected(error) from error
            raise
        return self

    async def aclose(self) -> None:
        await self._socket.aclose()

    def get_extra_info(self, info: str) -> Any:
        if info == "is_readable":  # httpcore's way to ask whether an idle server has hung up
            return self._socket.reader.at_eof() or self._socket.writer.is_closing()
        return None


def _not_connected(error: Exception) -> Exception:
    kind = httpcore.ConnectTimeout if isinstance(error, TimeoutError) else httpcore.ConnectError
    return kind(str(error))

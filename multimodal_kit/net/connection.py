"""One HTTP/1.1 connection, as an httpx transport: h11 on an asyncio socket.

httpx's own transport is built for sharing. For each request it takes several locks, and for each
read and write it makes a cancel scope, yields to the loop and registers its socket again. That is
a large share of the CPU time of a model call. A connection here has one user at a time, whose
attempt has its own deadlines, so it needs none of that. h11 does all the framing and parsing.
"""

import asyncio
import ssl
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from functools import partial
from typing import cast

import anyio
import h11
import httpx
from anyio.abc import ByteStream

_MAX_HEADER_BYTES = 100 * 1024
_BUFFER_BYTES = 64 * 1024  # what may wait to be sent, and to be read
_SOCKET_ERRORS = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError)


class HttpConnection(httpx.AsyncBaseTransport):
    """A connection to one origin, opened by its first request. It raises httpx's errors."""

    def __init__(self, ssl_context: ssl.SSLContext) -> None:
        self._ssl_context = ssl_context
        self._socket = _Socket()
        self._stream: ByteStream = self._socket  # or TLS over it
        self._http = h11.Connection(h11.CLIENT, max_incomplete_event_size=_MAX_HEADER_BYTES)

    @property
    def reusable(self) -> bool:
        """Whether the last response was read whole, and the server has been silent since.

        Whatever a server sends between requests, such as a 408, answers none of them.
        """
        return (
            self._http.our_state is self._http.their_state is h11.DONE
            and not self._http.trailing_data[0]
            and self._socket.quiet
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        """Return at the response's headers. After an error, the caller closes the connection."""
        if self._http.our_state is h11.IDLE:
            await self._connect(request)
        else:
            self._http.start_next_cycle()
        try:
            # A server may refuse a request and hang up before it is all sent. Its answer says why.
            with suppress(*_SOCKET_ERRORS):
                await self._send(request)
        except h11.LocalProtocolError as error:
            raise httpx.LocalProtocolError(str(error)) from error
        while not isinstance(head := self._next_event(), h11.Response):
            if head is h11.NEED_DATA:
                await self._receive()
        return httpx.Response(
            head.status_code, headers=head.headers.raw_items(), stream=_ResponseBody(self)
        )

    async def read_body(self) -> bytes:
        """All of the response's body that has arrived, or no bytes at its end."""
        pieces: list[bytes] = []
        while self._http.their_state is h11.SEND_BODY:
            event = self._next_event()
            if type(event) is h11.Data:
                pieces.append(event.data)
            elif pieces:
                break
            elif event is h11.NEED_DATA:
                await self._receive()
        return b"".join(pieces)

    async def aclose(self) -> None:
        await self._socket.aclose()

    async def _connect(self, request: httpx.Request) -> None:
        url = request.url
        host, secure = url.raw_host.decode(), url.scheme == "https"
        port = url.port or (443 if secure else 80)
        try:
            async with asyncio.timeout(request.extensions["timeout"]["connect"]):
                await self._socket.connect(host, port)
                if secure:
                    await self._start_tls(request.extensions.get("sni_hostname", host))
        except TimeoutError as error:
            raise httpx.ConnectTimeout(str(error)) from error
        except (*_SOCKET_ERRORS, anyio.EndOfStream) as error:
            raise httpx.ConnectError(str(error)) from error

    async def _start_tls(self, hostname: str) -> None:
        """anyio's TLS is used because asyncio's holds a 256 KB buffer for each connection."""
        from anyio.streams.tls import TLSStream

        self._stream = await TLSStream.wrap(
            self._socket,
            server_side=False,
            hostname=hostname,
            ssl_context=self._ssl_context,
            standard_compatible=False,  # HTTP marks its own ends, so servers skip TLS's goodbye
        )

    async def _send(self, request: httpx.Request) -> None:
        """Small pieces are gathered, so that the headers and a short body go in one packet."""
        encode = self._http.send
        unsent = encode(
            h11.Request(
                method=request.method, target=request.url.raw_path, headers=request.headers.raw
            )
        )
        async for piece in cast(AsyncIterable[bytes], request.stream):
            unsent += encode(h11.Data(piece))
            if len(unsent) > _BUFFER_BYTES:
                await self._stream.send(unsent)
                unsent = b""
        if unsent := unsent + encode(h11.EndOfMessage()):
            await self._stream.send(unsent)

    def _next_event(self) -> object:
        try:
            return self._http.next_event()
        except h11.RemoteProtocolError as error:
            raise httpx.RemoteProtocolError(str(error)) from error

    async def _receive(self) -> None:
        try:
            self._http.receive_data(await self._stream.receive())
        except anyio.EndOfStream:
            if self._http.their_state is h11.SEND_RESPONSE:
                raise httpx.RemoteProtocolError("The server hung up without an answer.") from None
            self._http.receive_data(b"")
        except _SOCKET_ERRORS as error:
            raise httpx.ReadError(str(error)) from error


class _ResponseBody(httpx.AsyncByteStream):
    """Closing it does nothing: the pool decides whether the connection is kept."""

    def __init__(self, connection: HttpConnection) -> None:
        self._connection = connection

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        if data := await self._connection.read_body():
            return data
        raise StopAsyncIteration


class _Socket(asyncio.Protocol, ByteStream):
    """A TCP socket as an anyio stream, which is the form that anyio's TLS wraps.

    Unlike asyncio's `StreamReader`, it can tell without reading whether anything has arrived.
    """

    def __init__(self) -> None:
        self._transport: asyncio.Transport | None = None
        self._received: deque[bytes] = deque()
        self._received_bytes = 0
        self._ended = self._send_buffer_full = False
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def quiet(self) -> bool:
        """Whether it is open and has nothing to be read."""
        return not (self._received or self._ended)

    async def connect(self, host: str, port: int) -> None:
        """Race the host's addresses, so that a broken IPv6 route costs a moment and not a timeout."""
        connect = partial(asyncio.get_running_loop().create_connection, lambda: self, host, port)
        try:
            connecting = connect(happy_eyeballs_delay=0.25)
        except TypeError:  # uvloop cannot, and tries them in turn
            connecting = connect()
        await connecting

    async def receive(self, max_bytes: int = _BUFFER_BYTES) -> bytes:
        while self.quiet:
            await self._next_change()
        if not self._received:
            raise self._error or anyio.EndOfStream
        data = self._received.popleft()
        if len(data) > max_bytes:
            self._received.appendleft(data[max_bytes:])
            data = data[:max_bytes]
        was_full = self._received_bytes > _BUFFER_BYTES
        self._received_bytes -= len(data)
        if was_full and self._received_bytes <= _BUFFER_BYTES and self._transport:
            self._transport.resume_reading()
        return data

    async def send(self, item: bytes) -> None:
        if self._transport is None or self._transport.is_closing():
            raise anyio.BrokenResourceError
        self._transport.write(item)
        while self._send_buffer_full and not self._ended:
            await self._next_change()

    async def send_eof(self) -> None:
        if self._transport:
            self._transport.write_eof()

    async def aclose(self) -> None:
        self._ended = True
        if self._transport:
            self._transport.abort()

    def _next_change(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    # The event loop calls the rest.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._received.append(data)
        self._received_bytes += len(data)
        if self._received_bytes > _BUFFER_BYTES and self._transport:
            self._transport.pause_reading()
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport, self._ended, self._error = None, True, exc
        self._wake()

    def eof_received(self) -> None:
        self._ended = True
        self._wake()

    def pause_writing(self) -> None:
        self._send_buffer_full = True

    def resume_writing(self) -> None:
        self._send_buffer_full = False
        self._wake()

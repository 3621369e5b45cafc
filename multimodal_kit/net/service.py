"""One outside service: its address, its credential, and how calls to it time out and fail.

Every hosted adapter has a `Service`, so timeouts, retries and the wording of network errors are
the same for all of them. `Service` turns a `Call` into an HTTP request, and an `HttpAttempt` sends
it once and reads the response. No httpx error gets past this module.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from io import BytesIO
from time import monotonic
from typing import Any, Self, cast
from urllib.parse import quote

import httpx

from multimodal_kit import limits
from multimodal_kit.errors import (
    ConfigurationError,
    ProviderConnectionError,
    ProviderError,
    ProviderTimeoutError,
)
from multimodal_kit.net._base64 import RequestBody, json_body
from multimodal_kit.net.calls import Call, Response, retrying
from multimodal_kit.net.failures import failure
from multimodal_kit.net.pool import (
    CONNECT_TIMEOUT_ONLY,
    TRANSPORT_ERRORS,
    USER_AGENT,
    basic_auth,
    is_web_url,
    loop_pool,
    origin,
    send_with_client,
)

SignIn = Callable[[], Awaitable[Mapping[str, str]]]
"""Gives the headers of a credential that expires."""

_SLOW_UPLINK = 100_000  # bytes a second: sending a large body is not a stall
_MAX_ERROR_BYTES = 65536
_MAX_RECENT_TOKENS = 256  # those of the calls that may still fail, and quote theirs
_HTTPX_DEFAULT_TIMEOUT = httpx.Timeout(5.0)


class Service:
    """Sends calls from any event loop. Every failure is a `ProviderError` without `secrets`.

    `sign_in` is asked before each attempt that goes to the service's own address.
    """

    def __init__(
        self,
        name: str,
        base_url: str,
        *,
        headers: Mapping[str, str] | None = None,
        secrets: Sequence[str] = (),
        sign_in: SignIn | None = None,
        http_client: httpx.AsyncClient | None = None,
        max_retries: int = limits.MAX_RETRIES,
        timeout: float = limits.REQUEST_TIMEOUT,
        stall_timeout: float = limits.STALL_TIMEOUT,
        max_event_bytes: int = limits.MAX_EVENT_BYTES,
        fast: bool = False,
    ) -> None:
        self.name, self._base = name, _base_url(name, base_url)
        self.headers, self.sign_in = _checked_headers(name, headers or {}), sign_in
        self._recent_tokens = deque[str](maxlen=_MAX_RECENT_TOKENS)
        if self._base.userinfo:
            self.headers["authorization"] = basic_auth(self._base)
        if http_client is not None and not isinstance(http_client, httpx.AsyncClient):
            given = f"{type(http_client).__module__}.{type(http_client).__name__}"
            raise ConfigurationError(f"http_client must be an httpx.AsyncClient, not {given}.")
        # A placeholder such as "none" is no secret, and is also a word.
        self._secrets = [secret for secret in secrets if len(secret) >= 8]
        self._client, self._fast = http_client, fast
        self._home, self._last_url = origin(self._base), ("", self._base)
        self.max_retries, self.max_event_bytes = max_retries, max_event_bytes
        self.timeout, self.stall_timeout = timeout, stall_timeout

    async def send(self, call: Call) -> Response:
        """Make the call, with retries, and read its whole response."""
        async for retry in retrying(self.max_retries):
            with retry:
                async with self.open(call, streamed=False) as attempt:
                    response = await attempt.whole()
        return response

    async def stream(self, call: Call) -> AsyncGenerator[bytes, None]:
        """Yield the response as it comes. Nothing is retried once a chunk has been yielded."""
        async for retry in retrying(self.max_retries):
            with retry:
                async with self.open(call) as attempt:
                    while chunk := await attempt.read():
                        retry.commit()
                        yield chunk

    def open(
        self, call: Call, *, streamed: bool = True, stall_timeout: float | None = None
    ) -> "HttpAttempt":
        """One attempt, for a caller that has a `retrying` loop of its own.

        `stall_timeout` replaces the service's. It is for a call that streams only to keep its
        connection alive, and so may be silent for as long as a whole response may take.
        """
        return HttpAttempt(self, call, streamed=streamed, stall_timeout=stall_timeout)

    async def poll(
        self, call: Call, done: Callable[[Response], bool], *, interval: float = 1
    ) -> Response:
        """Repeat a call that asks after a job until `done`, for `timeout` seconds at most."""
        try:
            async with asyncio.timeout(self.timeout):
                while True:
                    response = await self.send(call)
                    if done(response):
                        return response
                    await asyncio.sleep(interval)
                    interval = min(interval * 1.5, 10)
        except TimeoutError:
            raise ProviderTimeoutError(
                f"{self.name} had not finished after {self.timeout:g} s. Raise the adapter's "
                "timeout to wait longer."
            ) from None

    def failure(
        self, payload: Any, status: int | None = None, headers: Mapping[str, str] | None = None
    ) -> ProviderError:
        """The typed error for an error body, such as one that came under a 200."""
        secrets = [*self._secrets, *self._recent_tokens]
        return failure(self.name, payload, status=status, headers=headers, secrets=secrets)

    async def fresh_credential(self) -> dict[str, str]:
        """The headers that `sign_in` gives now, if there is one."""
        headers = _checked_headers(self.name, await self.sign_in()) if self.sign_in else {}
        for value in headers.values():
            if len(token := value.rpartition(" ")[2]) >= 8 and token not in self._recent_tokens:
                self._recent_tokens.append(token)
        return headers

    def is_at_home(self, url: httpx.URL) -> bool:
        """Whether the credential may go to this address."""
        return origin(url) == self._home

    async def aclose(self) -> None:
        """Close this loop's idle connections to the service. An `http_client` stays open."""
        if self._client is None:
            await (await loop_pool(fast=self._fast)).close_idle(self._home)

    def build_request(self, call: Call) -> tuple[httpx.Request, int]:
        """The HTTP request for a call, and the size of its body."""
        url = self.url(call.path)
        headers = {"user-agent": USER_AGENT, **(self.headers if self.is_at_home(url) else {})}
        if call.request_id:
            headers["x-request-id"] = quote(call.request_id[:200], safe=":/=@+")
        size, body = _body_arguments(call, headers)
        headers.update({name.lower(): value for name, value in call.headers.items()})
        client, extensions = self._client, {"timeout": CONNECT_TIMEOUT_ONLY}
        if client and client.timeout != _HTTPX_DEFAULT_TIMEOUT:
            extensions = {}  # the client's timeouts were chosen; httpx's own 5 s suits no model
        build = client.build_request if client else httpx.Request
        return build(call.method, url, headers=headers, extensions=extensions, **body), size

    async def send_request(self, request: httpx.Request, *, paid: bool) -> httpx.Response:
        """Return at the response's headers, with no deadline, retry or check of its status."""
        if self._client:
            return await send_with_client(self._client, request)
        # An idle connection can be lost in a way that leaves it unknown whether the call ran.
        return await (await loop_pool(fast=self._fast)).send(request, reuse=not paid)

    def url(self, path: str) -> httpx.URL:
        """The address of a `Call.path`. The last one is remembered, since parsing is slow."""
        last_path, url = self._last_url
        if path == last_path:
            return url
        if path.startswith(("http://", "https://")):
            try:
                return httpx.URL(path)
            except httpx.InvalidURL:
                raise ProviderError(f"{self.name} gave an address that is not a URL.") from None
        base, _, base_query = str(self._base).partition("?")
        route, _, query = path.partition("?")
        query = "&".join(filter(None, (base_query, query)))
        url = httpx.URL(f"{base.rstrip('/')}/{route.lstrip('/')}{'?' if query else ''}{query}")
        self._last_url = path, url
        return url


class HttpAttempt:
    """One try of a call: a context in which its successful response is read.

    Entering sends the request, and raises the typed error for a status of 300 or more. A whole
    response must end within the service's `timeout`. A streamed one may take any time, but must
    not be silent for `stall_timeout`. Leaving frees the connection, and turns a network error in
    the block into a `ProviderError`.
    """

    headers: Mapping[str, str]
    """The response's, with names in lower case."""

    def __init__(
        self, service: Service, call: Call, *, streamed: bool, stall_timeout: float | None
    ) -> None:
        self._service, self._call, self._streamed = service, call, streamed
        self._stall_timeout = stall_timeout or service.stall_timeout
        self._bounded_by_stall_timeout = streamed and stall_timeout is None
        self._response: httpx.Response | None = None
        self._reader: asyncio.Task[object] | None = None  # the task that waits in `read`
        self._waiting_since = 0.0
        self._stall_timer: asyncio.TimerHandle | None = None
        self._stalled = False

    async def __aenter__(self) -> Self:
        service = self._service
        request, size = service.build_request(self._call)
        if service.sign_in and service.is_at_home(request.url):
            request.headers.update(await service.fresh_credential())
        patience = self._stall_timeout + size / _SLOW_UPLINK
        self._deadline = asyncio.timeout(patience if self._streamed else service.timeout)
        try:
            await self._deadline.__aenter__()
            self._response = response = await service.send_request(request, paid=self._call.paid)
            self.headers = dict(response.headers.items())
            if "content-encoding" in self.headers or response.is_stream_consumed:
                self._chunks = response.aiter_bytes()
            else:  # nothing to decode, so httpx's three layers of generators can be skipped
                self._chunks = aiter(cast(httpx.AsyncByteStream, response.stream))
            if response.status_code >= 300:
                body = await self._read_rest(_MAX_ERROR_BYTES)
                raise service.failure(body, response.status_code, self.headers)
        except BaseException as error:
            await self.__aexit__(type(error), error, None)
            raise
        if self._streamed:
            self._deadline.reschedule(None)
            self._check_for_stall()
        return self

    async def read(self) -> bytes:
        """The next piece of the body, or no bytes at its end."""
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

    async def whole(self) -> Response:
        """Read the body to its end."""
        name, limit = self._service.name, self._service.max_event_bytes
        content = await self._read_rest(limit)
        if len(content) > limit:
            raise ProviderError(
                f"{name} sent over {limit:,} bytes. If that is expected, raise the adapter's "
                "max_event_bytes."
            )
        return Response(name, self._status or 200, self.headers, content)

    async def drain(self) -> None:
        """Read what follows a stream's last event, so that the connection can be used again."""
        with suppress(*TRANSPORT_ERRORS):
            async with asyncio.timeout(0.25):
                await self._read_rest(4096)

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()
        try:
            await self._deadline.__aexit__(kind, error, traceback)
        except TimeoutError as late:
            error = late
        finally:
            if self._response:
                with suppress(*TRANSPORT_ERRORS):
                    await self._response.aclose()
        if isinstance(error, TRANSPORT_ERRORS):
            raise self._network_failure(error) from error
        if isinstance(error, ProviderError) and self._call.paid and self._status != 429:
            error.retryable = False

    @property
    def _status(self) -> int | None:
        return self._response.status_code if self._response else None

    async def _read_rest(self, limit: int) -> bytes:
        """The rest of the body, or as much of it as goes just past `limit`."""
        chunks, size = [], 0
        while size <= limit and (chunk := await self.read()):
            chunks.append(chunk)
            size += len(chunk)
        if size > 4 * limits.MB:  # a large join lets go of the GIL
            return await asyncio.to_thread(b"".join, chunks)
        return b"".join(chunks)

    def _check_for_stall(self) -> None:
        """Make a `read` that has waited for `stall_timeout` raise `TimeoutError`.

        One timer looks in now and then, since setting one for each read would double its cost.
        """
        waited = monotonic() - self._waiting_since if self._reader else 0
        remaining = self._stall_timeout - waited
        if self._reader and remaining <= 0:
            self._stalled = True
            self._reader.cancel()
        else:
            loop = asyncio.get_running_loop()
            self._stall_timer = loop.call_later(remaining, self._check_for_stall)

    def _network_failure(self, error: Exception) -> ProviderError:
        service = self._service
        unsent = self._response is None and _never_connected(error)
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        late = isinstance(error, TimeoutError | httpx.TimeoutException)
        if unsent:
            words = f"could not be reached ({cause}). Check the base_url and the network."
        elif late and self._bounded_by_stall_timeout:
            words = f"stalled. The adapter's stall_timeout is {service.stall_timeout:g} s."
        elif late:
            words = f"did not answer in time. The adapter's timeout is {service.timeout:g} s."
        else:
            words = f"broke off before its response was whole ({cause})."
        kind = ProviderTimeoutError if late else ProviderConnectionError
        failed = kind(f"{service.name} {words}", retryable=unsent or not self._call.paid)
        failed.sent = not unsent
        return failed


def _checked_headers(service: str, headers: Mapping[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not (value.isascii() and value.isprintable() and value == value.strip()):
            raise ConfigurationError(
                f"The {name.lower()} header for {service} holds a line break, a stray space or a "
                "character outside ASCII. Copy the API key or value again."
            )
    return {name.lower(): value for name, value in headers.items()}


def _never_connected(error: Exception) -> bool:
    # The aiohttp transport raises ConnectError for a connection that was lost at any time.
    cause = type(error.__cause__)
    if cause.__module__.startswith("aiohttp"):
        return "Connector" in cause.__name__ or cause.__name__ == "ConnectionTimeoutError"
    return isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.PoolTimeout)


def _body_arguments(call: Call, headers: dict[str, str]) -> tuple[int, dict[str, Any]]:
    """The body's size and httpx's arguments for it. Its headers are added to `headers`."""
    if call.files or call.form:
        files = [
            (name, (file.filename or "file", BytesIO(file.data), file.mime_type))
            for name, file in call.files
        ]
        return sum(len(file.data) for _, file in call.files), {"data": call.form, "files": files}
    if call.json is not None:
        body = json_body(call.json)
        headers["content-type"] = "application/json"
    elif call.content is not None:
        body = RequestBody([call.content])
    else:
        return 0, {}
    headers["content-length"] = str(body.size)
    return body.size, {"content": body.content()}


def _base_url(name: str, text: str) -> httpx.URL:
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if not is_web_url(url):
        raise ConfigurationError(
            f"The base_url for {name} must be a URL such as http://localhost:8000/v1."
        )
    return url

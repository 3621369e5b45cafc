"""One outside service: its address, its credential, and how calls to it time out and fail."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from io import BytesIO
from time import monotonic
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import httpx

from multimodal_kit import limits
from multimodal_kit.errors import (
    ConfigurationError,
    ProviderConnectionError,
    ProviderError,
    ProviderTimeoutError,
)
from multimodal_kit.limits import MAX_RETRY_WAIT
from multimodal_kit.net._base64 import Body, json_body
from multimodal_kit.net._transport import TRANSPORT_ERRORS, Exchange, basic_auth, loop_pool, origin
from multimodal_kit.net.calls import Call, Response, retrying
from multimodal_kit.net.failures import failure

if TYPE_CHECKING:
    from tenacity import AttemptManager


_ROUND_TRIP = 1.0  # seconds: a connection that is lost later than this was in use
_SLOW_UPLINK = 100_000  # bytes a second: sending a large body is not a stall


class Attempt:
    """A context in which a successful response is read. Leaving it frees the connection."""

    def __init__(self, service: "Service", call: Call, *, streamed: bool) -> None:
        self._service, self._call, self._streamed = service, call, streamed
        self._status: int | None = None

    async def __aenter__(self) -> "Attempt":
        service = self._service
        self._exchange, size = await service.exchange(self._call)
        patience = service.stall_timeout + size / _SLOW_UPLINK
        self._deadline = asyncio.timeout(patience if self._streamed else service.timeout)
        try:
            await self._deadline.__aenter__()
            self._status = status = (await self._start()).status_code
            self.headers = self._exchange.headers
            if status >= 300:
                raise service.failure(await self._exchange.read_all(65536), status, self.headers)
        except BaseException as error:
            await self.__aexit__(type(error), error, None)
            raise
        self.read, self.drain = self._exchange.read, self._exchange.drain
        if self._streamed:
            self._deadline.reschedule(None)
            self._exchange.watch(service.stall_timeout)
        return self

    async def _start(self) -> httpx.Response:
        """A server may close an idle connection just as it is reused; llama.cpp often does.

        That is no failure of the call, which goes again at once on a new connection. A paid call
        could not, so it starts on a new one.
        """
        began = monotonic()
        try:
            return await self._exchange.start(reuse=not self._call.paid)
        except (httpx.NetworkError, httpx.RemoteProtocolError):
            if not self._exchange.reused or monotonic() - began > _ROUND_TRIP:
                raise
        await self._exchange.aclose()
        self._exchange, _ = await self._service.exchange(self._call)
        return await self._exchange.start(reuse=False)

    async def whole(self) -> Response:
        name, limit = self._service.name, self._service.max_event_bytes
        content = await self._exchange.read_all(limit)
        if len(content) > limit:
            raise ProviderError(
                f"{name} sent over {limit:,} bytes. If that is expected, raise the adapter's "
                "max_event_bytes."
            )
        return Response(name, self._status or 200, self.headers, content)

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            await self._deadline.__aexit__(kind, error, traceback)
        except TimeoutError as late:
            error = late
        finally:
            await self._exchange.aclose()
        if isinstance(error, TRANSPORT_ERRORS):
            raise self._broken(error) from error
        if isinstance(error, ProviderError) and self._call.paid and self._status != 429:
            error.retryable = False

    def _broken(self, error: Exception) -> ProviderError:
        service = self._service
        unsent = self._status is None and _never_connected(error)
        retryable = unsent or not self._call.paid
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        late = isinstance(error, TimeoutError | httpx.TimeoutException)
        if unsent:
            words = f"could not be reached ({cause}). Check the base_url and the network."
        elif late and self._streamed:
            words = f"stalled. The adapter's stall_timeout is {service.stall_timeout:g} s."
        elif late:
            words = f"did not answer in time. The adapter's timeout is {service.timeout:g} s."
        else:
            words = f"broke off before its response was whole ({cause})."
        kind = ProviderTimeoutError if late else ProviderConnectionError
        return kind(f"{service.name} {words}", retryable=retryable)


def _never_connected(error: Exception) -> bool:
    cause = type(error.__cause__)
    if cause.__module__.startswith("aiohttp"):  # its transport calls any lost connection this
        return "Connector" in cause.__name__ or cause.__name__ == "ConnectionTimeoutError"
    return isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.PoolTimeout)


class Retries:
    """The attempts of one call. It costs nothing until one of them fails."""

    def __init__(self, max_retries: int) -> None:
        self._max_retries = max_retries
        self._attempts: AsyncIterator[AttemptManager] | None = None
        self._at_least = 0.0

    async def wait_or_raise(self, error: ProviderError) -> None:
        """Return when it is time for the next attempt, or raise `error` if there is none."""
        self._at_least = error.retry_after or 0
        if not error.retryable or not self._max_retries or self._at_least > MAX_RETRY_WAIT:
            raise error
        if self._attempts is None:
            self._attempts = self._schedule()
            self._attempt = await anext(self._attempts)
        with self._attempt:
            raise error
        self._attempt = await anext(self._attempts)

    def _schedule(self) -> "AsyncIterator[AttemptManager]":
        from tenacity import AsyncRetrying, stop_after_attempt, wait_random_exponential

        backoff = wait_random_exponential(multiplier=0.5, min=0.25, max=8)
        return aiter(
            AsyncRetrying(
                stop=stop_after_attempt(self._max_retries + 1),
                wait=lambda state: self._at_least or backoff(state),
                reraise=True,
            )
        )


_TIMEOUTS = httpx.Timeout(None, connect=limits.CONNECT_TIMEOUT).as_dict()
_HTTPX_DEFAULT = httpx.Timeout(5.0)


class Service:
    """Sends calls from any event loop. Every failure is a `ProviderError` without `secrets`."""

    def __init__(
        self,
        name: str,
        base_url: str,
        *,
        headers: Mapping[str, str] | None = None,
        secrets: Sequence[str] = (),
        http_client: httpx.AsyncClient | None = None,
        max_retries: int = limits.MAX_RETRIES,
        timeout: float = limits.REQUEST_TIMEOUT,
        stall_timeout: float = limits.STALL_TIMEOUT,
        max_event_bytes: int = limits.MAX_EVENT_BYTES,
        fast: bool = False,
    ) -> None:
        self.name, self._base = name, _base_url(name, base_url)
        self.headers = {key.lower(): value for key, value in (headers or {}).items()}
        for key, value in self.headers.items():
            if not (value.isascii() and value.isprintable() and value == value.strip()):
                raise ConfigurationError(
                    f"The {key} header for {name} holds a line break, a stray space or a character "
                    "outside ASCII. Copy the API key or value again."
                )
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

    def open(self, call: Call, *, streamed: bool = True) -> Attempt:
        """One attempt, for a caller that decides about retries itself."""
        return Attempt(self, call, streamed=streamed)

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
        return failure(self.name, payload, status=status, headers=headers, secrets=self._secrets)

    async def aclose(self) -> None:
        """Close this loop's idle connections to the service. An `http_client` stays open."""
        if self._client is None:
            await (await loop_pool(fast=self._fast)).close_idle(self._base)

    async def exchange(self, call: Call) -> tuple[Exchange, int]:
        """The call, ready to start, and the size of its body."""
        url = self.url(call.path)
        at_home = origin(url) == self._home
        headers = {"user-agent": "multimodal-kit", **(self.headers if at_home else {})}
        if call.request_id:
            headers["x-request-id"] = quote(call.request_id[:200], safe=":/=@+")
        size, body = _body(call, headers)
        headers.update({name.lower(): value for name, value in call.headers.items()})
        extensions = {"timeout": _TIMEOUTS}
        if self._client is None:
            request = httpx.Request(
                call.method, url, headers=headers, extensions=extensions, **body
            )
            return Exchange(request, await loop_pool(fast=self._fast)), size
        if self._client.timeout != _HTTPX_DEFAULT:  # chosen on purpose; 5 s suits no model
            extensions = {}
        request = self._client.build_request(
            call.method, url, headers=headers, extensions=extensions, **body
        )
        return Exchange(request, self._client), size

    def url(self, path: str) -> httpx.URL:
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


def _body(call: Call, headers: dict[str, str]) -> tuple[int, dict[str, Any]]:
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
        body = Body([call.content])
    else:
        return 0, {}
    headers["content-length"] = str(body.size)
    return body.size, {"content": body.content()}


def _base_url(name: str, text: str) -> httpx.URL:
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise ConfigurationError(
            f"The base_url for {name} must be a URL such as http://localhost:8000/v1."
        )
    return url

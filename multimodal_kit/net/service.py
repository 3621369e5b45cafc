"""One outside service: its address, its credential, and how calls to it time out and fail."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from io import BytesIO
from typing import Any
from urllib.parse import quote

import httpx

from multimodal_kit import limits
from multimodal_kit.errors import (
    ConfigurationError,
    ProviderError,
    ProviderTimeoutError,
)
from multimodal_kit.net.attempt import Attempt
from multimodal_kit.net.body import Body, json_body
from multimodal_kit.net.calls import Call, Response
from multimodal_kit.net.exchange import Exchange, basic_auth
from multimodal_kit.net.failures import failure
from multimodal_kit.net.pools import loop_pool, origin
from multimodal_kit.net.retries import Retries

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
        retries = Retries(self.max_retries)
        while True:
            try:
                async with self.open(call, streamed=False) as attempt:
                    return await attempt.whole()
            except ProviderError as error:
                await retries.wait_or_raise(error)

    async def stream(self, call: Call) -> AsyncGenerator[bytes, None]:
        """Yield the response as it comes. Nothing is retried once a chunk has been yielded."""
        retries, delivered = Retries(self.max_retries), False
        while True:
            try:
                async with self.open(call) as attempt:
                    while chunk := await attempt.read():
                        delivered = True
                        yield chunk
                return
            except ProviderError as error:
                if delivered:
                    raise
                await retries.wait_or_raise(error)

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

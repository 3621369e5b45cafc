"""What stands before the gateway and the MCP and A2A servers: who asks, from where, with how much."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from typing import TypeVar

from starlette.datastructures import Headers
from starlette.requests import Request

from multimodal_kit._tasks import resolved
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.web.failures import Refusal

T = TypeVar("T")
Authenticate = Callable[[Request], str | Awaitable[str | None] | None]


class Admission:
    """Browsers are let in from `origins`, and with `own_pages` from the server's own origin."""

    def __init__(
        self, authenticate: Authenticate, origins: Collection[str], *, own_pages: bool
    ) -> None:
        if not callable(authenticate):
            raise ConfigurationError(
                "authenticate must be a function that gives a request's user id, or None to refuse."
            )
        self._authenticate, self._own_pages = authenticate, own_pages
        self.origins = [origins] if isinstance(origins, str) else list(origins)
        for origin in self.origins:
            if not re.fullmatch(r"[a-z-]+://[^/*\s]+", origin):
                raise ConfigurationError(
                    f"{origin!r} is not an origin. Name each one, as in https://app.example.com."
                )

    async def user_of(self, request: Request) -> str:
        if not self._from_a_known_page(request.headers):
            raise Refusal("refused", "Pages of this origin may not call the server (origins).")
        user: object = await resolved(self._authenticate(request))
        if not user:
            raise Refusal("unauthenticated", "The request is not authenticated.")
        if not isinstance(user, str):
            raise ConfigurationError(f"authenticate must give a str, not {type(user).__name__}.")
        return user

    def _from_a_known_page(self, headers: Headers) -> bool:
        """Otherwise any web page could act with the cookies, or on the network, of its visitor."""
        origin = headers.get("origin")
        if origin is None or origin in self.origins:
            return True
        if not self._own_pages:
            return False
        if site := headers.get("sec-fetch-site"):  # right even where a proxy rewrites the host
            return site == "same-origin"
        return origin.partition("://")[2] == headers.get("host")


async def body_of(
    request: Request, most: int, timeout: float, *, setting: str, remedy: str
) -> AsyncIterator[bytes]:
    """The body's chunks. One that says that it is too large is refused before it is read."""
    chunks, size, declared = request.stream(), 0, number(request.headers, "content-length")
    while max(size, declared or 0) <= most:
        chunk = await from_client(anext(chunks, None), timeout)
        if chunk is None:
            return
        size += len(chunk)
        yield chunk
    raise Refusal("too_large", f"The request is over {most:,} bytes ({setting}). {remedy}")


async def from_client(arrival: Awaitable[T], seconds: float) -> T:
    try:
        async with asyncio.timeout(seconds):
            return await arrival
    except TimeoutError:
        raise Refusal(
            "client_timeout", f"Nothing arrived from the client for {seconds:g} s. Start again."
        ) from None


def number(fields: Mapping[str, str], name: str) -> int | None:
    """A whole number from a query or from headers."""
    text = fields.get(name)
    if text is not None and not re.fullmatch(r"[0-9]{1,18}", text):
        raise Refusal("bad_request", f"{name} must be a whole number.")
    return None if text is None else int(text)

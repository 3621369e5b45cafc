"""What stands before the gateway and the MCP and A2A servers: who asks, from where, with how much."""

import asyncio
import logging
import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from typing import TypeVar

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from multimodal_kit._tasks import maybe_await
from multimodal_kit.errors import ConfigurationError, MultimodalKitError
from multimodal_kit.events import TurnError

_STATUSES = {
    400: "bad_request asset_key",
    401: "unauthenticated",
    403: "refused",
    404: "not_found asset_not_found",
    405: "method_not_allowed",
    408: "client_timeout",
    409: "history session_busy",
    413: "too_large media_limit context_overflow",
    415: "unsupported_media",
    422: "media media_rejected content_filter low_confidence limit",
    429: "too_many_requests",
    502: "provider provider_connection authentication output",
    503: "rate_limit storage",
    504: "provider_timeout",
}
_STATUS_OF = {code: status for status, codes in _STATUSES.items() for code in codes.split()}
_MASKS = {
    500: "The server failed.",
    502: "The model's service failed.",
    503: "The server is busy, or a service that it needs is down.",
    504: "The model's service did not answer in time.",
}
_log = logging.getLogger("multimodal_kit.server")


class Refusal(Exception):
    """A server's own answer to a request that it will not pass on."""

    def __init__(self, code: str, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.code, self.retry_after = code, retry_after


def described(error: Exception, request_id: str) -> TurnError:
    if isinstance(error, Refusal):
        retryable = error.retry_after is not None
        return TurnError(code=error.code, message=str(error), retryable=retryable)
    if isinstance(error, HTTPException):  # from the router, or the application's authentication
        code = _STATUSES.get(error.status_code, "refused").split()[0]
        return TurnError(code=code, message=str(error.detail))
    unexpected = None if isinstance(error, MultimodalKitError) else error
    return masked(TurnError.of(error), request_id, unexpected)


def masked(event: TurnError, request_id: str, cause: Exception | None = None) -> TurnError:
    """The server's own faults name its paths, hosts and accounts, so their text goes to its log."""
    mask = _MASKS.get(_STATUS_OF.get(event.code, 500))
    if mask is None:
        return event
    _log.error("Request %s failed: %s", request_id, event.message, exc_info=cause)
    message = f"{mask} The server's log has the cause, under the request id {request_id}."
    return event.model_copy(update={"message": message})


def failure_response(error: Exception, request_id: str) -> Response:
    event = described(error, request_id)
    return Response(event.model_dump_json(), *status_and_headers(error, event), "application/json")


def status_and_headers(error: Exception, event: TurnError) -> tuple[int, dict[str, str]]:
    status, headers = _STATUS_OF.get(event.code, 500), {"cache-control": "no-store"}
    if isinstance(error, HTTPException):
        status, headers = error.status_code, {**headers, **(error.headers or {})}
    elif status == 401:
        headers["www-authenticate"] = "Bearer"
    elif status in (429, 503) and (wait := getattr(error, "retry_after", None)):
        headers["retry-after"] = str(math.ceil(wait))
    return status, headers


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
        user: object = await maybe_await(self._authenticate(request))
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

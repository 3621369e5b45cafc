"""The checks in front of the gateway and the MCP and A2A servers, and the errors that they give.

All three take requests from strangers, so the rules are written once: who the user is, which web
pages may call, how often, and how large and how slow a body may be. A client is told in full of its
own mistakes. Of the server's faults it gets only a request id, under which the cause is logged.
"""

import asyncio
import logging
import math
import re
import time
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from pydantic_core import from_json
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from multimodal_kit._tasks import maybe_await
from multimodal_kit._value import new_id
from multimodal_kit.errors import ConfigurationError, MultimodalKitError
from multimodal_kit.events import TurnError
from multimodal_kit.limits import GatewayLimits
from multimodal_kit.storage.namespaces import is_reserved

T = TypeVar("T")
Authenticate = Callable[[Request], str | Awaitable[str | None] | None]


# Who may ask, and with how much.


class RequestRefused(Exception):
    """The server will not pass this request on.

    The message is for the client, and `code` chooses the HTTP status.
    """

    def __init__(self, code: str, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.code, self.retry_after = code, retry_after


class Admission:
    """Finds a request's user, or refuses the request.

    Browsers are let in from `origins`, and with `own_pages` from the server's own origin too.
    """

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
            raise RequestRefused(
                "refused", "Pages of this origin may not call the server (origins)."
            )
        user: object = await maybe_await(self._authenticate(request))
        if not user:
            raise RequestRefused("unauthenticated", "The request is not authenticated.")
        if not isinstance(user, str):
            raise ConfigurationError(f"authenticate must give a str, not {type(user).__name__}.")
        if is_reserved(user):
            raise RequestRefused("refused", "This user id is reserved for the library's own use.")
        return user

    def _from_a_known_page(self, headers: Headers) -> bool:
        """Without this check, any web page could use its visitor's cookies or private network."""
        origin = headers.get("origin")
        if origin is None or origin in self.origins:
            return True
        if not self._own_pages:
            return False
        if site := headers.get("sec-fetch-site"):  # right even where a proxy rewrites the host
            return site == "same-origin"
        return origin.partition("://")[2] == headers.get("host")


async def limited_body(
    request: Request, most: int, timeout: float, *, setting: str, remedy: str
) -> AsyncIterator[bytes]:
    """The body's chunks, up to `most` bytes. A body that declares more is refused unread.

    The refusal names `setting` and ends with `remedy`.
    """
    chunks, size, declared = request.stream(), 0, whole_number(request.headers, "content-length")
    while max(size, declared or 0) <= most:
        chunk = await within_timeout(anext(chunks, None), timeout)
        if chunk is None:
            return
        size += len(chunk)
        yield chunk
    raise RequestRefused("too_large", f"The request is over {most:,} bytes ({setting}). {remedy}")


async def within_timeout(arrival: Awaitable[T], seconds: float) -> T:
    """Wait for something from the client, and refuse the request if it takes over `seconds`."""
    try:
        async with asyncio.timeout(seconds):
            return await arrival
    except TimeoutError:
        raise RequestRefused(
            "client_timeout", f"Nothing arrived from the client for {seconds:g} s. Start again."
        ) from None


def whole_number(fields: Mapping[str, str], name: str) -> int | None:
    """A whole number from a query or from headers."""
    text = fields.get(name)
    if text is not None and not re.fullmatch(r"[0-9]{1,18}", text):
        raise RequestRefused("bad_request", f"{name} must be a whole number.")
    return None if text is None else int(text)


# How often.


class RateLimit:
    """A token bucket for each user: a minute's allowance may be used at once, and refills evenly."""

    def __init__(self, what: str, per_minute: int) -> None:
        self._what, self._per_minute = what, per_minute
        self._refilled_at = OrderedDict[str, float]()
        """When each user's allowance will be full again. Those idle for longest come first."""

    def take(self, user: str) -> None:
        now, users = time.monotonic(), self._refilled_at
        while users and next(iter(users.values())) <= now:
            users.popitem(last=False)
        owed = max(users.get(user, now) - now, 0) + 60 / self._per_minute
        if owed > 60:
            wait = math.ceil(owed - 60)
            raise RequestRefused(
                "too_many_requests",
                f"The limit is {self._per_minute:,} {self._what} a minute "
                f"(GatewayLimits.{self._what}_per_minute). Try again in {wait} s.",
                retry_after=wait,
            )
        users[user] = now + owed
        users.move_to_end(user)


class UserLimits:
    """How often, and how much at once, each user may ask of this worker."""

    def __init__(self, limits: GatewayLimits) -> None:
        self.requests = RateLimit("requests", limits.requests_per_minute)
        self.turns = RateLimit("turns", limits.turns_per_minute)
        self.downloads = RateLimit("downloads", limits.downloads_per_minute)
        self._most, self._running = limits.max_concurrent, Counter[str]()

    @contextmanager
    def slot(self, user: str) -> Iterator[None]:
        if self._running[user] >= self._most:
            raise RequestRefused(
                "too_many_requests",
                f"{self._most} turns, uploads and calls of yours are under way "
                "(GatewayLimits.max_concurrent). Try again when one has ended.",
                retry_after=1,
            )
        self._running[user] += 1
        try:
            yield
        finally:
            self._running[user] -= 1
            if not self._running[user]:
                del self._running[user]


# What a client is told of a failure.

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
_PUBLIC_MESSAGES = {
    500: "The server failed.",
    502: "The model's service failed.",
    503: "The server is busy, or a service that it needs is down.",
    504: "The model's service did not answer in time.",
}
_log = logging.getLogger("multimodal_kit.server")


def error_event(error: Exception, request_id: str) -> TurnError:
    """Any error as the event that a client may see."""
    if isinstance(error, RequestRefused):
        retryable = error.retry_after is not None
        return TurnError(code=error.code, message=str(error), retryable=retryable)
    if isinstance(error, HTTPException):  # from the router, or the application's authentication
        code = _STATUSES.get(error.status_code, "refused").split()[0]
        return TurnError(code=code, message=str(error.detail))
    unexpected = None if isinstance(error, MultimodalKitError) else error
    return masked(TurnError.of(error), request_id, unexpected)


def masked(event: TurnError, request_id: str, cause: Exception | None = None) -> TurnError:
    """Replace the text of the server's own faults, which may name its paths, hosts and accounts,
    and log it.
    """
    mask = _PUBLIC_MESSAGES.get(_STATUS_OF.get(event.code, 500))
    if mask is None:
        return event
    _log.error("Request %s failed: %s", request_id, event.message, exc_info=cause)
    message = f"{mask} The server's log has the cause, under the request id {request_id}."
    return event.model_copy(update={"message": message})


def failure_response(error: Exception, request_id: str) -> Response:
    event = error_event(error, request_id)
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


# The same checks in front of the SDKs' JSON-RPC apps.

_USER = "multimodal_kit.user"
_INVALID_REQUEST = -32600
_SMALL_BODY = 64 * 1024


class JsonRpcGate:
    """Wraps an ASGI app that knows nothing of users, and lets only admitted requests through.

    A call of one of `turn_methods` counts as a turn. It, or a request with a large body, takes one
    of the user's slots; other requests do not, so that a user with none left can still cancel.
    """

    def __init__(
        self,
        app: ASGIApp,
        authenticate: Authenticate,
        *,
        origins: Collection[str],
        max_bytes: int,
        limits: GatewayLimits,
        turn_methods: Collection[str],
    ) -> None:
        self._app, self._max_bytes, self._turn_methods = app, max_bytes, turn_methods
        self._admission = Admission(authenticate, origins, own_pages=False)
        self._user_limits, self._timeout = UserLimits(limits), limits.client_timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        request, call, limits = Request(scope, receive), dict[str, Any](), self._user_limits
        with ExitStack() as cleanup:
            try:
                user = scope[_USER] = await self._admission.user_of(request)
                limits.requests.take(user)
                body = await self._body(request, lambda: cleanup.enter_context(limits.slot(user)))
                call = _envelope(body)
                # The SDK may read a body that this cannot, so that counts as a turn too.
                if body and (not call or call["method"] in self._turn_methods):
                    if len(body) <= _SMALL_BODY:
                        cleanup.enter_context(limits.slot(user))
                    limits.turns.take(user)
            except ClientDisconnect:
                return
            except Exception as error:
                await _json_rpc_error(error, call.get("id"))(scope, receive, send)
                return
            unread: list[Message] = [{"type": "http.request", "body": body}]

            async def replay() -> Message:
                return unread.pop() if unread else await receive()

            await self._app(scope, replay, send)

    async def _body(self, request: Request, take_slot: Callable[[], object]) -> bytes:
        chunks, size = [], 0
        async for chunk in limited_body(
            request,
            self._max_bytes,
            self._timeout,
            setting="max_request_bytes",
            remedy="Send the file by URL.",
        ):
            if size <= _SMALL_BODY < size + len(chunk):
                take_slot()
            size += len(chunk)
            chunks.append(chunk)
        return b"".join(chunks)


def _envelope(body: bytes) -> dict[str, Any]:
    """A call's `method` and `id`, or nothing if the body is not one JSON object."""
    with suppress(ValueError):
        if isinstance(call := from_json(body), dict):
            id = call.get("id")
            return {"method": str(call.get("method")), "id": id if type(id) in (int, str) else None}
    return {}


def user_of(request: Request) -> str:
    """The user whom a `JsonRpcGate` found for this request."""
    return str(request.scope[_USER])


def _json_rpc_error(error: Exception, id: int | str | None) -> JSONResponse:
    event = error_event(error, new_id())
    fault = {"code": _INVALID_REQUEST, "message": event.message}
    return JSONResponse(
        {"jsonrpc": "2.0", "id": id, "error": fault}, *status_and_headers(error, event)
    )

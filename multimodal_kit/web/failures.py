"""What a remote caller is told of a failure: a `TurnError`, and a status if nothing was sent yet."""

import logging
import math

from starlette.exceptions import HTTPException
from starlette.responses import Response

from multimodal_kit.errors import MultimodalKitError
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

"""From what a service says went wrong to the library's own errors."""

import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from multimodal_kit import errors
from multimodal_kit.errors import ProviderError

_OVERFLOW = (
    r"context[_ ](length|window|size|limit)|(prompt|input) is too long|request[_ ]too[_ ]large"
    r"|input token count.*exceeds|payload size exceeds|maximum (prompt|model) length"
    r"|reduce the length of the messages|exceed max message tokens"
)
_FILTER = r"content_filter|content_policy|moderation_blocked|SensitiveContentDetected"
_MEDIA = (
    r"(?<![\w-])(images?|image_url|audio|video|pdf|media|mime ?type|mmproj|multi-?modal)(?![\w-])"
    r"|invalid_image|image_parse|invalid_file|file_data|inline_data"
)
_NOT_MEDIA = r"schema|tool_use_failed|(unknown|unsupported)[_ ]parameter|modalit"
_BAD_KEY = r"API_KEY_INVALID|invalid_api_key"
# Errors inside a stream have a name, but no status of their own.
_STATUSES = {
    r"rate_?limit|insufficient_quota": 429,
    r"overloaded": 529,
    r"server_error|api_error|unavailable|timeout": 500,
    r"authentication": 401,
    r"invalid_|context_length": 400,
}
_ID_HEADERS = ("x-request-id", "request-id", "apim-request-id", "x-tt-logid")


def provider_request_id(headers: Mapping[str, str]) -> str | None:
    return next((value for name, value in headers.items() if name in _ID_HEADERS), None)


def failure(
    service: str,
    payload: Any,
    *,
    status: int | None = None,
    headers: Mapping[str, str] | None = None,
    secrets: Iterable[str] = (),
) -> ProviderError:
    """The typed error for an error body, raw or parsed. One from a stream has no `status`."""
    headers = headers or {}
    error = _innermost(payload)
    details = error.get("details")
    notes = [note for note in details if isinstance(note, dict)] if type(details) is list else []
    names = [error.get("code"), error.get("type"), error.get("status")]
    codes = " ".join(n for n in (*names, *(n.get("reason") for n in notes)) if isinstance(n, str))
    status = status or _status(error, codes)
    text = _words(error)
    for secret in secrets:
        text = text.replace(secret, "[redacted]")
    text = text[:1000]
    kind, remedy = _classify(status, f"{codes} {text}")
    retryable = status is None or status in (408, 409, 429) or status >= 500
    retryable &= kind in (ProviderError, errors.RateLimitError) and status != 501
    retryable &= "insufficient_quota" not in codes
    label = " ".join(filter(None, (str(status or ""), codes)))
    return kind(
        f"{service} failed ({label or 'no status'}): {text}{remedy}",
        status=status,
        retryable={"true": True, "false": False}.get(headers.get("x-should-retry", ""), retryable),
        retry_after=_retry_after(headers, notes),
        request_id=provider_request_id(headers),
    )


def _innermost(payload: Any) -> Mapping[str, Any]:
    if isinstance(payload, bytes):
        try:
            payload = from_json(payload)
        except ValueError:
            payload = " ".join(payload[:4000].decode(errors="replace").split())
    if isinstance(payload, list) and payload:
        payload = payload[0]
    if isinstance(payload, dict):
        payload = payload.get("error") or payload
    return payload if isinstance(payload, dict) else {"message": payload}


def _words(error: Mapping[str, Any]) -> str:
    words = error.get("message") or error.get("detail") or error.get("err_msg") or "no details"
    if isinstance(words, list):  # a validation report, which quotes the request beside each `msg`
        words = "; ".join(str(w.get("msg") if isinstance(w, dict) else w) for w in words)
    metadata = error.get("metadata")
    upstream = metadata.get("raw") if isinstance(metadata, dict) else None
    return f"{words}: {upstream}" if upstream else str(words)


def _status(error: Mapping[str, Any], codes: str) -> int | None:
    for value in (error.get("status_code"), error.get("code")):
        if isinstance(value, int) and 400 <= value < 600:
            return value
    return next((code for name, code in _STATUSES.items() if re.search(name, codes, re.I)), None)


def _classify(status: int | None, text: str) -> tuple[type[ProviderError], str]:
    def says(pattern: str) -> bool:
        return re.search(pattern, text, re.I) is not None

    if status == 429:
        return errors.RateLimitError, ""
    if says(_FILTER):
        return errors.ContentFilterError, ""
    if status in (401, 403) or says(_BAD_KEY):
        return errors.AuthenticationError, " Check the API key and what it is allowed to use."
    if status == 413 or says(_OVERFLOW):
        return errors.ProviderOverflowError, ""
    about_media = says(_MEDIA) and not says(_NOT_MEDIA)
    # llama.cpp and OpenRouter report a model without vision as a 500 and a 404.
    if status == 415 or (about_media and (status in (400, 422) or says("mmproj|image input"))):
        return errors.MediaRejectedError, ""
    if status is not None and (status == 404 or 300 <= status < 400):
        return ProviderError, " Check the model's name and the base_url."
    return ProviderError, ""


def _retry_after(headers: Mapping[str, str], notes: list[dict[str, Any]]) -> float | None:
    """Seconds. Where hints differ (Azure sends 0 ms beside 1 s), the longest holds."""
    hints = [(headers.get("retry-after-ms"), 0.001), (headers.get("retry-after"), 1)]
    hints += [(str(note.get("retryDelay")).removesuffix("s"), 1) for note in notes]
    waits = []
    for hint, unit in hints:
        if hint and re.fullmatch(r"\d+(\.\d+)?", hint):
            waits.append(float(hint) * unit)
        elif hint:
            from email.utils import parsedate_to_datetime

            with suppress(ValueError):
                waits.append(max(0, parsedate_to_datetime(hint).timestamp() - time.time()))
    return max(waits, default=None)

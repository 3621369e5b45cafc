"""Turns a service's error response into one of the library's errors.

The class of the error decides what happens next: a session shrinks a request that overflowed,
withdraws what moderation refused, and falls back in an outage. Statuses alone cannot decide this,
because services disagree about them (moderation comes as a 400 or a 403, an empty balance as a 400,
402, 403 or 429), so the error's codes and wording are read too.
"""

import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from multimodal_kit import errors
from multimodal_kit.errors import ProviderError

_OVERFLOW = (
    r"context[_ ](length|window|size|limit)|(prompt|input|conversation) (is )?too (long|large)"
    r"|request[_ ]too[_ ]large|payload size exceeds|maximum (prompt|model|input) length"
    r"|(input|prompt) (token count|tokens|length).*(exceed|only supports)|range of input length"
    r"|too many (input |total text )?(tokens|bytes)|exceeds the maximum number of tokens"
    r"|reduce the length of the messages|exceed max message tokens|exceeded model token limit"
    r"|referenced files?.* too large|`inputs` tokens \+|prompt exceeds max"
)
# Some services speak of the context when it is only the output cap that is too high.
_CAP_TOO_HIGH = r"max\w*[_ ]tokens\W{0,2} must be (less|at most|<)(?!.*\b(input|prompt|messages)\b)"
_MODERATION = (
    r"content[_ ](filter|policy|management policy|exists risk)|moderation_blocked|SensitiveContent"
    r"|requires moderation|(was|been|is) flagged|violat\w+ .{0,20}(usage|content|safety) (polic|guid)"
    r"|policy_?violation|bio_policy|cyber_policy|our safety system|data_?inspection_?failed"
    r"|(inappropriate|prohibited|unsafe|sensitive)[_ ]content|safety_check|model[_ ]armor"
    r"|for safety reasons"
)
# Gemini's ordinary rate limit also says "exceeded your current quota", so that is not among these.
_NO_CREDIT = (
    r"insufficient[_ ](account )?(quota|balance|credits?|funds)|billing_(hard_limit|error|not_active)"
    r"|(credits?|balance)[_ ](is |are )?(too low|exhausted|depleted|insufficient|not enough)"
    r"|spend(ing)?[_ ](limit|cap)|usage_limit_(exceeded|reached)|specified .{0,20}usage limits"
    r"|exceeded_current_quota|AccountOverdue|Arrearage|(out of|available|have any) credits"
    r"|余额不足"
)
_MEDIA = (
    r"(?<![\w-])(images?|image_url|audio|video|pdf|media|mime ?type|mmproj|multi-?modal)(?![\w-])"
    r"|invalid_image|image_parse|invalid_file|unsupported_file|file_data|inline_data|file type"
    r"|(fetch|download) .{0,30}(url|file)|document (has|contains) \w+ pages"
)
# These complain of a setting, although they may have a word for media in them.
_NOT_MEDIA = (
    r"schema|tool_use_failed|(unknown|unsupported)[_ ]parameter|modalit|response[_ ]?mime"
    r"|media[_ ]?resolution"
    r"|[.'\"`]detail\b|(?<![\w:-])thinking|temperature|function_?declarations|\btools[.\[]\d"
)
_STORE_REMEDY = (
    " The library sends store=false. If this server keeps nothing anyway, leave the field out with "
    "provider_options={PROVIDER: {'store': None}}."
)
_BAD_KEY = r"API_KEY_INVALID|invalid_api_key|incorrect API key"
# An error inside a stream has a name, but no status of its own.
_STATUS_BY_NAME = {
    r"rate_?limit|insufficient_quota|too_many_requests": 429,
    r"overloaded": 529,
    r"server_error|api_error|unavailable|timeout": 500,
    r"authentication": 401,
    r"invalid_|context_length|unsupported_": 400,
}
HTTP_STATUS_OF_GRPC = {3: 400, 4: 504, 5: 404, 7: 403, 8: 429, 9: 400, 11: 400, 14: 503, 16: 401}
"""For the errors that Google puts inside a successful response."""
_ID_HEADERS = (
    "x-request-id",
    "request-id",
    "apim-request-id",
    "x-amzn-requestid",
    "x-tt-logid",
    "dg-request-id",
)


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
    body = _error_object(payload)
    details = body.get("details")
    notes = [n for n in (details if type(details) is list else [details]) if isinstance(n, dict)]
    names = [body.get("code"), body.get("type"), body.get("status")]
    names += [note.get("reason") or note.get("error_code") for note in notes]
    codes = " ".join(name for name in names if isinstance(name, str))
    status = status or _status(body, codes)
    message = _message(body)
    for secret in secrets:
        message = message.replace(secret, "[redacted]")
    message = message[:1000]

    out_of_credit = status == 402 or bool(re.search(_NO_CREDIT, f"{codes} {message}", re.I))
    kind, remedy = _classify(status, f"{codes} {message}", out_of_credit)
    retryable = status is None or status in (408, 409, 429) or status >= 500
    retryable &= kind in (ProviderError, errors.RateLimitError) and status != 501
    retryable = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), retryable)
    label = " ".join(filter(None, (str(status or ""), codes)))
    error = kind(
        f"{service} failed ({label or 'no status'}): {message}{remedy}",
        status=status,
        retryable=retryable and not out_of_credit,
        retry_after=_retry_after(headers, notes),
        request_id=provider_request_id(headers),
    )
    error.detail, error.out_of_credit = errors.redact(message), out_of_credit
    error.param = body["param"] if isinstance(body.get("param"), str) else None
    return error


def _error_object(payload: Any) -> Mapping[str, Any]:
    """The object that holds the message, out of whatever the service wrapped it in."""
    if isinstance(payload, bytes):
        try:
            payload = from_json(payload)
        except ValueError:
            payload = " ".join(payload[:4000].decode(errors="replace").split())
    if isinstance(payload, list) and payload:
        payload = payload[0]
    if isinstance(payload, dict):
        gateway = payload.get("ResponseMetadata")  # Volcengine's, in front of Jimeng
        if isinstance(gateway, dict) and isinstance(gateway.get("Error"), dict):
            return {name.lower(): value for name, value in gateway["Error"].items()}
        payload = payload.get("error") or payload
    return payload if isinstance(payload, dict) else {"message": payload}


def _message(body: Mapping[str, Any]) -> str:
    words = (
        body.get("message")
        or body.get("Message")
        or body.get("detail")
        or body.get("err_msg")
        or "no details"
    )
    if isinstance(words, dict):  # Mistral puts a validation report inside the message
        return _message(words)
    if isinstance(words, list):
        words = "; ".join(map(_validation_problem, words))
    # The real cause may be elsewhere: at OpenRouter, at Azure and at Deepgram, in that order.
    holders = (
        (body.get("metadata"), "raw"),
        (body.get("innererror"), "message"),
        (body, "details"),
    )
    causes = [holder.get(name) for holder, name in holders if isinstance(holder, dict)]
    return ": ".join([str(words), *(cause for cause in causes if cause and isinstance(cause, str))])


def _validation_problem(problem: Any) -> str:
    """Where a problem is and what it is. Its `input` is left out, as that quotes the request."""
    if not isinstance(problem, dict):
        return str(problem)
    place = problem.get("loc")
    path = ".".join(map(str, place)).removeprefix("body.") if isinstance(place, list) else ""
    return f"{path}: {problem.get('msg')}".removeprefix(": ")


def _status(body: Mapping[str, Any], codes: str) -> int | None:
    for value in (body.get("status_code"), body.get("code")):
        if isinstance(value, int) and 400 <= value < 600:
            return value
    named = (status for name, status in _STATUS_BY_NAME.items() if re.search(name, codes, re.I))
    return next(named, None)


def _classify(
    status: int | None, text: str, out_of_credit: bool
) -> tuple[type[ProviderError], str]:
    """The error's class, and a remedy to add to its message."""

    def says(pattern: str) -> bool:
        return re.search(pattern, text, re.I) is not None

    if out_of_credit:
        kind = errors.RateLimitError if status == 429 else ProviderError
        return kind, " Check the account's balance and spending limit."
    if status == 429:
        return errors.RateLimitError, ""
    if says(_MODERATION):
        return errors.ContentFilterError, ""
    if status in (401, 403) or says(_BAD_KEY):
        return errors.AuthenticationError, " Check the API key and what it is allowed to use."
    if status == 413 or (says(_OVERFLOW) and not says(_CAP_TOO_HIGH)):
        return errors.ProviderOverflowError, ""
    about_media = says(_MEDIA) and not says(_NOT_MEDIA)
    # llama.cpp and OpenRouter report a model without vision as a 500 and a 404.
    if status == 415 or (about_media and (status in (400, 422) or says("mmproj|image input"))):
        return errors.MediaRejectedError, ""
    if status is not None and (status == 404 or 300 <= status < 400):
        return ProviderError, " Check the model's name and the base_url."
    if status in (400, 422) and says(r"['\"`]store['\"`]|\bstore:"):
        return ProviderError, _STORE_REMEDY
    return ProviderError, ""


def _retry_after(headers: Mapping[str, str], notes: list[dict[str, Any]]) -> float | None:
    """The wait in seconds. Where hints differ (Azure sends 0 ms beside 1 s), the longest holds."""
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

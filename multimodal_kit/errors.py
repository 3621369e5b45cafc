"""The library's errors. Each message names the cause and the remedy."""

import re
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from multimodal_kit.usage import Usage

_SECRETS = (
    (r"(?<=://)[^/\s@]+@", ""),
    (r"""(://[^\s?'"<>]{1,2000})\?[^\s'"<>]+""", r"\1?[redacted]"),
    (r"\b(Bearer|Token) [\w.~+/=-]{12,}", r"\1 [redacted]"),
    (r"\b(sk-|gsk_|AIza)[\w*-]{16,}", "[redacted]"),
)


def redact(text: str) -> str:
    """Remove passwords, URL signatures and API keys from text that others will read."""
    for pattern, replacement in _SECRETS:
        text = re.sub(pattern, replacement, text)
    return text.encode(errors="replace").decode()  # half a surrogate pair cannot be stored


class MultimodalKitError(Exception):
    """The base of the library's errors. `code` is a stable name for use across processes."""

    code: ClassVar[str] = "error"
    usage: "Usage | None" = None
    """What the failed call or turn had used, where anything is known."""
    trace_id: str | None = None


class ConfigurationError(MultimodalKitError, ValueError):
    """The application asked for something that cannot work as it is set up."""

    code = "configuration"


class MissingExtraError(ConfigurationError, ImportError):
    """An optional package is not installed."""

    code = "missing_extra"


class LimitError(MultimodalKitError):
    """A stated limit was passed. The message names its setting."""

    code = "limit"


class MediaError(MultimodalKitError):
    """A file cannot be fetched or read."""

    code = "media"


class MediaLimitError(MediaError, LimitError):
    """A file has too many bytes, pixels, pages or seconds."""

    code = "media_limit"


class UnsupportedMediaError(MediaError):
    """Nothing can carry media of this turn to the model."""

    code = "unsupported_media"


class AssetNotFoundError(MultimodalKitError, LookupError):
    """A key is unknown, deleted, expired or someone else's."""

    code = "asset_not_found"


class AssetKeyError(MultimodalKitError, ValueError):
    """A chosen key is malformed, reserved or taken."""

    code = "asset_key"


class StorageError(MultimodalKitError):
    """The database or the blob store failed, or holds something that cannot be trusted."""

    code = "storage"


class DamagedMediaError(StorageError, MediaError):
    """Stored bytes are missing or have changed. Unlike an outage, trying again does not help."""

    code = "damaged_media"


class SessionBusyError(MultimodalKitError):
    """A turn could not get its session, or lost it."""

    code = "session_busy"


class HistoryError(MultimodalKitError, ValueError):
    """What was appended or resumed does not fit the session's history."""

    code = "history"


class ContextOverflowError(LimitError):
    """What the model must read does not fit its input budget."""

    code = "context_overflow"


class LowConfidenceError(MultimodalKitError):
    """No engine read the media with the confidence that the application requires."""

    code = "low_confidence"


class OutputError(MultimodalKitError):
    """The model did not give a valid `output_type`."""

    code = "output"


class ToolError(MultimodalKitError):
    """Raise this in a tool to tell the model what went wrong, in your own words."""

    code = "tool"


class RefusedError(MultimodalKitError):
    """Raise this in a hook or an access rule to refuse a call."""

    code = "refused"


class Deferred(Exception):
    """Raise this in a tool whose result will come later. The turn pauses until `Agent.resume`.

    `token` is stored with the call, for the application alone: a job's id, for example.
    """

    def __init__(self, token: str = "") -> None:
        if not isinstance(token, str):
            raise TypeError(f"Deferred's token is a str, not {type(token).__name__}.")
        super().__init__("The result will come later.")
        self.token = token


class ProviderError(MultimodalKitError):
    """An outside service failed. `retryable` says whether the same call may work later."""

    code = "provider"
    detail: str = ""
    """The service's own message, without the library's words around it."""
    param: str | None = None
    """The field of the request that the service blamed, where it named one."""
    out_of_credit: bool = False
    """Whether the account's balance or spending limit is used up, which waiting does not cure."""
    sent: bool = True
    """`False` if the request never reached the service, and so cannot have been billed."""

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        retryable: bool = False,
        retry_after: float | None = None,
        request_id: str | None = None,
    ) -> None:
        super().__init__(redact(message))
        self.status = status
        self.retryable = retryable
        self.retry_after = retry_after
        self.request_id = request_id

    @property
    def is_outage(self) -> bool:
        """Whether the fault is the service's and not the request's, so other calls would fail too."""
        if isinstance(self, MediaRejectedError | ContextOverflowError):
            return False
        down = isinstance(self, RateLimitError | ProviderConnectionError)
        return down or self.retryable or self.out_of_credit or (self.status or 0) >= 500


class AuthenticationError(ProviderError):
    """The service did not accept the credential."""

    code = "authentication"


class RateLimitError(ProviderError):
    """The service answered 429. `retry_after` is the wait that it asked for, in seconds."""

    code = "rate_limit"


class ProviderConnectionError(ProviderError):
    """The service could not be reached, or its response broke off."""

    code = "provider_connection"


class ProviderTimeoutError(ProviderConnectionError):
    """The service did not answer in time, or its stream stalled."""

    code = "provider_timeout"


class ProviderOverflowError(ProviderError, ContextOverflowError):
    """The service found the request too long or too large."""

    code = "context_overflow"


class MediaRejectedError(ProviderError, MediaError):
    """The service would not take media in the request."""

    code = "media_rejected"


class ContentFilterError(ProviderError):
    """The service's moderation refused the request."""

    code = "content_filter"

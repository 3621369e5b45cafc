"""A call to a service: what is sent, what comes back, and when it is tried again."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from multimodal_kit.errors import ProviderError
from multimodal_kit.limits import MAX_RETRY_WAIT
from multimodal_kit.messages import Attachment
from multimodal_kit.net.failures import provider_request_id

SHAPE_ERRORS = (AttributeError, LookupError, TypeError, ValueError)
"""What reading JSON of an unexpected shape raises."""


@dataclass(repr=False)
class Call:
    """A request. Its body is `json` (which may hold `Base64`), `content`, or `form` and `files`."""

    path: str
    """Under the base URL, or a whole URL. The credential goes only to the base URL's origin."""
    method: str = "POST"
    json: Any = None
    content: bytes | None = None
    form: Mapping[str, Any] | None = None
    files: Sequence[tuple[str, Attachment]] = ()
    headers: Mapping[str, str] = field(default_factory=dict)
    request_id: str | None = None
    paid: bool = False
    """Repeat it only if it certainly did not run: it found no connection, or got a 429."""


@dataclass(repr=False)
class Response:
    """A whole, successful response. Header names are in lower case."""

    service: str
    status: int
    headers: Mapping[str, str]
    content: bytes

    @property
    def request_id(self) -> str | None:
        return provider_request_id(self.headers)

    def json(self) -> Any:
        try:
            return from_json(self.content)
        except ValueError as error:
            raise ProviderError(
                f"{self.service} answered with {self.headers.get('content-type', 'a body')} that "
                f"is not JSON ({error}). Check the base_url and any proxy.",
                status=self.status,
                request_id=self.request_id,
            ) from None

    @contextmanager
    def reading(self) -> Iterator[Any]:
        """Give the JSON to a block, in which a missing or mistyped field is a `ProviderError`."""
        try:
            yield self.json()
        except SHAPE_ERRORS as error:
            raise shape_error(self.service, error, self.status, self.request_id) from error


def shape_error(
    service: str, error: Exception, status: int | None = None, request_id: str | None = None
) -> ProviderError:
    """The `ProviderError` to raise in place of one of `SHAPE_ERRORS`."""
    words = f"{service} sent JSON of an unexpected shape ({type(error).__name__})."
    return ProviderError(words, status=status, request_id=request_id)


class RetryAttempt:
    """One pass through the body of a `retrying` loop. It catches an error that may be retried."""

    def __init__(self, retried: type[Exception]) -> None:
        self._retried = retried
        self._committed = False
        self.due = True
        """Whether the body has yet to run."""
        self.error: Exception | None = None
        """Why the body failed when it last ran."""

    def commit(self) -> None:
        """Retry nothing from here on, as when some of the output has reached the caller."""
        self._committed = True

    def repeat_now(self) -> None:
        """Run the body again with no wait, and without counting a retry.

        This is for a caller that has caught an error and removed its cause. That caller must
        bound how often it does so.
        """
        self.due = True

    def __enter__(self) -> None:
        self.due = False

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.error = None
        if isinstance(error, self._retried) and not self._committed and _may_pass(error):
            self.error = error
        return self.error is not None


async def retrying(
    max_retries: int, *, on: type[Exception] = ProviderError
) -> AsyncIterator[RetryAttempt]:
    """The library's one retry loop. When the retries run out, it raises the last error.

        async for attempt in retrying(2):
            with attempt:
                response = await send()

    A `ProviderError` is retried only if it is `retryable`. The wait is what the service asked
    for, or else grows exponentially with jitter.
    """
    # Nearly every call succeeds at once, so the first attempt is made without importing tenacity.
    attempt = RetryAttempt(on)
    while attempt.due:
        yield attempt
    if attempt.error is None:
        return

    from tenacity import AsyncRetrying, stop_after_attempt, wait_random_exponential

    backoff = wait_random_exponential(multiplier=0.5, min=0.25, max=8)
    async for outcome in AsyncRetrying(
        stop=stop_after_attempt(max_retries + 1),
        wait=lambda state: _requested_wait(attempt.error) or backoff(state),
        reraise=True,
    ):
        while attempt.due:
            yield attempt
        with outcome:
            if attempt.error:
                attempt.due = True
                raise attempt.error


def _may_pass(error: Exception) -> bool:
    """Whether a wait of a length that we accept may cure the error."""
    if isinstance(error, ProviderError):
        return error.retryable and _requested_wait(error) <= MAX_RETRY_WAIT
    return True


def _requested_wait(error: Exception | None) -> float:
    return (error.retry_after or 0) if isinstance(error, ProviderError) else 0

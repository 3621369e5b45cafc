"""What is sent to a service, and what comes back."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from multimodal_kit.errors import ProviderError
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
    """The error for one of `SHAPE_ERRORS`."""
    words = f"{service} sent JSON of an unexpected shape ({type(error).__name__})."
    return ProviderError(words, status=status, request_id=request_id)

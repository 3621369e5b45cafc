"""The half of a codec that reads an answer, whole or as it streams."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pydantic_core import from_json

from multimodal_kit.adapters.chat.draft import Draft
from multimodal_kit.adapters.chat.encoder import Json
from multimodal_kit.errors import ProviderConnectionError, ProviderError
from multimodal_kit.events import Delta
from multimodal_kit.net import SseParser
from multimodal_kit.net.calls import MISSHAPEN
from multimodal_kit.usage import Usage


class Decoder(ABC):
    """Reads one answer into `draft`. `failure` makes the typed error for an error payload."""

    def __init__(
        self, name: str, failure: Callable[[Any], ProviderError], max_event_bytes: int
    ) -> None:
        self.name, self.failure = name, failure
        self.draft = Draft()
        self.reported: Json = {}
        """The provider's usage object."""
        self.ended = False
        """Whether the stream's closing event has come."""
        self._parser = SseParser(max_event_bytes)

    @abstractmethod
    def event(self, data: Json) -> Iterable[Delta]:
        """Take in one event of a stream."""

    @abstractmethod
    def body(self, data: Json) -> Iterable[Delta]:
        """Take in a whole answer."""

    @abstractmethod
    def usage(self) -> Usage:
        """What has been reported so far."""

    def whole(self, data: Any) -> list[Delta]:
        try:
            if data.get("error"):
                raise self.failure(data)
            return list(self.body(data))
        except MISSHAPEN as error:
            raise self.unreadable(error) from error

    def feed(self, chunk: bytes) -> Iterator[Delta]:
        """Take in the next bytes of a stream. No bytes means that it is over."""
        for name, text in self._parser.feed(chunk) if chunk else self._parser.finish():
            try:
                data = from_json(text)
            except ValueError as error:
                if text.strip() == b"[DONE]":
                    self.closed()
                elif name == b"error":
                    raise self.failure(text) from None
                elif text.strip() and name != b"ping":
                    raise (self.unreadable(error) if chunk else self._cut_off()) from None
                continue
            try:
                if name == b"error" or data.get("error"):
                    self.failed(data)
                yield from self.event(data)
            except MISSHAPEN as error:
                raise self.unreadable(error) from error
        if not chunk and not self.ended:
            yield from self._remainder()

    def closed(self) -> None:
        """Take in `[DONE]`, which only Chat Completions relies on."""
        return

    def failed(self, data: Json) -> None:
        raise self.failure(data)

    def unreadable(self, error: Exception) -> ProviderError:
        return ProviderError(
            f"{self.name} sent an answer that this adapter cannot read ({type(error).__name__}). "
            "Check that the base_url serves this adapter's API."
        )

    def _remainder(self) -> list[Delta]:
        """Plain JSON in a stream is an error, or the answer of a server that does not stream."""
        if self._parser.stray:
            try:
                data = from_json(self._parser.stray)
            except ValueError:
                raise self._cut_off() from None
            return self.whole(data)
        if self.draft.finish_reason is None:
            raise self._cut_off()
        return []

    def _cut_off(self) -> ProviderError:
        return ProviderConnectionError(
            f"{self.name}'s stream ended before its answer did.", retryable=True
        )

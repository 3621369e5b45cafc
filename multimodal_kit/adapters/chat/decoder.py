"""The half of a codec that reads an answer, whole or as it streams."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic_core import from_json

from multimodal_kit.adapters.chat.draft import SPEECH, Answer, Draft
from multimodal_kit.adapters.chat.encoder import Json
from multimodal_kit.errors import ProviderConnectionError, ProviderError
from multimodal_kit.events import Delta
from multimodal_kit.limits import MB
from multimodal_kit.messages import GenerateRequest
from multimodal_kit.net import Response, Service, SseParser
from multimodal_kit.net.calls import MISSHAPEN
from multimodal_kit.usage import Usage

LARGE = MB
"""An answer or an event of this many bytes holds media, and is decoded off the event loop."""


class Decoder(ABC):
    """Reads one answer of `service` into `draft`. `failure` makes the error for an error payload."""

    def __init__(self, service: Service) -> None:
        self.name, self.failure = service.name, service.failure
        self.draft = Draft()
        self.reported: Json = {}
        """The provider's usage object."""
        self.ended = False
        """Whether the stream's closing event has come."""
        self.parser = SseParser(service.max_event_bytes)

    @abstractmethod
    def event(self, data: Json) -> Iterable[Delta]:
        """Take in one event of a stream."""

    @abstractmethod
    def body(self, data: Json) -> Iterable[Delta]:
        """Take in a whole answer."""

    @abstractmethod
    def usage(self) -> Usage:
        """What has been reported so far."""

    async def read(self, response: Response) -> None:
        """Take in an answer that was not streamed."""
        if len(response.content) < LARGE:
            self._whole(response.json())
        else:
            await asyncio.to_thread(lambda: self._whole(response.json()))

    def feed(self, chunk: bytes) -> Iterator[Delta]:
        """Take in the next bytes of a stream. No bytes means that it is over."""
        for name, text in self.parser.feed(chunk) if chunk else self.parser.finish():
            try:
                data = from_json(text)
            except ValueError as error:
                if text.strip() == b"[DONE]":
                    self.closed()
                elif name == b"error":
                    raise self.failure(text) from None
                elif text.strip() and name != b"ping":
                    raise (self._unreadable(error) if chunk else self._cut_off()) from None
                continue
            try:
                if name == b"error" or data.get("error"):
                    self.failed(data)
                yield from self.event(data)
            except MISSHAPEN as error:
                raise self._unreadable(error) from error
        if not chunk and not self.ended:
            yield from self._remainder()

    async def feed_large(self, chunk: bytes) -> list[Delta]:
        """`feed`, for an event that may be `LARGE`. The work comes with the end of its line."""
        deltas = self.feed(chunk)
        return (
            await asyncio.to_thread(list, deltas) if b"\n" in chunk or not chunk else list(deltas)
        )

    async def finish(self, request: GenerateRequest, maker: str) -> tuple[Answer, Usage]:
        """All that was taken in. `maker` is the `Echo.provider` for its signatures."""
        try:
            if SPEECH in self.draft.blocks:
                made = await asyncio.to_thread(self.draft.finish, request, maker)
            else:
                made = self.draft.finish(request, maker)
            return made, self.usage()
        except MISSHAPEN as error:
            raise self._unreadable(error) from error

    def closed(self) -> None:
        """Take in `[DONE]`, which only Chat Completions relies on."""
        return

    def failed(self, data: Json) -> None:
        raise self.failure(data)

    def _whole(self, data: Any) -> list[Delta]:
        try:
            if data.get("error"):
                raise self.failure(data)
            return list(self.body(data))
        except MISSHAPEN as error:
            raise self._unreadable(error) from error

    def _unreadable(self, error: Exception) -> ProviderError:
        return ProviderError(
            f"{self.name} sent an answer that this adapter cannot read ({type(error).__name__}). "
            "Check that the base_url serves this adapter's API."
        )

    def _remainder(self) -> list[Delta]:
        """Plain JSON in a stream is an error, or the answer of a server that does not stream."""
        if self.parser.stray:
            try:
                data = from_json(self.parser.stray)
            except ValueError:
                raise self._cut_off() from None
            return self._whole(data)
        if self.draft.finish_reason is None:
            raise self._cut_off()
        return []

    def _cut_off(self) -> ProviderError:
        return ProviderConnectionError(
            f"{self.name}'s stream ended before its answer did.", retryable=True
        )

"""Reads a provider's answer, whole or as it streams.

A `Decoder` turns its API's JSON into deltas, and meanwhile fills a `ResponseDraft`, which becomes
the final message in the same way for every API. Nothing doubtful passes for success there: a stream
that stops early is an error, a finish reason that we do not know is `"unknown"`, and whatever cannot
be kept is reported.
"""

import asyncio
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic_core import from_json

from multimodal_kit import media, net
from multimodal_kit.adapters.chat.encoder import Json, SentDocument
from multimodal_kit.adapters.chat.text_filter import TextFilter
from multimodal_kit.errors import ProviderConnectionError, ProviderError
from multimodal_kit.limits import MB
from multimodal_kit.messages import (
    Attachment,
    Citation,
    ContentPart,
    Echo,
    FinishReason,
    GenerateRequest,
    Message,
    ProviderToolPart,
    ReasoningPart,
    TextPart,
    ToolCallPart,
    media_part,
)
from multimodal_kit.messages.deltas import (
    AudioDelta,
    Delta,
    PcmAligner,
    ProviderToolFinished,
    ProviderToolStarted,
    ReasoningDelta,
    TextDelta,
)
from multimodal_kit.messages.message import nests_too_deeply
from multimodal_kit.net import Response, Service, SseParser
from multimodal_kit.net.calls import SHAPE_ERRORS
from multimodal_kit.usage import Usage

DecodedMessage = tuple[Message, dict[str, Attachment], FinishReason]
SPEECH = "speech"
"""The key of the block that an answer's audio goes in."""
LARGE = MB
"""An answer or an event of this many bytes holds media, and is decoded off the event loop."""
_INCREDIBLE = 10**9  # tokens or dollars, for one call


class RemoteFile(NamedTuple):
    """A file that the provider's code made, and that is yet to be fetched."""

    id: str
    path: str
    """Where it is described. Its bytes are under that, at `/content`."""
    filename: str | None = None
    lasts: bool = False
    """Whether the provider keeps it after the sandbox has expired."""


class DraftPart:
    """One part of an answer, as it arrives. `kind` is text, reasoning, call, step, file or pcm."""

    citations: tuple[Citation, ...] = ()
    """Of a text, counted from its start."""
    step: ProviderToolPart | None = None
    made: Attachment | None = None
    """Of a file that was fetched from the sandbox."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.pieces: list[str] = []
        """Its text, or a call's arguments as JSON."""
        self.echo: dict[str, Any] = {}
        self.id = self.name = self.mime_type = ""
        self.arguments: Any = None
        """A call's arguments, where they come already parsed."""
        self.data: list[bytes] = []
        self.sample_rate = 0


class ResponseDraft:
    """An answer as it is put together: `blocks` in order of arrival, under any keys."""

    def __init__(self) -> None:
        self.blocks: dict[Hashable, DraftPart] = {}
        self.finish_reason: FinishReason | None = None
        self.cut_at_stop = False
        self.response_id: str | None = None
        self.losses: list[str] = []
        """What could not be kept of the answer, in sentences for the caller."""
        self.runs: dict[str, ProviderToolStarted | ProviderToolFinished] = {}
        """By id, the latest event of each tool that the provider ran."""
        self.inputs: dict[str, str] = {}
        """By id, what each was given."""
        self.remote_files: dict[str, RemoteFile] = {}
        self.pause_token: str | None = None
        """Set, perhaps to nothing, if the provider has paused the answer and not ended it."""
        self._provider_reason = ""
        self._aligner: PcmAligner | None = None

    def end(self, reason: str, known: Mapping[str, FinishReason]) -> None:
        """Note why the provider says that the answer ended. `known` has its words for ours."""
        self._provider_reason, self.finish_reason = reason, known.get(reason, "unknown")

    def drop(self, kind: object, what: str = "block") -> None:
        """Note a block or a citation of a kind that a `Message` has no place for."""
        loss = f"The answer had a {what} of the type {kind!r}, which was left out."
        if loss not in self.losses:
            self.losses.append(loss)

    def block(self, key: Hashable, kind: str) -> DraftPart:
        return self.blocks.get(key) or self.blocks.setdefault(key, DraftPart(kind))

    def text(self, key: Hashable, text: str) -> Delta:
        self.block(key, "text").pieces.append(text)
        return TextDelta(text=text)

    def reasoning(self, key: Hashable, text: str) -> Delta:
        self.block(key, "reasoning").pieces.append(text)
        return ReasoningDelta(text=text)

    def start_run(self, id: str, name: str) -> list[Delta]:
        """Note that the provider has begun to run a tool, unless that is known."""
        if id in self.runs:
            return []
        self.runs[id] = ProviderToolStarted(id=id, name=name)
        return [self.runs[id]]

    def step(self, key: Hashable, step: ProviderToolPart, echo: Json) -> list[Delta]:
        """Add a block of a tool that the provider ran. One with an output ends its run."""
        block, deltas = self.block(key, "step"), self.start_run(step.id, step.name)
        block.step, block.echo = step, echo
        given = self.inputs.setdefault(step.id, step.input or "")
        if step.output is not None and self.runs[step.id].type == "provider_tool_started":
            self.runs[step.id] = ProviderToolFinished(
                id=step.id,
                name=self.runs[step.id].name,
                input=given,
                output=step.output,
                is_error=step.is_error,
            )
            deltas.append(self.runs[step.id])
        return deltas

    def cite(self, key: Hashable, source: Json, offset: int, length: int) -> None:
        """Add a `url_citation` of OpenAI's, which is about the `length` characters from `offset` on.

        Its indexes count code points, as Python's do.
        """
        start, end = (source.get(at) or 0 for at in ("start_index", "end_index"))
        with suppress(*SHAPE_ERRORS):
            if source["url"] and 0 <= start <= end:
                start, end = offset + min(start, length), offset + min(end, length)
                cited = Citation(start=start, end=end, url=source["url"], title=source.get("title"))
                self.block(key, "text").citations += (cited,)
                return
        self.drop("url_citation", "citation")

    def file(self, key: Hashable, mime_type: str, encoded: str, start: int = 0) -> DraftPart:
        """Add a whole file, whose base64 is `encoded[start:]`."""
        block = self.block(key, "file")
        block.mime_type, block.data = mime_type, [net.from_base64(encoded, start)]
        return block

    def pcm(self, encoded: str, sample_rate: int) -> list[Delta]:
        """Add the base64 of 16-bit mono audio. Half a sample waits for its other half."""

        self._aligner = self._aligner or PcmAligner()
        samples = self._aligner.feed(net.from_base64(encoded))
        block = self.block(SPEECH, "pcm")
        block.sample_rate = sample_rate
        block.data.append(samples)
        return [AudioDelta(data=samples, sample_rate=sample_rate)] if samples else []

    def filter_text(self, stop: Sequence[str]) -> None:
        """Do to the whole text what a `TextFilter` has done, or would do, to its deltas."""
        texts = {key: "".join(b.pieces) for key, b in self.blocks.items() if b.kind == "text"}
        whole = "".join(texts.values())
        if not stop and "<think>" not in whole:
            return
        text_filter = TextFilter(stop)
        deltas = [*text_filter.feed(whole), *text_filter.flush()]
        start = text_filter.skipped
        end = start + sum(len(delta.text) for delta in deltas if delta.type == "text_delta")
        blocks, self.blocks, offset = self.blocks, {}, 0
        for key, block in blocks.items():
            if key in texts:
                block.pieces = [texts[key][max(start - offset, 0) : max(end - offset, 0)]]
                block.citations = _within(block.citations, max(start - offset, 0), end - offset)
                offset += len(texts[key])
                while deltas and deltas[0].type == "reasoning_delta":
                    self.reasoning("think", deltas.pop(0).text)
            self.blocks[key] = block
            if text_filter.stopped and offset > end:  # the model would have written no more
                self.finish_reason, self.cut_at_stop = "stop", True
                break
        if text_filter.thinking and self.finish_reason == "stop":
            self.end("an unclosed <think>", {})

    def finish(self, request: GenerateRequest, provider_id: str) -> DecodedMessage:
        reason = self._settle_reason()
        parts: list[ContentPart] = []
        made: dict[str, Attachment] = {}
        taken: set[str] | None = None
        for block in self.blocks.values():
            text = "".join(block.pieces)
            echo = Echo(provider=provider_id, data=block.echo) if block.echo else None
            if block.kind == "call":
                taken = taken or {call.id for old in request.messages for call in old.tool_calls}
                parts.append(_call(block, text, echo, taken))
            elif block.step:
                parts.append(block.step.model_copy(update={"echo": echo}))
            elif block.kind in ("file", "pcm"):
                key = f"output_{len(made) + 1}"
                made[key] = _attachment(block)
                kind = made[key].mime_type.partition("/")[0]
                part = media_part(kind if kind in ("image", "audio", "video") else "file", key)
                parts.append(part.model_copy(update={"echo": echo}))
            elif block.kind == "reasoning" and (text or echo):
                parts.append(ReasoningPart(text=text, echo=echo))
            elif text or echo:
                parts.append(TextPart(text=text, echo=echo, citations=block.citations or None))
        if request.output_schema is not None and not self.runs and self.pause_token is None:
            parts = with_json_alone(parts)
        return Message(role="assistant", parts=tuple(parts)), made, reason

    def _settle_reason(self) -> FinishReason:
        """The finish reason, given what arrived. Calls are dropped if it is not safe to run them."""
        reason = self.finish_reason or "stop"
        calls = [key for key, block in self.blocks.items() if block.kind == "call"]
        if reason in ("stop", "tool_calls") and calls:
            return "tool_calls"  # many servers say "stop" beside their calls
        if reason == "tool_calls":  # a call was announced and did not come
            spoke = any(b.kind == "text" and any(b.pieces) for b in self.blocks.values())
            reason = "stop" if spoke else "unknown"
        if reason == "unknown":
            self.losses.append(f"The provider ended the answer with {self._provider_reason!r}.")
        if calls and reason != "length":
            names = ", ".join(self.blocks.pop(key).name for key in calls)
            self.losses.append(f"The answer did not end well, so its calls were not run: {names}.")
        return reason


def _within(citations: Iterable[Citation], start: int, end: int) -> tuple[Citation, ...]:
    """The citations of `text[start:end]`."""
    return tuple(
        each.shifted(-start) for each in citations if start <= each.start and each.end <= end
    )


def _call(block: DraftPart, text: str, echo: Echo | None, taken: set[str]) -> ToolCallPart:
    unique = block.id if block.id and block.id not in taken else f"call_{os.urandom(12).hex()}"
    taken.add(unique)
    arguments = block.arguments or {}
    if text.strip():
        try:
            arguments = from_json(text, allow_inf_nan=False)
        except ValueError:
            arguments = text
    if arguments is None or (isinstance(arguments, dict) and not nests_too_deeply(arguments)):
        return ToolCallPart(id=unique, name=block.name, arguments=arguments or {}, echo=echo)
    return ToolCallPart(id=unique, name=block.name, malformed=text or str(arguments), echo=echo)


def _attachment(block: DraftPart) -> Attachment:
    data = b"".join(block.data)
    if block.kind == "file":
        return block.made or Attachment(data, block.mime_type)
    rate = block.sample_rate
    return Attachment(media.wav(data, rate), "audio/wav", duration=len(data) / 2 / rate)


def with_json_alone(parts: Sequence[ContentPart]) -> list[ContentPart]:
    """A typed answer is what follows the provider's last tool step, in however many blocks it came.

    What the model said between its steps is kept as reasoning, so that it does not spoil the JSON.
    """
    last_step = max((n for n, part in enumerate(parts) if part.type == "provider_tool"), default=-1)
    texts = {n: part for n, part in enumerate(parts) if part.type == "text" and part.text}
    answer = [n for n in texts if n > last_step]
    kept = list(parts)
    for n in texts.keys() - answer if answer else ():
        kept[n] = ReasoningPart(text=texts[n].text)
    whole = "".join(texts[n].text for n in answer)
    if (bare := _bare_json(whole)) != whole:
        offset, citations = -whole.find(bare), []
        for n in answer:
            citations += [each.shifted(offset) for each in texts[n].citations or ()]
            offset += len(texts[n].text)
        inside = _within(citations, 0, len(bare))
        echo = texts[answer[-1]].echo
        kept[answer[0]] = TextPart(text=bare, echo=echo, citations=inside or None)
        kept = [part for n, part in enumerate(kept) if n not in answer[1:]]
    return kept


def _bare_json(text: str) -> str:
    """The JSON of a typed answer, without what a model that was asked in words puts around it.

    That is a Markdown fence, or reasoning whose opening tag was part of the server's prompt.
    """
    if not text.lstrip().startswith(("{", "```")) and "</think>" in text:
        text = text.partition("</think>")[2].strip()
    fenced = re.fullmatch(r"```(?:json)?(.*)```", text.strip(), re.S)
    return fenced[1].strip() if fenced else text


class Decoder(ABC):
    """Reads one answer of `service` into `draft`. A subclass supplies the three abstract methods."""

    def __init__(self, service: Service) -> None:
        self.name, self.failure = service.name, service.failure
        self.draft = ResponseDraft()
        self.reported: Json = {}
        """The provider's usage object."""
        self.ended = False
        """Whether the stream's closing event, or its end, has come."""
        self.parser = SseParser(service.max_event_bytes)
        self.documents: Sequence[SentDocument] = ()
        """Those of the request, as its encoder numbered them."""

    @abstractmethod
    def event(self, data: Json) -> Iterable[Delta]:
        """Take in one event of a stream."""

    @abstractmethod
    def body(self, data: Json) -> Iterable[Delta]:
        """Take in a whole answer."""

    @abstractmethod
    def usage(self) -> Usage:
        """What has been reported so far."""

    def credible_usage(self) -> Usage:
        """`usage`, or an unknown one if the report cannot be right. That costs nobody the answer."""
        with suppress(*SHAPE_ERRORS):
            usage = self.usage()
            if all(0 <= count < _INCREDIBLE for count in vars(usage).values() if count):
                return usage
        return Usage()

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
            except SHAPE_ERRORS as error:
                raise self._unreadable(error) from error
        if not chunk and not self.ended:
            yield from self._remainder()
            self.ended = True

    async def feed_large(self, chunk: bytes) -> list[Delta]:
        """Like `feed`, but a chunk that may complete a `LARGE` event is decoded in a thread."""
        deltas = self.feed(chunk)
        return (
            await asyncio.to_thread(list, deltas) if b"\n" in chunk or not chunk else list(deltas)
        )

    async def finish(
        self, request: GenerateRequest, provider_id: str
    ) -> tuple[DecodedMessage, Usage]:
        """The finished message and its usage. Its signatures are marked with `provider_id`."""
        try:
            if SPEECH in self.draft.blocks:
                made = await asyncio.to_thread(self.draft.finish, request, provider_id)
            else:
                made = self.draft.finish(request, provider_id)
            return made, self.credible_usage()
        except SHAPE_ERRORS as error:
            raise self._unreadable(error) from error

    def closed(self) -> None:
        """Take in `[DONE]`, which only Chat Completions relies on."""
        return

    def failed(self, data: Json) -> None:
        """Take in an error event."""
        raise self.failure(data)

    def _whole(self, data: Any) -> list[Delta]:
        try:
            if data.get("error"):
                raise self.failure(data)
            return list(self.body(data))
        except SHAPE_ERRORS as error:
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

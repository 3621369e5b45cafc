"""What a turn streams, and the reply with which it ends.

An event's JSON form is `model_dump_json()`, which `parse_event` reads.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, Self

from pydantic import Field, TypeAdapter
from pydantic_core import to_jsonable_python
from typing_extensions import TypeVar

from multimodal_kit._value import Value
from multimodal_kit.errors import MultimodalKitError, ProviderError, redact
from multimodal_kit.messages import (
    AssetInfo,
    Citation,
    Degradation,
    FinishReason,
    ToolCallPart,
    ToolResultPart,
)
from multimodal_kit.messages.deltas import AudioDelta as AudioDelta
from multimodal_kit.messages.deltas import Delta as Delta
from multimodal_kit.messages.deltas import ProviderToolFinished as ProviderToolFinished
from multimodal_kit.messages.deltas import ProviderToolStarted as ProviderToolStarted
from multimodal_kit.messages.deltas import ReasoningDelta as ReasoningDelta
from multimodal_kit.messages.deltas import ResponseEnd as ResponseEnd
from multimodal_kit.messages.deltas import StreamEvent as StreamEvent
from multimodal_kit.messages.deltas import TextDelta as TextDelta
from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    from multimodal_kit.assets import Asset
    from multimodal_kit.sessions import Session

EndT = TypeVar("EndT", default=Any)
OutputT = TypeVar("OutputT", default=str)


class TurnStart(Value):
    type: Literal["turn_start"] = "turn_start"
    session_id: str
    trace_id: str
    request_id: str


class ToolStarted(Value):
    type: Literal["tool_started"] = "tool_started"
    call: ToolCallPart


class ToolFinished(Value):
    type: Literal["tool_finished"] = "tool_finished"
    result: ToolResultPart


class Cited(Value):
    """A source of the text so far. Its place is in the joined text deltas of the turn."""

    type: Literal["cited"] = "cited"
    citation: Citation


class PartialOutput(Value):
    """The `output_type` as far as the model has written it: JSON values, not yet validated."""

    type: Literal["partial_output"] = "partial_output"
    output: Any
    attempt: int = 1


class OutputRejected(Value):
    """This attempt's output was not valid. Discard it: the next starts from nothing."""

    type: Literal["output_rejected"] = "output_rejected"
    attempt: int
    reason: str


class AssetAdded(Value):
    type: Literal["asset_added"] = "asset_added"
    asset: AssetInfo


class AssetReferenced(Value):
    """The text has completed a reference, such as `![](asset:KEY)`, to an asset that exists."""

    type: Literal["asset_referenced"] = "asset_referenced"
    asset: AssetInfo
    start: int
    end: int
    """Its place in the joined text deltas of the turn, in code points."""
    alt: str = ""


class Degraded(Value):
    type: Literal["degraded"] = "degraded"
    degradation: Degradation


@dataclass(frozen=True, kw_only=True)
class Reply(Generic[OutputT]):
    text: str
    """The model's last message."""
    output: OutputT
    """The validated `output_type`, or else the text. `None` if a typed turn paused or was aborted."""
    assets: Sequence["Asset"]
    """What tools and the model made in this turn, in order."""
    citations: Sequence[Citation] = ()
    """The sources of `text`, in its order."""
    finish_reason: FinishReason
    pending: Sequence[ToolCallPart] = ()
    """The calls that wait for `Agent.resume`."""
    model: str
    usage: Usage
    degradations: Sequence[Degradation]
    trace_id: str
    session: "Session" = field(repr=False)

    def __str__(self) -> str:
        return self.text

    def _as_event(self, typed: bool) -> "TurnEnd[OutputT]":
        event: TurnEnd[OutputT] = TurnEnd(
            finish_reason=self.finish_reason,
            text=self.text,
            output=plain(self.output) if typed else None,
            assets=tuple(asset.info for asset in self.assets),
            citations=tuple(self.citations),
            pending=tuple(self.pending),
            degradations=tuple(self.degradations),
            model=self.model,
            usage=self.usage,
            trace_id=self.trace_id,
        )
        event._reply = self
        return event


def plain(output: object) -> Any:
    """An output as JSON values, with keys for its assets."""
    return to_jsonable_python(output, fallback=lambda value: getattr(value, "key", str(value)))


class TurnEnd(Value, Generic[EndT]):
    """The last event of a turn that did not fail."""

    type: Literal["turn_end"] = "turn_end"
    finish_reason: FinishReason
    text: str
    output: Any = None
    assets: tuple[AssetInfo, ...] = ()
    citations: tuple[Citation, ...] = ()
    """Their places are in `text`."""
    pending: tuple[ToolCallPart, ...] = ()
    """The calls that wait for approval or for a deferred result."""
    degradations: tuple[Degradation, ...] = ()
    model: str
    usage: Usage
    trace_id: str
    _reply: "Reply[Any] | None" = None

    @property
    def reply(self) -> "Reply[EndT]":
        """The turn's result, with live assets. It is not part of the JSON form."""
        if self._reply is None:
            raise ValueError("This TurnEnd was read from JSON and has no reply; use its fields.")
        return self._reply


class TurnError(Value):
    """A failure, for a stream that crosses processes. In Python the error is raised instead."""

    type: Literal["turn_error"] = "turn_error"
    code: str
    message: str
    retryable: bool = False
    usage: Usage | None = None
    trace_id: str | None = None

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """Describe an error. The text of one that is not the library's own stays private."""
        if not isinstance(error, MultimodalKitError):
            return cls(code="internal", message=f"The turn failed with {type(error).__name__}.")
        return cls(
            code=error.code,
            message=redact(str(error)),
            retryable=isinstance(error, ProviderError) and error.retryable,
            usage=error.usage,
            trace_id=error.trace_id,
        )


Progress = (
    TurnStart
    | Delta
    | ToolStarted
    | ToolFinished
    | Cited
    | AssetAdded
    | AssetReferenced
    | Degraded
    | PartialOutput
    | OutputRejected
)
"""What a turn streams before its end."""
Event = Progress | TurnEnd | TurnError
"""What a turn streams."""


@cache
def _codec() -> TypeAdapter[Event]:
    return TypeAdapter(Annotated[Event, Field(discriminator="type")])


def parse_event(line: str | bytes) -> Event:
    """Read an event from its JSON form."""
    return _codec().validate_json(line)


def event_schema() -> dict[str, Any]:
    """The JSON Schema of the events' JSON form."""
    return _codec().json_schema(mode="serialization")

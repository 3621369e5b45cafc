"""One event stream for everything. Its JSON form is `model_dump_json()` and `parse_event`."""

from base64 import b64decode, b64encode
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, TypeAdapter
from typing_extensions import TypeVar

from multimodal_kit._value import Value
from multimodal_kit.errors import MultimodalKitError, ProviderError, redact
from multimodal_kit.messages import (
    AssetInfo,
    Citation,
    Degradation,
    FinishReason,
    GenerateResponse,
    ToolCallPart,
    ToolResultPart,
)
from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    from multimodal_kit.agent import Reply

OutputT = TypeVar("OutputT", default=Any)

# pydantic's own base64 is the URL-safe kind, which a browser's atob() refuses.
Base64Bytes = Annotated[
    bytes,
    BeforeValidator(lambda value: b64decode(value) if isinstance(value, str) else value),
    PlainSerializer(lambda value: b64encode(value).decode(), return_type=str, when_used="json"),
]


class TurnStart(Value):
    type: Literal["turn_start"] = "turn_start"
    session_id: str
    trace_id: str
    request_id: str


class TextDelta(Value):
    type: Literal["text_delta"] = "text_delta"
    text: str


class ReasoningDelta(Value):
    type: Literal["reasoning_delta"] = "reasoning_delta"
    text: str


class AudioDelta(Value):
    """Whole samples of mono, 16-bit little-endian PCM."""

    type: Literal["audio_delta"] = "audio_delta"
    data: Base64Bytes = Field(repr=False)
    sample_rate: int
    format: Literal["pcm_s16le"] = "pcm_s16le"


class ToolStarted(Value):
    type: Literal["tool_started"] = "tool_started"
    call: ToolCallPart


class ToolFinished(Value):
    type: Literal["tool_finished"] = "tool_finished"
    result: ToolResultPart


class ProviderToolStarted(Value):
    """The provider has begun to run a tool of its own, such as a search."""

    type: Literal["provider_tool_started"] = "provider_tool_started"
    id: str
    name: str


class ProviderToolFinished(Value):
    """Its fields are those of `ProviderToolPart`."""

    type: Literal["provider_tool_finished"] = "provider_tool_finished"
    id: str
    name: str
    input: str = ""
    output: str = ""
    is_error: bool = False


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


class TurnEnd(Value, Generic[OutputT]):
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
    def reply(self) -> "Reply[OutputT]":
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


@dataclass(frozen=True)
class ResponseEnd:
    """The last event of an adapter's stream."""

    response: GenerateResponse


Delta = TextDelta | ReasoningDelta | AudioDelta | ProviderToolStarted | ProviderToolFinished
StreamEvent = Delta | ResponseEnd
"""What an adapter streams."""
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

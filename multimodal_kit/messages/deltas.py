"""What an adapter streams. A turn passes these on among its own events, which are in `events.py`."""

from base64 import b64decode, b64encode
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PlainSerializer

from multimodal_kit._value import Value
from multimodal_kit.messages.generation import GenerateResponse

# pydantic's own base64 is the URL-safe kind, which a browser's atob() refuses.
Base64Bytes = Annotated[
    bytes,
    BeforeValidator(lambda value: b64decode(value) if isinstance(value, str) else value),
    PlainSerializer(lambda value: b64encode(value).decode(), return_type=str, when_used="json"),
]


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


class PcmAligner:
    """Regroups PCM that was cut at any byte into whole samples."""

    def __init__(self) -> None:
        self._half_sample = b""

    def feed(self, chunk: bytes) -> bytes:
        """The samples that `chunk` completes. A spare byte waits for the next chunk."""
        data = self._half_sample + chunk
        whole = len(data) & ~1
        self._half_sample = data[whole:]
        return data[:whole]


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


@dataclass(frozen=True)
class ResponseEnd:
    """The last event of an adapter's stream."""

    response: GenerateResponse


Delta = TextDelta | ReasoningDelta | AudioDelta | ProviderToolStarted | ProviderToolFinished
StreamEvent = Delta | ResponseEnd
"""What an adapter streams."""

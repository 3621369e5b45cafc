"""What goes to a model or an engine, and what comes back: requests, responses and readings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, runtime_checkable

from pydantic import Field

from multimodal_kit._value import Value
from multimodal_kit.messages.capabilities import Modality
from multimodal_kit.messages.message import Message
from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    from multimodal_kit.messages.provider_tools import ProviderTool

FinishReason = Literal[
    "stop", "length", "tool_calls", "refusal", "abort", "approval", "deferred", "unknown"
]
"""Why an answer or a turn ended. A provider's reason that we do not know is `"unknown"`."""


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """Settings for a call. `None` leaves the choice to the provider."""

    temperature: float | None = None
    max_output_tokens: int | None = None
    stop: Sequence[str] = ()
    tool_choice: str | None = None
    """`"auto"`, `"none"`, `"required"` or a tool's name."""
    reasoning_effort: str | None = None
    """`"none"`, `"minimal"`, `"low"`, `"medium"`, `"high"`, or a provider's own word."""
    voice: str | None = None
    """For audio output."""
    provider_options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Fields merged into the request body, by provider: `{"openai": {"seed": 1}}`."""


@dataclass(frozen=True)
class ToolSpec:
    """A tool as the model reads it. `parameters` is a JSON Schema for an object."""

    name: str
    description: str
    parameters: Mapping[str, Any]
    takes_media: frozenset[str] = frozenset()
    """The kinds of asset that it can be given, so that a file which no model reads is no error."""


class ProviderFile(Value):
    account: str
    """The `FileHost.account` that holds it."""
    id: str
    uri: str | None = None
    expires_at: datetime | None = None


@runtime_checkable
class FileHost(Protocol):
    """An adapter that uploads, and can take an upload back."""

    @property
    def account(self) -> str:
        """The provider's name and a hash of its address and credential; never the credential."""

    async def delete_file(self, file: ProviderFile) -> None:
        """Remove the copy. One that is already gone is no error."""


class UploadCache(Protocol):
    """The copies of one attachment. They are removed when its asset is deleted."""

    async def get(self, host: FileHost) -> ProviderFile | None:
        """The copy in this account, unless it has expired."""

    async def put(self, host: FileHost, file: ProviderFile) -> None:
        """Remember a copy, in place of any earlier one in this account."""


@dataclass(frozen=True)
class Attachment:
    """Bytes on their way to or from a service."""

    data: bytes = field(repr=False)
    mime_type: str
    filename: str | None = None
    width: int | None = None
    height: int | None = None
    duration: float | None = None
    uploads: UploadCache | None = field(default=None, repr=False, compare=False)
    """Where an adapter remembers these bytes' copies in a Files API."""
    pages: tuple[int, ...] | None = None
    """Of a PDF that was cut from a longer one: the numbers that its pages have there."""
    parents: tuple[str, ...] = ()
    """Of a model's output: the keys of the assets that it was made from."""
    held_at: tuple[FileHost, ProviderFile] | None = field(default=None, repr=False, compare=False)
    """Of a model's output: the provider's own copy, which is to be erased with the asset."""


class Degradation(Value):
    """A step down from what was asked for, and why."""

    kind: Literal["converted", "text", "shrunk", "omitted", "fallback", "trimmed", "adjusted"]
    reason: str
    key: str | None = None
    model: str | None = None


class SentMedia(Value):
    """What one request showed of one asset."""

    key: str
    kind: str
    form: Literal["original", "rendition", "text", "label"]
    renditions: tuple[str, ...] = ()
    """The names under which the registry keeps exactly what was sent."""
    reason: str | None = None
    """Why only a label was sent."""
    tokens: int = 0
    recalled: str | None = None
    """Why it was shown again, if recall brought it back."""


class Recollection(Value):
    """One thing that recall brought back into a request."""

    key: str | None = None
    """`None` for a message."""
    where: str
    """Such as `pages 3, 7-9` or `message 12`; empty for a whole asset."""
    reason: str


class SearchHit(NamedTuple):
    where: str
    """A key with a page or a time, or a message's number and role."""
    text: str


class SearchResult(NamedTuple):
    hits: Sequence[SearchHit]
    unread: int
    """Images, scanned pages and recordings that were left for another search to read."""
    unreadable: int
    """Those with no engine, or on which it failed."""


@dataclass(frozen=True)
class GenerateRequest:
    """Everything for one model call.

    Each media part in `messages` has its bytes in `media`, already fitted to the model. An asset
    that goes in several pieces (tiles, pages, frames) has the keys `KEY`, `KEY#2` and so on.
    """

    messages: Sequence[Message]
    media: Mapping[str, Attachment] = field(default_factory=dict)
    tools: Sequence[ToolSpec] = ()
    settings: ModelSettings = field(default_factory=ModelSettings)
    output_modalities: Sequence[Modality] = ("text",)
    output_schema: Mapping[str, Any] | None = None
    """A JSON Schema for an object, which the answer's text must follow."""
    request_id: str | None = None
    """Passed downstream in a header."""
    provider_tools: "Sequence[ProviderTool]" = ()
    sandbox_files: Mapping[str, Attachment] = field(default_factory=dict)
    """By key, the originals that `CodeExecution` may read. Each has its `filename` there."""
    within_limits: Callable[[Usage], bool] | None = field(default=None, repr=False, compare=False)
    """Asked, with what the call has used, before an answer that the provider paused is continued."""

    # What `Session.prepare` decided. Adapters have no use for these.
    estimated_tokens: int = 0
    sightings: Sequence[SentMedia] = ()
    degradations: Sequence[Degradation] = ()
    recalled: Sequence[Recollection] = ()
    shown_sizes: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """For each image, the size in which the model gives coordinates. `"*"` stands for any other."""


@dataclass(frozen=True)
class GenerateResponse:
    """A whole answer. Media parts in `message` have provisional keys into `media`.

    `Session.append` stores that media and puts the real keys in history. A refusal's words are the
    message's text, with the finish reason `"refusal"`.
    """

    message: Message
    media: Mapping[str, Attachment] = field(default_factory=dict)
    finish_reason: FinishReason = "stop"
    usage: Usage = field(default_factory=Usage)
    model: str = ""
    """The `id` of the adapter that answered."""
    provider_request_id: str | None = None
    """From the response's headers. A provider's support asks for it."""
    provider_response_id: str | None = None
    """The id in the response's body."""
    degradations: Sequence[Degradation] = ()
    """What the adapter had to change in the request, or could not keep of the answer."""
    measures_request: bool = True
    """Whether `usage.input_tokens` is the request's size, by which a session corrects its estimates.
    It is not when it includes failed attempts, or prompts of the adapter's own."""


class Finding(Value):
    """A line of text, a stretch of speech, a label or an object, and where it was found."""

    text: str
    confidence: float | None = None
    box: tuple[float, float, float, float] | None = None
    """Left, top, right and bottom, as fractions of the image, page or frame."""
    page: int | None = None
    seconds: tuple[float, float] | None = None
    speaker: str | None = None
    """Who said it, where a transcriber tells speakers apart."""


class Reading(Value):
    """A transcript, or the result of OCR or video analysis."""

    text: str
    segments: tuple[Finding, ...] = ()
    confidence: float | None = None
    language: str | None = None
    labels: tuple[Finding, ...] = ()
    tracks: tuple[tuple[Finding, ...], ...] = ()
    """For each object followed through a video, its places in order of time."""
    safety: dict[str, str] = Field(default_factory=dict)
    """A likelihood for each category of sensitive content."""
    doubts: tuple[str, ...] = ()
    """Why it may be worse than was asked for. Each becomes a degradation."""
    usage: Usage = Field(default_factory=Usage)


@dataclass(frozen=True)
class Generated:
    """Images or speech, with any words that came along."""

    media: Sequence[Attachment]
    usage: Usage
    text: str = ""


@dataclass(frozen=True)
class Embeddings:
    vectors: Sequence[Sequence[float]]
    usage: Usage

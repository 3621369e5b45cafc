"""The half of a codec that writes a request."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from multimodal_kit.adapters.chat.history import echoed
from multimodal_kit.errors import ConfigurationError, UnsupportedMediaError
from multimodal_kit.messages import Attachment, GenerateRequest, MediaPart, ToolCallPart
from multimodal_kit.net import Call

if TYPE_CHECKING:
    from multimodal_kit.adapters.chat.adapter import ChatAdapter
    from multimodal_kit.protocols import ProviderFile

Json = dict[str, Any]


class Encoder(ABC):
    """Writes one request for the model of `target`.

    `files` holds the media, by key, that is in the Files API.
    """

    def __init__(
        self, target: "ChatAdapter", request: GenerateRequest, files: "Mapping[str, ProviderFile]"
    ) -> None:
        self.target, self.request, self.files = target, request, files
        self.settings = request.settings
        self.schema: Mapping[str, Any] | None = None
        """The output schema, where the API enforces it."""
        self.note: str | None = None
        """Otherwise, the words that ask for it."""
        if request.output_schema is not None:
            from multimodal_kit.adapters.chat.schemas import schema_note

            may_call = bool(request.tools) and self.settings.tool_choice != "none"
            if target.capabilities.structured_output:
                self.schema = self.enforceable(request.output_schema, with_tools=may_call)
            if self.schema is None:
                self.note = schema_note(request.output_schema)

    @abstractmethod
    def encode(self, *, stream: bool) -> Call: ...

    @abstractmethod
    def enforceable(
        self, schema: Mapping[str, Any], *, with_tools: bool
    ) -> Mapping[str, Any] | None:
        """The schema as the API takes it, or `None` if it must go in the prompt."""

    def call(self, *, stream: bool) -> Call:
        """The encoded request with the caller's own options laid over it."""
        call = self.encode(stream=stream)
        call.request_id = self.request.request_id
        if options := self.settings.provider_options.get(self.target.preset.name):
            call.json = _merged(call.json, options)
        return call

    def functions(self, schema_field: str = "parameters") -> list[Json]:
        return [
            {"name": tool.name, "description": tool.description, schema_field: tool.parameters}
            for tool in self.request.tools
        ]

    def own(self, part: Any) -> Json:
        return echoed(part, self.target.maker)

    def attachment(self, part: MediaPart) -> Attachment:
        if part.key not in self.request.media:
            raise ConfigurationError(
                f"request.media has no bytes for {part.key!r}. Build the request with "
                "Session.prepare, or add an Attachment under that key."
            )
        return self.request.media[part.key]

    def unsupported(self, part: MediaPart) -> UnsupportedMediaError:
        return UnsupportedMediaError(
            f"{part.key} is {self.attachment(part).mime_type}, which this API cannot carry to "
            f"{self.target.model}. Session.prepare converts media to the adapter's input_types."
        )


def arguments_text(call: ToolCallPart) -> str:
    """Malformed arguments go back as `{}`, because servers parse the calls in a history."""
    return to_json(call.arguments, inf_nan_mode="null").decode()


def present(**fields: Any) -> Json:
    """The fields that are not `None`."""
    return {name: value for name, value in fields.items() if value is not None}


def _merged(base: Any, over: Any) -> Any:
    """Objects merge field by field, and `None` takes a field out."""
    if not (isinstance(base, Mapping) and isinstance(over, Mapping)):
        return over
    merged = {**base, **{name: _merged(base.get(name), value) for name, value in over.items()}}
    return {name: value for name, value in merged.items() if over.get(name, ...) is not None}

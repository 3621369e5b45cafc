"""Writes a request in a provider's format.

`Encoder` does what is the same for every API. It fits the settings and schemas to what the model
accepts, applies what the provider's earlier rejections have taught, and notes each such change for
the caller. A subclass then only has to spell the result in its API's JSON.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from pydantic_core import to_json

from multimodal_kit.adapters.catalog import EFFORTS, ModelProfile, When, nearest_effort
from multimodal_kit.adapters.chat.adjustments import (
    Adjustment,
    FieldEdit,
    Workaround,
    WorkaroundKind,
)
from multimodal_kit.adapters.chat.history import WireMessage, echoed
from multimodal_kit.adapters.presets import PRESETS, Preset, split_prefix
from multimodal_kit.errors import ConfigurationError, UnsupportedMediaError
from multimodal_kit.messages import (
    Attachment,
    Capabilities,
    FilePart,
    GenerateRequest,
    MediaPart,
    Message,
    ModelSettings,
    ToolCallPart,
    ToolSpec,
)
from multimodal_kit.net import Call
from multimodal_kit.protocols import ProviderFile

Json = dict[str, Any]
SANDBOX = "sandbox:"
"""Before a key, it names the asset's original for the provider's code, and not what the model sees."""
_NO_TOOLS = "Answer in words now, and call no tool."


@dataclass(slots=True)
class EncodingTarget:
    """The model that a request is written for, and the API through which it is reached."""

    api: str
    model: str
    provider_id: str
    """The `Echo.provider` of this model's own signatures."""
    preset: Preset
    capabilities: Capabilities
    profile: ModelProfile
    cache: bool
    cite: bool
    headers: Mapping[str, str]
    """The application's own."""


class Pause(NamedTuple):
    """An answer that the provider has interrupted, to go on with in another request."""

    message: Message
    token: str


class SentDocument(NamedTuple):
    """What an index stands for, where a provider cites a request's documents by their order."""

    key: str | None = None
    pages: Sequence[int] | None = None
    """The numbers that its pages have in the whole document, if it is not the whole."""
    url: str | None = None


class Encoder(ABC):
    """Writes one attempt at a request. `files` has, by key, the media that is in the Files API.

    `request` and `settings` are already fitted to the model, so a subclass sends them as they are.
    """

    has_stop_sequences = True
    """Whether the API has a field for them."""

    def __init__(
        self,
        target: EncodingTarget,
        request: GenerateRequest,
        files: Mapping[str, ProviderFile],
        adjustments: Sequence[Adjustment] = (),
        pause: Pause | None = None,
    ) -> None:
        self.target, self.request, self.files = target, request, files
        self._adjustments, self.pause = adjustments, pause
        self.documents: list[SentDocument] = []
        """Those that `encode` wrote, in order."""
        self.changes: list[str] = []
        """What was changed, in sentences for the caller."""
        self.local_stop: Sequence[str] = ()
        """The stop sequences that the provider does not take, at which the adapter must cut."""
        self.choice_in_words: str | None = None
        """The tool choice that is only asked for in words, which the adapter must check."""
        self.schema: Mapping[str, Any] | None = None
        """The output schema, where the API enforces it."""
        self.note: str | None = None
        """Words for the end of the system prompt that give the output schema."""
        self.settings = self._fit_settings(request.settings)
        if request.output_schema is not None:
            self._place_output_schema(request.output_schema)
        if adjustments or self.choice_in_words:
            self.request = replace(request, messages=self._reworded(request.messages))

    @abstractmethod
    def encode(self, *, stream: bool) -> Call: ...

    @abstractmethod
    def enforceable(
        self, schema: Mapping[str, Any], *, with_tools: bool
    ) -> Mapping[str, Any] | None:
        """The output schema as the API takes it, or `None` if it must go in the prompt."""

    def hides(self, schema: Mapping[str, Any]) -> bool:
        """Whether the model needs to be told of a schema although the API has been given it."""
        return self.target.preset.hides_schema and b'"description":' in fingerprint(schema)

    def call(self, *, stream: bool) -> Call:
        """The encoded request, with the caller's own options and then any edits laid over it."""
        call = self.encode(stream=stream)
        call.request_id = self.request.request_id
        for options in self._provider_options():
            call.json = _merged(call.json, _adding_to_lists(call.json, options))
        for edit in self._adjustments:
            if isinstance(edit, FieldEdit) and (edited := edit.apply(call.json)):
                call.json = edited[0]
                self.changes.append(f"{edited[1]}, because the provider refused it.")
        return call

    def works_around(self, kind: WorkaroundKind, scope: frozenset[bytes] = frozenset()) -> bool:
        return bool(self._adjustments) and Workaround(kind, scope) in self._adjustments

    @property
    def output_schema_scope(self) -> frozenset[bytes]:
        """What a rejection of the output schema is remembered for. Tools may be its real cause."""
        return frozenset(map(fingerprint, (self.request.output_schema, bool(self.request.tools))))

    @property
    def stop_scope(self) -> frozenset[bytes]:
        """What a rejection of these stop sequences, and not of all, is remembered for."""
        return frozenset({fingerprint(list(self.request.settings.stop))})

    def functions(self, schema_field: str = "parameters") -> list[Json]:
        """The tools, as every API declares them but for the name of the schema's field."""
        functions, simplified = [], []
        for tool in self.request.tools:
            schema = self.tool_schema(tool)
            functions.append(
                {"name": tool.name, "description": tool.description, schema_field: schema}
            )
            simplified += [tool.name] if self._simplification(tool) else []
        if simplified:
            self.changes.append(
                f"The provider refused a tool's schema, so the constraints of "
                f"{', '.join(simplified)} were given in words."
            )
        return functions

    def provider_tools(self, declarations: Mapping[str, Json]) -> list[Json]:
        """The request's provider-side tools. `declarations` has this API's form of each, by name."""
        declared = []
        for tool in self.request.provider_tools:
            declared.append(dict(declarations[tool.name]))
            for prefix, fields in tool.provider_options.items():
                if split_prefix(prefix)[0] == self.target.preset.name:
                    declared[-1] = _merged(declared[-1], fields)
        return declared

    def place_sandbox_files(self, turns: list[WireMessage]) -> None:
        """Put a `FilePart` for each sandbox file in the user's turn that first names it, or the next.

        There it stays from call to call, so that the cached prefix stands.
        """
        for key in self.request.sandbox_files:
            naming = (n for n, (_, parts) in enumerate(turns) if _names(parts, key))
            users = [n for n, (role, _) in enumerate(turns) if role == "user"]
            first = next(naming, len(turns))
            place = next((n for n in users if n >= first), users[-1])
            turns[place][1].append(FilePart(key=SANDBOX + key))

    def tool_schema(self, tool: ToolSpec) -> Json:
        from multimodal_kit.adapters.chat.schemas import rewritten

        if simplification := self._simplification(tool):
            plain = simplification == "plain_tool_schema"
            return rewritten(tool.parameters, "plain" if plain else "words")
        if not self.target.profile.follows_refs:
            return rewritten(tool.parameters, "inlined")
        is_gemini = self.target.api == "gemini" or "gemini" in self.target.model
        return rewritten(tool.parameters, "gemini" if is_gemini else "portable")

    def own(self, part: Any) -> Json:
        """What this model asked to have back with the part, such as a signature."""
        return echoed(part, self.target.provider_id)

    def attachment(self, part: MediaPart) -> Attachment:
        if part.key.startswith(SANDBOX):
            return self.request.sandbox_files[part.key.removeprefix(SANDBOX)]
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

    def _fit_settings(self, settings: ModelSettings) -> ModelSettings:
        """The settings without what the model would refuse."""
        profile, fitted = self.target.profile, dict[str, Any]()
        effort = wanted = settings.reasoning_effort
        if wanted and profile.efforts is not None and wanted not in profile.efforts:
            if wanted in EFFORTS or not profile.efforts:  # a word that we do not know goes as it is
                effort = fitted["reasoning_effort"] = nearest_effort(wanted, profile.efforts)
            if effort is None and wanted != "none":
                self.changes.append("reasoning_effort was left out, because the model has none.")
            elif effort not in (None, wanted):
                self.changes.append(
                    f"reasoning_effort was {effort!r}, the model's nearest to {wanted!r}."
                )
        reasoning = profile.reasons_by_default if effort is None else effort != "none"

        if settings.temperature is not None:
            if not _allows(profile.takes_temperature, reasoning):
                fitted["temperature"] = None
                when = "" if profile.takes_temperature == "never" else " while it reasons"
                self.changes.append(f"temperature was left out: the model takes none{when}.")
            elif profile.max_temperature and settings.temperature > profile.max_temperature:
                fitted["temperature"] = most = profile.max_temperature
                self.changes.append(f"temperature was {most}, the model's highest.")

        takes_stop = self.has_stop_sequences and profile.takes_stop
        if settings.stop and (
            not takes_stop
            or self.works_around("local_stop")
            or self.works_around("local_stop", self.stop_scope)
        ):
            self.local_stop, fitted["stop"] = settings.stop, ()
            self.changes.append(
                "The provider does not take these stop sequences, so the answer is cut here. "
                "What the model writes after one is still billed."
            )

        if (choice := settings.tool_choice) and self.request.tools:
            forced = choice not in ("auto", "none")
            refused = self.works_around("tool_choice_in_words", frozenset({fingerprint(choice)}))
            if refused or (forced and not _allows(profile.takes_forced_tool_choice, reasoning)):
                fitted["tool_choice"] = None
                self.choice_in_words = None if choice == "auto" else choice
                how = "asked for in words" if self.choice_in_words else "left out"
                self.changes.append(f"tool_choice={choice!r} was {how}: the model refuses it.")
        return replace(settings, **fitted) if fitted else settings

    def _place_output_schema(self, schema: Mapping[str, Any]) -> None:
        from multimodal_kit.adapters.chat.schemas import schema_note

        if self.works_around("output_schema_in_prompt", self.output_schema_scope):
            self.changes.append("The provider refused the output schema, so it went in the prompt.")
        elif self.target.capabilities.structured_output:
            has_tools = self.request.tools or self.request.provider_tools
            may_call = bool(has_tools) and self.settings.tool_choice != "none"
            self.schema = self.enforceable(schema, with_tools=may_call)
        if self.schema is None or self.hides(schema):
            self.note = schema_note(schema)

    def _reworded(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The messages, with what the API has refused said in another way."""
        if self.works_around("no_reasoning_replay"):
            messages = [_unsigned(m) if m.role == "assistant" else m for m in messages]
            self.changes.append(
                "The provider refused its earlier blocks, so reasoning was left out, and what its "
                "tools did was told in words."
            )
        if self.works_around("no_citations") and any(m.media for m in messages):
            self.changes.append("The provider refused to cite documents, so none is cited.")
        has_system = self.note or any(message.role == "system" for message in messages)
        if has_system and self.works_around("system_as_user"):
            messages = [*([Message.system(self.note)] if self.note else []), *messages]
            messages, self.note = _system_as_user(messages), None
            self.changes.append("The model refuses system messages, so they went as the user's.")
        if choice := self.choice_in_words:
            # At the end, and not in the system prompt, so that the cached prefix stands.
            tool = "one of your tools" if choice == "required" else f"the tool {choice}"
            words = f"Call {tool} now. Do not answer in words first."
            messages = [*messages, Message.user(_NO_TOOLS if choice == "none" else words)]
        return messages

    def _simplification(self, tool: ToolSpec) -> WorkaroundKind | None:
        """The strongest workaround for this tool's schema. One holds for a set of tools, together."""
        for kind in ("tool_schema_in_words", "plain_tool_schema") if self._adjustments else ():
            for known in self._adjustments:
                if not (isinstance(known, Workaround) and known.kind == kind):
                    continue
                if fingerprint(tool.parameters) in known.scope <= self._tool_fingerprints:
                    return known.kind
        return None

    @cached_property
    def _tool_fingerprints(self) -> frozenset[bytes]:
        return frozenset(fingerprint(tool.parameters) for tool in self.request.tools)

    def _provider_options(self) -> list[Mapping[str, Any]]:
        """The caller's options for this provider, and after them those for this API of it."""
        general: list[Mapping[str, Any]] = []
        specific: list[Mapping[str, Any]] = []
        for prefix, options in self.settings.provider_options.items():
            provider, api = split_prefix(prefix)
            if self.target.preset.name in (prefix, provider) and api in (None, self.target.api):
                (specific if api else general).append(options)
            elif provider == self.target.preset.name:
                self.changes.append(
                    f"provider_options[{prefix!r}] was not sent: the call used {self.target.api}."
                )
            elif provider not in PRESETS and provider != "local":
                self.changes.append(f"provider_options[{prefix!r}] names no known provider.")
        return general + specific


def fingerprint(value: Any) -> bytes:
    """A schema or a setting in a form that can be compared and kept in a set."""
    return to_json(dict(value) if isinstance(value, Mapping) else value)


def arguments_text(call: ToolCallPart) -> str:
    """A call's arguments as JSON. Malformed ones go back as `{}`, because servers parse them."""
    return to_json(call.arguments, inf_nan_mode="null").decode()


def present(**fields: Any) -> Json:
    """The fields that are not `None`."""
    return {name: value for name, value in fields.items() if value is not None}


def _allows(when: When, reasoning: bool) -> bool:
    return when == "always" or (when == "unless_reasoning" and not reasoning)


def _unsigned(message: Message) -> Message:
    parts = tuple(part.model_copy(update={"echo": None}) for part in message.parts)
    return message.model_copy(update={"parts": parts})


def _system_as_user(messages: Sequence[Message]) -> list[Message]:
    """System messages move to the front, since one in place might part a call from its result."""
    system = [Message.user(message.text) for message in messages if message.role == "system"]
    return system + [message for message in messages if message.role != "system"]


def _names(parts: Sequence[Any], key: str) -> bool:
    return any(key in getattr(part, "text", "") for part in parts)


def _adding_to_lists(body: Json, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """The caller's tools join the agent's, and take the place only of one with the same name."""

    def identity(item: Any) -> Any:
        return (item.get("name") or item) if isinstance(item, Mapping) else item

    for field in ("tools", "include"):
        if isinstance(added := options.get(field), list | tuple) and body.get(field):
            taken = [identity(item) for item in added]
            kept = [item for item in body[field] if identity(item) not in taken]
            options = {**options, field: [*kept, *added]}
    return options


def _merged(base: Any, over: Any) -> Any:
    """Objects merge field by field, and `None` takes a field out."""
    if not (isinstance(base, Mapping) and isinstance(over, Mapping)):
        return over
    merged = {**base, **{name: _merged(base.get(name), value) for name, value in over.items()}}
    return {name: value for name, value in merged.items() if over.get(name, ...) is not None}

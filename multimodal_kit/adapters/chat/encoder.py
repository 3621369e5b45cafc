"""The half of a codec that writes a request."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from multimodal_kit.errors import ConfigurationError, UnsupportedMediaError
from multimodal_kit.messages import (
    AnyMediaPart,
    Attachment,
    ContentPart,
    GenerateRequest,
    MediaPart,
    Role,
    TextPart,
    ToolCallPart,
    ToolResultPart,
)
from multimodal_kit.net import Call

if TYPE_CHECKING:
    from multimodal_kit.adapters.chat.adapter import ChatAdapter
    from multimodal_kit.protocols import ProviderFile


Turn = tuple[Role, list[Any]]
"""A role and its parts. A tool turn holds all the results of one round."""


def _never(part: AnyMediaPart) -> bool:
    return False


@dataclass(frozen=True)
class Rules:
    """What one API allows."""

    provider_id: str
    """The `Echo.provider` of this model's own signatures."""
    late_system: bool = False
    strict_turns: bool = False
    in_result: Callable[[AnyMediaPart], bool] = _never
    """Whether a tool's result can hold this media."""
    in_answer: Callable[[AnyMediaPart], bool] = _never
    """Whether an assistant message can."""


def echoed(part: Any, provider_id: str) -> dict[str, Any]:
    """What this maker asked to have back with the part. Empty for anyone else's part."""
    echo = part.echo
    return echo.data if echo and echo.provider == provider_id else {}


def arrange(request: GenerateRequest, rules: Rules, note: str | None) -> tuple[str, list[Turn]]:
    """The system text, which ends with `note`, and the turns.

    Neighbours of one role are merged, and blank text and foreign reasoning are left out. Media
    that cannot stay where it is moves to a user turn, after every result of its round.
    """
    system: list[str] = []
    turns: list[Turn] = []
    waiting: list[Turn] = []  # what must not come between a call and its results
    for message in request.messages:
        role, parts = message.role, message.parts
        if role == "system":
            if turns and rules.late_system and message.text.strip():
                waiting.append((role, [TextPart(text=message.text)]))
            else:
                system.append(message.text)
        elif role == "tool":
            _add(turns, role, [_result(part, rules, waiting) for part in message.tool_results])
        else:
            while waiting:
                _add(turns, *waiting.pop(0))
            first = parts[0] if len(parts) == 1 else None
            if type(first) is TextPart and first.text.strip():  # nearly every message
                _add(turns, role, [first])
            elif role == "user":
                _add(turns, role, [part for part in parts if _is_content(part)])
            else:
                _add(turns, role, _answer(parts, rules, waiting))
    for turn in waiting:
        _add(turns, *turn)
    _order_results(turns)
    if not turns or (rules.strict_turns and turns[0][0] != "user"):
        turns.insert(0, ("user", [TextPart(text="Begin.")]))
    if rules.strict_turns and turns[-1][0] == "assistant":
        turns.append(("user", [TextPart(text="Continue.")]))
    return "\n\n".join([text for text in (*system, note) if text and text.strip()]), turns


def call_id(original: str, *, short: bool = False) -> str:
    """An id that every API takes, and always the same one for the same call."""
    if re.fullmatch(r"[a-zA-Z0-9]{9}" if short else r"[a-zA-Z0-9_-]{1,40}", original):
        return original
    from hashlib import sha256

    return sha256(original.encode()).hexdigest()[: 9 if short else 24]


def result_text(result: ToolResultPart) -> str:
    """For APIs that have no flag for a failed tool."""
    text = result.text
    if result.is_error and not text.lower().startswith("error"):
        return f"Error: {text}"
    return text or "(no output)"


def _add(turns: list[Turn], role: Role, parts: list[Any]) -> None:
    if not parts:
        return
    if not turns or turns[-1][0] != role:
        turns.append((role, parts))
        return
    earlier = turns[-1][1]
    if role == "assistant" and earlier[-1].type == parts[0].type == "text" and not parts[0].echo:
        parts[0] = TextPart(text=f"\n\n{parts[0].text}")  # an answer's texts are joined as they are
    earlier += parts


def _is_content(part: ContentPart) -> bool:
    return bool(part.text.strip()) if part.type == "text" else isinstance(part, MediaPart)


def _answer(parts: tuple[ContentPart, ...], rules: Rules, waiting: list[Turn]) -> list[Any]:
    kept: list[Any] = []
    for part in parts:
        if isinstance(part, MediaPart) and not rules.in_answer(part):
            waiting.append(("user", [TextPart(text=f"Your output {part.key}:"), part]))
        elif part.type == "tool_call" or _is_content(part) or echoed(part, rules.provider_id):
            kept.append(part)
    while kept and kept[-1].type == "reasoning":  # reasoning must lead to something
        kept.pop()
    return kept if any(part.type == "tool_call" or _is_content(part) for part in kept) else []


def _result(result: ToolResultPart, rules: Rules, waiting: list[Turn]) -> ToolResultPart:
    kept = []
    for part in result.content:
        if part.type != "text" and not rules.in_result(part):
            waiting.append(("user", [TextPart(text=f"Tool result {part.key}:"), part]))
        elif _is_content(part):
            kept.append(part)
    if len(kept) == len(result.content):
        return result
    return result.model_copy(update={"content": tuple(kept)})


def _order_results(turns: list[Turn]) -> None:
    """Results go in the order of their calls, which is how some models pair them."""
    for index, (role, results) in enumerate(turns):
        if role == "tool" and len(results) > 1:
            calls = [part for part in turns[index - 1][1] if part.type == "tool_call"]
            order = {call.id: place for place, call in enumerate(calls)}
            results[:] = sorted(results, key=lambda result: order.get(result.call_id, 0))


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
        return echoed(part, self.target.provider_id)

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


_KEPT = ("type", "enum", "const", "description", "required")
_DROPPED = ("title", "discriminator", "additionalProperties", "$schema")


class _OpenError(Exception):
    """The schema allows values that the subset cannot express."""


def schema_note(schema: Mapping[str, Any]) -> str:
    return (
        "Give your final answer as one JSON object, with no other text, that follows this "
        f"JSON Schema:\n{to_json(dict(schema)).decode()}"
    )


def closed_schema(schema: Mapping[str, Any], *, all_required: bool) -> dict[str, Any] | None:
    """The schema with closed objects and with its bounds put in words, if it can be so written.

    Whatever follows the result has the original's shape. Free-form objects, tuples and values of
    any type give `None`.
    """
    try:
        return _close(schema, all_required)
    except _OpenError:
        return None


def is_recursive(schema: Mapping[str, Any]) -> bool:
    bodies = {name: to_json(body).decode() for name, body in schema.get("$defs", {}).items()}
    while leaves := [
        name for name, body in bodies.items() if not any(f'/{n}"' in body for n in bodies)
    ]:
        bodies = {name: body for name, body in bodies.items() if name not in leaves}
    return bool(bodies) or b'"$ref":"#"' in to_json(dict(schema))


def _close(node: Any, all_required: bool) -> dict[str, Any]:
    if not isinstance(node, Mapping) or node.get("additionalProperties") or "prefixItems" in node:
        raise _OpenError
    closed: dict[str, Any] = {}
    bounds = []
    for key, value in node.items():
        if key in ("properties", "$defs"):
            closed[key] = {name: _close(inner, all_required) for name, inner in value.items()}
        elif key in ("anyOf", "oneOf"):
            closed["anyOf"] = [_close(inner, all_required) for inner in value]
        elif key == "items":
            closed[key] = _close(value, all_required)
        elif key in _KEPT:
            closed[key] = value
        elif key not in _DROPPED:
            bounds.append(f"{key}: {to_json(value).decode()}")
    if "$ref" in node:  # it may have no siblings, but for the root's definitions
        return {"$ref": node["$ref"], **{k: v for k, v in closed.items() if k == "$defs"}}
    if closed.get("type") == "object":
        if "properties" not in closed:
            raise _OpenError
        closed["additionalProperties"] = False
        if all_required:
            closed["required"] = list(closed["properties"])
    elif not closed.keys() & {"type", "anyOf", "enum", "const"}:
        raise _OpenError
    if bounds:
        closed["description"] = f"{closed.get('description', '')} ({', '.join(bounds)})".strip()
    return closed

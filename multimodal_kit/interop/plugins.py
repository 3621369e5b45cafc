"""What the plug-ins for other agent frameworks have in common.

The framework keeps its history, with a short reference such as `[asset:KEY]` in place of each file.
Before each model call that history is lined up with a session, and the session prepares what is
sent. A plug-in only translates its framework's messages, to and from the plain forms here.
"""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypedDict, TypeVar, Unpack, get_args

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from multimodal_kit import limits
from multimodal_kit._tasks import maybe_await
from multimodal_kit._value import check_options
from multimodal_kit.agent import ValidationContext
from multimodal_kit.agent._builtin_tools import view_asset, view_tool
from multimodal_kit.agent._parts import media_in, result_parts
from multimodal_kit.agent._places import CoordinateMapper
from multimodal_kit.agent._schemas import children, explain_keys, strings_in
from multimodal_kit.assets import Asset
from multimodal_kit.assets.asset import KIND_KEYWORD
from multimodal_kit.assets.keys import KEY
from multimodal_kit.context import ContextPolicy
from multimodal_kit.errors import ToolError, UnsupportedMediaError
from multimodal_kit.interop.openai_messages import ExternalModel
from multimodal_kit.messages import (
    Attachment,
    Box,
    Capabilities,
    Degradation,
    GenerateRequest,
    Kind,
    MediaPart,
    Message,
    Point,
    TextPart,
    ToolResultPart,
    ToolSpec,
    View,
)
from multimodal_kit.protocols import Embedder, OcrEngine, Transcriber
from multimodal_kit.sessions import Session
from multimodal_kit.sessions.lining_up import line_up
from multimodal_kit.sessions.posted import Content, PostedKey, PostedMessage

VIEW = view_tool(images_only=False)
Sessions = Session | Callable[[Any], Session | Awaitable[Session]]
Outgoing = Message | ToolResultPart | list[str | Attachment]
"""An answer, a tool's result, or the content of a user message."""
Original = TypeVar("Original")
_REFERENCE = re.compile(rf"\[asset:({KEY.pattern})(?: (\{{.{{0,1000}}\}}))?\]")
_SHOWN_SIZES = "shown sizes"
_PLACES: dict[frozenset[str], type[Box | Point]] = {
    frozenset(Box.model_fields): Box,
    frozenset(Point.model_fields): Point,
}


class WindowOptions(TypedDict, total=False):
    """The options of both plug-ins. All but `on_degraded` are as for `Session.prepare`."""

    policy: ContextPolicy | None
    capabilities: Capabilities | None
    ocr: OcrEngine | None
    transcriber: Transcriber | None
    embedder: Embedder | None
    on_degraded: Callable[[Degradation], object] | None
    """It is told of all that a request converts or leaves out."""


def read_text(text: str) -> Content:
    """A piece of a framework's message, which may be a reference that `as_texts` wrote."""
    if found := _REFERENCE.fullmatch(text):
        with suppress(ValueError):
            return PostedKey(found[1], View.model_validate_json(found[2]) if found[2] else None)
    return text


def as_texts(parts: Sequence[Any]) -> list[str]:
    """Stored parts as a framework's history holds them."""
    texts = []
    for part in parts:
        if isinstance(part, ToolResultPart):
            texts += as_texts(part.content)
        elif isinstance(part, TextPart):
            texts.append(part.text)
        elif isinstance(part, MediaPart):
            view = f" {part.view.model_dump_json(exclude_defaults=True)}" if part.view else ""
            texts.append(f"[asset:{part.key}{view}]")
    return texts


def provider_file_error() -> UnsupportedMediaError:
    return UnsupportedMediaError(
        "MediaWindow cannot read a file that only a provider holds. Pass its bytes or URL."
    )


def has_bytes(message: PostedMessage) -> bool:
    return not all(isinstance(file, PostedKey) for file in message.files)


def for_model(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A tool's schema, with words that say which of its strings are keys."""
    copied: dict[str, Any] = from_json(to_json(schema))
    explain_keys(copied)
    return copied


def takes_assets(schema: Mapping[str, Any]) -> bool:
    return KIND_KEYWORD.encode() in to_json(schema)


def _takes_places(node: object) -> bool:
    is_place = isinstance(node, Mapping) and frozenset(node) in _PLACES
    return is_place or any(map(_takes_places, children(node)))


class Window:
    """A plug-in's options, and its work on a session."""

    def __init__(self, session: Sessions, **options: Unpack[WindowOptions]) -> None:
        check_options("MediaWindow", options, WindowOptions)
        self._session, self._options = session, options

    async def session(self, context: Any) -> Session:
        given = self._session
        return given if isinstance(given, Session) else await maybe_await(given(context))

    async def store(
        self, context: Any, posted: Sequence[PostedMessage]
    ) -> dict[PostedMessage, Message]:
        """Line the history up, and return each message as it is stored."""
        return (await line_up(await self.session(context), posted)).stored

    async def prepare(
        self,
        context: Any,
        posted: Mapping[PostedMessage, Original],
        model: str,
        instructions: str,
        schemas: Sequence[Mapping[str, Any]],
    ) -> tuple[list[Outgoing], dict[str | None, Original]]:
        """What to send in place of a history, and the framework's own messages by their stored ids.

        `schemas` are those of the framework's tools. The history is lined up again, since other
        plug-ins may have changed it for this request.
        """
        session, options = await self.session(context), self._options
        external = ExternalModel(model, options.get("capabilities"))
        specs = [ToolSpec("tool", "", schema, _kinds(schema)) for schema in schemas]
        async with session._some_turn():  # or another run could line its own history up meanwhile
            stored = (await line_up(session, list(posted))).stored
            try:
                request = await session.prepare(
                    external,
                    policy=options.get("policy"),
                    tools=[VIEW.spec, *specs] if external.capabilities.tools else (),
                    instructions=instructions,
                    ocr=options.get("ocr"),
                    transcriber=options.get("transcriber"),
                    embedder=options.get("embedder"),
                )
            except UnsupportedMediaError as error:
                error.add_note("With this plug-in, ocr= and transcriber= go to MediaWindow(...).")
                raise
            sizes = to_json(request.shown_sizes).decode()
            if sizes != (await session.get_state(_SHOWN_SIZES) or "{}"):
                await session.set_state(_SHOWN_SIZES, sizes)
        if report := options.get("on_degraded"):
            for degradation in request.degradations:
                await maybe_await(report(degradation))
        originals = {message.id: posted[each] for each, message in stored.items()}
        return _outgoing(request, instructions), originals

    async def view(self, context: Any, arguments: Mapping[str, Any]) -> list[str]:
        """Run `view_asset`. A `ToolError` is for the model."""
        parsed, _ = await VIEW.parse(arguments, await _seen(await self.session(context)))
        return as_texts([await view_asset(**parsed)])

    async def with_assets(self, context: Any, arguments: Any, schema: Mapping[str, Any]) -> Any:
        """A call's arguments, with an asset for each key, and each place in the original's pixels.

        The framework validates them itself, so only its schema says which they are.
        """
        if not (takes_assets(schema) or _takes_places(schema)):
            return arguments
        seen = await _seen(await self.session(context))
        found = await seen.assets.find([*seen.shown_sizes, *seen.documents, *strings_in(arguments)])
        places = CoordinateMapper(found, seen.shown_sizes, seen.current_keys, seen.documents)

        async def resolved(value: Any, node: Any, near: Sequence[Asset]) -> Any:
            if not isinstance(node, Mapping) or isinstance(value, Asset | Box | Point):
                return value
            if name := node.get("$ref"):
                node = schema.get("$defs", {}).get(name.rpartition("/")[2], {})
            if (kind := node.get(KIND_KEYWORD)) and isinstance(value, str):
                key = value.strip("[]").removeprefix("asset:")
                asset = found.get(key) or (await seen.assets.find([key])).get(key)
                if asset is None or kind not in ("asset", asset.kind):
                    wanted = None if kind == "asset" else kind
                    raise ToolError(await seen.assets.explain_missing(key, wanted))
                return asset
            fields, other = node.get("properties", {}), node.get("additionalProperties")
            if place_type := _PLACES.get(frozenset(fields)):
                with suppress(ValidationError):  # which the framework will report
                    places.to_original(value := place_type.model_validate(value), near)
                return value
            for option in node.get("anyOf", ()):
                value = await resolved(value, option, near)
            if isinstance(value, list):
                return [await resolved(item, node.get("items"), near) for item in value]
            if isinstance(value, dict):
                beside = (x for v in value.values() for x in (v if isinstance(v, list) else [v]))
                named = [found.get(x.removeprefix("asset:")) for x in beside if isinstance(x, str)]
                near = [it for it in named if it and it.kind in ("image", "document")] or near
                return {k: await resolved(v, fields.get(k, other), near) for k, v in value.items()}
            return value

        return await resolved(arguments, schema, ())

    async def with_keys(self, context: Any, tool: str, arguments: Any, result: Any) -> Any:
        """A tool's result as texts, with its media stored. One without media stays as it is."""
        if not media_in(result, 0):
            return result
        parts, _ = await result_parts(
            result,
            (await self.session(context)).assets,
            tool=tool,
            parents=[item for item in media_in(arguments, 0) if isinstance(item, Asset)],
            replaces=None,
            max_characters=limits.MAX_TOOL_OUTPUT,
        )
        return as_texts(parts)


def _outgoing(request: GenerateRequest, instructions: str) -> list[Outgoing]:
    """Media always goes in a user message, after the results of its round, as every API allows."""

    def content(parts: Sequence[Any]) -> list[str | Attachment]:
        return [request.media[p.key] if isinstance(p, MediaPart) else p.text for p in parts]

    outgoing, held = list[Outgoing](), list[str | Attachment]()
    for message in request.messages:
        if held and message.role != "tool" and not _has_open_calls(outgoing[-1]):
            outgoing.append(held)
            held = []
        if message.role == "user":
            outgoing.append(content(message.parts))
        elif message.role == "system":  # the framework sends its own; ours may follow them
            if note := message.text.removeprefix(instructions).strip():
                outgoing.append([note])
        else:
            outgoing += message.tool_results if message.role == "tool" else [message]
            for part in message.media:
                held += [f"[{part.key}]", request.media[part.key]]
    return [*outgoing, held] if held else outgoing


async def _seen(session: Session) -> ValidationContext:
    """What the model had before it in the last request."""
    sizes = from_json(await session.get_state(_SHOWN_SIZES) or "{}")
    history = await session.history()
    return ValidationContext(
        session.assets,
        {key: tuple(size) for key, size in sizes.items()},
        [ref.key for row in history.rows[history.turn_start :] for ref in row.refs],
        [ref.key for row in history.rows for ref in row.refs if ref.part.type == "document"],
    )


def _kinds(schema: Mapping[str, Any]) -> frozenset[str]:
    kinds = explain_keys(from_json(to_json(schema)))
    return frozenset(get_args(Kind) if "asset" in kinds else kinds)


def _has_open_calls(last: Outgoing) -> bool:
    return isinstance(last, Message) and bool(last.tool_calls)

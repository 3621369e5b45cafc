"""What the plug-ins for other agent frameworks have in common.

The framework keeps its history, with a short reference such as `[asset:KEY]` in place of each file.
Before each model call that history is lined up with a session, and the session prepares what is
sent. A plug-in only translates its framework's messages, to and from the plain forms here.
"""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, get_args

from pydantic_core import from_json, to_json

from multimodal_kit import limits
from multimodal_kit._tasks import maybe_await
from multimodal_kit.agent import ValidationContext
from multimodal_kit.agent._builtin_tools import view_asset, view_tool
from multimodal_kit.agent._parts import media_in, result_parts
from multimodal_kit.agent._schemas import explain_keys
from multimodal_kit.assets import Asset
from multimodal_kit.assets.asset import KIND_KEYWORD
from multimodal_kit.assets.keys import KEY
from multimodal_kit.context import ContextPolicy
from multimodal_kit.errors import ToolError
from multimodal_kit.interop.openai_messages import ExternalModel
from multimodal_kit.messages import (
    Attachment,
    Capabilities,
    Degradation,
    Kind,
    MediaPart,
    Message,
    TextPart,
    ToolResultPart,
    ToolSpec,
    View,
)
from multimodal_kit.sessions import Session
from multimodal_kit.sessions.posted import Content, PostedKey, PostedMessage, line_up

VIEW = view_tool(images_only=False)
Sessions = Session | Callable[[Any], Session | Awaitable[Session]]
Outgoing = Message | ToolResultPart | list[str | Attachment]
"""An answer, a tool's result, or the content of a user message."""
_REFERENCE = re.compile(rf"\[asset:({KEY.pattern})(?: (\{{.{{0,1000}}\}}))?\]")
_SHOWN_SIZES = "shown sizes"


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


def has_bytes(message: PostedMessage) -> bool:
    return not all(isinstance(file, PostedKey) for file in message.files)


def for_model(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A tool's schema, with words that say which of its strings are keys."""
    copied: dict[str, Any] = from_json(to_json(schema))
    explain_keys(copied)
    return copied


def takes_assets(schema: Mapping[str, Any]) -> bool:
    return KIND_KEYWORD.encode() in to_json(schema)


class Window:
    """A plug-in's options, and its work on a session."""

    def __init__(
        self,
        session: Sessions,
        policy: ContextPolicy | None,
        capabilities: Capabilities | None,
        on_degraded: Callable[[Degradation], object] | None,
    ) -> None:
        self._session, self._policy, self._capabilities = session, policy, capabilities
        self._on_degraded = on_degraded

    async def session(self, context: Any) -> Session:
        given = self._session
        return given if isinstance(given, Session) else await maybe_await(given(context))

    async def store(
        self, context: Any, posted: Sequence[PostedMessage]
    ) -> dict[PostedMessage, Message]:
        """Line the history up, and return each message as it is stored."""
        return (await line_up(await self.session(context), posted)).stored

    async def prepare(
        self, context: Any, model: str, instructions: str, schemas: Sequence[Mapping[str, Any]]
    ) -> list[Outgoing]:
        """What to send in place of the history. `schemas` are those of the framework's tools.

        Media always goes in a user message, after the results of its round, as every API allows.
        """
        session, external = await self.session(context), ExternalModel(model, self._capabilities)
        specs = [ToolSpec("tool", "", schema, _kinds(schema)) for schema in schemas]
        request = await session.prepare(
            external,
            policy=self._policy,
            tools=[VIEW.spec, *specs] if external.capabilities.tools else (),
            instructions=instructions,
        )
        sizes = to_json(request.shown_sizes).decode()
        if sizes != (await session.get_state(_SHOWN_SIZES) or "{}"):
            await session.set_state(_SHOWN_SIZES, sizes)
        for degradation in request.degradations if self._on_degraded else ():
            await maybe_await(self._on_degraded and self._on_degraded(degradation))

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

    async def view(self, context: Any, arguments: Mapping[str, Any]) -> list[str]:
        """Run `view_asset`. A `ToolError` is for the model."""
        session = await self.session(context)
        sizes = from_json(await session.get_state(_SHOWN_SIZES) or "{}")
        seen = ValidationContext(session.assets, {key: tuple(size) for key, size in sizes.items()})
        parsed, _ = await VIEW.parse(arguments, seen)
        return as_texts([await view_asset(**parsed)])

    async def with_assets(self, context: Any, arguments: Any, schema: Mapping[str, Any]) -> Any:
        """A call's arguments, with an asset wherever the schema asks for a key."""
        assets = (await self.session(context)).assets

        async def resolved(value: Any, node: Any) -> Any:
            if not isinstance(node, Mapping):
                return value
            if name := node.get("$ref"):
                node = schema.get("$defs", {}).get(name.rpartition("/")[2], {})
            if (kind := node.get(KIND_KEYWORD)) and isinstance(value, str):
                key = value.strip("[]").removeprefix("asset:")
                asset = (await assets.find([key])).get(key)
                if asset is None or kind not in ("asset", asset.kind):
                    raise ToolError(
                        await assets.explain_missing(key, None if kind == "asset" else kind)
                    )
                return asset
            for option in node.get("anyOf", ()):
                value = await resolved(value, option)
            if isinstance(value, list):
                return [await resolved(item, node.get("items")) for item in value]
            if isinstance(value, dict):
                fields, other = node.get("properties", {}), node.get("additionalProperties")
                return {k: await resolved(v, fields.get(k, other)) for k, v in value.items()}
            return value

        return await resolved(arguments, schema)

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


def _kinds(schema: Mapping[str, Any]) -> frozenset[str]:
    kinds = explain_keys(from_json(to_json(schema)))
    return frozenset(get_args(Kind) if "asset" in kinds else kinds)


def _has_open_calls(last: Outgoing) -> bool:
    return isinstance(last, Message) and bool(last.tool_calls)

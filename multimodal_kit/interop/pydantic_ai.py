"""The media window as a capability of pydantic-ai: `Agent(..., capabilities=[MediaWindow(session)])`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

from pydantic_core import from_json, to_json

from multimodal_kit._imports import needs_extra
from multimodal_kit.assets import Media
from multimodal_kit.errors import ToolError
from multimodal_kit.interop import plugins
from multimodal_kit.messages import (
    Attachment,
    Message,
    ToolCallPart,
    ToolResultPart,
)
from multimodal_kit.sessions.posted import Content, PostedMessage

with needs_extra("pydantic-ai", "The pydantic-ai plug-in"):
    from pydantic_ai import ModelRetry, RunContext, Tool, ToolDefinition
    from pydantic_ai import messages as theirs
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.models import ModelRequestContext
    from pydantic_ai.toolsets import FunctionToolset


class MediaWindow(AbstractCapability[Any]):
    """Keeps keys in the agent's history, and gives each request the media window and recall.

    `session` may be a function of the `RunContext`. The options are `policy`, `capabilities`, `ocr`,
    `transcriber` and `embedder`, as for `Session.prepare`, and `on_degraded`, which is told of all
    that a request converts or leaves out.
    """

    def __init__(self, session: plugins.Sessions, **options: Unpack[plugins.WindowOptions]) -> None:
        self._window = plugins.Window(session, **options)

    def get_toolset(self) -> FunctionToolset[Any]:
        async def view(ctx: RunContext[Any], **arguments: Any) -> list[str]:
            try:
                return await self._window.view(ctx, arguments)
            except ToolError as error:
                return [str(error)]

        spec = plugins.VIEW.spec
        schema = dict(spec.parameters)
        return FunctionToolset([Tool.from_schema(view, spec.name, spec.description, schema, True)])

    async def process_history(
        self, ctx: RunContext[Any], messages: list[theirs.ModelMessage]
    ) -> list[theirs.ModelMessage]:
        posted = _posted(messages)
        stored = await self._window.store(ctx, list(posted))
        keyed = {id(posted[m]): stored[m] for m in stored if plugins.has_bytes(m)}
        return [_with_keys(message, keyed) for message in messages] if keyed else messages

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        messages, model = request_context.messages, request_context.model
        posted = _posted(messages)
        system = [p for m in messages for p in m.parts if isinstance(p, theirs.SystemPromptPart)]
        last = next(m for m in reversed(messages) if isinstance(m, theirs.ModelRequest))
        parameters = request_context.model_request_parameters
        outgoing, originals = await self._window.prepare(
            ctx,
            posted,
            f"{model.system}:{model.model_name}",
            "\n".join([*(part.content for part in system), last.instructions or ""]).strip(),
            [tool.parameters_json_schema for tool in parameters.function_tools],
        )
        results = {m.call_id: part for m, part in posted.items() if m.call_id}
        sent, parts = list[theirs.ModelMessage](), list[Any](system)
        for item in outgoing:
            if isinstance(item, Message):
                sent += [theirs.ModelRequest(parts)] if parts else []
                sent.append(originals.get(item.id) or _response(item))
                parts = []
            elif isinstance(item, ToolResultPart):
                part = results.get(item.call_id) or theirs.ToolReturnPart(
                    item.name, "", item.call_id
                )
                is_same = _posted_part(part).text == item.text
                parts.append(part if is_same else replace(part, content=item.text))
            else:
                parts.append(
                    theirs.UserPromptPart([x if isinstance(x, str) else _binary(x) for x in item])
                )
        tools = [
            replace(tool, parameters_json_schema=plugins.for_model(tool.parameters_json_schema))
            for tool in parameters.function_tools
        ]
        return replace(
            request_context,
            messages=[*sent, replace(last, parts=parts)] if parts else sent,
            model_request_parameters=replace(parameters, function_tools=tools),
        )

    async def before_tool_validate(
        self,
        ctx: RunContext[Any],
        *,
        call: theirs.ToolCallPart,
        tool_def: ToolDefinition,
        args: Any,
    ) -> Any:
        try:
            given = from_json(args or "{}") if isinstance(args, str) else args
        except ValueError:  # which pydantic-ai will report
            return args
        try:
            resolved = await self._window.with_assets(ctx, given, tool_def.parameters_json_schema)
            return args if resolved is given else resolved
        except ToolError as error:
            raise ModelRetry(str(error)) from error

    async def after_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: theirs.ToolCallPart,
        tool_def: ToolDefinition,
        args: Any,
        result: Any,
    ) -> Any:
        async def keyed(value: Any) -> Any:
            listed = value if isinstance(value, list) else [value]
            if any(isinstance(item, theirs.BinaryContent) for item in listed):
                value = [*map(_content, listed)]
                if not all(isinstance(item, str | Media) for item in value):
                    return listed  # `process_history` stores these
            return await self._window.with_keys(ctx, call.tool_name, args, value)

        if isinstance(result, theirs.ToolReturn):
            value, content = await keyed(result.return_value), await keyed(result.content)
            return replace(result, return_value=value, content=content)
        return await keyed(result)


def _posted(messages: Sequence[theirs.ModelMessage]) -> dict[PostedMessage, Any]:
    """Each response and each part of a request in the plain form, with what it was made from."""
    posted: dict[PostedMessage, Any] = {}
    for message in messages:
        if isinstance(message, theirs.ModelResponse):
            calls = [
                ToolCallPart(
                    id=call.tool_call_id, name=call.tool_name, arguments=call.args_as_dict()
                )
                for call in message.tool_calls
            ]
            shown = (p for p in message.parts if isinstance(p, theirs.TextPart | theirs.FilePart))
            content = [_content(part.content) for part in shown]
            posted[PostedMessage("assistant", content, calls)] = message
            continue
        parts = {
            _posted_part(part): part
            for part in message.parts
            if not isinstance(part, theirs.SystemPromptPart)
        }
        results_first = sorted(parts, key=lambda each: each.role != "tool")
        posted |= {each: parts[each] for each in results_first if not each.is_blank}
    return posted


def _posted_part(part: Any) -> PostedMessage:
    given = getattr(part, "content", "")
    is_list = isinstance(given, list | tuple)
    items = [x for x in (given if is_list else [given]) if not isinstance(x, theirs.CachePoint)]
    content = [_content(item) for item in items]
    if isinstance(part, theirs.BaseToolReturnPart):
        return PostedMessage("tool", content, (), part.tool_call_id, part.outcome != "success")
    return PostedMessage("user", content)


def _content(item: Any) -> Content:
    match item:
        case str():
            return plugins.read_text(item)
        case theirs.TextContent():
            return item.content
        case theirs.BinaryContent():
            return Media(item.data, mime_type=item.media_type)
        case theirs.FileUrl():
            return Media.from_url(item.url)
        case theirs.UploadedFile():
            raise plugins.provider_file_error()
    return to_json(item, fallback=str, bytes_mode="base64").decode()


def _with_keys(message: Any, keyed: dict[int, Message]) -> Any:
    if stored := keyed.get(id(message)):
        keys = iter(plugins.as_texts(stored.media))
        parts = [
            theirs.TextPart(next(keys, "[file]")) if isinstance(part, theirs.FilePart) else part
            for part in message.parts
        ]
    else:
        parts = [
            replace(part, content=plugins.as_texts(keyed[id(part)].parts))
            if id(part) in keyed
            else part
            for part in message.parts
        ]
    return replace(message, parts=parts)


def _binary(file: Attachment) -> theirs.BinaryContent:
    return theirs.BinaryContent(file.data, media_type=file.mime_type)


def _response(message: Message) -> theirs.ModelResponse:
    """An answer that the session has and the framework has dropped."""
    calls = [theirs.ToolCallPart(c.name, c.arguments, c.id) for c in message.tool_calls]
    return theirs.ModelResponse([*[theirs.TextPart(message.text)] * bool(message.text), *calls])

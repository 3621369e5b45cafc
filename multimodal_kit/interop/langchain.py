"""The media window as LangChain middleware: `create_agent(..., middleware=[MediaWindow(session)])`."""

from base64 import b64encode
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import Any, Unpack

from pydantic_core import to_json

from multimodal_kit._imports import needs_extra
from multimodal_kit._tasks import run_sync
from multimodal_kit.agent.tools import call_off_loop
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

with needs_extra("langchain", "The LangChain plug-in"):
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
    from langchain_core.messages import (
        AIMessage,
        AnyMessage,
        HumanMessage,
        SystemMessage,
        ToolMessage,
    )
    from langchain_core.tools import BaseTool, StructuredTool
    from langchain_core.utils.function_calling import convert_to_openai_tool
    from langgraph.prebuilt.tool_node import ToolCallRequest

_FILES = ("image", "audio", "video", "file")


class MediaWindow(AgentMiddleware[Any, Any]):
    """Keeps keys in the agent's state, and gives each request the media window and recall.

    `session` may be a function of the run's `Runtime`. `model` is the `"provider:name"` to look up,
    where the chat model does not tell it. The other options are `policy`, `capabilities`, `ocr`,
    `transcriber` and `embedder`, as for `Session.prepare`, and `on_degraded`, which is told of all
    that a request converts or leaves out.
    """

    def __init__(
        self,
        session: plugins.Sessions,
        *,
        model: str | None = None,
        **options: Unpack[plugins.WindowOptions],
    ) -> None:
        self._window, self._model = plugins.Window(session, **options), model
        spec = plugins.VIEW.spec
        # `_tool_call` answers its calls, since only that knows the session.
        self.tools = [
            StructuredTool(
                name=spec.name, description=spec.description, args_schema=dict(spec.parameters)
            )
        ]

    async def abefore_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        posted = _posted(state["messages"])
        stored = await self._window.store(runtime, list(posted))
        keyed = [
            posted[m].model_copy(update={"content": _blocks(plugins.as_texts(stored[m].parts))})
            for m in stored
            if plugins.has_bytes(m)
        ]
        return {"messages": keyed} if keyed else None  # each replaces the message with its id

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        return await handler(await self._model_request(request))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        call = await self._tool_call(request)
        return call if isinstance(call, ToolMessage) else await handler(call)

    # `invoke` and `stream` call these.

    def before_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        return run_sync(self.abefore_model(state, runtime))

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        return handler(run_sync(self._model_request(request)))

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]
    ) -> Any:
        call = run_sync(self._tool_call(request))
        return call if isinstance(call, ToolMessage) else handler(call)

    async def _model_request(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        sent: list[AnyMessage] = [m for m in request.messages if isinstance(m, SystemMessage)]
        name = getattr(request.model, "model_name", None) or getattr(request.model, "model", "")
        outgoing, originals = await self._window.prepare(
            request.runtime,
            _posted(request.messages),
            self._model or f"langchain:{name}",
            "\n".join(m.text for m in [request.system_message, *sent] if m),
            [_schema(tool) for tool in request.tools if isinstance(tool, BaseTool)],
        )
        for item in outgoing:
            if isinstance(item, Message):
                calls = [{"id": c.id, "name": c.name, "args": c.arguments} for c in item.tool_calls]
                sent.append(originals.get(item.id) or AIMessage(item.text, tool_calls=calls))
            elif isinstance(item, ToolResultPart):
                status = "error" if item.is_error else "success"
                sent.append(
                    ToolMessage(item.text, tool_call_id=item.call_id, name=item.name, status=status)
                )
            else:
                sent.append(HumanMessage(_blocks(item)))
        return request.override(messages=sent, tools=[*map(_for_model, request.tools)])

    async def _tool_call(self, request: ToolCallRequest) -> ToolCallRequest | ToolMessage:
        """The call as its tool is to get it, or else its result."""
        call, tool, runtime = request.tool_call, request.tool, request.runtime
        answer = partial(ToolMessage, tool_call_id=call["id"], name=call["name"])
        try:
            if tool is self.tools[0]:
                return answer(_blocks(await self._window.view(runtime, call["args"])))
            schema = _schema(tool) if tool else {}
            arguments = await self._window.with_assets(runtime, call["args"], schema)
        except ToolError as error:
            return answer(str(error), status="error")

        async def keyed(result: Any) -> Any:
            texts = await self._window.with_keys(runtime, call["name"], arguments, result)
            return result if texts is result else _blocks(texts)

        if isinstance(tool, StructuredTool):
            request = replace(request, tool=_with_results_changed(tool, keyed))
        return request.override(tool_call={**call, "args": arguments})


def _with_results_changed(
    tool: StructuredTool, change: Callable[[Any], Awaitable[Any]]
) -> BaseTool:
    """LangChain makes a string of a result that it does not know, so media is stored before that."""
    function = tool.coroutine or tool.func
    if function is None:
        return tool

    async def changed(result: Any) -> Any:
        if tool.response_format == "content_and_artifact" and isinstance(result, tuple):
            return await change(result[0]), *result[1:]
        return await change(result)

    @wraps(function)
    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await changed(await call_off_loop(function, *args, **kwargs))

    def func(*args: Any, **kwargs: Any) -> Any:
        assert tool.func is not None
        return run_sync(changed(tool.func(*args, **kwargs)))

    return tool.model_copy(
        update={"coroutine": coroutine, "func": tool.func and wraps(tool.func)(func)}
    )


def _schema(tool: BaseTool) -> dict[str, Any]:
    schema: dict[str, Any] = convert_to_openai_tool(tool)["function"].get("parameters", {})
    return schema


def _for_model(tool: BaseTool | dict[str, Any]) -> BaseTool | dict[str, Any]:
    if not isinstance(tool, BaseTool) or not plugins.takes_assets(schema := _schema(tool)):
        return tool
    return tool.model_copy(update={"args_schema": plugins.for_model(schema)})


def _posted(messages: Sequence[AnyMessage]) -> dict[PostedMessage, AnyMessage]:
    """Each message in the plain form, with what it was made from."""
    posted: dict[PostedMessage, AnyMessage] = {}
    for message in messages:
        blocks: list[Any] = message.content_blocks
        if isinstance(message, AIMessage):
            calls = [
                ToolCallPart(id=c["id"] or "", name=c["name"], arguments=c["args"])
                for c in message.tool_calls
            ]
            shown = [_content(block) for block in blocks if block["type"] in ("text", *_FILES)]
            posted[PostedMessage("assistant", shown, calls)] = message
        elif isinstance(message, ToolMessage):
            content, failed = [*map(_content, blocks)], message.status == "error"
            posted[PostedMessage("tool", content, (), message.tool_call_id, failed)] = message
        elif not isinstance(message, SystemMessage):
            posted[PostedMessage("user", [*map(_content, blocks)])] = message
    return posted


def _content(block: dict[str, Any]) -> Content:
    if block["type"] in ("text", "text-plain") and "text" in block:
        return plugins.read_text(block["text"])
    if block["type"] not in (*_FILES, "text-plain"):
        return to_json(block.get("value", block), fallback=str).decode()
    if "base64" not in block and "url" not in block:
        raise plugins.provider_file_error()
    url = block.get("url") or f"data:{block.get('mime_type', '')};base64,{block['base64']}"
    return Media.from_url(
        url, filename=block.get("filename") or block.get("extras", {}).get("filename")
    )


def _blocks(content: Sequence[str | Attachment]) -> list[Any]:
    return [{"type": "text", "text": x} if isinstance(x, str) else _file(x) for x in content]


def _file(file: Attachment) -> dict[str, Any]:
    kind = file.mime_type.partition("/")[0]
    block = {"base64": b64encode(file.data).decode(), "mime_type": file.mime_type}
    if kind in _FILES:
        return {"type": kind, **block}
    return {"type": "file", **block, "extras": {"filename": file.filename or "document.pdf"}}

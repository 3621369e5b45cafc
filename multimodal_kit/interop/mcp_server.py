"""An application's tools and its users' assets, served over MCP on the official SDK.

Each call runs as a turn of the caller's session, so it is traced and its files get keys. A host can
then pass one tool's result to the next by key, without the bytes going through its model.
"""

import asyncio
import re
from base64 import b64encode
from collections.abc import Callable, Collection, Iterable, Mapping
from copy import deepcopy
from typing import Any

from multimodal_kit import media, tracing
from multimodal_kit._imports import needs_extra
from multimodal_kit._value import new_id
from multimodal_kit.agent import RunContext, Tool
from multimodal_kit.assets import Asset, ImageAsset, file_name
from multimodal_kit.errors import AssetNotFoundError, ConfigurationError, MediaError, ToolError
from multimodal_kit.events import TurnError
from multimodal_kit.interop import exchange
from multimodal_kit.interop.mcp_files import PREVIEW, replace_fields, string_fields
from multimodal_kit.limits import MAX_EVENT_BYTES, TOOL_TIMEOUT, GatewayLimits
from multimodal_kit.messages.capabilities import scaled
from multimodal_kit.net import base64_length
from multimodal_kit.sessions import Session, Store

with needs_extra("mcp", "MCP"):
    import mcp_types as types
    from mcp import MCPError
    from mcp.server import Server, ServerRequestContext
    from mcp.server.stdio import stdio_server
    from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
    from starlette.types import ASGIApp, Receive, Scope, Send

    from multimodal_kit.web.admission import Authenticate, JsonRpcGate, error_event, user_of

_Request = ServerRequestContext[Any, Any]
_TAKES_KEY = re.compile(r"(^|\()(image|audio|video|document|asset) key\)?$")
_PAGE = 200
_PREVIEW_SIDE = 1568
_PREVIEW_BYTES = 900_000  # hosts commonly refuse a result of over a megabyte
_FIRST_WITH_LINKS = "2025-06-18"


class McpServer:
    """Serves tools, and each user's assets, so that any MCP host can pass keys.

    With a `Store`, a user's assets are those of their session `"mcp"`. To share another session or
    a library, give a function from a user's id to their `Session`.
    """

    def __init__(
        self,
        store: Store | Callable[[str], Session],
        tools: Iterable[Tool | Callable[..., Any]] = (),
        *,
        name: str = "multimodal-kit",
        instructions: str | None = None,
        deps: Any = None,
        tool_timeout: float = TOOL_TIMEOUT,
    ) -> None:
        self._store, self._name, self._instructions = store, name, instructions
        self._deps, self._tool_timeout = deps, tool_timeout
        own = [each if isinstance(each, Tool) else Tool(each) for each in tools]
        served = [_ServedTool(each) for each in _FILE_TOOLS + own]
        self._tools = {each.tool.name: each for each in served}
        if len(self._tools) < len(served):
            names = ", ".join(each.tool.name for each in served)
            raise ConfigurationError(f"Two of these tools have one name: {names}.")

    def http_app(
        self,
        *,
        authenticate: Authenticate,
        origins: Collection[str] = (),
        max_request_bytes: int = MAX_EVENT_BYTES,
        limits: GatewayLimits | None = None,
    ) -> ASGIApp:
        """An ASGI app to run or mount. It keeps no state, so any number of workers can serve it.

        `authenticate` gives a request's user id, or `None` to refuse. Browsers are let in only from
        `origins`. `limits` gives each user's rates, in which a tool call counts as a turn.
        """
        server = self._server(lambda context: user_of(context.request))

        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            # One for each request, since a mounted app gets no lifespan in which to run it.
            manager = StreamableHTTPSessionManager(
                server,
                stateless=True,
                json_response=True,  # clients cap an SSE event at a megabyte
                json_cancel_on_disconnect=True,
                max_request_body_size=max_request_bytes,
            )
            async with manager.run():
                await manager.handle_request(scope, receive, send)

        return JsonRpcGate(
            serve,
            authenticate,
            origins=origins,
            max_bytes=max_request_bytes,
            limits=limits or GatewayLimits(),
            turn_methods=["tools/call"],
        )

    async def run_stdio(self, *, user: str) -> None:
        """Serve the process that started this one, as `user`, until it disconnects."""
        server = self._server(lambda _: user)
        async with stdio_server() as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())

    def _server(self, user: Callable[[Any], str]) -> Server[Any]:
        def session(context: _Request) -> Session:
            store, name = self._store, user(context)
            return store.session("mcp", user=name) if isinstance(store, Store) else store(name)

        return Server(
            self._name,
            instructions=self._instructions,
            on_list_tools=self._list_tools,
            on_call_tool=lambda ctx, call: self._call(session(ctx), call, ctx.protocol_version),
            on_list_resources=lambda ctx, page: _list_resources(session(ctx), page),
            on_read_resource=lambda ctx, wanted: _read_resource(session(ctx), wanted.uri),
        )

    async def _list_tools(self, context: _Request, page: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[each.listed for each in self._tools.values()])

    async def _call(
        self, session: Session, call: types.CallToolRequestParams, version: str
    ) -> types.CallToolResult:
        if not (served := self._tools.get(call.name)):
            raise MCPError(types.INVALID_PARAMS, f"There is no tool {call.name[:100]!r}.")
        seconds = served.tool.options.get("timeout", self._tool_timeout)
        try:
            async with session.turn() as turn:
                with tracing.span(call.name, "tool"):
                    async with asyncio.timeout(seconds):
                        run = RunContext(session, self._deps, turn)
                        content = await served.call(call.arguments or {}, run, version)
            return types.CallToolResult(content=content)
        except TimeoutError:
            words = "The tool timed out (tool_timeout). It may still have taken effect."
        except ToolError as error:
            words = TurnError.of(error).message
        except Exception as error:
            words = error_event(error, new_id()).message
        return types.CallToolResult(content=[types.TextContent(text=words)], is_error=True)


class _ServedTool:
    """A tool as MCP lists and calls it. Its asset parameters take a URL as well as a key."""

    def __init__(self, tool: Tool) -> None:
        if tool.options.get("needs_approval"):
            raise ConfigurationError(f"{tool.name} needs approval, which MCP cannot wait for.")
        self.tool, self._files = tool, set[str]()
        schema = deepcopy(dict(tool.spec.parameters))
        for name, field, string in string_fields(schema):
            if str(string.get("format")).endswith("path"):
                raise ConfigurationError(
                    f"{tool.name} would let callers name a path on this machine. Give {name} an "
                    "asset type, such as DocumentAsset."
                )
            if _TAKES_KEY.search(about := string.get("description", "")):
                self._files.add(name)
                field["description"] = (
                    f"{field.get('description', about)}, or a data: URL or public http(s) URL"
                )
        self.listed = types.Tool(
            name=tool.name, description=tool.spec.description, input_schema=schema
        )

    async def call(
        self, arguments: Mapping[str, Any], run: RunContext, version: str
    ) -> list[types.ContentBlock]:
        async def stored(name: str, value: Any) -> str:
            if not isinstance(value, str):
                raise ToolError(f"{name} takes a key or a URL.")
            return (await run.assets.add(await exchange.resolve_reference(value, run.assets))).key

        keyed = await replace_fields(arguments, self._files, stored)
        content: list[types.ContentBlock] = []
        for part in await self.tool.call(keyed, run):
            if part.type == "text":
                content.append(types.TextContent(text=part.text))
            else:
                content += await _asset_blocks(await run.assets.get(part.key), version)
        return content


# The tools that every server has.


async def add_file(url: str, run: RunContext, filename: str | None = None) -> Asset:
    """Store a file and get its key.

    Args:
        url: A data: URL or a public http(s) URL.
    """
    return await run.assets.add(await exchange.resolve_reference(url, run.assets, filename))


async def list_files(run: RunContext) -> str:
    """List the stored files and their keys."""
    assets = [*await run.assets.list(), *await run.assets.list_library()]
    return "\n".join(map(_label, assets)) or "Nothing is stored."


async def show_file(key: Asset) -> Asset:
    """Show a stored file."""
    return key


_FILE_TOOLS = [Tool(add_file), Tool(list_files), Tool(show_file)]


# Assets as MCP's resources and content blocks.


async def _list_resources(
    session: Session, page: types.PaginatedRequestParams | None
) -> types.ListResourcesResult:
    after = page.cursor or "" if page else ""
    keys = sorted(key for key in await session.assets.list_keys() if key > after)
    found = await session.assets.find(keys[:_PAGE])
    return types.ListResourcesResult(
        resources=[_as_resource(found[key]) for key in keys[:_PAGE] if key in found],
        next_cursor=keys[_PAGE - 1] if len(keys) > _PAGE else None,
    )


async def _read_resource(session: Session, uri: str) -> types.ReadResourceResult:
    try:
        asset = await session.assets.get(exchange.asset_key(uri))
        return types.ReadResourceResult(contents=[await _blob(asset)])
    except (AssetNotFoundError, MediaError) as error:
        raise MCPError(types.INVALID_PARAMS, str(error)) from None


def _label(asset: Asset) -> str:
    info = asset.info
    facts = [
        info.mime_type,
        info.width and f"{info.width}x{info.height}",
        info.duration and f"{info.duration:.1f} s",
        info.pages and f"{info.pages} pages",
        info.filename and repr(info.filename),
    ]
    return f"{asset.key}: {', '.join(str(fact) for fact in facts if fact)}"


def _as_resource(asset: Asset) -> types.Resource:
    return types.Resource(
        uri=f"asset://{asset.key}",
        name=file_name(asset),
        description=_label(asset),
        mime_type=asset.mime_type,
        size=asset.size,
    )


async def _blob(asset: Asset) -> types.BlobResourceContents:
    blob = await exchange.as_base64(asset)
    return types.BlobResourceContents(
        uri=_as_resource(asset).uri, mime_type=asset.mime_type, blob=blob
    )


async def _asset_blocks(asset: Asset, protocol_version: str) -> list[types.ContentBlock]:
    """An asset in a tool's result: its key, a preview for hosts that follow no links, and a link to
    the original.
    """
    mark = {PREVIEW: True}
    shown: list[types.ContentBlock] = [types.TextContent(text=_label(asset), _meta=mark)]
    if isinstance(asset, ImageAsset):
        size = asset.width, asset.height
        cuts = [media.Cut(None, scaled(size, _PREVIEW_SIDE / max(size)))]
        (image,) = await asset.process(
            lambda file: media.render_image(
                file.read(), cuts, types=["image/jpeg", "image/png"], max_bytes=_PREVIEW_BYTES
            )
        )
        data = b64encode(image.data).decode()
        shown.append(types.ImageContent(data=data, mime_type=image.mime_type, _meta=mark))
    elif asset.kind == "audio" and base64_length(asset.size) <= _PREVIEW_BYTES:
        data = await exchange.as_base64(asset)
        shown.append(types.AudioContent(data=data, mime_type=asset.mime_type, _meta=mark))
    if protocol_version >= _FIRST_WITH_LINKS:
        shown.append(types.ResourceLink(**_as_resource(asset).model_dump(exclude_none=True)))
    return shown

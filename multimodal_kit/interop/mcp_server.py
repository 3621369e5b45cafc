"""Tools and a registry, served over MCP."""

import asyncio
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from copy import deepcopy
from typing import Any

from multimodal_kit import limits, tracing
from multimodal_kit._imports import needs_extra
from multimodal_kit.agent import RunContext, Tool
from multimodal_kit.agent.results import result_parts
from multimodal_kit.agent.shapes import Scene
from multimodal_kit.errors import (
    AssetNotFoundError,
    ConfigurationError,
    MediaError,
    ToolError,
)
from multimodal_kit.events import TurnError
from multimodal_kit.interop import exchange
from multimodal_kit.interop.fields import replace_fields, string_fields
from multimodal_kit.sessions import Session, Store
from multimodal_kit.storage.blobs import new_id

with needs_extra("mcp", "MCP"):
    import mcp_types as types
    from mcp import MCPError
    from mcp.server import Server, ServerRequestContext
    from mcp.server.stdio import stdio_server
    from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
    from starlette.types import ASGIApp, Receive, Scope, Send

    from multimodal_kit.interop import mcp_assets
    from multimodal_kit.interop.gate import Gate, user_of
    from multimodal_kit.web.admission import Authenticate
    from multimodal_kit.web.failures import described

_Request = ServerRequestContext[Any, Any]
_TAKES_KEY = re.compile(r"(^|\()(image|audio|video|document|asset) key\)?$")
_PAGE = 200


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
        tool_timeout: float = limits.TOOL_TIMEOUT,
    ) -> None:
        self._store, self._name, self._instructions = store, name, instructions
        self._deps, self._tool_timeout = deps, tool_timeout
        own = [each if isinstance(each, Tool) else Tool(each) for each in tools]
        served = [_Served(each) for each in mcp_assets.TOOLS + own]
        self._tools = {each.tool.name: each for each in served}
        if len(self._tools) < len(served):
            names = ", ".join(each.tool.name for each in served)
            raise ConfigurationError(f"Two of these tools have one name: {names}.")

    def http_app(
        self,
        *,
        authenticate: Authenticate,
        origins: Collection[str] = (),
        max_request_bytes: int = limits.MAX_EVENT_BYTES,
    ) -> ASGIApp:
        """An ASGI app to run or mount. It keeps no state, so any number of workers can serve it.

        `authenticate` gives a request's user id, or `None` to refuse. Browsers are let in only from
        `origins`.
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

        return Gate(serve, authenticate, origins, max_request_bytes)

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
            words = described(error, new_id()).message
        return types.CallToolResult(content=[types.TextContent(text=words)], is_error=True)


class _Served:
    """A tool whose asset parameters take a URL as well as a key."""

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
            return (await run.assets.add(await exchange.offered(value, run.assets))).key

        keyed = await replace_fields(arguments, self._files, stored)
        parsed, inputs = await self.tool.parse(keyed, Scene(run.assets, {}))
        parts, _ = await result_parts(
            await self.tool.invoke(parsed, run),
            run.assets,
            tool=self.tool.name,
            parents=inputs,
            replaces=None,
            max_characters=limits.MAX_TOOL_OUTPUT,
        )
        content: list[types.ContentBlock] = []
        for part in parts:
            if part.type == "text":
                content.append(types.TextContent(text=part.text))
            else:
                content += await mcp_assets.blocks(await run.assets.get(part.key), version)
        return content


async def _list_resources(
    session: Session, page: types.PaginatedRequestParams | None
) -> types.ListResourcesResult:
    after = page.cursor or "" if page else ""
    assets = [asset for asset in await mcp_assets.visible(session.assets) if asset.key > after]
    assets.sort(key=lambda asset: asset.key)
    return types.ListResourcesResult(
        resources=[mcp_assets.resource(asset) for asset in assets[:_PAGE]],
        next_cursor=assets[_PAGE - 1].key if len(assets) > _PAGE else None,
    )


async def _read_resource(session: Session, uri: str) -> types.ReadResourceResult:
    try:
        asset = await session.assets.get(exchange.asset_key(uri))
        return types.ReadResourceResult(contents=[await mcp_assets.contents(asset)])
    except (AssetNotFoundError, MediaError) as error:
        raise MCPError(types.INVALID_PARAMS, str(error)) from None

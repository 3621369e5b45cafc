"""A connection to an MCP server."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any, Self, get_args

from multimodal_kit._imports import needs_extra
from multimodal_kit._tasks import cancel_and_wait, uninterrupted
from multimodal_kit.agent import Tool
from multimodal_kit.agent.tools import ToolOptions
from multimodal_kit.errors import ConfigurationError, ProviderConnectionError
from multimodal_kit.interop import exchange
from multimodal_kit.interop.mcp_forms import Form
from multimodal_kit.limits import CONNECT_TIMEOUT, MAX_EVENT_BYTES, STALL_TIMEOUT

with needs_extra("mcp", "MCP"):
    import httpx2
    import mcp_types as types
    from mcp import Client, StdioServerParameters
    from mcp.client.streamable_http import streamable_http_client

    from multimodal_kit.interop.mcp_tool import McpTool


class McpClient:
    """Use it as `async with McpClient(server) as client:`, and give `client.tools` to an agent.

    `server` is a URL, a command as a list, or anything that the SDK's `Client` takes. `files` says
    in which form a parameter takes a file, by `"parameter"` or `"tool.parameter"`, where its schema
    does not. `options` are those of `tool`, by the server's name for each. `timeout` is for
    connecting, in seconds.
    """

    def __init__(
        self,
        server: str | Sequence[str] | Any,
        *,
        headers: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
        prefix: str = "",
        files: Mapping[str, Form] | None = None,
        options: Mapping[str, ToolOptions] | None = None,
        allow_private: bool = False,
        timeout: float = STALL_TIMEOUT,
    ) -> None:
        if isinstance(server, str) and not server.startswith(("http://", "https://")):
            raise ConfigurationError(
                'Give an MCP server as an http(s) URL, or as a list such as ["python", "server.py"].'
            )
        if isinstance(server, list | tuple):
            command, *arguments = map(str, server)
            server = StdioServerParameters(command=command, args=arguments, env=dict(env or {}))
        if not set((files or {}).values()) <= set(get_args(Form)):
            raise ConfigurationError(f"The forms in files are {', '.join(get_args(Form))}.")
        self._server: Any = server
        self._headers, self._timeout = dict(headers or {}), timeout
        self._prefix, self._files, self._options = prefix, files or {}, options or {}
        self.allow_private = allow_private
        self.is_local = not isinstance(server, str)
        self._tools: list[Tool] = []
        self._client: Client | None = None
        self._holder: asyncio.Task[None] | None = None

    @property
    def connection(self) -> Client:
        """The SDK's client, for prompts and resources."""
        if not (self._client and self._holder):
            raise ConfigurationError("The MCP client is closed. Use it inside `async with`.")
        if self._holder.get_loop() is not asyncio.get_running_loop():
            raise ConfigurationError(
                "MCP tools run on the event loop that connected. Use `await agent.run(...)` there."
            )
        return self._client

    @property
    def tools(self) -> list[Tool]:
        """The server's tools, as they were on connecting."""
        if self._holder is None:
            raise ConfigurationError("Connect first: `async with McpClient(...) as client:`.")
        return list(self._tools)

    async def __aenter__(self) -> Self:
        ready, self._closing = asyncio.Event(), asyncio.Event()
        self._holder = holder = asyncio.create_task(self._hold(ready))
        holder.add_done_callback(lambda _: ready.set())
        try:
            await asyncio.wait_for(ready.wait(), self._timeout)
            if holder.done():
                holder.result()
        except BaseException as error:
            await cancel_and_wait([holder])
            raise self._unreachable(error) from None
        return self

    async def aclose(self) -> None:
        """Disconnect, and end a server that was started for this client."""
        if self._holder:
            self._closing.set()
            await uninterrupted(asyncio.gather(self._holder, return_exceptions=True))

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def _hold(self, ready: asyncio.Event) -> None:
        """The SDK cancels the task that entered it when a server fails, so that is this one."""
        async with AsyncExitStack() as stack:
            client = await stack.enter_async_context(Client(await self._transport(stack)))
            self._tools = await self._list(client)
            stack.callback(setattr, self, "_client", None)
            self._client = client
            ready.set()
            await self._closing.wait()

    async def _transport(self, stack: AsyncExitStack) -> Any:
        if self.is_local:
            return self._server
        patience = httpx2.Timeout(None, connect=CONNECT_TIMEOUT)  # each tool has its own timeout
        http = await asyncio.to_thread(httpx2.AsyncClient, headers=self._headers, timeout=patience)
        return streamable_http_client(
            self._server,
            http_client=await stack.enter_async_context(http),
            max_sse_event_size=MAX_EVENT_BYTES,
            keep_open_on_network_error=True,
        )

    async def _list(self, client: Client) -> list[Tool]:
        page = await client.list_tools()
        listed = list(page.tools)
        while page.next_cursor:
            page = await client.list_tools(cursor=page.next_cursor)
            listed += page.tools
        if unknown := self._options.keys() - {each.name for each in listed}:
            raise ConfigurationError(f"The MCP server has no tool {', '.join(sorted(unknown))}.")
        tools: dict[str, Tool] = {}
        for each in listed:
            name = exchange.tool_name(self._prefix + each.name)
            name = f"{name[:58]}_{len(tools)}" if name in tools else name
            tools[name] = self._tool(each, name)
        return list(tools.values())

    def _tool(self, listed: types.Tool, name: str) -> Tool:
        scope = f"{listed.name}."
        own = {
            k.removeprefix(scope): form for k, form in self._files.items() if k.startswith(scope)
        }
        options: ToolOptions = {"name": name, **self._options.get(listed.name, {})}
        return McpTool(self, listed, {**self._files, **own}, **options)

    def _unreachable(self, error: BaseException) -> BaseException:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, ConfigurationError) or not isinstance(error, Exception):
            return error
        hint = "its command" if self.is_local else "the URL and the headers"
        return ProviderConnectionError(
            f"The MCP server could not be reached ({type(error).__name__}: {error}). Check {hint}."
        )

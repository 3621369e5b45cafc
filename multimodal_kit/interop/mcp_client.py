"""The tools of an MCP server as an agent's tools, on the official SDK.

The model passes keys. Each call turns them into the form that the server wants, and turns the files
in the result into new assets, so neither bytes nor paths enter history.
"""

import asyncio
import re
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import Any, Self, Unpack, get_args

from pydantic_core import to_json

from multimodal_kit import net
from multimodal_kit._imports import needs_extra
from multimodal_kit._tasks import cancel_and_wait, gather_or_cancel, uninterrupted
from multimodal_kit.agent import RunContext, Tool, ToolOptions, ValidationContext
from multimodal_kit.assets import Asset, Media, is_url
from multimodal_kit.errors import ConfigurationError, ProviderConnectionError, ToolError
from multimodal_kit.interop import exchange
from multimodal_kit.interop.mcp_files import PREVIEW, FileForm, replace_fields, with_keys
from multimodal_kit.limits import CONNECT_TIMEOUT, MAX_EVENT_BYTES, MAX_LINKS, STALL_TIMEOUT, Limits

with needs_extra("mcp", "MCP"):
    import httpx2
    import mcp_types as types
    from mcp import Client, MCPError, StdioServerParameters
    from mcp.client.streamable_http import streamable_http_client

_GENERATED_KEYS = ("user_upload_", "gen_v", "asset_", "asset:")
_NOT_A_PATH = re.compile(r"data:|(?!file:)[a-z][a-z0-9+]+://", re.IGNORECASE)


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
        files: Mapping[str, FileForm] | None = None,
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
        if not set((files or {}).values()) <= set(get_args(FileForm)):
            raise ConfigurationError(f"The forms in files are {', '.join(get_args(FileForm))}.")
        self._server: Any = server
        self._headers, self._timeout = dict(headers or {}), timeout
        self._prefix, self._files, self._options = prefix, files or {}, options or {}
        self.allow_private = allow_private
        self.is_local = not isinstance(server, str)
        self._tools: list[Tool] = []
        self._client: Client | None = None
        self._connection_task: asyncio.Task[None] | None = None

    @property
    def connection(self) -> Client:
        """The SDK's client, for prompts and resources."""
        if not (self._client and self._connection_task):
            raise ConfigurationError("The MCP client is closed. Use it inside `async with`.")
        if self._connection_task.get_loop() is not asyncio.get_running_loop():
            raise ConfigurationError(
                "MCP tools run on the event loop that connected. Use `await agent.run(...)` there."
            )
        return self._client

    @property
    def tools(self) -> list[Tool]:
        """The server's tools, as they were on connecting."""
        if self._connection_task is None:
            raise ConfigurationError("Connect first: `async with McpClient(...) as client:`.")
        return list(self._tools)

    async def __aenter__(self) -> Self:
        ready, self._closing = asyncio.Event(), asyncio.Event()
        self._connection_task = task = asyncio.create_task(self._keep_connected(ready))
        task.add_done_callback(lambda _: ready.set())
        try:
            await asyncio.wait_for(ready.wait(), self._timeout)
            if task.done():
                task.result()
        except BaseException as error:
            await cancel_and_wait([task])
            raise self._unreachable(error) from None
        return self

    async def aclose(self) -> None:
        """Disconnect, and end a server that was started for this client."""
        if self._connection_task:
            self._closing.set()
            await uninterrupted(asyncio.gather(self._connection_task, return_exceptions=True))

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def _keep_connected(self, ready: asyncio.Event) -> None:
        """Hold the connection in a task of its own, because the SDK cancels whichever task opened
        it when the server fails.
        """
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


class McpTool(Tool):
    """One tool of a connected server."""

    def __init__(
        self,
        client: McpClient,
        listed: types.Tool,
        files: Mapping[str, FileForm],
        **options: Unpack[ToolOptions],
    ) -> None:
        self._client, self._remote_name = client, listed.name
        schema, self.forms = with_keys(listed.input_schema, files, local=client.is_local)
        options.setdefault("description", listed.description or "")
        options.setdefault("parameters", {"properties": {}, **schema})
        super().__init__(self.invoke, **options)

    async def parse(
        self, arguments: Mapping[str, Any], context: ValidationContext
    ) -> tuple[dict[str, Any], list[Asset]]:
        """Resolve keys to assets, which `invoke` turns into files. The server validates the rest."""
        assets: list[Asset] = []

        async def resolve(name: str, value: Any) -> Any:
            form, key = self.forms[name], exchange.asset_key(str(value))
            if form == "output_path":
                return value
            if asset := (await context.assets.find([key])).get(key):
                assets.append(asset)
                return asset
            if not self._passes(form, str(value)):
                hint = await context.assets.explain_missing(key)
                raise ToolError(f"{name} takes an asset key{' or a URL' * (form == 'url')}. {hint}")
            return value

        return await replace_fields(arguments, self.forms, resolve), assets

    def _passes(self, form: FileForm, text: str) -> bool:
        """Whether a value that is not a key may go to the server as it is.

        One that could be a path may not, if the server runs on this machine.
        """
        if form == "path" or text.startswith(_GENERATED_KEYS):
            return not text
        return not (self._client.is_local and text) or _NOT_A_PATH.match(text) is not None

    async def invoke(self, arguments: Mapping[str, Any], run: RunContext) -> Any:
        async with _CallFiles(self.forms) as files:
            sent = await replace_fields(arguments, self.forms, files.form_of)
            try:
                result = await self._client.connection.call_tool(self._remote_name, sent)
            except MCPError as error:
                raise ToolError(files.outgoing.redact(f"The MCP server failed: {error}")) from None
            items = await self._contents(result, run.session.store.limits)
            items = [files.outgoing.redact(x) if isinstance(x, str) else x for x in items]
            words = "\n".join(item for item in items if isinstance(item, str))
            if result.is_error:
                raise ToolError(words or "The tool failed, and gave no reason.")
            items += await asyncio.to_thread(files.written, items)
        return items if any(isinstance(item, Media) for item in items) else words

    async def _contents(self, result: types.CallToolResult, limits: Limits) -> list[str | Media]:
        blocks = [block for block in result.content if not (block.meta or {}).get(PREVIEW)]
        links = [block for block in blocks if isinstance(block, types.ResourceLink)]
        followed = [] if result.is_error else links[:MAX_LINKS]
        downloader = exchange.LinkDownloader(limits, self._client.allow_private)
        copies = iter(await gather_or_cancel(self._follow(link, downloader) for link in followed))
        items: list[str | Media] = []
        for block in blocks:
            if isinstance(block, types.ResourceLink):
                items += next(copies, [exchange.unfetched_note(block.uri, "It is one of many.")])
            elif isinstance(block, types.TextContent):
                items.append(block.text)
            else:
                items.append(await asyncio.to_thread(_inline, block))
        if result.structured_content is not None and not items:
            items.append(to_json(result.structured_content).decode())
        return items

    async def _follow(
        self, link: types.ResourceLink, downloader: exchange.LinkDownloader
    ) -> list[str | Media]:
        """Fetch a linked resource.

        What is not on the web is read by the server, so a `file:` link opens nothing here.
        """
        copy = None
        if is_url(link.uri):
            copy = await downloader.copy(link.uri, link.name, link.mime_type)
            if isinstance(copy, Media):
                return [copy]
        try:
            found = await self._client.connection.read_resource(link.uri)
        except MCPError as error:
            return [copy or exchange.unfetched_note(link.uri, str(error))]
        return [await asyncio.to_thread(_resource, each, link.name) for each in found.contents]


def _inline(block: types.ImageContent | types.AudioContent | types.EmbeddedResource) -> Media:
    if isinstance(block, types.EmbeddedResource):
        return _resource(block.resource, block.resource.uri.partition("?")[0])
    return Media(net.from_base64(block.data), mime_type=block.mime_type)


def _resource(found: types.TextResourceContents | types.BlobResourceContents, name: str) -> Media:
    if isinstance(found, types.TextResourceContents):
        return Media(found.text.encode(), filename=name, mime_type=found.mime_type or "text/plain")
    return Media(net.from_base64(found.blob), filename=name, mime_type=found.mime_type)


class _CallFiles(AsyncExitStack):
    """The files of one call. Those on disk are copies, and are removed when the block ends."""

    def __init__(self, forms: Mapping[str, FileForm]) -> None:
        super().__init__()
        self._forms, self.outgoing = forms, exchange.OutgoingFiles()
        self._folders: list[Path] = []

    async def form_of(self, name: str, value: Any) -> Any:
        form = self._forms[name]
        if form == "output_path":
            return self._output_path(str(value))
        if not isinstance(value, Asset):
            return value
        if form == "url":
            return await self.outgoing.url(value)
        if form == "path":
            path = await self.enter_async_context(value.local_path())
            return self.outgoing.register(str(path), value.key)
        text = self.outgoing.register(await exchange.as_base64(value), value.key)
        return f"data:{value.mime_type};base64,{text}" if form == "data_url" else text

    def written(self, returned: list[str | Media]) -> list[Media]:
        """What the tool left in its output folders, unless it sent that back as well."""
        sent = [item.source for item in returned if isinstance(item, Media)]
        paths = [path for folder in self._folders for path in sorted(folder.iterdir())]
        files = [(p.name, p.read_bytes()) for p in paths if p.is_file() and not p.is_symlink()]
        return [Media(data, filename=name) for name, data in files if data not in sent]

    def _output_path(self, wanted: str) -> str:
        """A path in a new folder for the tool to write to.

        Only the extension comes from the model, since tools choose a format by it.
        """
        folder = Path(self.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)))
        self._folders.append(folder)
        suffix = PureWindowsPath(wanted).suffix
        name = "output" + (suffix if suffix[1:].isalnum() and len(suffix) <= 10 else "")
        return self.outgoing.register(str(folder / name), name)

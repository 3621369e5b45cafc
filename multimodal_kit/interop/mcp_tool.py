"""A tool of an MCP server, as an agent's own."""

import asyncio
import re
from collections.abc import Mapping
from contextlib import AsyncExitStack
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Unpack

import mcp_types as types
from mcp import MCPError
from pydantic_core import to_json

from multimodal_kit import net
from multimodal_kit._tasks import together
from multimodal_kit.agent import RunContext, Tool
from multimodal_kit.agent.shapes import Scene
from multimodal_kit.agent.tools import ToolOptions
from multimodal_kit.assets import Asset, Media
from multimodal_kit.assets.source import is_url
from multimodal_kit.errors import ToolError
from multimodal_kit.interop import exchange
from multimodal_kit.interop.fields import replace_fields
from multimodal_kit.interop.mcp_forms import Form, with_keys
from multimodal_kit.limits import MAX_LINKS, Limits

if TYPE_CHECKING:
    from multimodal_kit.interop.mcp_client import McpClient

PREVIEW = "multimodal-kit/preview"
"""In `_meta`, it marks a block that only stands in for a linked resource."""
_GENERATED_KEYS = ("user_upload_", "gen_v", "asset_", "asset:")
_NOT_A_PATH = re.compile(r"data:|(?!file:)[a-z][a-z0-9+]+://", re.IGNORECASE)


class McpTool(Tool):
    def __init__(
        self,
        client: "McpClient",
        listed: types.Tool,
        files: Mapping[str, Form],
        **options: Unpack[ToolOptions],
    ) -> None:
        self._client, self._remote_name = client, listed.name
        schema, self.forms = with_keys(listed.input_schema, files, local=client.is_local)
        options.setdefault("description", listed.description or "")
        options.setdefault("parameters", {"properties": {}, **schema})
        super().__init__(self.invoke, **options)

    async def parse(
        self, arguments: Mapping[str, Any], scene: Scene
    ) -> tuple[dict[str, Any], list[Asset]]:
        """Keys become assets here, and files only in `invoke`. The server validates the rest."""
        assets: list[Asset] = []

        async def resolve(name: str, value: Any) -> Any:
            form, key = self.forms[name], exchange.asset_key(str(value))
            if form == "output_path":
                return value
            if asset := (await scene.assets.find([key])).get(key):
                assets.append(asset)
                return asset
            if not self._passes(form, str(value)):
                hint = await scene.assets.explain_missing(key)
                raise ToolError(f"{name} takes an asset key{' or a URL' * (form == 'url')}. {hint}")
            return value

        return await replace_fields(arguments, self.forms, resolve), assets

    def _passes(self, form: Form, text: str) -> bool:
        """Whether what is no key goes on as it is. A server on this machine might open it."""
        if form == "path" or text.startswith(_GENERATED_KEYS):
            return not text
        return not (self._client.is_local and text) or _NOT_A_PATH.match(text) is not None

    async def invoke(self, arguments: Mapping[str, Any], run: RunContext) -> Any:
        async with _Delivery(self.forms) as delivery:
            sent = await replace_fields(arguments, self.forms, delivery.form_of)
            try:
                result = await self._client.connection.call_tool(self._remote_name, sent)
            except MCPError as error:
                raise ToolError(
                    delivery.outbox.scrubbed(f"The MCP server failed: {error}")
                ) from None
            items = await self._contents(result, run.session.store.limits)
            items = [delivery.outbox.scrubbed(x) if isinstance(x, str) else x for x in items]
            words = "\n".join(item for item in items if isinstance(item, str))
            if result.is_error:
                raise ToolError(words or "The tool failed, and gave no reason.")
            items += await asyncio.to_thread(delivery.written, items)
        return items if any(isinstance(item, Media) for item in items) else words

    async def _contents(self, result: types.CallToolResult, limits: Limits) -> list[str | Media]:
        blocks = [block for block in result.content if not (block.meta or {}).get(PREVIEW)]
        links = [block for block in blocks if isinstance(block, types.ResourceLink)]
        followed = [] if result.is_error else links[:MAX_LINKS]
        web = exchange.Links(limits, self._client.allow_private)
        copies = iter(await together(self._follow(link, web) for link in followed))
        items: list[str | Media] = []
        for block in blocks:
            if isinstance(block, types.ResourceLink):
                items += next(copies, [exchange.unfetched(block.uri, "It is one of many.")])
            elif isinstance(block, types.TextContent):
                items.append(block.text)
            else:
                items.append(await asyncio.to_thread(_inline, block))
        if result.structured_content is not None and not items:
            items.append(to_json(result.structured_content).decode())
        return items

    async def _follow(self, link: types.ResourceLink, web: exchange.Links) -> list[str | Media]:
        """Only the server reads what is not on the web, so a `file:` link opens nothing here."""
        copy = None
        if is_url(link.uri):
            copy = await web.copy(link.uri, link.name, link.mime_type)
            if isinstance(copy, Media):
                return [copy]
        try:
            found = await self._client.connection.read_resource(link.uri)
        except MCPError as error:
            return [copy or exchange.unfetched(link.uri, str(error))]
        return [await asyncio.to_thread(_resource, each, link.name) for each in found.contents]


def _inline(block: types.ImageContent | types.AudioContent | types.EmbeddedResource) -> Media:
    if isinstance(block, types.EmbeddedResource):
        return _resource(block.resource, block.resource.uri.partition("?")[0])
    return Media(net.from_base64(block.data), mime_type=block.mime_type)


def _resource(found: types.TextResourceContents | types.BlobResourceContents, name: str) -> Media:
    if isinstance(found, types.TextResourceContents):
        return Media(found.text.encode(), filename=name, mime_type=found.mime_type or "text/plain")
    return Media(net.from_base64(found.blob), filename=name, mime_type=found.mime_type)


class _Delivery(AsyncExitStack):
    """The files of one call. Those on disk are copies, and last as long as the block."""

    def __init__(self, forms: Mapping[str, Form]) -> None:
        super().__init__()
        self._forms, self.outbox = forms, exchange.Outbox()
        self._folders: list[Path] = []

    async def form_of(self, name: str, value: Any) -> Any:
        form = self._forms[name]
        if form == "output_path":
            return self._output_path(str(value))
        if not isinstance(value, Asset):
            return value
        if form == "url":
            return await self.outbox.url(value)
        if form == "path":
            path = await self.enter_async_context(value.local_path())
            return self.outbox.given(str(path), value.key)
        text = self.outbox.given(await exchange.inline(value), value.key)
        return f"data:{value.mime_type};base64,{text}" if form == "data_url" else text

    def written(self, returned: list[str | Media]) -> list[Media]:
        """What the tool left in its output folders, unless it sent that back as well."""
        sent = [item.source for item in returned if isinstance(item, Media)]
        paths = [path for folder in self._folders for path in sorted(folder.iterdir())]
        files = [(p.name, p.read_bytes()) for p in paths if p.is_file() and not p.is_symlink()]
        return [Media(data, filename=name) for name, data in files if data not in sent]

    def _output_path(self, wanted: str) -> str:
        """The model's text gives an extension, by which tools choose a format, and no more."""
        folder = Path(self.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)))
        self._folders.append(folder)
        suffix = PureWindowsPath(wanted).suffix
        name = "output" + (suffix if suffix[1:].isalnum() and len(suffix) <= 10 else "")
        return self.outbox.given(str(folder / name), name)

"""A registry as MCP hosts see it: resources, content blocks and three tools."""

from base64 import b64encode

import mcp_types as types

from multimodal_kit import media
from multimodal_kit.agent import RunContext, Tool
from multimodal_kit.assets import Asset, AssetRegistry, ImageAsset
from multimodal_kit.assets.addresses import file_name
from multimodal_kit.interop import exchange
from multimodal_kit.interop.mcp_tool import PREVIEW
from multimodal_kit.messages.capabilities import scaled

_PREVIEW_SIDE = 1568
_PREVIEW_BYTES = 900_000  # hosts commonly refuse a result of over a megabyte
_FIRST_WITH_LINKS = "2025-06-18"


async def add_file(url: str, run: RunContext, filename: str | None = None) -> Asset:
    """Store a file and get its key.

    Args:
        url: A data: URL or a public http(s) URL.
    """
    return await run.assets.add(await exchange.offered(url, run.assets, filename))


async def list_files(run: RunContext) -> str:
    """List the stored files and their keys."""
    return "\n".join(map(label, await visible(run.assets))) or "Nothing is stored."


async def show_file(key: Asset) -> Asset:
    """Show a stored file."""
    return key


TOOLS = [Tool(add_file), Tool(list_files), Tool(show_file)]


async def visible(assets: AssetRegistry) -> list[Asset]:
    return [*await assets.list(), *(await assets.library.list() if assets.library else ())]


def label(asset: Asset) -> str:
    info = asset.info
    facts = [
        info.mime_type,
        info.width and f"{info.width}x{info.height}",
        info.duration and f"{info.duration:.1f} s",
        info.pages and f"{info.pages} pages",
        info.filename and repr(info.filename),
    ]
    return f"{asset.key}: {', '.join(str(fact) for fact in facts if fact)}"


def resource(asset: Asset) -> types.Resource:
    return types.Resource(
        uri=f"asset://{asset.key}",
        name=file_name(asset),
        description=label(asset),
        mime_type=asset.mime_type,
        size=asset.size,
    )


async def contents(asset: Asset) -> types.BlobResourceContents:
    blob = await exchange.inline(asset)
    return types.BlobResourceContents(uri=resource(asset).uri, mime_type=asset.mime_type, blob=blob)


async def blocks(asset: Asset, protocol_version: str) -> list[types.ContentBlock]:
    """A link to the original, and for hosts that follow no links, its key and a preview."""
    mark = {PREVIEW: True}
    shown: list[types.ContentBlock] = [types.TextContent(text=label(asset), _meta=mark)]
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
    elif asset.kind == "audio" and asset.size * 4 / 3 <= _PREVIEW_BYTES:
        data = await exchange.inline(asset)
        shown.append(types.AudioContent(data=data, mime_type=asset.mime_type, _meta=mark))
    if protocol_version >= _FIRST_WITH_LINKS:
        shown.append(types.ResourceLink(**resource(asset).model_dump(exclude_none=True)))
    return shown

"""The built-in `view_asset`. Its words are in every request, so they are few."""

from functools import cache

from multimodal_kit.agent.tools import Tool
from multimodal_kit.assets import Asset
from multimodal_kit.context import VIEW_TOOL
from multimodal_kit.errors import ToolError
from multimodal_kit.messages import AnyMediaPart, Box, View, media_part

_MAX_PAGES = 50
_NUMBERS = {"type": "array", "items": {"type": "number"}}
_FOR_IMAGES = {"key": {"type": "string"}, "region": _NUMBERS}
_FOR_ALL = {
    **_FOR_IMAGES,
    "pages": {"type": "array", "items": {"type": "integer"}},
    "seconds": _NUMBERS,
}


async def view_asset(
    key: Asset,
    region: Box | None = None,
    pages: list[int] | None = None,
    seconds: tuple[float, float] | None = None,
) -> AnyMediaPart:
    info = key.info
    if region and info.kind != "image":
        raise ToolError(f"Only an image has regions; {info.key} is of the kind {info.kind}.")
    count = info.pages or 1
    if pages and not (len(pages) <= _MAX_PAGES and all(1 <= page <= count for page in pages)):
        raise ToolError(f"Ask for up to {_MAX_PAGES} pages from 1 to {count}.")
    if pages and len(pages) > 1 and info.kind == "image":
        raise ToolError("Ask for one page of an image at a time.")
    length = info.duration or 0
    if seconds and not 0 <= seconds[0] < min(seconds[1], length):
        raise ToolError(f"Give seconds as [from, to] within 0 to {length:g}.")
    view = View(
        region=region.bounds if region else None,
        pages=tuple(sorted(set(pages))) if pages else None,
        seconds=(seconds[0], min(seconds[1], length)) if seconds else None,
    )
    return media_part(info.kind, info.key, view)


@cache
def view_tool(images_only: bool) -> Tool:
    description = "Show an asset. region=[left,top,right,bottom] zooms in"
    if not images_only:
        description += "; pages=[n,...] of a document; seconds=[from,to] of a recording"
    fields = _FOR_IMAGES if images_only else _FOR_ALL
    parameters = {"type": "object", "properties": fields, "required": ["key"]}
    return Tool(view_asset, name=VIEW_TOOL, description=f"{description}.", parameters=parameters)

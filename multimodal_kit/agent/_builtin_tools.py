"""The built-in tools: `view_asset`, `list_assets` and `search_history`.

Their descriptions are in every request, so they are short, and each tool is offered only once it
can help.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, Unpack

from multimodal_kit.agent.run_context import RunContext
from multimodal_kit.agent.tools import Tool, ToolOptions
from multimodal_kit.assets import Asset
from multimodal_kit.context import VIEW_TOOL, labels
from multimodal_kit.errors import ConfigurationError, ToolError
from multimodal_kit.messages import AnyMediaPart, Box, View, media_part
from multimodal_kit.protocols import Embedder, ModelAdapter
from multimodal_kit.routing import ModalityRouter


class _Builtin(Tool):
    """It can only show what the model could be shown anyway, so it does not excuse a file."""

    def __init__(self, function: Callable[..., Any], **options: Unpack[ToolOptions]) -> None:
        super().__init__(function, **options)
        self.spec = replace(self.spec, takes_media=frozenset())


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
    return _Builtin(
        view_asset, name=VIEW_TOOL, description=f"{description}.", parameters=parameters
    )


_NAMES = ("view_asset", "list_assets", "search_history")


class Builtins:
    def __init__(
        self, wanted: Collection[str] | None, router: ModalityRouter, embedder: Embedder | None
    ) -> None:
        if unknown := set(wanted or ()) - set(_NAMES):
            raise ConfigurationError(
                f"The built-in tools are {', '.join(_NAMES)}, not {', '.join(unknown)}."
            )
        self._wanted, self._router, self._embedder = wanted, router, embedder

    def offer(self, run: RunContext, model: ModelAdapter) -> list[Tool]:
        """Each condition, once true, stays true, so that the list of tools, which heads the cached
        prefix, changes only a few times in a session."""
        capabilities, wanted = model.capabilities, self._wanted
        if wanted is None:
            wanted = _NAMES if capabilities.builtin_tools else ()
        if not wanted or not capabilities.tools:
            return []
        history, has_library = run.turn.history, run.assets.library is not None
        kinds, window = history.kinds - {"file"}, history.windows.get(model.id)
        offered = []
        if kinds or has_library:
            offered.append(view_tool(images_only=kinds == {"image"} and not has_library))
        if has_library or (window and window.start and history.kinds):
            offered.append(self._list)
        if has_library or window or kinds - {"image"}:
            offered.append(self._search)
        return [tool for tool in offered if tool.name in wanted]

    @cached_property
    def _list(self) -> Tool:

        return _Builtin(list_assets)

    @cached_property
    def _search(self) -> Tool:

        return search_tool(self._router, self._embedder)


_PAGE = 30


async def list_assets(run: RunContext, page: int = 1) -> str:
    """List assets, newest first."""
    refused = run.turn.history.withdrawn_keys
    every = [key for key in reversed(await run.assets.list_keys()) if key not in refused]
    pages = max((len(every) - 1) // _PAGE + 1, 1)
    page = min(max(page, 1), pages)
    found = await run.assets.find(keys := every[(page - 1) * _PAGE : page * _PAGE])
    lines = [labels.label(found[key].info, "not shown") for key in keys if key in found]
    aliases = await run.assets.aliases()
    aliases |= await run.assets.library.aliases() if run.assets.library else {}
    if aliases := {name: key for name, key in aliases.items() if key in keys}:
        lines.append(labels.aliases_note(aliases))
    return "\n".join([f"{len(every)} assets, page {page} of {pages}.", *lines])


async def search_history(
    router: ModalityRouter,
    embedder: Embedder | None,
    run: RunContext,
    query: str,
    key: Asset | None = None,
) -> str:
    """Search earlier messages and the text in assets, or in one asset."""
    engines = router.engines_for(router.models[0])
    hits, unread, unreadable = await run.session.search(
        query,
        key=key.key if key else None,
        ocr=engines.ocr,
        transcriber=engines.transcriber,
        embedder=embedder,
    )
    found = "\n".join(f"{where}: {text}" for where, text in hits)
    lines = [labels.fenced(found, None, "search") if hits else "Nothing matches."]
    things = "images, scanned pages or recordings"
    if unread:
        lines.append(f"{unread} {things} are not read yet; search again for more.")
    if unreadable:
        lines.append(f"{unreadable} {things} cannot be read, only viewed.")
    return "\n".join(lines)


def search_tool(router: ModalityRouter, embedder: Embedder | None) -> Tool:
    fields = {"query": {"type": "string"}, "key": {"type": "string"}}
    parameters = {"type": "object", "properties": fields, "required": ["query"]}
    return _Builtin(partial(search_history, router, embedder), parameters=parameters)

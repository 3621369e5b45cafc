"""The built-in tools: `view_asset`, `list_assets` and `search_history`.

Their descriptions are in every request, so they are short, and each tool is offered only once it
can help.
"""

import asyncio
from collections.abc import Collection, Sequence
from functools import cache, cached_property, partial

from multimodal_kit.agent.run_context import RunContext
from multimodal_kit.agent.tools import Tool
from multimodal_kit.assets import Asset
from multimodal_kit.context import VIEW_TOOL, labels
from multimodal_kit.context.asset_text import AssetText
from multimodal_kit.context.history import HistoryMessage
from multimodal_kit.errors import ConfigurationError, ToolError
from multimodal_kit.messages import AnyMediaPart, Box, View, media_part
from multimodal_kit.protocols import Embedder, ModelAdapter
from multimodal_kit.recall import Corpus, Passage, SemanticRanker, VectorCache, search
from multimodal_kit.routing import ModalityRouter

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

        return Tool(list_assets)

    @cached_property
    def _search(self) -> Tool:

        return search_tool(self._router, self._embedder)


_PAGE = 30
_HITS = 6
_ROWS_A_SHELF = 32
_OWN_TOOLS = ("search_history", "list_assets")


async def list_assets(run: RunContext, page: int = 1) -> str:
    """List assets, newest first."""
    assets = await _all_assets(run)
    pages = max((len(assets) - 1) // _PAGE + 1, 1)
    page = min(max(page, 1), pages)
    lines = [
        labels.label(asset.info, "not shown") for asset in assets[(page - 1) * _PAGE : page * _PAGE]
    ]
    return "\n".join([f"{len(assets)} assets, page {page} of {pages}.", *lines])


async def search_history(
    router: ModalityRouter,
    embedder: Embedder | None,
    run: RunContext,
    query: str,
    key: Asset | None = None,
) -> str:
    """Search earlier messages and the text in assets, or in one asset."""
    reader = AssetText(
        router.ocr_for(router.models[0]), router.transcriber_for(router.models[0]), run.turn._meter
    )
    shelves = [] if key else await _message_shelves(run)
    for asset in [key] if key else await _all_assets(run):
        shelves.append(Corpus(await reader.passages(asset), asset.derive))
    meaning = SemanticRanker(embedder, run.turn.charge) if embedder else None
    hits = await search(query, shelves, meaning, _HITS)
    found = "\n".join(f"{where}: {text}" for where, text in hits)
    lines = [labels.fenced(found, None, "search") if hits else "Nothing matches."]
    if reader.unread:
        lines.append(
            f"{reader.unread} images, scanned pages or recordings are not read yet; search again for more."
        )
    if reader.unreadable:
        lines.append(
            f"{reader.unreadable} images, scanned pages or recordings cannot be read, only viewed."
        )
    return "\n".join(lines)


def search_tool(router: ModalityRouter, embedder: Embedder | None) -> Tool:
    fields = {"query": {"type": "string"}, "key": {"type": "string"}}
    parameters = {"type": "object", "properties": fields, "required": ["query"]}
    return Tool(partial(search_history, router, embedder), parameters=parameters)


async def _all_assets(run: RunContext) -> list[Asset]:
    library = await run.assets.library.list() if run.assets.library else []
    return [*library, *await run.assets.list()][::-1]


async def _message_shelves(run: RunContext) -> list[Corpus]:
    """Earlier turns and what was cut from this one, in blocks. A full block keeps its vectors."""
    history, session = await run.session.history(), run.session
    keep = partial(session.store.backend.derived.get_or_make, session.namespace.id)
    end = max([history.turn_start, *(window.start for window in history.windows.values())])
    return await asyncio.to_thread(_shelved, history.rows[:end], keep)


def _shelved(rows: Sequence[HistoryMessage], keep: VectorCache) -> list[Corpus]:
    keys = dict[int, dict[str, None]]()
    for row in rows:
        keys.setdefault(row.turn, {}).update({ref.key: None for ref in row.refs})
    blocks = [rows[start : start + _ROWS_A_SHELF] for start in range(0, len(rows), _ROWS_A_SHELF)]
    return [
        Corpus(
            [_passage(row, list(keys[row.turn])) for row in block if _is_searched(row)],
            keep if len(block) == _ROWS_A_SHELF else None,
        )
        for block in blocks
    ]


def _is_searched(row: HistoryMessage) -> bool:
    is_own = any(result.name in _OWN_TOOLS for result in row.message.tool_results)
    return row.message.role != "system" and not is_own


def _passage(row: HistoryMessage, keys: Sequence[str]) -> Passage:
    """With its turn's keys, so that what was said about a picture leads to the picture."""
    about = f" (turn with {' '.join(keys[:5])})" if keys else ""
    return f"message {row.index + 1}, {row.message.role}{about}", row.message.text

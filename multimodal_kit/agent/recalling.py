"""The built-in `list_assets` and `search_history`."""

import asyncio
from collections.abc import Sequence
from functools import partial

from multimodal_kit.agent.run_context import RunContext
from multimodal_kit.agent.tools import Tool
from multimodal_kit.assets import Asset
from multimodal_kit.context import labels
from multimodal_kit.context.asset_text import AssetText
from multimodal_kit.context.history import Row
from multimodal_kit.protocols import Embedder
from multimodal_kit.recall import Keep, Meaning, Passage, Shelf, search
from multimodal_kit.routing import ModalityRouter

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
        router.ocr_for(router.models[0]), router.transcriber_for(router.models[0]), run.turn
    )
    shelves = [] if key else await _message_shelves(run)
    for asset in [key] if key else await _all_assets(run):
        shelves.append(Shelf(await reader.passages(asset), asset.derive))
    meaning = Meaning(embedder, run.turn.charge) if embedder else None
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


async def _message_shelves(run: RunContext) -> list[Shelf]:
    """Earlier turns and what was cut from this one, in blocks. A full block keeps its vectors."""
    history, session = await run.session.log.whole(), run.session
    keep = partial(session.store.vault.derived.get_or_make, session.space.id)
    end = max([history.turn, *(window.start for window in history.windows.values())])
    return await asyncio.to_thread(_shelved, history.rows[:end], keep)


def _shelved(rows: Sequence[Row], keep: Keep) -> list[Shelf]:
    keys = dict[int, dict[str, None]]()
    for row in rows:
        keys.setdefault(row.turn, {}).update({slot.key: None for slot in row.slots})
    blocks = [rows[start : start + _ROWS_A_SHELF] for start in range(0, len(rows), _ROWS_A_SHELF)]
    return [
        Shelf(
            [_passage(row, list(keys[row.turn])) for row in block if _is_searched(row)],
            keep if len(block) == _ROWS_A_SHELF else None,
        )
        for block in blocks
    ]


def _is_searched(row: Row) -> bool:
    is_own = any(result.name in _OWN_TOOLS for result in row.message.tool_results)
    return row.message.role != "system" and not is_own


def _passage(row: Row, keys: Sequence[str]) -> Passage:
    """With its turn's keys, so that what was said about a picture leads to the picture."""
    about = f" (turn with {' '.join(keys[:5])})" if keys else ""
    return f"message {row.index + 1}, {row.message.role}{about}", row.message.text

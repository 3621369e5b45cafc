"""Reading a session for a model: the request for one call, and a search of all that it holds.

Both hand the history to `context`, and read the log again if they need rows that have left memory.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from multimodal_kit import context
from multimodal_kit.assets import Asset
from multimodal_kit.context import ContextPolicy, History, Target
from multimodal_kit.errors import ConfigurationError, HistoryError
from multimodal_kit.messages import (
    Capabilities,
    GenerateRequest,
    Message,
    Modality,
    ModelSettings,
    SearchResult,
    ToolSpec,
)
from multimodal_kit.messages.message import with_provider_tools_as_text
from multimodal_kit.protocols import Embedder, Engines
from multimodal_kit.sessions.turn import Turn
from multimodal_kit.tracing.outline import outline_of

if TYPE_CHECKING:
    from multimodal_kit.context.index import SessionIndex
    from multimodal_kit.messages.provider_tools import ProviderTool

_SEARCH_READINGS = 20  # engines are slow or paid for, and a library may hold thousands of scans


class Recipient(NamedTuple):
    """The model that a request is for, and the engines that make up for what it lacks."""

    id: str
    capabilities: Capabilities
    engines: Engines
    embedder: Embedder | None


async def prepare_request(
    turn: Turn,
    model: Recipient,
    policy: ContextPolicy,
    offered: "Sequence[ToolSpec | ProviderTool]",
    instructions: str | None,
    settings: ModelSettings,
    output_modalities: Sequence[Modality],
    output_schema: Mapping[str, Any] | None,
) -> GenerateRequest:
    capabilities = model.capabilities
    provider_tools = [tool for tool in offered if not isinstance(tool, ToolSpec)]
    tools = [tool for tool in offered if isinstance(tool, ToolSpec)]
    tools_take = frozenset().union(*[tool.takes_media for tool in tools])
    if provider_tools:
        from multimodal_kit.messages.provider_tools import check_offered

        check_offered(model.id, capabilities, provider_tools)
        if any(tool.name == "code_execution" for tool in provider_tools):
            tools_take |= {"document", "file"}
    if tools and not capabilities.tools:
        raise ConfigurationError(f"{model.id} cannot call tools. Use another model, or no tools.")
    history = await turn._log.refresh()
    _check_answerable(history)
    most = context.input_budget(capabilities, settings.max_output_tokens)
    target = Target(
        model=model.id,
        capabilities=capabilities,
        policy=policy,
        budget=min(policy.max_input_tokens or most, most),
        can_view=any(tool.name == context.VIEW_TOOL for tool in tools),
        ocr=model.engines.ocr,
        transcriber=model.engines.transcriber,
        captioner=model.engines.captioner,
        embedder=model.embedder,
        meter=turn._meter,
        tools_take=tools_take,
    )
    base = GenerateRequest(
        [Message.system(instructions)] if instructions else [],
        {},
        tools,
        settings,
        output_modalities,
        output_schema,
        turn.trace.request_id,
        provider_tools,
        within_limits=turn.affords if turn.all_usage_limits else None,
    )
    prepare = partial(
        context.prepare,
        index=partial(_index, turn),
        registry=turn._assets,
        target=target,
        base=base,
    )
    try:
        prepared = await prepare(history)
    except context.EvictedRowsError:  # another model or budget starts its window afresh
        prepared = await prepare(history := await turn._log.whole())
    if history.has_provider_tools and not capabilities.provider_tools:
        prepared = _without_provider_blocks(prepared)
    await turn._record(*prepared.entries)
    entries = turn._log.position.next_seq
    outline = outline_of(prepared.request, history.rows, history.system_rows, entries)
    turn._calls.add(model.id, prepared, outline)
    return prepared.request


def _check_answerable(history: History) -> None:
    if not history.rows:
        raise HistoryError("The session is empty. Append a message before prepare().")
    if history.open_calls:
        raise HistoryError(
            f"The tool calls {', '.join(history.open_calls)} have no result yet. Append "
            "Message.tool(call, ...) for each, or a new user message, before prepare()."
        )
    if history.rows[-1].withdrawn and history.rows[-1].message.role == "user":
        raise HistoryError(
            "The last message was refused, and is withdrawn. Append another, or call "
            "turn.take_up() to send it again."
        )


def _without_provider_blocks(prepared: context.Prepared) -> context.Prepared:
    """So that an adapter which runs no provider's tools need know nothing of their parts."""
    messages = prepared.request.messages
    ran = {id(m) for m in messages for part in m.parts if part.type == "provider_tool"}
    plain = [with_provider_tools_as_text(m) if id(m) in ran else m for m in messages]
    return replace(prepared, request=replace(prepared.request, messages=plain))


async def search(
    turn: Turn,
    query: str,
    assets: Sequence[Asset],
    engines: Engines,
    embedder: Embedder | None,
    with_messages: bool,
    limit: int,
) -> SearchResult:
    from multimodal_kit.context.asset_text import TextReader
    from multimodal_kit.recall import SemanticRanker

    history, index, meter = turn._log.history, _index(turn), turn._meter
    trimmed = (window.start for window in history.windows.values())
    end = max([history.turn_start, *trimmed]) if turn._traced else len(history.rows)
    try:
        await index.catch_up(history, turn._assets, end)
    except context.EvictedRowsError:
        await index.catch_up(await turn._log.whole(), turn._assets, end)
    return await index.search(
        query,
        assets,
        turn._assets,
        TextReader(engines.ocr, engines.transcriber, meter, _SEARCH_READINGS, use_paid=True),
        SemanticRanker(embedder, meter) if embedder else None,
        with_messages=with_messages,
        limit=limit,
    )


def _index(turn: Turn) -> "SessionIndex":
    return turn._store.logs.index_of(turn._log, turn._assets.library)

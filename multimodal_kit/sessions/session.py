"""A session: one conversation, with its messages and its assets.

Everything that `Agent` does to a conversation goes through the public methods of `Session` and
`Turn`, so an application can write a loop of its own and lose nothing.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Unpack

from multimodal_kit import context
from multimodal_kit._value import check_options
from multimodal_kit.assets import Asset, AssetRegistry, Erasure, Media
from multimodal_kit.assets.registry import registry_in
from multimodal_kit.context import ContextPolicy, HistoryView, Target
from multimodal_kit.context.entries import (
    ApprovalEntry,
    Entry,
    HeardEntry,
    PinEntry,
    StateEntry,
    UnpinEntry,
    UsageEntry,
)
from multimodal_kit.errors import ConfigurationError, HistoryError
from multimodal_kit.messages import (
    Capabilities,
    GenerateRequest,
    GenerateResponse,
    Message,
    Modality,
    ModelSettings,
    Reading,
    SearchResult,
    TextPart,
    ToolCallPart,
    ToolSpec,
    media_part,
)
from multimodal_kit.messages.message import with_provider_tools_as_text
from multimodal_kit.protocols import (
    Embedder,
    Engines,
    ModelAdapter,
    OcrEngine,
    Transcriber,
    engines_of,
    start_adapter,
)
from multimodal_kit.sessions._shared import SharedStore
from multimodal_kit.sessions.log import SessionLog, closing_results
from multimodal_kit.sessions.turn import Turn, TurnOptions, current_lease, current_turn
from multimodal_kit.storage import Namespace, erasure, session_sql
from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    from multimodal_kit.context.index import SessionIndex
    from multimodal_kit.messages.provider_tools import ProviderTool

_SEARCH_READINGS = 20  # engines are slow or paid for, and a library may hold thousands of scans
_POLICY, _SETTINGS = ContextPolicy(), ModelSettings()

Decisions = Mapping[str, bool | str]
"""By call id: `True` to run it, and `False` or a reason for the model to deny it."""


class Session:
    """A conversation's history and assets. Get one from `store.session(id, user=...)`."""

    def __init__(
        self, store: SharedStore, namespace: Namespace, library: AssetRegistry | None
    ) -> None:
        self.store, self.namespace = store, namespace
        self.id, self.user = namespace.name, namespace.owner
        self.assets = registry_in(store.backend, namespace, library, current_lease)

    @cached_property
    def _log(self) -> SessionLog:
        return self.store.logs.of(self.namespace)

    def turn(self, **options: Unpack[TurnOptions]) -> Turn:
        """Hold the session for an `async with` block, and record a trace of what is done in it."""
        check_options("A turn", options, TurnOptions)
        return Turn(self.store, self._log, self.assets, options)

    async def history(self) -> HistoryView:
        """The whole conversation, with each message's place and the state that they add up to."""
        return await self._log.whole()

    async def messages(self) -> list[Message]:
        """The whole record, whatever has been trimmed from requests."""
        history, closings = await self._log.whole(), []
        if history.open_calls and not history.awaiting_approval:
            caller = history.rows[-1].trace_id
            if caller and not await self.store.backend.db.read(
                session_sql.is_held, self.namespace, caller
            ):
                history = await self._log.whole()  # the turn may just have ended well
                closings = closing_results(history)
        return [row.message for row in history.rows] + closings

    async def user_message(self, *inputs: str | Media) -> Message:
        """Store the media among these inputs, all or none, and return a message to `append`."""
        files = [item for item in inputs if isinstance(item, Media)]
        assets = dict(zip(files, await self.assets.add_all(files), strict=True)) if files else {}
        parts = (
            TextPart(text=item)
            if isinstance(item, str)
            else media_part(assets[item].kind, assets[item].key, item.view)
            for item in inputs
        )
        return Message(role="user", parts=tuple(parts))

    async def is_empty(self) -> bool:
        """Whether it has no messages, being new or deleted."""
        return not (await self._log.refresh()).rows

    def holds(self, message: Message) -> bool:
        """Whether this very object came from this session, which is then where its keys resolve."""
        return any(row.message is message for row in self._log.history.rows)

    async def append(self, *items: Message | GenerateResponse) -> list[Message]:
        """Add messages, all or none, and return them as stored. Outside a turn this waits for one."""
        async with self._some_turn() as turn:
            return await turn._append(items)

    async def prepare(
        self,
        adapter: ModelAdapter,
        *,
        policy: ContextPolicy | None = None,
        tools: "Sequence[ToolSpec | ProviderTool]" = (),
        instructions: str | None = None,
        settings: ModelSettings | None = None,
        output_modalities: Sequence[Modality] = ("text",),
        output_schema: Mapping[str, Any] | None = None,
        ocr: OcrEngine | None = None,
        transcriber: Transcriber | None = None,
        embedder: Embedder | None = None,
        capabilities: Capabilities | None = None,
    ) -> GenerateRequest:
        """Build the request for one call of this model, from the untouched history.

        `capabilities` stands in for the adapter's own. An adapter that has engines, as the local one
        does, supplies those that are not given here.
        """
        await start_adapter(adapter)
        capabilities = capabilities or adapter.capabilities
        policy, settings = policy or _POLICY, settings or _SETTINGS
        provider_tools = [tool for tool in tools if not isinstance(tool, ToolSpec)]
        tools = [tool for tool in tools if isinstance(tool, ToolSpec)]
        tools_take = frozenset().union(*(tool.takes_media for tool in tools))
        if provider_tools:
            from multimodal_kit.messages.provider_tools import check_offered

            check_offered(adapter.id, capabilities, provider_tools)
            if any(tool.name == "code_execution" for tool in provider_tools):
                tools_take |= {"document", "file"}
        if tools and not capabilities.tools:
            raise ConfigurationError(
                f"{adapter.id} cannot call tools. Use another model, or no tools."
            )
        engines = engines_of(adapter, Engines(ocr, transcriber, captioner=policy.captioner))
        system = [Message.system(instructions)] if instructions else []
        async with self._some_turn() as turn:
            history = await self._log.refresh()
            if not history.rows:
                raise HistoryError("The session is empty. Append a message before prepare().")
            if history.open_calls:
                raise HistoryError(
                    f"The tool calls {', '.join(history.open_calls)} have no result yet. Append "
                    "Message.tool(call, ...) for each, or a new user message, before prepare()."
                )
            most = context.input_budget(capabilities, settings.max_output_tokens)
            target = Target(
                model=adapter.id,
                capabilities=capabilities,
                policy=policy,
                budget=min(policy.max_input_tokens or most, most),
                can_view=any(tool.name == context.VIEW_TOOL for tool in tools),
                ocr=engines.ocr,
                transcriber=engines.transcriber,
                captioner=engines.captioner,
                embedder=embedder,
                meter=turn._meter,
                tools_take=tools_take,
            )
            base = GenerateRequest(
                system,
                {},
                tools,
                settings,
                output_modalities,
                output_schema,
                turn.trace.request_id,
                provider_tools,
                within_limits=turn.affords if turn.usage_limits else None,
            )
            prepare = partial(
                context.prepare, index=self._index, registry=self.assets, target=target, base=base
            )
            try:
                prepared = await prepare(history)
            except context.EvictedRowsError:  # another model or budget starts its window afresh
                prepared = await prepare(await self._log.whole())
            if not capabilities.provider_tools:
                prepared = _without_provider_blocks(prepared)
            await turn._record(*prepared.entries)
            turn._calls.add(adapter.id, prepared)
            return prepared.request

    async def search(
        self,
        query: str,
        *,
        key: str | None = None,
        limit: int = 6,
        ocr: OcrEngine | None = None,
        transcriber: Transcriber | None = None,
        embedder: Embedder | None = None,
    ) -> SearchResult:
        """Search earlier messages and the text of all assets, or of the one with this key.

        The engines read up to 20 images, scanned pages or recordings that have not been read yet.
        """
        from multimodal_kit.context.asset_text import TextReader
        from multimodal_kit.recall import SemanticRanker

        async with self._some_turn() as turn:
            history, index = self._log.history, self._index()
            trimmed = (window.start for window in history.windows.values())
            end = max([history.turn_start, *trimmed]) if turn._traced else len(history.rows)
            try:
                await index.catch_up(history, self.assets, end)
            except context.EvictedRowsError:
                await index.catch_up(await self._log.whole(), self.assets, end)
            return await index.search(
                query,
                [await self.assets.get(key)] if key else await self.all_assets(),
                self.assets,
                TextReader(ocr, transcriber, turn._meter, _SEARCH_READINGS, use_paid=True),
                SemanticRanker(embedder, turn._meter) if embedder else None,
                with_messages=key is None,
                limit=limit,
            )

    async def all_assets(self) -> list[Asset]:
        """The session's assets, newest first, and then its library's."""
        library = await self.assets.library.list() if self.assets.library else []
        return [*library, *await self.assets.list()][::-1]

    async def pending(self) -> list[ToolCallPart]:
        """The calls that wait for approval."""
        history = await self._log.refresh()
        return [
            history.open_calls[id] for id in history.awaiting_approval if id in history.open_calls
        ]

    async def has_finished(self, idempotency_key: str) -> bool:
        """Whether a turn with this key has ended, so that a repeat of it would call nothing."""
        receipts = (await self._log.refresh()).receipts
        return idempotency_key in receipts and not isinstance(receipts[idempotency_key], int)

    async def request_approval(self, calls: Sequence[ToolCallPart]) -> None:
        """Leave these calls of the last response waiting, so that any process can `decide` them."""
        await self._record(ApprovalEntry(call_ids=tuple(call.id for call in calls)))

    async def check_decisions(self, decisions: Decisions) -> None:
        """Raise `HistoryError` unless there is one decision for each pending call."""
        waiting = (await self._log.refresh()).awaiting_approval
        if not waiting:
            raise HistoryError(
                "No call waits for approval: it was decided already, or a new turn denied it."
            )
        if decisions.keys() != set(waiting):
            raise HistoryError(
                f"Decide each waiting call by its id, and no others: {', '.join(waiting)}. "
                "session.pending() lists them."
            )

    async def decide(self, decisions: Decisions) -> list[ToolCallPart]:
        """Store the decisions, so that they cannot be made twice, and return the calls to run.

        Call it inside a turn, and append a result for each of those calls before the turn ends.
        """
        async with self._some_turn() as turn:
            await self.check_decisions(decisions)
            calls = list(turn.history.open_calls.values())
            turn._has_input = True
            await turn._record(ApprovalEntry(idempotency_key=turn.idempotency_key))
            denied = [call for call in calls if decisions.get(call.id, True) is not True]
            reasons = (f"denied: {decisions[call.id] or 'the user said no'}" for call in denied)
            await turn._append(
                [
                    Message.tool(c, why, is_error=True)
                    for c, why in zip(denied, reasons, strict=True)
                ]
            )
            return [call for call in calls if call not in denied]

    async def transcript(self, key: str, transcriber: Transcriber) -> Reading:
        """What is said in a recording or a video. It is transcribed once, and kept with the asset."""
        from multimodal_kit.context.convert.text import transcript_of

        async with self._some_turn() as turn:
            return await transcript_of(await self.assets.get(key), transcriber, turn._meter)

    async def pin(self, key: str) -> None:
        """Show this asset in every request until it is unpinned."""
        await self._record(PinEntry(key=key, kind=(await self.assets.get(key)).kind))

    async def unpin(self, key: str) -> None:
        await self._record(UnpinEntry(key=key))

    async def mark_heard(self, trace_id: str, characters: int) -> None:
        """Keep only the first characters of what the model said in a turn, marked as interrupted."""
        await self._record(HeardEntry(trace_id=trace_id, characters=characters))

    async def get_state(self, name: str) -> str | None:
        return (await self._log.refresh()).state.get(name)

    async def set_state(self, name: str, value: str | None) -> None:
        """Keep a small value with the session, such as a remote id. No model is shown it."""
        await self._record(StateEntry(name=name, value=value))

    async def charge(self, usage: Usage) -> None:
        """Add to the session's usage what was spent on it outside any turn, such as speech."""
        await self._record(UsageEntry(usage=usage))

    async def usage(self) -> Usage:
        """All that the session's turns have used."""
        return Usage.sum((await self._log.refresh()).usages)

    async def delete(self) -> Erasure:
        """Erase the history, the assets, all that was derived from them, and the traces."""
        return await self.store.backend.erase(erasure.erase_namespace, self.namespace.id)

    def __repr__(self) -> str:
        return f"<Session {self.id!r} of {self.user!r}>"

    def _index(self) -> "SessionIndex":
        return self.store.logs.index_of(self._log)

    def _some_turn(self) -> AbstractAsyncContextManager[Turn]:
        """The turn that the caller is in, or else a short one that leaves no trace."""
        turn = current_turn(self.assets)
        return nullcontext(turn) if turn else Turn(self.store, self._log, self.assets, {}, False)

    async def _record(self, *entries: Entry) -> None:
        """Add entries that need no turn. Inside one, they are written under its lease."""
        turn = current_turn(self.assets)
        await self._log.append(entries, turn.trace.id if turn else None, self.assets)


def _without_provider_blocks(prepared: context.Prepared) -> context.Prepared:
    """So that an adapter which runs no provider's tools need know nothing of their parts."""
    messages = prepared.request.messages
    ran = {id(m) for m in messages for part in m.parts if part.type == "provider_tool"}
    if not ran:
        return prepared
    plain = [with_provider_tools_as_text(m) if id(m) in ran else m for m in messages]
    return replace(prepared, request=replace(prepared.request, messages=plain))

"""A session: one conversation, with its messages and its assets.

Everything that `Agent` does to a conversation goes through the public methods of `Session` and
`Turn`, so an application can write a loop of its own and lose nothing.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Unpack

from multimodal_kit._value import check_options
from multimodal_kit.assets import Asset, AssetRegistry, Erasure, Media
from multimodal_kit.assets.registry import registry_in, stamp_of
from multimodal_kit.context import ContextPolicy, HistoryView
from multimodal_kit.context.entries import (
    ApprovalEntry,
    Entry,
    HeardEntry,
    PinEntry,
    StateEntry,
    UnpinEntry,
    UsageEntry,
)
from multimodal_kit.errors import ConfigurationError, HistoryError, SessionBusyError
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
from multimodal_kit.protocols import (
    Embedder,
    Engines,
    ModelAdapter,
    OcrEngine,
    Transcriber,
    engines_of,
    start_adapter,
)
from multimodal_kit.sessions import _pauses
from multimodal_kit.sessions._pauses import Decisions, DeferredCall
from multimodal_kit.sessions._reading import Recipient, prepare_request, search
from multimodal_kit.sessions._rules import closing_results
from multimodal_kit.sessions._shared import SharedStore, added_up, erase_helpers
from multimodal_kit.sessions.log import ScratchLog, SessionLog
from multimodal_kit.sessions.turn import Turn, TurnOptions, current_lease, current_turn
from multimodal_kit.storage import Namespace, erasure, namespaces, session_sql
from multimodal_kit.tracing import current_span
from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    from multimodal_kit.messages.provider_tools import ProviderTool
    from multimodal_kit.sessions.listing import SessionSummary

_POLICY, _SETTINGS = ContextPolicy(), ModelSettings()


class Session:
    """A conversation's history and assets. Get one from `store.session(id, user=...)`."""

    def __init__(
        self, store: SharedStore, namespace: Namespace, library: AssetRegistry | None
    ) -> None:
        self.store, self.namespace = store, namespace
        self.id, self.user = namespace.name, namespace.owner
        stamps = partial(_library_stamps, store, namespace) if library else None
        self.assets = registry_in(store.backend, namespace, library, current_lease, stamps)
        self._outer_turn: Turn | None = None

    @cached_property
    def _log(self) -> SessionLog:
        return self.store.logs.of(self.namespace)

    def turn(self, **options: Unpack[TurnOptions]) -> Turn:
        """Hold the session for an `async with` block, and record a trace of what is done in it."""
        check_options("A turn", options, TurnOptions)
        return self._new_turn(options, traced=True)

    async def history(self) -> HistoryView:
        """The whole conversation, with each message's place and the state that they add up to."""
        return await self._log.whole()

    async def messages(self) -> list[Message]:
        """The whole conversation, whatever has been trimmed or withdrawn from requests."""
        history, closings = await self._log.whole(), []
        if history.open_calls and not history.pending:
            caller = history.rows[-1].trace_id
            if caller and not await self.store.backend.db.read(
                session_sql.is_held, self.namespace, caller
            ):
                history = await self._log.whole()  # the turn may just have ended well
                closings = closing_results(history)
        return [row.message for row in history.rows if not row.is_internal] + closings

    async def rewind(self, message_id: str, *, erase: bool = False) -> Erasure:
        """Take this message and all after it out of the conversation, with their assets and aliases.

        They stay in the store and in its exports, unless `erase` is set. No key is given out again.
        With `erase`, the message may be one that an earlier rewind took out.
        """
        from multimodal_kit.sessions import _branching

        self._check_is_stored()
        await self._log.refresh()
        if not self._log.position.revision:  # a turn would create the session
            raise HistoryError(
                f"The conversation has no message {str(message_id)[:100]!r}: it is empty."
            )
        async with self._some_turn() as turn:
            if turn.has_input:
                raise SessionBusyError(
                    "A turn cannot rewind its session once it has begun. Rewind before or after it."
                )
            return await _branching.rewind(self._log, self.assets, turn.trace.id, message_id, erase)

    async def fork(self, id: str, *, before: str | None = None) -> "Session":
        """A new session of the same user, with the conversation up to the message `before`, or all.

        It has the same keys and message ids and copies no bytes. Deleting either leaves the other.
        """
        from multimodal_kit.sessions import _branching

        self._check_is_stored()
        target = Namespace(self.user, namespaces.checked_name(id, "session id"))
        await _branching.fork(self._log, self.assets, target, before)
        return Session(self.store, target, self.assets.library)

    def aside(self) -> "Session":
        """Inside a turn: an empty conversation over the same assets, for a sub-agent.

        Its messages are never stored. Its turns are part of this one's trace, usage and limits.
        """
        if (turn := current_turn(self._log)) is None:
            raise ConfigurationError(
                "aside() needs a turn. Call it in a tool, or in session.turn()."
            )
        side = Session(self.store, self.namespace, self.assets.library)
        side._log, side._outer_turn = ScratchLog(self.store.backend, self.namespace), turn
        side._log.history.withdrawn_keys |= self._log.history.withdrawn_keys
        return side

    async def update(
        self, *, title: str | None = None, metadata: Mapping[str, Any] | None = None
    ) -> None:
        """Replace the title, the application's own JSON values, or both. No model is shown them."""
        from multimodal_kit.sessions.listing import describe_session

        await describe_session(self.store.backend.db, self.namespace, title, metadata)

    async def info(self) -> "SessionSummary | None":
        """Its title, metadata and figures, as in a listing. `None` if nothing was ever stored."""
        from multimodal_kit.sessions.listing import session_summary

        return await session_summary(self.store.backend.db, self.namespace.id)

    async def user_message(self, *inputs: str | Media) -> Message:
        """Store the media among these inputs, all or none, and return a message to `append`.

        Inside a turn the two are one step: media whose message is never appended is not kept.
        """
        files = [item for item in inputs if isinstance(item, Media)]
        is_stored = self._outer_turn is None
        added = await self.assets.add_all(files, for_message=is_stored) if files else ()
        assets = dict(zip(files, added, strict=True))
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

    async def append(
        self,
        *items: Message | GenerateResponse,
        internal: bool = False,
        continues_turn: bool = False,
    ) -> list[Message]:
        """Add messages, all or none, and return them as stored. Outside a turn this waits for one.

        With `internal` they are prompts of the program's own, which only the model is shown. With
        `continues_turn`, a user message belongs to the turn before it, as when it only carries a
        tool's pictures.
        """
        async with self._some_turn() as turn:
            return await turn._append(items, internal=internal, continues_turn=continues_turn)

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
        policy, settings = policy or _POLICY, settings or _SETTINGS
        engines = engines_of(adapter, Engines(ocr, transcriber, captioner=policy.captioner))
        model = Recipient(adapter.id, capabilities or adapter.capabilities, engines, embedder)
        async with self._some_turn() as turn:
            return await prepare_request(
                turn, model, policy, tools, instructions, settings, output_modalities, output_schema
            )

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
        async with self._some_turn() as turn:
            assets = [await self.assets.get(key)] if key else await self.all_assets()
            engines = Engines(ocr, transcriber)
            return await search(turn, query, assets, engines, embedder, key is None, limit)

    async def all_assets(self) -> list[Asset]:
        """The session's assets, newest first, and then its library's."""
        refused = (await self._log.refresh()).withdrawn_keys
        listed = [*await self.assets.list_library(), *await self.assets.list()]
        return [asset for asset in reversed(listed) if asset.key not in refused]

    async def has_finished(self, idempotency_key: str) -> bool:
        """Whether a turn with this key has ended, so that a repeat of it would call nothing."""
        receipts = (await self._log.refresh()).receipts
        return idempotency_key in receipts and not isinstance(receipts[idempotency_key], int)

    async def pending(self) -> list[ToolCallPart]:
        """The calls that wait for approval or for a deferred result."""
        return (await self._log.refresh()).pending

    async def deferred(self) -> dict[str, DeferredCall]:
        """By id, those of the pending calls whose results are to come later, with their tokens."""
        history = await self._log.refresh()
        return {id: DeferredCall(history.open_calls[id], t) for id, t in history.deferred.items()}

    async def pause(
        self, approval: Sequence[ToolCallPart] = (), deferred: Mapping[str, str] | None = None
    ) -> None:
        """Leave calls of the last response waiting, so that any process can `decide` them.

        `deferred` has the ids and tokens of those whose results will come later.
        """
        history = await self._log.refresh()
        asked = (*history.awaiting_approval, *(call.id for call in approval))
        tokens = {**history.deferred, **(deferred or {})}
        await self._record(ApprovalEntry(call_ids=asked, deferred=tokens or None))

    async def check_decisions(self, decisions: Decisions) -> None:
        """Raise `HistoryError` unless these decide each call that waits for approval, and no other."""
        _pauses.check(await self._log.refresh(), decisions, {})

    async def decide(
        self, decisions: Decisions, results: Mapping[str, Message] | None = None
    ) -> list[ToolCallPart]:
        """Store decisions and deferred calls' `results`, once only, and return the calls to run.

        Call it inside a turn, and append a result for each of those calls before the turn ends.
        """
        async with self._some_turn() as turn:
            entry, stored, calls = _pauses.going_on(
                await self._log.refresh(), decisions, results or {}, turn.idempotency_key
            )
            turn._has_input = True
            await turn._append(stored, entry)
            return calls

    async def transcript(self, key: str, transcriber: Transcriber) -> Reading:
        """What is said in a recording or a video. It is transcribed once, and kept with the asset."""
        from multimodal_kit.context.convert.readings import transcript_of

        async with self._some_turn() as turn:
            return await transcript_of(await self.assets.get(key), transcriber, turn._meter)

    async def pin(self, key: str) -> None:
        """Show this asset in every request until it is unpinned."""
        asset = await self.assets.get(key)
        is_own = self.assets.home_of(asset.key) is self.assets
        stamps = None if is_own else {asset.key: stamp_of(asset)}
        await self._record(PinEntry(key=asset.key, kind=asset.kind, library_stamps=stamps))

    async def unpin(self, key: str) -> None:
        asset = (await self.assets.find([key])).get(key)
        await self._record(UnpinEntry(key=asset.key if asset else key))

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
        """Erase the history, the assets, what was derived from them, the traces, and its tools' runs."""
        self._check_is_stored()
        own = await self.store.backend.erase(erasure.erase_namespace, self.namespace.id)
        return added_up(own, *await erase_helpers(self.store.backend, self.namespace))

    def __repr__(self) -> str:
        return f"<Session {self.id!r} of {self.user!r}>"

    def _check_is_stored(self) -> None:
        if self._outer_turn:
            raise ConfigurationError(
                "A sub-agent cannot rewind, fork or delete its caller's session."
            )

    def _new_turn(self, options: TurnOptions, traced: bool) -> Turn:
        if self._outer_turn:
            return _NestedTurn(self._outer_turn, self._log, options, traced)
        return Turn(self.store, self._log, self.assets, options, traced)

    def _some_turn(self) -> AbstractAsyncContextManager[Turn]:
        """The turn that the caller is in, or else a short one that leaves no trace."""
        turn = current_turn(self._log)
        return nullcontext(turn) if turn else self._new_turn({}, traced=False)

    async def _record(self, *entries: Entry) -> None:
        """Add entries that need no turn. Inside one, they are written under its lease."""
        turn = current_turn(self._log)
        await self._log.append(entries, turn.trace.id if turn else None, self.assets)


class _NestedTurn(Turn):
    """A sub-agent's turn, inside a tool call of `outer`, whose lease, trace and limits it shares."""

    def __init__(self, outer: Turn, log: SessionLog, options: TurnOptions, traced: bool) -> None:
        super().__init__(outer._store, log, outer._assets, options, traced)
        self.trace, self._redactions, self._lease = outer.trace, outer._redactions, outer._lease
        self._meter.outer, self._outer = outer._meter, outer

    async def _begin(self) -> None:
        if not self._outer._active:
            raise SessionBusyError("The turn that this side conversation belongs to has ended.")
        self.span = (current_span.get() or self._outer.span).child("sub-agent", "agent")

    async def _finish(self, error: BaseException | None) -> None:
        self.span.attributes["usage"] = self.usage
        self.span.end(error)


async def _library_stamps(store: SharedStore, namespace: Namespace) -> Mapping[str, str]:
    log = store.logs.of(namespace)
    return (log.history if current_turn(log) else await log.refresh()).library_stamps

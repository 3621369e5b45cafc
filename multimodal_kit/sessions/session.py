"""One conversation."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

from multimodal_kit import context
from multimodal_kit.assets import AssetRegistry, Erasure
from multimodal_kit.assets.registry import registry_in
from multimodal_kit.context import ContextPolicy, Target
from multimodal_kit.context.entries import Entry, HeardEntry, MessageEntry, PinEntry, UnpinEntry
from multimodal_kit.errors import ConfigurationError, HistoryError, ProviderError
from multimodal_kit.messages import (
    Capabilities,
    GenerateRequest,
    GenerateResponse,
    Message,
    Modality,
    ModelSettings,
    ToolCallPart,
    ToolSpec,
)
from multimodal_kit.protocols import ModelAdapter, OcrEngine, Transcriber
from multimodal_kit.sessions import appending
from multimodal_kit.sessions.log import Log
from multimodal_kit.sessions.refusals import lesson_from
from multimodal_kit.sessions.turn import Call, Turn, current_hold, current_turn
from multimodal_kit.storage import Space, erasure, turn_rows
from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    from multimodal_kit.sessions.store import Store

_POLICY, _SETTINGS = ContextPolicy(), ModelSettings()


class Session:
    """A conversation's history and assets. Get one from `store.session(id, user=...)`."""

    def __init__(self, store: "Store", space: Space, library: AssetRegistry | None) -> None:
        self.store, self.space = store, space
        self.id, self.user = space.name, space.owner
        self.assets = registry_in(store.vault, space, library, current_hold)

    @cached_property
    def log(self) -> Log:
        return self.store._logs.of(self.space)

    def turn(self, *, request_id: str | None = None, timeout: float | None = None) -> Turn:
        """Hold the session for an `async with` block, waiting up to `timeout` seconds for it."""
        return Turn(self, request_id, timeout)

    async def messages(self) -> list[Message]:
        """The whole record, whatever has been trimmed from requests."""
        history, closings = await self.log.whole(), []
        if history.open_calls and not history.awaiting_approval:
            caller = history.rows[-1].trace_id
            if caller and not await self.store.vault.db.read(turn_rows.is_held, self.space, caller):
                history = await self.log.whole()  # the turn may just have ended well
                closings = appending.closing_results(history)
        return [row.message for row in history.rows] + closings

    async def append(self, *items: Message | GenerateResponse) -> list[Message]:
        """Add messages, all or none, and return them as stored. Outside a turn this waits for one."""
        async with self._some_turn() as turn:
            return await self._append(turn, items)

    async def prepare(
        self,
        adapter: ModelAdapter,
        *,
        policy: ContextPolicy | None = None,
        tools: Sequence[ToolSpec] = (),
        instructions: str | None = None,
        settings: ModelSettings | None = None,
        output_modalities: Sequence[Modality] = ("text",),
        output_schema: Mapping[str, Any] | None = None,
        ocr: OcrEngine | None = None,
        transcriber: Transcriber | None = None,
        capabilities: Capabilities | None = None,
    ) -> GenerateRequest:
        """Build the request for one call of this model, from the untouched history.

        `capabilities` stands in for the adapter's own. An adapter that has `ocr` and `transcriber`
        attributes, as the local one does, supplies the engines that are not given here.
        """
        if start := getattr(adapter, "start", None):
            await start()
        able = capabilities or adapter.capabilities
        policy, settings = policy or _POLICY, settings or _SETTINGS
        if tools and not able.tools:
            raise ConfigurationError(
                f"{adapter.id} cannot call tools. Use another model, or no tools."
            )
        system = [Message.system(instructions)] if instructions else []
        async with self._some_turn() as turn:
            history = await self.log.refresh()
            if not history.rows:
                raise HistoryError("The session is empty. Append a message before prepare().")
            if history.open_calls:
                raise HistoryError(
                    f"The tool calls {', '.join(history.open_calls)} have no result yet. Append "
                    "Message.tool(call, ...) for each, or a new user message, before prepare()."
                )
            most = context.input_budget(able, settings.max_output_tokens)
            target = Target(
                model=adapter.id,
                capabilities=able,
                policy=policy,
                budget=min(policy.max_input_tokens or most, most),
                can_view=any(tool.name == context.VIEW_TOOL for tool in tools),
                ocr=ocr or getattr(adapter, "ocr", None),
                transcriber=transcriber or getattr(adapter, "transcriber", None),
                meter=turn,
            )
            base = GenerateRequest(
                system, {}, tools, settings, output_modalities, output_schema, turn.trace.request_id
            )
            try:
                prepared = await context.prepare(history, self.assets, target, base)
            except context.ReleasedError:  # another model or budget starts its window afresh
                prepared = await context.prepare(await self.log.whole(), self.assets, target, base)
            await self.record(*prepared.entries, turn=turn)
            turn.prepared(adapter.id, prepared)
            return prepared.request

    async def pending(self) -> list[ToolCallPart]:
        """The calls that wait for approval."""
        history = await self.log.refresh()
        return [
            history.open_calls[id] for id in history.awaiting_approval if id in history.open_calls
        ]

    async def pin(self, key: str) -> None:
        """Show this asset in every request until it is unpinned."""
        await self.record(PinEntry(key=key, kind=(await self.assets.get(key)).kind))

    async def unpin(self, key: str) -> None:
        await self.record(UnpinEntry(key=key))

    async def mark_heard(self, trace_id: str, characters: int) -> None:
        """Keep only the first characters of what the model said in a turn, marked as interrupted."""
        await self.record(HeardEntry(trace_id=trace_id, characters=characters))

    async def usage(self) -> Usage:
        """All that the session's turns have used."""
        return Usage.sum((await self.log.refresh()).usages)

    async def delete(self) -> Erasure:
        """Erase the history, the assets, all that was derived from them, and the traces."""
        return await self.store.vault.erase(erasure.erase_space, self.space.id)

    async def record(self, *entries: Entry, turn: Turn | None = None) -> None:
        """Add entries to the log as they are. `append` is the checked way to add messages."""
        if entries:
            turn = turn or current_turn(self)
            await self.log.append(entries, turn.trace.id if turn else None, self.assets)

    async def refused(self, turn: Turn, model: str, error: ProviderError) -> bool:
        """Learn from a failed call. True if the model's next request will differ for it."""
        if error.usage:
            turn.charge(error.usage)
        entry = lesson_from(error, self.log.history, turn.calls[model])
        await self.record(*filter(None, [entry]), turn=turn)
        return entry is not None

    async def close_open_calls(self, turn: Turn) -> None:
        """Give a result to each call that has none and does not wait for approval."""
        if self.log.history.open_calls:
            history = await self.log.refresh()
            if not history.awaiting_approval:
                await self._append(turn, appending.closing_results(history))

    def __repr__(self) -> str:
        return f"<Session {self.id!r} of {self.user!r}>"

    def _some_turn(self) -> AbstractAsyncContextManager[Turn]:
        turn = current_turn(self)
        return nullcontext(turn) if turn else Turn(self, None, None, traced=False)

    async def _append(
        self, turn: Turn, items: Sequence[Message | GenerateResponse]
    ) -> list[Message]:
        messages: list[Message] = []
        origins: dict[int, dict[str, Any]] = {}
        for item in items:
            message, origin = item, {}
            if isinstance(message, GenerateResponse):
                origin = _origin(message, turn.answered(message))
                message = await appending.with_stored_media(message, self.assets)
            await appending.check(message, self.assets)
            messages.append(turn._loans.withheld(message) if turn._loans else message)
            origins[id(messages[-1])] = origin
        history, entries = self.log.history, []
        role = history.rows[-1].message.role if history.rows else None
        trace_id = turn.trace.id if turn.traced else None
        for message in appending.with_closings(history, messages):
            # Outside `turn()`, a turn starts wherever the user speaks after someone else.
            starts = message.role == "user" and (not turn.opened if turn.traced else role != "user")
            turn.opened, role = turn.opened or starts, message.role
            extra = {"idempotency_key": turn.key} if starts else origins.get(id(message), {})
            entries.append(
                MessageEntry(message=message, starts_turn=starts, trace_id=trace_id, **extra)
            )
        await self.record(*entries, turn=turn)
        return messages


def _origin(response: GenerateResponse, call: Call | None) -> dict[str, Any]:
    """What a message's entry keeps of the call that gave it."""
    if call is None:
        return {"model": response.model, "usage": response.usage}
    return {
        "model": call.model,
        "usage": response.usage,
        "estimated_tokens": call.prepared.uncorrected_tokens if response.measures_request else None,
        "shown_sizes": call.prepared.request.shown_sizes or None,
    }

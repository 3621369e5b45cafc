"""One conversation."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

from multimodal_kit import context
from multimodal_kit.assets import AssetRegistry, Erasure, Media
from multimodal_kit.assets.registry import registry_in
from multimodal_kit.context import ContextPolicy, History, Target
from multimodal_kit.context.history import (
    Entry,
    HeardEntry,
    MessageEntry,
    PinEntry,
    RefusalEntry,
    UnpinEntry,
)
from multimodal_kit.errors import (
    AssetNotFoundError,
    ConfigurationError,
    ContentFilterError,
    HistoryError,
    MediaRejectedError,
    ProviderError,
    ProviderOverflowError,
)
from multimodal_kit.messages import (
    Capabilities,
    ContentPart,
    GenerateRequest,
    GenerateResponse,
    MediaPart,
    Message,
    Modality,
    ModelSettings,
    ToolCallPart,
    ToolSpec,
)
from multimodal_kit.protocols import ModelAdapter, OcrEngine, Transcriber
from multimodal_kit.sessions.log import Log
from multimodal_kit.sessions.turn import PreparedCall, Turn, current_lease, current_turn
from multimodal_kit.storage import Namespace, erasure, session_sql
from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    from multimodal_kit.sessions.store import Store


INTERRUPTED = "interrupted: it is not known whether this call took effect"
UNAPPROVED = "denied: the user went on without approving this call"

_MEDIA = {"image", "audio", "video", "document", "file"}
_ALLOWED = {
    "system": {"text"},
    "user": {"text", *_MEDIA},
    "assistant": {"text", "reasoning", "tool_call", *_MEDIA},
    "tool": {"tool_result"},
}


def closing_results(history: History) -> list[Message]:
    """A result for each call that has none."""
    return _closings(history.open_calls, history)


def _closings(calls: Mapping[str, ToolCallPart], history: History) -> list[Message]:
    paused = not calls.keys().isdisjoint(history.awaiting_approval)
    return [
        Message.tool(call, UNAPPROVED if paused else INTERRUPTED, is_error=True)
        for call in calls.values()
    ]


def with_closings(history: History, messages: Sequence[Message]) -> list[Message]:
    """The messages, with a result put in for each call that they would leave unanswered."""
    waiting, valid = dict(history.open_calls), list[Message]()
    for message in messages:
        if message.role != "tool":
            valid += _closings(waiting, history) if waiting else ()
            waiting = {call.id: call for call in message.tool_calls}
        for result in message.tool_results:
            if waiting.pop(result.call_id, None) is None:
                raise HistoryError(
                    f"No call {result.call_id!r} is waiting for a result. Append each result once, "
                    "straight after the message with its call."
                )
        valid.append(message)
    return valid


async def _check_message(message: Message, assets: AssetRegistry) -> None:
    if not isinstance(message, Message):
        raise TypeError(f"Append a Message or a GenerateResponse, not {type(message).__name__}.")
    if stray := {part.type for part in message.parts} - _ALLOWED[message.role]:
        raise HistoryError(
            f"A {message.role} message cannot hold {', '.join(sorted(stray))}. "
            "Media belongs in a user message; to keep it in view, use session.pin(key)."
        )
    media = message.media
    if message.role in ("user", "system") and not media and not message.text.strip():
        raise HistoryError(f"The {message.role} message is empty. Give it text or media.")
    if len({call.id for call in message.tool_calls}) < len(message.tool_calls):
        raise HistoryError("Two tool calls of one message share an id. Give each its own.")
    found = await assets.find(part.key for part in media) if media else {}
    for part in media:
        if part.key not in found or found[part.key].kind != part.type:
            raise AssetNotFoundError(await assets.explain_missing(part.key, part.type))


async def with_stored_media(response: GenerateResponse, assets: AssetRegistry) -> Message:
    """The response's message, with the model's own media stored under real keys."""
    if not response.media:
        return response.message
    parts: list[ContentPart] = []
    for part in response.message.parts:
        if isinstance(part, MediaPart) and (made := response.media.get(part.key)):
            asset = await assets.add(Media(made.data, mime_type=made.mime_type), tool="model")
            part = asset.part.model_copy(update={"echo": part.echo})
        parts.append(part)
    return response.message.model_copy(update={"parts": tuple(parts)})


_SHRINK = 0.7


def adjustment_for(
    error: ProviderError, history: History, call: PreparedCall
) -> RefusalEntry | None:
    request = call.prepared.request
    if isinstance(error, ProviderOverflowError):
        tokens = max(int(request.estimated_tokens * _SHRINK), 1)
        return RefusalEntry(model=call.model, max_input_tokens=tokens)
    attached = {s.key for s in request.sightings if s.form in ("original", "rendition")}
    unanswered = [ref for row in history.rows[history.answered + 1 :] for ref in row.refs]
    if isinstance(error, MediaRejectedError):
        suspects = attached & {ref.key for ref in unanswered} or attached
    elif isinstance(error, ContentFilterError) or error.status in (400, 415, 422):
        # The cause may lie elsewhere, so blame only media that has already failed in a past turn.
        suspects = attached & {ref.key for ref in unanswered if ref.row < history.turn}
    else:
        return None
    suspects -= history.refused.get(call.model, set())
    return RefusalEntry(model=call.model, keys=tuple(sorted(suspects))) if suspects else None


_POLICY, _SETTINGS = ContextPolicy(), ModelSettings()


class Session:
    """A conversation's history and assets. Get one from `store.session(id, user=...)`."""

    def __init__(self, store: "Store", namespace: Namespace, library: AssetRegistry | None) -> None:
        self.store, self.namespace = store, namespace
        self.id, self.user = namespace.name, namespace.owner
        self.assets = registry_in(store.backend, namespace, library, current_lease)

    @cached_property
    def log(self) -> Log:
        return self.store._logs.of(self.namespace)

    def turn(self, *, request_id: str | None = None, timeout: float | None = None) -> Turn:
        """Hold the session for an `async with` block, waiting up to `timeout` seconds for it."""
        return Turn(self, request_id, timeout)

    async def messages(self) -> list[Message]:
        """The whole record, whatever has been trimmed from requests."""
        history, closings = await self.log.whole(), []
        if history.open_calls and not history.awaiting_approval:
            caller = history.rows[-1].trace_id
            if caller and not await self.store.backend.db.read(
                session_sql.is_held, self.namespace, caller
            ):
                history = await self.log.whole()  # the turn may just have ended well
                closings = closing_results(history)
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
        return await self.store.backend.erase(erasure.erase_namespace, self.namespace.id)

    async def record(self, *entries: Entry, turn: Turn | None = None) -> None:
        """Add entries to the log as they are. `append` is the checked way to add messages."""
        if entries:
            turn = turn or current_turn(self)
            await self.log.append(entries, turn.trace.id if turn else None, self.assets)

    async def refused(self, turn: Turn, model: str, error: ProviderError) -> bool:
        """Learn from a failed call. True if the model's next request will differ for it."""
        if error.usage:
            turn.charge(error.usage)
        entry = adjustment_for(error, self.log.history, turn.calls[model])
        await self.record(*filter(None, [entry]), turn=turn)
        return entry is not None

    async def close_open_calls(self, turn: Turn) -> None:
        """Give a result to each call that has none and does not wait for approval."""
        if self.log.history.open_calls:
            history = await self.log.refresh()
            if not history.awaiting_approval:
                await self._append(turn, closing_results(history))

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
                message = await with_stored_media(message, self.assets)
            await _check_message(message, self.assets)
            messages.append(turn._redactions.withheld(message) if turn._redactions else message)
            origins[id(messages[-1])] = origin
        history, entries = self.log.history, []
        role = history.rows[-1].message.role if history.rows else None
        trace_id = turn.trace.id if turn.traced else None
        for message in with_closings(history, messages):
            # Outside `turn()`, a turn starts wherever the user speaks after someone else.
            starts = message.role == "user" and (not turn.opened if turn.traced else role != "user")
            turn.opened, role = turn.opened or starts, message.role
            extra = {"idempotency_key": turn.key} if starts else origins.get(id(message), {})
            entries.append(
                MessageEntry(message=message, starts_turn=starts, trace_id=trace_id, **extra)
            )
        await self.record(*entries, turn=turn)
        return messages


def _origin(response: GenerateResponse, call: PreparedCall | None) -> dict[str, Any]:
    """What a message's entry keeps of the call that gave it."""
    if call is None:
        return {"model": response.model, "usage": response.usage}
    return {
        "model": call.model,
        "usage": response.usage,
        "estimated_tokens": call.prepared.uncorrected_tokens if response.measures_request else None,
        "shown_sizes": call.prepared.request.shown_sizes or None,
    }

"""A turn: one user's message and all that follows from it, while the session is held.

`Turn` ties together parts that each do one job. `SessionLease` keeps other turns out, `UsageMeter`
counts what is spent, `ModelCalls` pairs responses with their requests for the trace, and
`SessionLog` stores. However the block ends, history is left valid and the session is freed.
"""

import re
import time
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Self, TypedDict

from multimodal_kit._tasks import shielded
from multimodal_kit._value import new_id
from multimodal_kit.assets import AssetRegistry
from multimodal_kit.assets.redactions import UrlRedactions, current_redactions
from multimodal_kit.context import History, HistoryView, Prepared
from multimodal_kit.context.entries import (
    Entry,
    MessageEntry,
    Outcome,
    ReceiptEntry,
    RefusalEntry,
    UsageEntry,
)
from multimodal_kit.errors import (
    ConfigurationError,
    ContentFilterError,
    HistoryError,
    LimitError,
    MediaRejectedError,
    MultimodalKitError,
    ProviderError,
    ProviderOverflowError,
    SessionBusyError,
    StorageError,
)
from multimodal_kit.messages import GenerateRequest, GenerateResponse, Message
from multimodal_kit.metering import UsageLimits, UsageMeter
from multimodal_kit.sessions._lease import SessionLease
from multimodal_kit.sessions._shared import SharedStore
from multimodal_kit.sessions.log import (
    SessionLog,
    check_message,
    closing_results,
    with_closings,
    with_members,
)
from multimodal_kit.storage import erasure
from multimodal_kit.storage.session_sql import LeaseRequest
from multimodal_kit.storage.trace_sql import Ending
from multimodal_kit.tracing import Span, Trace, current_span
from multimodal_kit.usage import Usage

_REQUEST_ID = re.compile(r"[!-~]{1,200}")
_NO_LIMITS = UsageLimits()
_SHRINK = 0.7
_turns: ContextVar[tuple["Turn", ...]] = ContextVar("turns", default=())


class TurnOptions(TypedDict, total=False):
    request_id: str | None
    """Passed to providers and kept in the trace."""
    timeout: float | None
    """Seconds to wait for the session, in place of `Limits.turn_wait`."""
    idempotency_key: str | None
    """Stored with the user's message. See `Turn.earlier_outcome`."""
    usage_limits: UsageLimits
    """Past them, no summary, OCR or transcription starts."""
    max_conversions: int
    """How many engines may read media at once; 1 by default."""


class PreparedCall(NamedTuple):
    """A request that was prepared in this turn."""

    model: str
    prepared: Prepared
    at: float


class ModelCalls:
    """A turn's requests, kept so that each response or failure is traced with its request."""

    def __init__(self) -> None:
        self.latest: dict[str, PreparedCall] = {}
        """By model id."""
        self.untraced: PreparedCall | None = None
        """Prepared, with no span yet: the application may be sending it on its own transport."""

    def add(self, model: str, prepared: Prepared) -> None:
        self.latest[model] = self.untraced = PreparedCall(model, prepared, time.time())

    def start_span(self, parent: Span, model: str, request: GenerateRequest) -> Span:
        self.untraced = None
        span = parent.child(
            model,
            "model",
            messages=len(request.messages),
            tools=[tool.name for tool in request.tools],
            estimated_tokens=request.estimated_tokens,
            media=request.sightings,
            degradations=request.degradations,
        )
        if request.recalled:
            span.attributes["recalled"] = request.recalled
        span.request = request
        if call := self.latest.get(model):
            span.assets = call.prepared.assets.values()
            if request.media != call.prepared.request.media:
                span.attributes["media_altered"] = True
        return span

    def backdated_span(self, parent: Span) -> Span | None:
        """The span of the untraced call, if there is one, starting when it was prepared."""
        if (call := self.untraced) is None:
            return None
        span = self.start_span(parent, call.model, call.prepared.request)
        span.started_at = call.at
        return span


class Turn:
    """Use it as `async with session.turn() as turn:`."""

    span: Span

    def __init__(
        self,
        store: SharedStore,
        log: SessionLog,
        assets: AssetRegistry,
        options: TurnOptions,
        traced: bool = True,
    ) -> None:
        request_id, timeout = options.get("request_id"), options.get("timeout")
        if request_id is not None and not _REQUEST_ID.fullmatch(request_id):
            raise ConfigurationError(
                "A request id goes in a header, so it needs 1 to 200 ASCII characters and no spaces."
            )
        turn_id, namespace = new_id(), assets.namespace
        self._store, self._log, self._assets, self._traced = store, log, assets, traced
        self._redactions = UrlRedactions()
        self.trace = Trace(
            id=turn_id,
            request_id=request_id or turn_id,
            session_id=namespace.name,
            user=namespace.owner,
            sinks=store.sinks if traced else (),
            logged=traced,
            withheld=self._redactions,
        )
        self.idempotency_key = options.get("idempotency_key")
        self._meter = UsageMeter(
            options.get("usage_limits", _NO_LIMITS), options.get("max_conversions", 1)
        )
        self._calls = ModelCalls()
        self._active = self._has_input = False
        self._timeout = store.limits.turn_wait if timeout is None else timeout
        self._first_row = 0
        library = assets.library.namespace.id if assets.library else None
        wanted = LeaseRequest(namespace, turn_id, store.limits.turn_lease, library)
        self._lease = SessionLease(store.backend.db, wanted, store.lease_queues)

    @property
    def history(self) -> HistoryView:
        """The conversation, which no other turn can change meanwhile.

        In a long session the oldest rows may be blank here; `Session.history` gives them all.
        """
        return self._log.history

    @property
    def has_input(self) -> bool:
        """Whether the user's message is in history yet."""
        return self._has_input

    @property
    def usage(self) -> Usage:
        """All that the turn has used so far."""
        return self._meter.total

    @property
    def usage_limits(self) -> UsageLimits:
        return self._meter.limits

    def charge(self, usage: Usage) -> None:
        """Count what a tool, a conversion or a failed call used. Responses are counted for you."""
        self._meter.charge(usage)

    def check_limits(self) -> None:
        """Raise `LimitError` if the turn has used too much to start another paid step."""
        self._meter.check_limits()

    def affords(self, usage: Usage) -> bool:
        """Whether the turn would be within its limits, had it used this much more."""
        try:
            self.usage_limits.check(self.usage + usage)
        except LimitError:
            return False
        return True

    def model_span(self, model: str, request: GenerateRequest) -> Span:
        """Start the span of a model call. Without this, appending the response records one."""
        return self._calls.start_span(self.span, model, request)

    async def report_failure(self, model: str, error: ProviderError) -> bool:
        """Tell the session that the request last prepared for this model failed.

        Returns whether the next one will differ, being shorter or without media that was refused.
        """
        if error.usage:
            self.charge(error.usage)
        entry = _adjustment_for(error, self._log.history, self._calls.latest[model])
        await self._record(*filter(None, [entry]))
        return entry is not None

    async def earlier_outcome(self) -> Outcome | None:
        """How the turn with this idempotency key ended, if there was one and it did."""
        if not (key := self.idempotency_key):
            return None
        history = self._log.history
        if history.receipts.get(key, 0) is None:
            history = await self._log.whole()
        outcome = history.receipts.get(key)
        if not isinstance(outcome, Outcome):
            return None
        self.span.attributes["repeat_of"] = outcome.trace_id
        return outcome

    @property
    def repeats_pause(self) -> bool:
        """Whether the calls that wait for approval are those of the turn with this key."""
        return self._log.history.paused_by == self.idempotency_key

    async def resume_unfinished(self) -> bool:
        """Take up a turn with this idempotency key that failed or was killed, if there is one.

        After `True`, do not append the user's message again: go on from where history stands.
        """
        history = self._log.history
        start = history.receipts.get(self.idempotency_key or "")
        if not isinstance(start, int):
            return False
        if start != history.turn_start:
            raise HistoryError(
                "The turn with this idempotency key did not finish, and the session has moved on "
                "since. To run it anew, give it another key."
            )
        keys = {ref.key for row in history.rows[start:] for ref in row.refs if not ref.looked_at}
        if history.last_answer_index < start and keys - (await self._assets.find(keys)).keys():
            return False  # nothing was done, and media for this turn only must be stored again
        self._has_input = True
        await self._close_open_calls()
        return True

    async def record_outcome(self, outcome: Outcome) -> None:
        """Store how this turn ended, for a repeat with the same idempotency key."""
        if self.idempotency_key:
            await self._record(ReceiptEntry(key=self.idempotency_key, outcome=outcome))

    def bind(self) -> None:
        """Make the calling task part of this turn. Tasks that are started inside it already are."""
        if self._active and self not in (turns := _turns.get()):
            _turns.set((*(turn for turn in turns if turn._active), self))
            current_redactions.set(self._redactions)
            if self._traced:
                current_span.set(self.span)

    async def __aenter__(self) -> Self:
        if current_turn(self._assets):
            raise SessionBusyError(
                f"This code already runs inside a turn of the session {self.trace.session_id!r}, and "
                "would wait for itself. Use another session, or start the turn after this one ends."
            )
        self.span = self.trace.start("turn", "turn")
        try:
            history = await self._log.refresh(await self._lease.acquire(self._timeout))
        except BaseException as error:
            self.span.end(error)
            await self._lease.release(None, error)
            raise
        self._active, self._first_row = True, len(history.rows)
        self._outer_span, self._outer_redactions = current_span.get(), current_redactions.get()
        self.bind()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                await self._finish(None)
            else:
                with shielded():
                    await self._finish_failed(error)
        finally:
            self._active = False
            self.trace.unlink()
            # Set, not reset: a framework may leave the block in another task than entered it.
            _turns.set(tuple(turn for turn in _turns.get() if turn._active))
            if current_span.get() is self.span:
                current_span.set(self._outer_span)
            if current_redactions.get() is self._redactions:
                current_redactions.set(self._outer_redactions)

    # `Session` writes through these two, so that each write is made under the lease.

    async def _record(self, *entries: Entry) -> None:
        if entries:
            await self._log.append(entries, self.trace.id, self._assets)

    async def _append(self, items: Sequence[Message | GenerateResponse]) -> list[Message]:
        messages: list[Message] = []
        origins: dict[int, dict[str, Any]] = {}
        for item in items:
            message, origin = item, {}
            if isinstance(message, GenerateResponse):
                origin = self._count_response(message)
                message = await self._with_media(message) if message.media else message.message
            await check_message(message, self._assets)
            message = await with_members(message, self._assets)
            messages.append(self._redactions.withheld(message) if self._redactions else message)
            origins[id(messages[-1])] = origin
        history, entries = self._log.history, []
        role = history.rows[-1].message.role if history.rows else None
        trace_id = self.trace.id if self._traced else None
        for message in with_closings(history, messages):
            # Outside `turn()`, a turn starts wherever the user speaks after someone else.
            is_first = not self._has_input if self._traced else role != "user"
            starts, role = message.role == "user" and is_first, message.role
            self._has_input |= starts
            extra = (
                {"idempotency_key": self.idempotency_key} if starts else origins.get(id(message))
            )
            entries.append(
                MessageEntry(message=message, starts_turn=starts, trace_id=trace_id, **extra or {})
            )
        await self._record(*entries)
        return messages

    async def _with_media(self, response: GenerateResponse) -> Message:
        from multimodal_kit.sessions._outputs import with_stored_media

        return await with_stored_media(response, self._assets)

    def _count_response(self, response: GenerateResponse) -> dict[str, Any]:
        """Returns what the message's entry keeps of the call that gave it."""
        self._meter.count_response(response.usage)
        call = self._calls.latest.get(response.model) or self._calls.untraced
        if span := self._calls.backdated_span(self.span):
            end_model_span(span, response)
        if call is None:
            return {"model": response.model, "usage": response.usage}
        estimate = call.prepared.uncorrected_tokens if response.measures_request else None
        return {
            "model": call.model,
            "usage": response.usage,
            "estimated_tokens": estimate,
            "shown_sizes": call.prepared.request.shown_sizes or None,
        }

    async def _close_open_calls(self) -> None:
        """Give a result to each call that has none and does not wait for approval."""
        if self._log.history.open_calls:
            history = await self._log.refresh()
            if not history.awaiting_approval:
                await self._append(closing_results(history))

    async def _finish_failed(self, error: BaseException) -> None:
        try:
            await self._finish(error)
        except (StorageError, SessionBusyError) as second:
            error.add_note(f"The turn could not be closed either: {second}")
        if isinstance(error, MultimodalKitError):
            error.usage, error.trace_id = self.usage, self.trace.id
        elif not isinstance(error, Exception):
            vars(error).update(usage=self.usage, trace_id=self.trace.id)

    async def _finish(self, error: BaseException | None) -> None:
        try:
            if isinstance(error, ProviderError) and (call := self._calls.untraced):
                if span := self._calls.backdated_span(self.span):
                    span.end(error)
                await self.report_failure(call.model, error)
            if self._traced:
                await self._close_open_calls()
            if self._meter.charges:
                await self._record(UsageEntry(usage=Usage.sum(self._meter.charges)))
        finally:
            self.span.attributes["usage"] = self.usage
            for span in reversed(self.trace.spans):
                span.end(error)
            await self._leave(error)
        if error is None:
            await self._store.expiry.run_if_due()

    async def _leave(self, error: BaseException | None) -> None:
        ending = None
        try:
            if self._lease.has_own_media:
                await self._store.backend.erase(
                    erasure.erase_turn_media, self._assets.namespace.id, self.trace.id
                )
            ending = self._ending() if self._traced else None
        finally:
            await self._lease.release(ending, error)

    def _ending(self) -> Ending:
        history, kinds = self._log.history, set[str]()
        if history.kinds:
            kinds.update(r.part.type for row in history.rows[self._first_row :] for r in row.refs)
            for call in self._calls.latest.values():
                kinds.update(s.kind for s in call.prepared.request.sightings if s.form != "label")
        return self._store.traces.ending(self.trace, self.usage, kinds, self._redactions)


def current_turn(assets: AssetRegistry) -> Turn | None:
    """The turn that the calling code runs inside, of the session that has these assets."""
    for turn in _turns.get():
        if turn._active and turn._assets.is_same(assets):
            return turn
    return None


def current_lease(assets: AssetRegistry) -> SessionLease | None:
    """The lease under which the calling code adds to a session's assets."""
    turn = current_turn(assets)
    return turn._lease if turn else None


def end_model_span(span: Span, response: GenerateResponse) -> None:
    span.attributes |= {
        "usage": response.usage,
        "finish_reason": response.finish_reason,
        "provider_request_id": response.provider_request_id,
    }
    if response.provider_response_id:
        span.attributes["provider_response_id"] = response.provider_response_id
    if response.degradations:
        span.attributes["degradations"] = [*span.attributes["degradations"], *response.degradations]
    span.response = response
    span.end()


def _adjustment_for(
    error: ProviderError, history: History, call: PreparedCall
) -> RefusalEntry | None:
    """What a refusal teaches, so that later requests do not fail in the same way."""
    request = call.prepared.request
    if isinstance(error, ProviderOverflowError):
        tokens = max(int(request.estimated_tokens * _SHRINK), 1)
        return RefusalEntry(model=call.model, max_input_tokens=tokens)
    attached = {s.key for s in request.sightings if s.form in ("original", "rendition")}
    unanswered = [ref for row in history.rows[history.last_answer_index + 1 :] for ref in row.refs]
    if isinstance(error, MediaRejectedError):
        recalled = attached & {s.key for s in request.sightings if s.recalled}
        suspects = attached & {ref.key for ref in unanswered} or recalled or attached
    elif isinstance(error, ContentFilterError) or error.status in (400, 415, 422):
        # The cause may lie elsewhere, so blame only media that has already failed in a past turn.
        suspects = attached & {ref.key for ref in unanswered if ref.row < history.turn_start}
    else:
        return None
    suspects -= history.refused.get(call.model, set())
    return RefusalEntry(model=call.model, keys=tuple(sorted(suspects))) if suspects else None

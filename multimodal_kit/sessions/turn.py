"""A turn: one user's message and all that follows from it, while the session is held.

`Turn` ties together parts that each do one job. `SessionLease` keeps other turns out, `UsageMeter`
counts what is spent, `ModelCalls` pairs responses with their requests for the trace, and
`SessionLog` stores. However the block ends, history is left valid and the session is freed.
"""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Self, TypedDict

from multimodal_kit._tasks import shielded
from multimodal_kit._value import new_id
from multimodal_kit.assets import AssetRegistry
from multimodal_kit.assets.redactions import UrlRedactions, current_redactions
from multimodal_kit.context import HistoryView
from multimodal_kit.context.entries import (
    ApprovalEntry,
    Entry,
    MessageEntry,
    Outcome,
    ReceiptEntry,
    UsageEntry,
    WithdrawalEntry,
)
from multimodal_kit.errors import (
    ConfigurationError,
    ContentFilterError,
    HistoryError,
    LimitError,
    MultimodalKitError,
    ProviderError,
    RefusedError,
    SessionBusyError,
    StorageError,
)
from multimodal_kit.messages import GenerateRequest, GenerateResponse, Message
from multimodal_kit.metering import UsageLimits, UsageMeter
from multimodal_kit.sessions import _pauses, _rules
from multimodal_kit.sessions._calls import (
    Failures,
    ModelCalls,
    after_block,
    end_model_span,
    is_blocked,
)
from multimodal_kit.sessions._lease import SessionLease
from multimodal_kit.sessions._shared import SharedStore
from multimodal_kit.sessions.log import SessionLog
from multimodal_kit.storage import erasure
from multimodal_kit.storage.session_sql import LeaseRequest
from multimodal_kit.storage.trace_sql import Ending
from multimodal_kit.tracing import Span, Trace, current_span
from multimodal_kit.usage import Usage

_REQUEST_ID = re.compile(r"[!-~]{1,200}")
_NO_LIMITS = UsageLimits()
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
    resumes: Collection[str]
    """The ids of the calls that it takes up. A task that one of them started may wait for the turn
    that it was started in, since a deferred job can finish before that turn has paused."""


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
        self._resumes = options.get("resumes", ())
        self._meter = UsageMeter(
            options.get("usage_limits", _NO_LIMITS), options.get("max_conversions", 1)
        )
        self._calls, self._failures = ModelCalls(), Failures()
        self._active = self._has_input = False
        self._timeout = store.limits.turn_wait if timeout is None else timeout
        self._first_row = self._first_seq = 0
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

    @property
    def all_usage_limits(self) -> list[UsageLimits]:
        """Those that are set: its own, and for a sub-agent's turn also its callers'."""
        return [meter.limits for meter in self._meter.chain() if meter.limits]

    def check_limits(self, planned: Usage | None = None) -> None:
        """Raise `LimitError` if the turn, with what is `planned`, has used too much to go on."""
        self._meter.check_limits(planned)

    def affords(self, usage: Usage) -> bool:
        """Whether the turn would be within its limits, had it used this much more."""
        with suppress(LimitError):
            self.check_limits(usage)
            return True
        return False

    def model_span(self, model: str, request: GenerateRequest) -> Span:
        """Start the span of a model call. Without this, appending the response records one."""
        return self._calls.start_span(self.span, model, request)

    async def report_failure(
        self, model: str, error: ProviderError | RefusedError, *, will_retry: bool = True
    ) -> bool:
        """Tell the session that the request last prepared for this model failed or was refused.

        Returns whether the next one will differ, being shorter or without a suspect. After a refusal,
        `False` means that the turn's new content has been withdrawn.
        """
        if error.usage:
            self.charge(error.usage)
        history = self._log.history
        if (call := self._calls.latest.get(model)) is None:
            return False
        self._calls.untraced = None
        if isinstance(error, ContentFilterError | RefusedError):
            lesson = self._failures.after_refusal(history, call, will_retry)
        else:
            lesson = self._failures.after_error(error, history, call, will_retry)
        await self._record(*lesson.entries)
        return lesson.try_again

    async def withdraw(self, message: Message) -> None:
        """Send no model this message of the turn, as `append` returned it. Tool calls always stay."""
        history = self._log.history
        rows = (row for row in history.rows[history.turn_start :] if not row.message.tool_calls)
        if found := tuple(row.index for row in rows if row.message.id == message.id):
            await self._record(WithdrawalEntry(rows=found))

    async def withdraw_assets(self, keys: Sequence[str]) -> list[str]:
        """Let no model name or find those of these assets that no message holds, and return them."""
        if unheld := [key for key in keys if key not in self._log.history.first_rows]:
            await self._record(WithdrawalEntry(keys=tuple(unheld)))
        return unheld

    async def take_up(self) -> None:
        """Make this turn go on from where history stands, with no new message of the user's.

        What was withdrawn from the last turn is sent again, and an answer that broke off is not.
        """
        _pauses.check_unfinished(self._log.history)
        if self.idempotency_key:
            await self._record(ApprovalEntry(idempotency_key=self.idempotency_key))
        await self._try_again()

    async def earlier_outcome(self) -> Outcome | None:
        """How the turn with this idempotency key ended, if there was one and it did."""
        if not (key := self.idempotency_key):
            return None
        if key in self._log.history.rewound_turns:
            raise HistoryError(
                "A rewind has removed the turn with this idempotency key. To run it anew, give it "
                "another key."
            )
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
        """Whether the pending calls are those of the turn with this key."""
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
        keys = {part.key for row in history.rows[start:] for part in row.message.media}
        if history.last_answer_index < start and keys - (await self._assets.find(keys)).keys():
            return False  # nothing was done, and media for this turn only must be stored again
        await self._try_again()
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
        started_by = span.attributes.get("call_id") if (span := current_span.get()) else None
        if current_turn(self._log) and started_by not in self._resumes:
            raise SessionBusyError(
                f"This code already runs inside a turn of the session {self.trace.session_id!r}, and "
                "would wait for itself. Use another session, or start the turn after this one ends."
            )
        await self._begin()
        self._active, self._first_row = True, len(self._log.history.rows)
        self._first_seq = self._log.position.next_seq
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
            if self.span.parent_id is None:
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

    async def _append(
        self,
        items: Sequence[Message | GenerateResponse],
        *first: Entry,
        internal: bool = False,
        continues_turn: bool = False,
    ) -> list[Message]:
        """Store the messages in one write, with `first` ahead of them."""
        messages: list[Message] = []
        facts: dict[int, dict[str, Any]] = {}
        for item in items:
            message, known = await self._admitted(item)
            messages.append(message)
            facts[id(message)] = known | {"internal": True} if internal else known
        history, entries, stored = self._log.history, list(first), list[Message]()
        role = history.rows[-1].message.role if history.rows and history.rows[-1].is_sent else None
        trace_id = self.trace.id if self._traced else None
        has_input = self._has_input
        for message in _rules.with_closings(history, messages):
            # Outside `turn()`, a turn starts wherever the user speaks after someone else.
            is_first = not has_input if self._traced else role != "user"
            role = message.role
            starts = role == "user" and is_first and not (internal or continues_turn)
            has_input |= starts
            entry = MessageEntry(
                message=_rules.with_id(message),
                starts_turn=starts,
                idempotency_key=self.idempotency_key if starts else None,
                trace_id=trace_id,
                **facts.get(id(message), {}),
            )
            entries.append(entry)
            stored += [entry.message] * (id(message) in facts)
        self._has_input = has_input
        if len(entries) == 1 and items and isinstance(items[0], GenerateResponse):
            entries += [after_block(history)] if is_blocked(items[0]) else []
        if entries:
            unattached = self._lease.unattached
            await self._log.append(entries, self.trace.id, self._assets, unattached)
            if unattached:
                unattached -= {part.key for message in stored for part in message.media}
        return stored

    async def _admitted(self, item: Message | GenerateResponse) -> tuple[Message, dict[str, Any]]:
        """The message as it is to be stored, and what its entry keeps beside it."""
        message, facts = item, {}
        if isinstance(message, GenerateResponse):
            facts = self._count_response(message) | {"finish_reason": message.finish_reason}
            if message.media or message.message.citations:
                from multimodal_kit.sessions._outputs import with_stored_media

                message = await with_stored_media(message, self._assets)
            else:
                message = message.message
        message, found = await _rules.admitted(message, self._log.history, self._assets)
        return self._redactions.withheld(message) if self._redactions else message, facts | found

    def _count_response(self, response: GenerateResponse) -> dict[str, Any]:
        """Returns what the message's entry keeps of the call that gave it."""
        self._meter.count_response(response.usage)
        self._failures.answered()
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

    async def _begin(self) -> None:
        self.span = self.trace.start("turn", "turn")
        try:
            await self._log.refresh(await self._lease.acquire(self._timeout))
        except BaseException as error:
            self.span.end(error)
            await self._lease.release(None, error)
            raise

    async def _try_again(self) -> None:
        self._has_input = True
        await self._record(*_pauses.second_try(self._log.history))
        await self._close_open_calls()

    async def _close_open_calls(self) -> None:
        """Give a result to each call that has none, unless the turn is paused."""
        if self._log.history.open_calls:
            history = await self._log.refresh()
            if not history.pending:
                await self._append(_rules.closing_results(history))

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
            if isinstance(error, ProviderError | RefusedError) and (call := self._calls.untraced):
                if span := self._calls.backdated_span(self.span):
                    span.end(error)
                await self.report_failure(call.model, error, will_retry=False)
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
            if self._lease.has_own_media or self._lease.unattached:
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
        entries = range(self._first_seq, max(self._first_seq, self._log.position.next_seq))
        waits = bool(history.open_calls and history.pending)
        return self._store.traces.ending(
            self.trace, self.usage, kinds, self._redactions, entries, waits
        )


def current_turn(log: SessionLog) -> Turn | None:
    """The turn that the calling code runs inside, of the session that has this log."""
    for turn in reversed(_turns.get()):
        if turn._active and turn._log is log:
            return turn
    return None


def current_lease(assets: AssetRegistry) -> SessionLease | None:
    """The lease under which the calling code adds to a session's assets."""
    for turn in reversed(_turns.get()):
        if turn._active and turn._assets.is_same(assets):
            return turn._lease
    return None

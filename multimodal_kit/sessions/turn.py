"""A turn: the hold on a session, its trace, and what it has used."""

import asyncio
import re
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self
from weakref import WeakValueDictionary

from multimodal_kit._tasks import shielded
from multimodal_kit._value import new_id
from multimodal_kit.assets import AssetRegistry
from multimodal_kit.assets.redactions import UrlRedactions, current_redactions
from multimodal_kit.context import Prepared
from multimodal_kit.context.history import UsageEntry
from multimodal_kit.errors import (
    ConfigurationError,
    MultimodalKitError,
    ProviderError,
    SessionBusyError,
    StorageError,
)
from multimodal_kit.messages import GenerateRequest, GenerateResponse
from multimodal_kit.storage import Database, erasure, session_sql
from multimodal_kit.storage.session_sql import LeaseRequest, Position, Waiting
from multimodal_kit.storage.trace_sql import Ending
from multimodal_kit.tracing import Span, Trace, current_span
from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    from multimodal_kit.sessions.session import Session


_FIRST_POLL, _LAST_POLL = 0.005, 0.1  # seconds; only another process's release needs polling


class LeaseQueues:
    """What one process knows of its own turns, by session."""

    def __init__(self) -> None:
        self.waiting: dict[str, dict[str, Callable[[], object]]] = {}
        """How to wake each waiting turn, in order of arrival."""
        self.unreleased: dict[str, LeaseRequest] = {}
        """Turns that ended during an outage. The next need not wait for their leases to lapse."""
        self.arrival_locks: WeakValueDictionary[object, asyncio.Lock] | None = None

    def arrival_lock(self, namespace_id: str) -> asyncio.Lock:
        if self.arrival_locks is None:  # most stores never need any
            self.arrival_locks = WeakValueDictionary()
        return self.arrival_locks.setdefault(
            (asyncio.get_running_loop(), namespace_id), asyncio.Lock()
        )


class SessionLease:
    """A session, or a place in its queue. It lapses unless it is renewed, so a dead worker's does."""

    def __init__(self, db: Database, turn: LeaseRequest, queues: LeaseQueues) -> None:
        self._db, self._turn, self._queues = db, turn, queues
        self.holder = turn.holder
        self.has_own_media = False
        self._timer: asyncio.TimerHandle | None = None
        self._renewal: asyncio.Task[None] | None = None

    async def acquire(self, timeout: float) -> Position:
        """Returns the end of the log. After any error, `release` must still be called."""
        if self._db.threads == 1:
            place = await self._arrive()
        else:  # a pool's connections would overtake each other
            async with self._queues.arrival_lock(self._turn.namespace.id):
                place = await self._arrive()
        if isinstance(place, Waiting):
            place = await self._wait(place, timeout)
        self._schedule_renewal()
        return place

    async def release(self, ending: Ending | None, error: BaseException | None) -> None:
        """Free the session, and keep `ending` unless it was lost. `error` is what ended the turn."""
        namespace_id = self._turn.namespace.id
        if self._timer:
            self._timer.cancel()
        try:
            await self._db.write(session_sql.release, self._turn, ending)
        except StorageError as second:
            self._queues.unreleased.setdefault(namespace_id, self._turn)
            if error is None:
                raise
            error.add_note(f"The session could not be freed either: {second}")
        finally:
            if waiting := self._queues.waiting.get(namespace_id):
                for wake in list(waiting.values())[:1]:
                    with suppress(RuntimeError):  # its loop has closed
                        wake()

    async def _arrive(self) -> Position | Waiting:
        namespace_id = self._turn.namespace.id
        if earlier := self._queues.unreleased.get(namespace_id):
            await self._db.write(session_sql.release, earlier, None)
            self._queues.unreleased.pop(namespace_id, None)
        return await self._db.write(session_sql.acquire, self._turn)

    async def _wait(self, since: Waiting, timeout: float) -> Position:
        turn, woken, pause = self._turn, asyncio.Event(), _FIRST_POLL
        deadline, renewal = time.monotonic() + timeout, time.monotonic() + turn.lease / 3
        queue = self._queues.waiting.setdefault(turn.namespace.id, {})
        queue[self.holder] = partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set)
        try:
            while True:
                woken.clear()
                if time.monotonic() >= renewal or not await self._db.read(
                    session_sql.must_wait, turn
                ):
                    renewal = time.monotonic() + turn.lease / 3
                    place = await self._db.write(session_sql.poll_queue, turn, since)
                    if isinstance(place, Position):
                        return place
                if (left := deadline - time.monotonic()) <= 0:
                    raise SessionBusyError(
                        f"The session {turn.namespace.name!r} was still in another turn after "
                        f"{timeout:g} seconds. Try again, or raise Limits.turn_wait."
                    )
                is_next = list(queue)[0] == self.holder  # noqa: RUF015 (other threads change it)
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(pause if is_next else 1, left, turn.lease / 3)):
                        await woken.wait()
                pause = _FIRST_POLL if woken.is_set() else min(pause * 1.3, _LAST_POLL)
        finally:
            del queue[self.holder]
            if not queue:
                self._queues.waiting.pop(turn.namespace.id, None)

    def _schedule_renewal(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(self._turn.lease / 3, self._start_renewal)

    def _start_renewal(self) -> None:
        if self._renewal is None or self._renewal.done():
            self._renewal = asyncio.create_task(self._renew())
        self._schedule_renewal()

    async def _renew(self) -> None:
        with suppress(StorageError):  # the next renewal may work; if none does, the hold lapses
            await self._db.write(session_sql.renew, self._turn)


_REQUEST_ID = re.compile(r"[!-~]{1,200}")
_turns: ContextVar[tuple["Turn", ...]] = ContextVar("turns", default=())


class PreparedCall(NamedTuple):
    """A request that was prepared in this turn."""

    model: str
    prepared: Prepared
    at: float


def current_turn(session: "Session") -> "Turn | None":
    """The turn of this session that the calling code runs inside."""
    return _turn_over(session.assets)


def current_lease(assets: AssetRegistry) -> SessionLease | None:
    """The hold under which the calling code adds to a session's assets."""
    turn = _turn_over(assets)
    return turn._lease if turn else None


def _turn_over(assets: AssetRegistry) -> "Turn | None":
    for turn in _turns.get():
        if turn.active and turn.session.assets.is_same(assets):
            return turn
    return None


class Turn:
    """Use it as `async with session.turn() as turn:`."""

    span: Span

    def __init__(
        self, session: "Session", request_id: str | None, timeout: float | None, traced: bool = True
    ) -> None:
        if request_id is not None and not _REQUEST_ID.fullmatch(request_id):
            raise ConfigurationError(
                "A request id goes in a header, so it needs 1 to 200 ASCII characters and no spaces."
            )
        store, turn_id = session.store, new_id()
        self.session = session
        self._redactions = UrlRedactions()
        self.trace = Trace(
            id=turn_id,
            request_id=request_id or turn_id,
            session_id=session.id,
            user=session.user,
            sinks=store.sinks if traced else (),
            logged=traced,
            withheld=self._redactions,
        )
        self.traced = traced
        self.active = False
        self.opened = False
        """Whether the user's message is in history yet."""
        self.key: str | None = None
        """An idempotency key, stored with the user's message."""
        self.reading = asyncio.Semaphore(1)
        """Bounds how many engines read media at once."""
        self.ceiling: Callable[[Usage], None] | None = None
        """Raises if the turn has used too much to go on."""
        self.calls: dict[str, PreparedCall] = {}
        """The latest request for each model."""
        self._untraced: PreparedCall | None = None
        self._used: list[Usage] = []
        self._unlogged: list[Usage] = []
        self._timeout = store.limits.turn_wait if timeout is None else timeout
        self._first_row = 0
        library = session.assets.library
        claimant = LeaseRequest(
            session.namespace,
            turn_id,
            store.limits.turn_lease,
            library.namespace.id if library else None,
        )
        self._lease = SessionLease(store.backend.db, claimant, store._queues)

    @property
    def usage(self) -> Usage:
        """All that the turn has used so far."""
        if len(self._used) != 1:
            self._used = [Usage.sum(self._used)] if self._used else []
        return self._used[0] if self._used else Usage.zero()

    def charge(self, usage: Usage) -> None:
        """Count what a tool, a conversion or a failed call used. Responses are counted for you."""
        self._used.append(usage)
        self._unlogged.append(usage)

    def check_ceiling(self) -> None:
        if self.ceiling:
            self.ceiling(self.usage)

    def model_span(self, model: str, request: GenerateRequest) -> Span:
        """Start the span of a model call. Without this, appending the response records one."""
        self._untraced = None
        span = self.span.child(
            model,
            "model",
            messages=len(request.messages),
            tools=[tool.name for tool in request.tools],
            estimated_tokens=request.estimated_tokens,
            media=request.sightings,
            degradations=request.degradations,
        )
        span.request = request
        if call := self.calls.get(model):
            span.assets = call.prepared.assets.values()
            if request.media != call.prepared.request.media:
                span.attributes["media_altered"] = True
        return span

    def prepared(self, model: str, prepared: Prepared) -> None:
        self.calls[model] = self._untraced = PreparedCall(model, prepared, time.time())

    def answered(self, response: GenerateResponse) -> PreparedCall | None:
        """Count a response, and return the request that it answers."""
        self._used.append(response.usage)
        call = self.calls.get(response.model) or self._untraced
        if span := self._late_span():
            end_model_span(span, response)
        return call

    def bind(self) -> None:
        """Make the calling task part of this turn. Tasks that are started inside it already are."""
        if self.active and self not in (turns := _turns.get()):
            _turns.set((*(turn for turn in turns if turn.active), self))
            current_redactions.set(self._redactions)
            if self.traced:
                current_span.set(self.span)

    async def __aenter__(self) -> Self:
        if current_turn(self.session):
            raise SessionBusyError(
                f"This code already runs inside a turn of the session {self.session.id!r}, and would "
                "wait for itself. Use another session, or start the turn after this one ends."
            )
        self.span = self.trace.start("turn", "turn")
        try:
            history = await self.session.log.refresh(await self._lease.acquire(self._timeout))
        except BaseException as error:
            self.span.end(error)
            await self._lease.release(None, error)
            raise
        self.active, self._first_row = True, len(history.rows)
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
            self.active = False
            self.trace.unlink()
            # Set, not reset: a framework may leave the block in another task than entered it.
            _turns.set(tuple(turn for turn in _turns.get() if turn.active))
            if current_span.get() is self.span:
                current_span.set(self._outer_span)
            if current_redactions.get() is self._redactions:
                current_redactions.set(self._outer_redactions)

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
            if isinstance(error, ProviderError) and (call := self._untraced):
                if span := self._late_span():
                    span.end(error)
                await self.session.refused(self, call.model, error)
            if self.traced:
                await self.session.close_open_calls(self)
            if self._unlogged:
                await self.session.record(UsageEntry(usage=Usage.sum(self._unlogged)), turn=self)
        finally:
            self.span.attributes["usage"] = self.usage
            for span in reversed(self.trace.spans):
                span.end(error)
            await self._leave(error)
        if error is None:
            await self.session.store._expire_if_due()

    async def _leave(self, error: BaseException | None) -> None:
        session, ending = self.session, None
        try:
            if self._lease.has_own_media:
                await session.store.backend.erase(
                    erasure.erase_turn_media, session.namespace.id, self.trace.id
                )
            ending = self._ending() if self.traced else None
        finally:
            await self._lease.release(ending, error)

    def _ending(self) -> Ending:
        history, kinds = self.session.log.history, set[str]()
        if history.kinds:
            kinds.update(s.part.type for row in history.rows[self._first_row :] for s in row.refs)
            for call in self.calls.values():
                kinds.update(s.kind for s in call.prepared.request.sightings if s.form != "label")
        return self.session.store.traces._ending(self.trace, self.usage, kinds, self._redactions)

    def _late_span(self) -> Span | None:
        """The span of a call that the application made on its own transport."""
        if (call := self._untraced) is None:
            return None
        span = self.model_span(call.model, call.prepared.request)
        span.started_at = call.at
        return span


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

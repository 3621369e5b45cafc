"""A turn: the hold on a session, its trace, and what it has used."""

import asyncio
import re
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple, Self

from multimodal_kit._tasks import shielded
from multimodal_kit.assets import AssetRegistry
from multimodal_kit.assets.loans import Loans, current_loans
from multimodal_kit.context import Prepared
from multimodal_kit.context.entries import UsageEntry
from multimodal_kit.errors import (
    ConfigurationError,
    MultimodalKitError,
    ProviderError,
    SessionBusyError,
    StorageError,
)
from multimodal_kit.messages import GenerateRequest, GenerateResponse
from multimodal_kit.sessions.hold import Hold
from multimodal_kit.storage import erasure
from multimodal_kit.storage.blobs import new_id
from multimodal_kit.storage.trace_rows import Ending
from multimodal_kit.storage.turn_rows import Claimant
from multimodal_kit.tracing import Span, Trace, current_span
from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    from multimodal_kit.sessions.session import Session

_REQUEST_ID = re.compile(r"[!-~]{1,200}")
_turns: ContextVar[tuple["Turn", ...]] = ContextVar("turns", default=())


class Call(NamedTuple):
    """A request that was prepared in this turn."""

    model: str
    prepared: Prepared
    at: float


def current_turn(session: "Session") -> "Turn | None":
    """The turn of this session that the calling code runs inside."""
    return _turn_over(session.assets)


def current_hold(assets: AssetRegistry) -> Hold | None:
    """The hold under which the calling code adds to a session's assets."""
    turn = _turn_over(assets)
    return turn._hold if turn else None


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
        self._loans = Loans()
        self.trace = Trace(
            id=turn_id,
            request_id=request_id or turn_id,
            session_id=session.id,
            user=session.user,
            sinks=store.sinks if traced else (),
            logged=traced,
            withheld=self._loans,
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
        self.calls: dict[str, Call] = {}
        """The latest request for each model."""
        self._untraced: Call | None = None
        self._used: list[Usage] = []
        self._unlogged: list[Usage] = []
        self._timeout = store.limits.turn_wait if timeout is None else timeout
        self._first_row = 0
        library = session.assets.library
        claimant = Claimant(
            session.space, turn_id, store.limits.turn_lease, library.space.id if library else None
        )
        self._hold = Hold(store.vault.db, claimant, store._queues)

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
        self.calls[model] = self._untraced = Call(model, prepared, time.time())

    def answered(self, response: GenerateResponse) -> Call | None:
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
            current_loans.set(self._loans)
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
            history = await self.session.log.refresh(await self._hold.acquire(self._timeout))
        except BaseException as error:
            self.span.end(error)
            await self._hold.release(None, error)
            raise
        self.active, self._first_row = True, len(history.rows)
        self._outer_span, self._outer_loans = current_span.get(), current_loans.get()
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
            if current_loans.get() is self._loans:
                current_loans.set(self._outer_loans)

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
            if self._hold.has_own_media:
                await session.store.vault.erase(
                    erasure.erase_turn_media, session.space.id, self.trace.id
                )
            ending = self._ending() if self.traced else None
        finally:
            await self._hold.release(ending, error)

    def _ending(self) -> Ending:
        history, kinds = self.session.log.history, set[str]()
        if history.kinds:
            kinds.update(s.part.type for row in history.rows[self._first_row :] for s in row.slots)
            for call in self.calls.values():
                kinds.update(s.kind for s in call.prepared.request.sightings if s.form != "label")
        return self.session.store.traces._ending(self.trace, self.usage, kinds, self._loans)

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
    span.response = response
    span.end()

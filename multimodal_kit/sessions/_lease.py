"""One turn at a time for each session, in order of arrival, across processes.

The lock and its queue are rows in the database. Turns of one process wake each other directly, and
only a release by another process has to be found by polling.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from weakref import WeakValueDictionary

from multimodal_kit.errors import SessionBusyError, StorageError
from multimodal_kit.storage import Database, session_sql
from multimodal_kit.storage.session_sql import LeaseRequest, Position, Waiting
from multimodal_kit.storage.trace_sql import Ending

_FIRST_POLL, _LAST_POLL = 0.005, 0.1  # seconds; only another process's release needs polling


class LeaseQueues:
    """What one process knows of its own turns, by session."""

    def __init__(self) -> None:
        self.waiting: dict[str, dict[str, Callable[[], object]]] = {}
        """How to wake each waiting turn, in order of arrival."""
        self.unreleased: dict[str, LeaseRequest] = {}
        """Turns that ended during an outage. The next need not wait for their leases to expire."""
        self.arrival_locks: WeakValueDictionary[object, asyncio.Lock] | None = None

    def arrival_lock(self, namespace_id: str) -> asyncio.Lock:
        if self.arrival_locks is None:  # most stores never need any
            self.arrival_locks = WeakValueDictionary()
        return self.arrival_locks.setdefault(
            (asyncio.get_running_loop(), namespace_id), asyncio.Lock()
        )


class SessionLease:
    """A cross-process lock on a session. It expires unless renewed, so a crash frees it."""

    def __init__(self, db: Database, turn: LeaseRequest, queues: LeaseQueues) -> None:
        self._db, self._turn, self._queues = db, turn, queues
        self.holder = turn.holder
        self.has_own_media = False
        self.unattached: set[str] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._renewal: asyncio.Task[None] | None = None

    async def acquire(self, timeout: float) -> Position:
        """Returns the end of the log. After any error, `release` must still be called."""
        if self._db.threads == 1:
            place = await self._take_or_queue()
        else:  # a pool's connections would overtake each other
            async with self._queues.arrival_lock(self._turn.namespace.id):
                place = await self._take_or_queue()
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

    async def _take_or_queue(self) -> Position | Waiting:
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
        with suppress(StorageError):  # the next renewal may work; if none does, the lease expires
            await self._db.write(session_sql.renew, self._turn)

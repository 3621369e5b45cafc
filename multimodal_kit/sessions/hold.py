"""One turn at a time for each session, in order of arrival, across processes."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from weakref import WeakValueDictionary

from multimodal_kit.errors import SessionBusyError, StorageError
from multimodal_kit.storage import Database, turn_rows
from multimodal_kit.storage.log_rows import Position
from multimodal_kit.storage.trace_rows import Ending
from multimodal_kit.storage.turn_rows import Claimant, Waiting

_FIRST_POLL, _LAST_POLL = 0.005, 0.1  # seconds; only another process's release needs polling


class Queues:
    """What one process knows of its own turns, by session."""

    def __init__(self) -> None:
        self.waiting: dict[str, dict[str, Callable[[], object]]] = {}
        """How to wake each waiting turn, in order of arrival."""
        self.unreleased: dict[str, Claimant] = {}
        """Turns that ended during an outage. The next need not wait for their leases to lapse."""
        self.doors: WeakValueDictionary[object, asyncio.Lock] | None = None

    def door(self, space_id: str) -> asyncio.Lock:
        if self.doors is None:  # most stores never need any
            self.doors = WeakValueDictionary()
        return self.doors.setdefault((asyncio.get_running_loop(), space_id), asyncio.Lock())


class Hold:
    """A session, or a place in its queue. It lapses unless it is renewed, so a dead worker's does."""

    def __init__(self, db: Database, turn: Claimant, queues: Queues) -> None:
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
            async with self._queues.door(self._turn.space.id):
                place = await self._arrive()
        if isinstance(place, Waiting):
            place = await self._wait(place, timeout)
        self._schedule_renewal()
        return place

    async def release(self, ending: Ending | None, error: BaseException | None) -> None:
        """Free the session, and keep `ending` unless it was lost. `error` is what ended the turn."""
        space_id = self._turn.space.id
        if self._timer:
            self._timer.cancel()
        try:
            await self._db.write(turn_rows.release, self._turn, ending)
        except StorageError as second:
            self._queues.unreleased.setdefault(space_id, self._turn)
            if error is None:
                raise
            error.add_note(f"The session could not be freed either: {second}")
        finally:
            if waiting := self._queues.waiting.get(space_id):
                for wake in list(waiting.values())[:1]:
                    with suppress(RuntimeError):  # its loop has closed
                        wake()

    async def _arrive(self) -> Position | Waiting:
        space_id = self._turn.space.id
        if earlier := self._queues.unreleased.get(space_id):
            await self._db.write(turn_rows.release, earlier, None)
            self._queues.unreleased.pop(space_id, None)
        return await self._db.write(turn_rows.arrive, self._turn)

    async def _wait(self, since: Waiting, timeout: float) -> Position:
        turn, woken, pause = self._turn, asyncio.Event(), _FIRST_POLL
        deadline, renewal = time.monotonic() + timeout, time.monotonic() + turn.lease / 3
        queue = self._queues.waiting.setdefault(turn.space.id, {})
        queue[self.holder] = partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set)
        try:
            while True:
                woken.clear()
                if time.monotonic() >= renewal or not await self._db.read(
                    turn_rows.must_wait, turn
                ):
                    renewal = time.monotonic() + turn.lease / 3
                    place = await self._db.write(turn_rows.move_up, turn, since)
                    if isinstance(place, Position):
                        return place
                if (left := deadline - time.monotonic()) <= 0:
                    raise SessionBusyError(
                        f"The session {turn.space.name!r} was still in another turn after "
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
                self._queues.waiting.pop(turn.space.id, None)

    def _schedule_renewal(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(self._turn.lease / 3, self._start_renewal)

    def _start_renewal(self) -> None:
        if self._renewal is None or self._renewal.done():
            self._renewal = asyncio.create_task(self._renew())
        self._schedule_renewal()

    async def _renew(self) -> None:
        with suppress(StorageError):  # the next renewal may work; if none does, the hold lapses
            await self._db.write(turn_rows.renew, self._turn)

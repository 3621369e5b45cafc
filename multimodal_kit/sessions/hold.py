"""One turn at a time for each session, in order of arrival, across processes."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from multimodal_kit.errors import SessionBusyError, StorageError
from multimodal_kit.storage import Database, Space, turn_rows
from multimodal_kit.storage.database import Connection

_FIRST_POLL, _LAST_POLL = 0.005, 0.2  # seconds; only another process's release needs polling

Waiters = dict[str, dict[str, Callable[[], object]]]
"""For each session, how to wake each of this process's waiting turns, in order of arrival."""


class Hold:
    """A place in a session's queue. It lapses unless it is renewed, so a dead worker's does."""

    def __init__(
        self, db: Database, space: Space, holder: str, lease: float, waiters: Waiters
    ) -> None:
        self._db, self._space, self._lease, self._waiters = db, space, lease, waiters
        self.holder = holder
        self._timer: asyncio.TimerHandle | None = None
        self._renewal: asyncio.Task[None] | None = None

    async def acquire(self, timeout: float) -> None:
        """After any error, `release` must still be called."""
        if not await self._try():
            await self._wait(timeout)
        self._schedule_renewal()

    async def release(self, last_write: Callable[[Connection], None] | None = None) -> None:
        """Leave the queue. `last_write` joins that transaction, unless the hold was lost."""

        def leave(db: Connection) -> None:
            if turn_rows.release(db, self._space, self.holder) and last_write:
                last_write(db)

        if self._timer:
            self._timer.cancel()
        try:
            await self._db.write(leave)
        finally:
            for wake in list(self._waiters.get(self._space.id, {}).values())[:1]:
                with suppress(RuntimeError):  # its loop has closed
                    wake()

    async def _try(self) -> bool:
        return await self._db.write(turn_rows.try_hold, self._space, self.holder, self._lease)

    async def _wait(self, timeout: float) -> None:
        deadline, pause, woken = time.monotonic() + timeout, _FIRST_POLL, asyncio.Event()
        queue = self._waiters.setdefault(self._space.id, {})
        queue[self.holder] = partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set)
        try:
            while not await self._try():
                if (left := deadline - time.monotonic()) <= 0:
                    raise SessionBusyError(
                        f"The session {self._space.name!r} was still in another turn after "
                        f"{timeout:g} seconds. Try again, or raise Limits.turn_wait."
                    )
                is_next = next(iter(queue)) == self.holder
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(pause if is_next else 1, left, self._lease / 3)):
                        await woken.wait()
                woken.clear()
                pause = min(pause * 1.5, _LAST_POLL)
        finally:
            del queue[self.holder]
            if not queue:
                self._waiters.pop(self._space.id, None)

    def _schedule_renewal(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._lease / 3, self._start_renewal)

    def _start_renewal(self) -> None:
        self._renewal = asyncio.create_task(self._renew())
        self._schedule_renewal()

    async def _renew(self) -> None:
        with suppress(StorageError):  # the next renewal may work; if none does, writes are refused
            await self._db.write(turn_rows.renew, self._space, self.holder, self._lease)

"""How many inputs run at once: fewer after a rate limit, and none past the job's cost ceiling."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from decimal import Decimal

from multimodal_kit.errors import LimitError
from multimodal_kit.limits import MAX_RETRY_WAIT

_FIRST_PAUSE = 0.5


class Pace:
    def __init__(self, most: int, max_cost: Decimal | float | None) -> None:
        self._most, self._allowed, self._running = most, float(most), 0
        self._max_cost = None if max_cost is None else Decimal(str(max_cost))
        self._spent, self._dearest = Decimal(0), Decimal("Infinity")
        self._paused_until = 0.0
        self._changed = asyncio.Condition()

    @property
    def money_left(self) -> Decimal | None:
        return None if self._max_cost is None else self._max_cost - self._spent

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        async with self._changed:
            await self._changed.wait_for(self._has_room)
            if self._dearest.is_finite() and not self._affords(1):
                self._changed.notify_all()
                raise LimitError(
                    f"The job has spent {self._spent}, and this input could take it past "
                    f"max_cost={self._max_cost}. Raise that and run the job again."
                )
            self._running += 1
        try:
            while (pause := self._paused_until - time.monotonic()) > 0:  # noqa: ASYNC110
                await asyncio.sleep(pause)
            yield
        finally:
            self._running -= 1
            async with self._changed:
                self._changed.notify_all()

    def paid(self, cost: Decimal | None) -> None:
        if cost is None and self._max_cost is not None:
            cost = self._max_cost  # unknown, so the ceiling cannot be kept any longer
        self._spent += cost or 0

    def succeeded(self, cost: Decimal | None) -> None:
        known = self._dearest if self._dearest.is_finite() else Decimal(0)
        self._dearest = max(known, cost or Decimal(0))
        self._allowed = min(self._most, self._allowed + 1 / self._allowed)

    def rate_limited(self, retry_after: float | None, attempt: int) -> None:
        now = time.monotonic()
        if now >= self._paused_until:  # calls that were refused together count once
            self._allowed = max(1, self._allowed / 2)
        pause = (
            min(_FIRST_PAUSE * 2**attempt, MAX_RETRY_WAIT) if retry_after is None else retry_after
        )
        self._paused_until = max(self._paused_until, now + pause)

    def _has_room(self) -> bool:
        return not self._running or (
            self._running < int(self._allowed) and self._affords(self._running + 1)
        )

    def _affords(self, inputs: int) -> bool:
        """Each running input may cost as much as the dearest yet. Until one has ended, it runs alone."""
        return self._max_cost is None or self._spent + inputs * self._dearest <= self._max_cost

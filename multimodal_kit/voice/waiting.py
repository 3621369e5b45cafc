"""Waiting for something to change."""

import asyncio
from collections.abc import Callable
from contextlib import suppress


class Signal:
    """A condition variable without the lock, so that plain functions can notify it."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self, timeout: float | None = None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._event.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._event.wait()

"""How long the event loop is kept waiting."""

import asyncio
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

TICK = 0.002


@asynccontextmanager
async def longest_stall():
    stall = SimpleNamespace(seconds=0.0)

    async def watch():
        while True:
            before = time.perf_counter()
            await asyncio.sleep(TICK)
            stall.seconds = max(stall.seconds, time.perf_counter() - before - TICK)

    watcher = asyncio.create_task(watch())
    await asyncio.sleep(0)
    try:
        yield stall
        await asyncio.sleep(2 * TICK)  # so that a stall at the very end is seen
    finally:
        watcher.cancel()

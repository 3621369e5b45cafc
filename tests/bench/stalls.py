"""How long the event loop is kept waiting."""

import asyncio
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

TICK = 0.002


@asynccontextmanager
async def longest_stall():
    """`busy` is in the loop's own CPU time, which other programs do not lengthen."""
    stall = SimpleNamespace(seconds=0.0, busy=0.0, waits=[])

    async def watch():
        while True:
            before, used = time.perf_counter(), time.thread_time()
            await asyncio.sleep(TICK)
            stall.waits.append(time.perf_counter() - before - TICK)
            stall.seconds = max(stall.seconds, stall.waits[-1])
            stall.busy = max(stall.busy, time.thread_time() - used)

    watcher = asyncio.create_task(watch())
    await asyncio.sleep(0)
    try:
        yield stall
        await asyncio.sleep(2 * TICK)  # so that a stall at the very end is seen
    finally:
        watcher.cancel()

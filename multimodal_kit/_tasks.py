"""Running and waiting: safely under cancellation, in threads, and from sync code."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import AbstractContextManager, suppress
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
_starting = threading.Lock()


async def uninterrupted(work: Awaitable[T]) -> T:
    """Let `work` finish even if this task is cancelled meanwhile; the cancel is raised after."""
    future = asyncio.ensure_future(work)
    try:
        await asyncio.wait([future])
    except asyncio.CancelledError:
        with shielded():
            while not future.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([future])
        if not future.cancelled():
            future.exception()  # seen, so that asyncio does not log it
        raise
    return future.result()


def shielded() -> AbstractContextManager[object]:
    """For clean-up after a cancel: anyio's scopes, as in Starlette, cancel each new wait again."""
    import anyio

    return anyio.CancelScope(shield=True)


async def cancel_and_wait(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Cancel what is unfinished, and return once all of it has ended."""
    running = [task for task in tasks if task.cancel()]
    if running:
        await uninterrupted(asyncio.gather(*running, return_exceptions=True))


async def in_daemon_thread(work: Callable[[], T]) -> T:
    """Run work that may never return, such as a sync tool, without holding up other work or the exit.

    A thread cannot be stopped: after a cancel it runs on, and its result is dropped.
    """
    import anyio.to_thread

    unshared = anyio.CapacityLimiter(1)
    return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=unshared)


def run_sync(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on the one background loop and wait for it, even under a running loop."""
    with _starting:
        loop, thread = _background(os.getpid())
    if thread is threading.current_thread():
        work.close()
        raise RuntimeError("This async code would wait for itself: await the async method instead.")
    future = asyncio.run_coroutine_threadsafe(work, loop)
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C


@cache
def _background(pid: int) -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """One for each process: a forked child does not inherit the thread."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="multimodal-kit", daemon=True)
    thread.start()
    return loop, thread


async def maybe_await(value: T | Awaitable[T]) -> T:
    """The result of a function that may or may not be async."""
    return await value if isinstance(value, Awaitable) else value


async def gather_or_cancel(work: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but a failure cancels the rest."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_and_wait(tasks)

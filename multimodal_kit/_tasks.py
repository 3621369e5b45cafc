"""Running and waiting: safely under cancellation, in threads, from sync code and across a fork."""

import asyncio
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")


# Cancellation.


class Callers(NamedTuple):
    """The tasks that wait for the running code, through threads and `uninterrupted` too.

    Code that no cancel can reach asks this whether to go on waiting for something that has stalled.
    """

    tasks: tuple[tuple["asyncio.Task[Any]", int], ...] = ()
    """Each with the number of its cancels that were over and done with when it began to wait."""
    is_cleaning_up: bool = False
    """Whether one of them is handling an exception."""
    on_slow_call: Callable[[], None] = lambda: None
    """Tells the owner of this thread that it is only waiting, so that other work may start."""

    @property
    def is_cancelled(self) -> bool:
        return any(task.cancelling() > past and not task.done() for task, past in self.tasks)


_callers = ContextVar("callers", default=Callers())  # noqa: B039 (immutable)


def callers() -> Callers:
    known = _callers.get()
    try:
        task = asyncio.current_task()
    except RuntimeError:  # a thread with no loop
        task = None
    if task is None:
        return known
    cleaning_up = sys.exception() is not None
    tasks = *known.tasks, (task, 0 if cleaning_up else task.cancelling())
    return Callers(tasks, cleaning_up or known.is_cleaning_up)


def note_caller(on_slow_call: Callable[[], None]) -> None:
    """Run this in the context that a thread is about to get, from the task that will wait for it."""
    _callers.set(callers()._replace(on_slow_call=on_slow_call))


async def uninterrupted(work: Awaitable[T]) -> T:
    """Let `work` finish even if this task is cancelled meanwhile; the cancel is raised after."""
    token = _callers.set(callers())
    future = asyncio.ensure_future(work)
    _callers.reset(token)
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
    """Run `work` on the one background loop and wait for it, even under a running loop.

    After Ctrl-C it is cancelled, and this still waits while it cleans up. A second Ctrl-C does not.
    """
    if not isinstance(work, Coroutine):
        raise TypeError(
            f"run_sync takes a coroutine, not a {type(work).__name__}. Call the async function, "
            "as in run_sync(session.messages())."
        )
    with _starting:
        loop, thread = _background(os.getpid())
    if thread is threading.current_thread():
        work.close()
        raise RuntimeError("This async code would wait for itself: await the async method instead.")
    started, ended = list[asyncio.Task[T]](), threading.Event()

    def start() -> None:
        started.append(loop.create_task(work))
        started[0].add_done_callback(lambda _: ended.set())

    try:
        loop.call_soon_threadsafe(start)
        ended.wait()
    except BaseException:
        loop.call_soon_threadsafe(lambda: started[0].cancel() if started else ended.set())
        ended.wait()
        raise
    return started.pop().result()


@cache
def _background(pid: int) -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """One for each process: a forked child does not inherit the thread."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            # These stop a loop. They are also the result of the task that raised them.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    thread = threading.Thread(target=run, name="multimodal-kit", daemon=True)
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


# Forks.


class ForkAware:
    """Has threads, locks or connections, none of which a forked child can use as it finds them."""

    def __init__(self) -> None:
        _fork_aware[id(self)] = self

    def before_fork(self) -> None:
        pass

    def after_fork(self, in_child: bool) -> None:
        pass


def fork_safe_lock() -> "threading.RLock":
    """A lock that a fork waits for, so that no child finds it held. It lasts as long as the process."""
    lock = threading.RLock()
    at_fork(lock.acquire, lambda in_child: lock.release())
    return lock


def at_fork(before: Callable[[], object], after: Callable[[bool], object]) -> None:
    if sys.platform != "win32":
        parent, child = partial(after, False), partial(after, True)
        os.register_at_fork(before=before, after_in_parent=parent, after_in_child=child)


def _before_fork() -> None:
    _fork_lock.acquire()
    _forking.extend(filter(None, (reference() for reference in _fork_aware.valuerefs())))
    for each in _forking:
        each.before_fork()


def _after_fork(in_child: bool) -> None:
    while _forking:
        _forking.pop().after_fork(in_child)
    _fork_lock.release()


_fork_aware = WeakValueDictionary[int, ForkAware]()
_forking: list[ForkAware] = []
_fork_lock = threading.Lock()
_starting = fork_safe_lock()
at_fork(_before_fork, _after_fork)

"""Threads for work that may never return, such as a sync tool.

A `ThreadPoolExecutor` would let such a tool keep others waiting, and the interpreter from exiting.
anyio's threads would not, but they add a fifteenth to the CPU time of a turn.
"""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import cache
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

_IDLE_SECONDS = 10
_Outcome = tuple[Any, BaseException | None]
_Inbox = SimpleQueue[tuple[Callable[[], Any], asyncio.Future[_Outcome]]]


async def in_spare_thread(work: Callable[[], Any]) -> Any:
    """A thread cannot be stopped: after a cancel it runs on, and its result is dropped."""
    idle, context = _idle(os.getpid()), copy_context()
    try:
        inbox = idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        Thread(target=_serve, args=(inbox, idle), name="multimodal-kit-tool", daemon=True).start()
    done: asyncio.Future[_Outcome] = asyncio.get_running_loop().create_future()
    inbox.put((lambda: context.run(work), done))
    result, error = await done
    if error is not None:
        raise error
    return result


@cache
def _idle(pid: int) -> list[_Inbox]:
    """One for each process: a forked child does not inherit the threads."""
    return []


def _serve(inbox: _Inbox, idle: list[_Inbox]) -> None:
    while True:
        try:
            _do(*inbox.get(timeout=_IDLE_SECONDS))
            idle.append(inbox)
        except Empty:
            with suppress(ValueError):  # it has just been taken
                return idle.remove(inbox)


def _do(work: Callable[[], Any], done: asyncio.Future[_Outcome]) -> None:
    outcome: _Outcome
    try:
        outcome = work(), None
    except BaseException as error:
        outcome = None, error
    with suppress(RuntimeError):  # the loop has closed
        done.get_loop().call_soon_threadsafe(
            lambda: None if done.done() else done.set_result(outcome)
        )

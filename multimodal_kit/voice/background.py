"""The tasks of one conversation."""

import asyncio
from collections.abc import Coroutine
from contextvars import copy_context
from typing import Any

from multimodal_kit.voice.outbox import Outbox
from multimodal_kit.voice.waiting import Signal


class Background:
    """A task's failure becomes an event, and `ended` is notified of each one's end."""

    def __init__(self, outbox: Outbox, ended: Signal) -> None:
        self._outbox, self._ended = outbox, ended
        self._tasks: set[asyncio.Task[None]] = set()
        self._context = copy_context()

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # Not the caller's context: a tool that calls `send` is inside a turn, and the next is not.
        task = asyncio.create_task(work, context=self._context.copy())
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self._outbox.failed(error)
        self._ended.notify()

"""The tasks of one conversation."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from multimodal_kit.errors import LimitError, MultimodalKitError
from multimodal_kit.events import Degraded, ReasoningDelta, TextDelta, TurnError
from multimodal_kit.limits import MAX_UNREAD_EVENTS
from multimodal_kit.messages import Degradation
from multimodal_kit.voice.events import ReplyAudio, StopPlayback, VoiceEvent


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


_BEHIND = 200  # unread events from which text deltas are joined
_log = logging.getLogger("multimodal_kit.voice")


class Outbox:
    def __init__(self) -> None:
        self._events: deque[VoiceEvent] = deque()
        self._changed = Signal()
        self._closed = False

    def put(self, event: VoiceEvent) -> None:
        events = self._events
        last = events[-1] if len(events) >= _BEHIND else None
        if isinstance(event, TextDelta | ReasoningDelta) and isinstance(last, type(event)):
            event = type(event)(text=last.text + event.text)
            events.pop()
        events.append(event)
        self._changed.notify()

    def fell_back(self, reason: str, model: str | None = None) -> None:
        self.put(Degraded(degradation=Degradation(kind="fallback", reason=reason, model=model)))

    def failed(self, error: Exception) -> None:
        self.put(described(error))

    def stop_playback(self, reply: int) -> None:
        """The stop does not queue behind the audio that it cancels."""
        self._events = deque(e for e in self._events if not isinstance(e, ReplyAudio))
        self.put(StopPlayback(reply=reply))

    def check_room(self) -> None:
        if len(self._events) >= MAX_UNREAD_EVENTS:
            raise LimitError(
                f"{MAX_UNREAD_EVENTS:,} events are unread. Read them with `async for event in voice` "
                "in a task beside the one that feeds the audio."
            )

    def close(self) -> None:
        self._closed = True
        self._changed.notify()

    async def get(self) -> VoiceEvent | None:
        """The next event, or `None` once it is closed and empty."""
        await self._changed.until(lambda: self._events or self._closed)
        return self._events.popleft() if self._events else None


def described(error: Exception) -> TurnError:
    """An error that is not the library's own keeps its text out of events, so it is logged."""
    if not isinstance(error, MultimodalKitError):
        _log.error("A step of a voice conversation failed.", exc_info=error)
    return TurnError.of(error)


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

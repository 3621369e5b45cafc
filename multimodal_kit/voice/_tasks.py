"""The background tasks of a conversation, and the queue through which they reach the application.

Turn-taking is decided by plain functions that never wait, so everything here can be called without
`await`. A task that fails becomes an error event, and the conversation goes on.
"""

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

_JOIN_DELTAS_FROM = 200  # unread events from which text deltas are joined
_log = logging.getLogger("multimodal_kit.voice")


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


class EventQueue:
    """The events that the application has yet to read. When it falls behind, text deltas are joined."""

    def __init__(self) -> None:
        self._queue: deque[VoiceEvent] = deque()
        self._changed = Signal()
        self._closed = False

    def put(self, event: VoiceEvent) -> None:
        queue = self._queue
        last = queue[-1] if len(queue) >= _JOIN_DELTAS_FROM else None
        if isinstance(event, TextDelta | ReasoningDelta) and isinstance(last, type(event)):
            event = type(event)(text=last.text + event.text)
            queue.pop()
        queue.append(event)
        self._changed.notify()

    def fell_back(self, reason: str, model: str | None = None) -> None:
        self.put(Degraded(degradation=Degradation(kind="fallback", reason=reason, model=model)))

    def failed(self, error: Exception) -> None:
        self.put(error_event(error))

    def stop_playback(self, reply: int) -> None:
        """Drop the unread audio first, so that the stop does not wait behind what it cancels."""
        self._queue = deque(e for e in self._queue if not isinstance(e, ReplyAudio))
        self.put(StopPlayback(reply=reply))

    def check_room(self) -> None:
        """Raise if the application keeps sending input and reads no events."""
        if len(self._queue) >= MAX_UNREAD_EVENTS:
            raise LimitError(
                f"{MAX_UNREAD_EVENTS:,} events are unread. Read them with `async for event in voice` "
                "in a task beside the one that feeds the audio."
            )

    def close(self) -> None:
        self._closed = True
        self._changed.notify()

    async def get(self) -> VoiceEvent | None:
        """The next event, or `None` once it is closed and empty."""
        await self._changed.until(lambda: self._queue or self._closed)
        return self._queue.popleft() if self._queue else None


def error_event(error: Exception) -> TurnError:
    """An error as an event. The text of one that is not the library's own is logged and not sent."""
    if not isinstance(error, MultimodalKitError):
        _log.error("A step of a voice conversation failed.", exc_info=error)
    return TurnError.of(error)


class BackgroundTasks:
    """Runs tasks, turns their failures into events, and notifies `ended` as each one ends."""

    def __init__(self, events: EventQueue, ended: Signal) -> None:
        self._events, self._ended = events, ended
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
            self._events.failed(error)
        self._ended.notify()

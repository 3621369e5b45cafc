"""Events on their way to the application."""

import logging
from collections import deque

from multimodal_kit.errors import LimitError, MultimodalKitError
from multimodal_kit.events import Degraded, ReasoningDelta, TextDelta, TurnError
from multimodal_kit.limits import MAX_UNREAD_EVENTS
from multimodal_kit.messages import Degradation
from multimodal_kit.voice.events import ReplyAudio, StopPlayback, VoiceEvent
from multimodal_kit.voice.waiting import Signal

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

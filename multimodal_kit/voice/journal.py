"""The trace and the speech usage of one exchange: what the user says, and the reply to it."""

from typing import Any

from multimodal_kit._value import new_id
from multimodal_kit.sessions import Session
from multimodal_kit.tracing import Span, Trace
from multimodal_kit.usage import Usage


class ExchangeTrace:
    """An exchange starts before its turn and plays on after it, so it has a trace of its own.

    That trace holds nothing of what was said.
    """

    def __init__(self, session: Session) -> None:
        self.id, self._session = new_id(), session
        self._trace = Trace(
            id=self.id,
            request_id=self.id,
            session_id=session.id,
            user=session.user,
            sinks=session.store.sinks,
        )
        self.root = self._trace.start("exchange", "voice")
        self.in_history = False
        """Whether the user's words have been written."""
        self.used: list[Usage] = []

    def span(self, name: str, **attributes: Any) -> Span:
        return self.root.child(name, "voice", **attributes)

    def charge(self, usage: Usage, span: Span) -> None:
        self.used.append(usage)
        span.attributes["usage"] = usage

    async def erased(self) -> bool:
        """Whether the session was deleted meanwhile. Writing to it would bring it back."""
        return self.in_history and await self._session.is_empty()

    async def save(self) -> None:
        session = self._session
        self.root.attributes["usage"] = usage = Usage.sum(self.used)
        for span in reversed(self._trace.spans):
            span.end()
        if not await self.erased():
            # Even with nothing used: a new session must exist to have a trace.
            await session.charge(usage)
        await session.store.traces.save(session, self._trace)

"""What listening, turn-taking and speaking all work with: the set-up and the current exchange.

An exchange is what the user says together with the reply to it. It starts before the agent's turn
and plays on after it, so it has a trace and speech costs of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from multimodal_kit._value import new_id
from multimodal_kit.agent import Agent, RunOptions
from multimodal_kit.protocols import Speaker
from multimodal_kit.protocols.voice import Recognizer
from multimodal_kit.sessions import Session
from multimodal_kit.tracing import Span, Trace
from multimodal_kit.usage import Usage


@dataclass(frozen=True, kw_only=True)
class VoiceSetup:
    """What stays the same for a whole conversation."""

    agent: Agent[Any]
    session: Session
    recognizer: Recognizer
    speakers: Sequence[Speaker]
    language: str | None
    voice: str | None
    output_rate: int | None
    keep_audio: bool
    options: RunOptions


class ExchangeTrace:
    """The trace and the speech usage of one exchange. It holds nothing of what was said."""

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
        """End the trace, and save it and the usage to the session."""
        session = self._session
        self.root.attributes["usage"] = usage = Usage.sum(self.used)
        for span in reversed(self._trace.spans):
            span.end()
        if not await self.erased():
            # Even with nothing used: a new session must exist to have a trace.
            await session.charge(usage)
        await session.store.traces.save(session, self._trace)

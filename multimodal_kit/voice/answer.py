"""One turn of the agent: run, spoken and, if it is interrupted, cut back to what was heard."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from multimodal_kit.agent.inputs import store_inputs
from multimodal_kit.agent.stream import TurnStream
from multimodal_kit.assets import Media
from multimodal_kit.events import AudioDelta, Event, TextDelta, ToolStarted, TurnStart
from multimodal_kit.messages import Message
from multimodal_kit.sessions import Session
from multimodal_kit.voice.journal import Journal
from multimodal_kit.voice.narration import Narration
from multimodal_kit.voice.outbox import Outbox
from multimodal_kit.voice.playback import Playback

_LAST_REPORT = 0.5  # seconds that a stopped player has to say where it was


async def keep_unanswered(session: Session, inputs: Sequence[str | Media]) -> None:
    if inputs:
        parts, _ = await store_inputs(inputs, session.assets)
        await session.append(Message.user(*parts))


def share_budget(stream: TurnStream, journal: Journal) -> Callable[[], None]:
    """Count the exchange's speech towards the turn's `max_cost`. Gives the check for more speech."""
    run = stream.run
    run.ceilings.outside = journal.used
    cost_alone = replace(run.ceilings, max_tokens=None)
    return lambda: cost_alone.check(run.turn.usage)


class Answer:
    def __init__(
        self,
        number: int,
        session: Session,
        inputs: Sequence[str | Media],
        stream: TurnStream,
        narration: Narration,
        playback: Playback,
        journal: Journal,
        outbox: Outbox,
    ) -> None:
        self.number, self.playback, self.narration = number, playback, narration
        self.hurry = asyncio.Event()
        """Set it to stop waiting for the player's last report."""
        self._session, self._inputs, self._stream = session, inputs, stream
        self._journal, self._outbox = journal, outbox
        self._speaking: asyncio.Task[None] | None = None
        self._stopped = False

    async def run(self, after: asyncio.Task[None] | None, done: Callable[[], None]) -> None:
        """Start once the answer before has settled. Call `done` unless this one is stopped."""
        if after and not after.done():
            await asyncio.wait([after])
        if not self._stopped:
            speaking = self._speaking = asyncio.create_task(self._speak())
            await self._think()
            await asyncio.wait([speaking])
        if self._stopped:
            await self._keep_heard()
        else:
            done()

    def stop(self) -> None:
        self._stopped = True
        self._outbox.stop_playback(self.number)
        self.playback.stop()
        self._stream.abort()
        if self._speaking:
            self._speaking.cancel()

    async def _speak(self) -> None:
        try:
            await self.narration.run()
        except Exception as error:
            self._outbox.failed(error)

    async def _think(self) -> None:
        try:
            async with self._stream as events:
                async for event in events:
                    self._pass_on(event)
        except Exception as error:
            self._outbox.failed(error)
        finally:
            self.narration.end()
            self._journal.in_history = self._stream.run.turn.opened

    def _pass_on(self, event: Event) -> None:
        if isinstance(event, TextDelta):
            self.narration.write(event.text)
        elif isinstance(event, ToolStarted):
            self.narration.break_for_tool()
        elif isinstance(event, TurnStart):
            self._journal.root.attributes["turn_trace_id"] = event.trace_id
        if not isinstance(event, AudioDelta):
            self._outbox.put(event)

    async def _keep_heard(self) -> None:
        if not self._journal.in_history:
            # It was stopped before it had written the user's words, which must not be lost.
            await keep_unanswered(self._session, self._inputs)
            self._journal.in_history = bool(self._inputs)
            return
        if self.playback.made:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_REPORT):
                    await self.hurry.wait()
        heard = self.narration.heard()
        self._journal.root.attributes |= {"played": self.playback.position, "heard": heard}
        if heard < self.narration.characters and not await self._journal.erased():
            await self._session.mark_heard(self._stream.run.turn.trace.id, heard)

"""Turn-taking. Every change ends in `advance`, which never waits, so no two decisions overlap."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from multimodal_kit.adapters.speech.base import joined
from multimodal_kit.agent import Decisions, RunOptions, TurnStream
from multimodal_kit.assets import Asset, Media
from multimodal_kit.events import AudioDelta, Event, TextDelta, ToolStarted, TurnStart
from multimodal_kit.sessions import Session
from multimodal_kit.voice._tasks import Background, Outbox, Signal
from multimodal_kit.voice.events import ReplyAudio, StateChanged
from multimodal_kit.voice.journal import ExchangeTrace
from multimodal_kit.voice.listening import Recognition, Utterance
from multimodal_kit.voice.setup import Setup
from multimodal_kit.voice.speaking import Narration, Playback, Synthesis
from multimodal_kit.voice.states import TRANSITIONS, Cause, State

_LAST_REPORT = 0.5  # seconds that a stopped player has to say where it was


async def keep_unanswered(session: Session, inputs: Sequence[str | Media]) -> None:
    if inputs:
        await session.append(await session.user_message(*inputs))


class SpokenReply:
    def __init__(
        self,
        number: int,
        session: Session,
        inputs: Sequence[str | Media],
        stream: TurnStream,
        narration: Narration,
        playback: Playback,
        journal: ExchangeTrace,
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
            self._journal.in_history = self._stream.turn.has_input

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
            await self._session.mark_heard(self._stream.turn.trace.id, heard)


@dataclass(eq=False)
class Sent:
    """Text and files from the application. It takes its place before its files are stored."""

    starts_turn: bool
    inputs: list[str | Media] | None = None


class Draft:
    """Speech and what was sent, in order of arrival. An utterance arrives when it begins."""

    def __init__(self) -> None:
        self.items: list[Utterance | Sent] = []
        self.decisions: Decisions | None = None

    @property
    def recognizing(self) -> int:
        return sum(isinstance(item, Utterance) and item.text is None for item in self.items)

    @property
    def storing(self) -> bool:
        return any(isinstance(item, Sent) and item.inputs is None for item in self.items)

    @property
    def has_speech(self) -> bool:
        return any(isinstance(item, Utterance) and item.confirmed for item in self.items)

    @property
    def has_request(self) -> bool:
        return any(
            item.text if isinstance(item, Utterance) else item.starts_turn and item.inputs
            for item in self.items
        )

    def take(self) -> list[str | Media]:
        """The turn's inputs. A message joins its text parts as they are, so they get gaps here."""
        inputs: list[str | Media] = []
        for item in self.items:
            spoken = isinstance(item, Utterance)
            for part in filter(
                None, [item.text] if isinstance(item, Utterance) else item.inputs or ()
            ):
                if isinstance(part, str) and inputs and isinstance(last := inputs[-1], str):
                    inputs[-1] = joined([last, part]) if spoken else f"{last}\n{part}"
                else:
                    inputs.append(part)
        self.items, self.decisions = [], None
        return inputs


_MAX_RECOGNITIONS = 4


class TurnController:
    def __init__(self, setup: Setup) -> None:
        self.state, self.outbox, self.closed = State.IDLE, Outbox(), False
        self.setup, self.draft, self._changed = setup, Draft(), Signal()
        self.background, self.hearing = Background(self.outbox, self._changed), Recognition(self)
        self._journal: ExchangeTrace | None = None
        self._answer: SpokenReply | None = None
        """The latest, which may be over."""
        self._answering: asyncio.Task[None] | None = None
        self._player_reports = False

    # What the user does.

    async def room_to_listen(self) -> None:
        await self._changed.until(
            lambda: self.draft.recognizing <= _MAX_RECOGNITIONS or self.closed
        )

    async def add(self, inputs: Sequence[str | Media], *, starts_turn: bool) -> None:
        self.draft.items.append(sent := Sent(starts_turn))
        try:
            files = [item for item in inputs if isinstance(item, Media)]
            assets = iter(await self.setup.session.assets.add_all(files) if files else ())
            sent.inputs = [
                item if isinstance(item, str) else _stored(item, next(assets)) for item in inputs
            ]
        finally:
            if sent.inputs is None and sent in self.draft.items:
                self.draft.items.remove(sent)
            self.advance()

    def decide(self, decisions: Decisions) -> None:
        self.draft.decisions = decisions
        self.advance()

    def interrupt(self) -> None:
        if self.replying:
            self._stop("cancel")
            self.advance()

    # What the player does.

    def audio_taken(self, audio: ReplyAudio) -> None:
        if (answer := self._answer) and answer.number == audio.reply:
            answer.playback.take(audio.end)
            answer.narration.changed.notify()

    def played(self, reply: int, seconds: float) -> None:
        self._player_reports = True
        if (answer := self._answer) and answer.number == reply:
            answer.playback.report(seconds)
            answer.narration.changed.notify()

    # Lifetime.

    async def wait_idle(self) -> None:
        await self._changed.until(lambda: self.state is State.IDLE and not self.background.busy)

    async def aclose(self) -> None:
        self.closed = True
        if self.replying:
            self._stop("cancel")
        if self._answer:
            self._answer.hurry.set()
        await self.hearing.aclose()
        if self.state is State.LISTENING:
            self._move("no_words")
        self._end_exchange()
        await self.wait_idle()
        if self.draft.has_request:
            self.background.start(keep_unanswered(self.setup.session, self.draft.take()))
            await self.wait_idle()
        self.outbox.close()

    # Decisions.

    @property
    def replying(self) -> bool:
        return self.state in (State.PROCESSING, State.SPEAKING)

    def advance(self) -> None:
        draft = self.draft
        self._changed.notify()
        if self.closed:
            return
        if self.replying:
            if not (draft.has_speech or draft.has_request):
                return  # a sound that may be a cough, an attachment, or decisions
            self._stop("speech" if draft.has_speech else "cancel")
        if draft.recognizing:
            if self.state is State.IDLE:
                self._move("speech")
        elif draft.storing:
            pass
        elif draft.has_request or draft.decisions:
            self._start_answer()
        elif self.state is State.LISTENING:
            self._move("no_words")
            self._end_exchange()

    def _move(self, cause: Cause) -> None:
        previous, self.state = self.state, TRANSITIONS[self.state, cause]
        journal = self.exchange()
        change = StateChanged(previous=previous, state=self.state, cause=cause, trace_id=journal.id)
        self.outbox.put(change)
        journal.span(self.state.value, previous=previous.value, cause=cause).end()
        self._changed.notify()

    def _stop(self, cause: Cause) -> None:
        assert self._answer
        self._answer.stop()
        self._move(cause)
        self._journal = None  # the answer saves it, once it has settled

    def _start_answer(self) -> None:
        setup, draft, before = self.setup, self.draft, self._answer
        self._move("request")
        journal, number = self.exchange(), before.number + 1 if before else 1
        options: RunOptions = {
            **setup.options,
            "request_id": journal.id,
            "also_spent": journal.used,
        }
        if draft.has_request:
            inputs = draft.take()
            stream = setup.agent.stream(inputs, session=setup.session, **options)
        else:
            inputs, decisions, draft.decisions = [], draft.decisions or {}, None
            stream = setup.agent.resume_stream(setup.session, decisions, **options)
        playback = Playback(self._player_reports)
        synthesis = Synthesis(setup, journal, self.outbox, stream.check_cost)
        narration = Narration(number, setup, synthesis, playback, self._play, self._fall_silent)
        if before:
            before.hurry.set()
        self._answer = answer = SpokenReply(
            number, setup.session, inputs, stream, narration, playback, journal, self.outbox
        )
        self._answering = self.background.start(answer.run(self._answering, self._answer_done))
        self._answering.add_done_callback(lambda _: self.background.start(self._save(journal)))

    def _play(self, audio: ReplyAudio) -> None:
        if self.state is State.PROCESSING:
            self._move("audio")
        self.outbox.put(audio)

    def _fall_silent(self) -> None:
        if self.state is State.SPEAKING:
            self._move("tool")

    def _answer_done(self) -> None:
        self._move("done")
        self._journal = None
        self.advance()

    # The record of an exchange.

    def exchange(self) -> ExchangeTrace:
        self._journal = self._journal or ExchangeTrace(self.setup.session)
        return self._journal

    def _end_exchange(self) -> None:
        if self._journal:
            self.background.start(self._journal.save())
            self._journal = None

    async def _save(self, journal: ExchangeTrace) -> None:
        # A user who waits for the next reply would wait for these writes too.
        await self._changed.until(lambda: self.state is not State.PROCESSING)
        await journal.save()


def _stored(given: Media, asset: Asset) -> Media:
    return Media(asset, max_side=given.max_side, as_text=given.as_text, label_only=given.label_only)

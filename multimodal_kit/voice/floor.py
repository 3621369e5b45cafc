"""Turn-taking. Every change ends in `advance`, which never waits, so no two decisions overlap."""

import asyncio
from collections.abc import Sequence

from multimodal_kit.agent.approval import Decisions
from multimodal_kit.agent.run import RunOptions
from multimodal_kit.assets import Asset, Media
from multimodal_kit.voice.answer import Answer, keep_unanswered, share_budget
from multimodal_kit.voice.background import Background
from multimodal_kit.voice.draft import Draft, Sent
from multimodal_kit.voice.events import (
    ReplyAudio,
    StateChanged,
)
from multimodal_kit.voice.hearing import Hearing
from multimodal_kit.voice.journal import Journal
from multimodal_kit.voice.narration import Narration
from multimodal_kit.voice.outbox import Outbox
from multimodal_kit.voice.playback import Playback
from multimodal_kit.voice.setup import Setup
from multimodal_kit.voice.states import TRANSITIONS, Cause, State
from multimodal_kit.voice.synthesis import Synthesis
from multimodal_kit.voice.waiting import Signal

_MAX_RECOGNITIONS = 4


class Floor:
    def __init__(self, setup: Setup) -> None:
        self.state, self.outbox, self.closed = State.IDLE, Outbox(), False
        self.setup, self.draft, self._changed = setup, Draft(), Signal()
        self.background, self.hearing = Background(self.outbox, self._changed), Hearing(self)
        self._journal: Journal | None = None
        self._answer: Answer | None = None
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
        options: RunOptions = {**setup.options, "request_id": journal.id}
        if draft.has_request:
            inputs = draft.take()
            stream = setup.agent.stream(inputs, session=setup.session, **options)
        else:
            inputs, decisions, draft.decisions = [], draft.decisions or {}, None
            stream = setup.agent.resume_stream(setup.session, decisions, **options)
        playback = Playback(self._player_reports)
        synthesis = Synthesis(setup, journal, self.outbox, share_budget(stream, journal))
        narration = Narration(number, setup, synthesis, playback, self._play, self._fall_silent)
        if before:
            before.hurry.set()
        self._answer = answer = Answer(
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

    def exchange(self) -> Journal:
        self._journal = self._journal or Journal(self.setup.session)
        return self._journal

    def _end_exchange(self) -> None:
        if self._journal:
            self.background.start(self._journal.save())
            self._journal = None

    async def _save(self, journal: Journal) -> None:
        # A user who waits for the next reply would wait for these writes too.
        await self._changed.until(lambda: self.state is not State.PROCESSING)
        await journal.save()


def _stored(given: Media, asset: Asset) -> Media:
    return Media(asset, max_side=given.max_side, as_text=given.as_text, label_only=given.label_only)

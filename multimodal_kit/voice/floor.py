"""Turn-taking. Every change ends in `_advance`, which never waits, so no two decisions overlap."""

import asyncio
from collections.abc import Coroutine, Sequence
from contextlib import aclosing
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

from multimodal_kit._tasks import cancel_and_wait
from multimodal_kit.adapters.speech.pcm import recording
from multimodal_kit.agent import Agent
from multimodal_kit.agent.approval import Decisions
from multimodal_kit.agent.run import RunOptions
from multimodal_kit.assets import Asset, Media
from multimodal_kit.events import AssetAdded
from multimodal_kit.messages import Reading
from multimodal_kit.protocols import Speaker
from multimodal_kit.protocols.voice import SAMPLE_RATE, Recognizer
from multimodal_kit.sessions import Session
from multimodal_kit.tracing import Span
from multimodal_kit.voice.answer import Answer, keep_unanswered
from multimodal_kit.voice.draft import Draft, Sent
from multimodal_kit.voice.events import (
    ReplyAudio,
    SpeechEnded,
    SpeechStarted,
    StateChanged,
    Transcript,
)
from multimodal_kit.voice.journal import Journal
from multimodal_kit.voice.narration import Narration
from multimodal_kit.voice.outbox import Outbox
from multimodal_kit.voice.playback import Playback
from multimodal_kit.voice.states import TRANSITIONS, Cause, State
from multimodal_kit.voice.synthesis import Synthesis
from multimodal_kit.voice.utterance import Utterance, has_words, interrupts
from multimodal_kit.voice.waiting import Signal

_MAX_RECOGNITIONS = 4


@dataclass(frozen=True, kw_only=True)
class Setup:
    agent: Agent[Any]
    session: Session
    recognizer: Recognizer
    speakers: Sequence[Speaker]
    language: str | None
    voice: str | None
    output_rate: int | None
    keep_audio: bool
    options: RunOptions


class Floor:
    def __init__(self, setup: Setup) -> None:
        self.state, self.outbox, self.closed = State.IDLE, Outbox(), False
        self._setup, self._draft, self._changed = setup, Draft(), Signal()
        self._journal: Journal | None = None
        self._answer: Answer | None = None
        """The latest, which may be over."""
        self._answering: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._recognitions: dict[Utterance, asyncio.Task[None]] = {}
        self._waits: dict[Utterance, Span] = {}
        self._context = copy_context()
        self._utterances, self._player_reports = 0, False

    # What the user does.

    def begin_utterance(self) -> Utterance:
        self._utterances += 1
        utterance = Utterance(self._utterances)
        self._draft.items.append(utterance)
        self.outbox.put(SpeechStarted(utterance=utterance.number))
        self._recognitions[utterance] = self._spawn(self._recognize(utterance))
        self._advance()
        return utterance

    def utterance_changed(self, utterance: Utterance) -> None:
        if utterance.ended:
            self.outbox.put(SpeechEnded(utterance=utterance.number))
            if utterance.text is None:
                self._waits[utterance] = self._recognition_span(utterance)
        self._advance()

    async def room_to_listen(self) -> None:
        await self._changed.until(
            lambda: self._draft.recognizing <= _MAX_RECOGNITIONS or self.closed
        )

    async def add(self, inputs: Sequence[str | Media], *, starts_turn: bool) -> None:
        self._draft.items.append(sent := Sent(starts_turn))
        try:
            files = [item for item in inputs if isinstance(item, Media)]
            assets = iter(await self._setup.session.assets.add_all(files) if files else ())
            sent.inputs = [
                item if isinstance(item, str) else _stored(item, next(assets)) for item in inputs
            ]
        finally:
            if sent.inputs is None and sent in self._draft.items:
                self._draft.items.remove(sent)
            self._advance()

    def decide(self, decisions: Decisions) -> None:
        self._draft.decisions = decisions
        self._advance()

    def interrupt(self) -> None:
        if self._replying:
            self._stop("cancel")
            self._advance()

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
        await self._changed.until(lambda: self.state is State.IDLE and not self._tasks)

    async def aclose(self) -> None:
        self.closed = True
        if self._replying:
            self._stop("cancel")
        if self._answer:
            self._answer.hurry.set()
        await cancel_and_wait(list(self._recognitions.values()))
        if self.state is State.LISTENING:
            self._move("no_words")
        self._end_exchange()
        await self.wait_idle()
        if self._draft.has_request:
            self._spawn(keep_unanswered(self._setup.session, self._draft.take()))
            await self.wait_idle()
        self.outbox.close()

    # Decisions.

    @property
    def _replying(self) -> bool:
        return self.state in (State.PROCESSING, State.SPEAKING)

    def _advance(self) -> None:
        draft = self._draft
        self._changed.notify()
        if self.closed:
            return
        if self._replying:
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
        journal = self._exchange()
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
        setup, draft, before = self._setup, self._draft, self._answer
        self._move("request")
        journal, number = self._exchange(), before.number + 1 if before else 1
        options: RunOptions = {**setup.options, "request_id": journal.id}
        if draft.has_request:
            inputs = draft.take()
            stream = setup.agent.stream(inputs, session=setup.session, **options)
        else:
            inputs, decisions, draft.decisions = [], draft.decisions or {}, None
            stream = setup.agent.resume_stream(setup.session, decisions, **options)
        playback = Playback(self._player_reports)
        synthesis = Synthesis(setup.speakers, setup.voice, journal, self.outbox)
        narration = Narration(
            number,
            synthesis,
            playback,
            setup.session.assets,
            setup.output_rate,
            self._play,
            self._fall_silent,
        )
        if before:
            before.hurry.set()
        self._answer = answer = Answer(
            number, setup.session, inputs, stream, narration, playback, journal, self.outbox
        )
        self._answering = self._spawn(answer.run(self._answering, self._answer_done))
        self._answering.add_done_callback(lambda _: self._spawn(journal.save()))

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
        self._advance()

    # Recognition.

    async def _recognize(self, utterance: Utterance) -> None:
        setup = self._setup
        results = utterance.recognize(setup.recognizer, setup.language, self.outbox)
        try:
            async with aclosing(results):
                async for result in results:
                    if isinstance(result, Reading):
                        self._recognized(utterance, result)
                    elif interrupts(result):
                        utterance.confirmed = True
                        self._advance()
        except Exception as error:
            self.outbox.failed(error)
            self._recognized(utterance, Reading(text=""), error)
        finally:
            del self._recognitions[utterance]

    def _recognized(
        self, utterance: Utterance, reading: Reading, error: Exception | None = None
    ) -> None:
        if utterance.text is not None:
            return
        span = self._waits.pop(utterance, None) or self._recognition_span(utterance)
        if not error:
            self._exchange().charge(reading.usage, span)
        span.end(error)
        counts = interrupts if self._replying else has_words
        utterance.text = reading.text.strip() if counts(reading.text) else ""
        self.outbox.put(Transcript(utterance=utterance.number, text=utterance.text, final=True))
        if utterance.text:
            utterance.confirmed = True
            if self._setup.keep_audio:
                self._spawn(self._keep(utterance))
        else:
            self._draft.items.remove(utterance)
        self._advance()

    def _recognition_span(self, utterance: Utterance) -> Span:
        """It runs from the end of the speech to its final text: the wait that the user notices."""
        engine = self._setup.recognizer.id
        return self._exchange().span("recognition", engine=engine, seconds=utterance.seconds)

    async def _keep(self, utterance: Utterance) -> None:
        file = recording(bytes(utterance.audio), SAMPLE_RATE).data
        name = f"utterance-{utterance.number}.wav"
        asset = await self._setup.session.assets.add(Media(file, filename=name))
        self.outbox.put(AssetAdded(asset=asset.info))

    # Background work.

    def _exchange(self) -> Journal:
        self._journal = self._journal or Journal(self._setup.session)
        return self._journal

    def _end_exchange(self) -> None:
        if self._journal:
            self._spawn(self._journal.save())
            self._journal = None

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # Not the caller's context: a tool that calls `send` is inside a turn, and the next is not.
        task = asyncio.create_task(work, context=self._context.copy())
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self.outbox.failed(error)
        self._changed.notify()


def _stored(given: Media, asset: Asset) -> Media:
    return Media(asset, max_side=given.max_side, as_text=given.as_text, label_only=given.label_only)

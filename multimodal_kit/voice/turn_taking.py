"""Turn-taking: when the user has finished, when the agent answers, and when it is interrupted.

Speech, transcripts, typed input and the end of a reply arrive from different tasks in any order.
Each only updates the pending input and calls `TurnController.advance`, which decides what happens
next. That method never waits, so no two decisions can overlap and no lock is needed.
"""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass

from multimodal_kit._tasks import cancel_and_wait
from multimodal_kit.adapters.speech.base import joined, recording
from multimodal_kit.agent import Decisions, RunOptions
from multimodal_kit.assets import Asset, Media
from multimodal_kit.events import AssetAdded
from multimodal_kit.messages import Reading
from multimodal_kit.protocols.voice import SAMPLE_RATE
from multimodal_kit.tracing import Span
from multimodal_kit.voice._tasks import BackgroundTasks, EventQueue, Signal
from multimodal_kit.voice.clauses import Playback
from multimodal_kit.voice.events import (
    TRANSITIONS,
    Cause,
    ReplyAudio,
    SpeechEnded,
    SpeechStarted,
    State,
    StateChanged,
    Transcript,
)
from multimodal_kit.voice.listening import Utterance, has_words, interrupts
from multimodal_kit.voice.shared import ExchangeTrace, VoiceSetup
from multimodal_kit.voice.speaking import Narration, SpokenReply, Synthesis, save_unanswered

_MAX_RECOGNITIONS = 4


class TurnController:
    """The state machine of one conversation."""

    def __init__(self, setup: VoiceSetup) -> None:
        self.state, self.events, self.closed = State.IDLE, EventQueue(), False
        self.setup, self.pending, self._changed = setup, PendingInput(), Signal()
        self.background = BackgroundTasks(self.events, self._changed)
        self.recognition = Recognition(self)
        self._exchange: ExchangeTrace | None = None
        self._reply: SpokenReply | None = None
        """The latest reply, which may have ended."""
        self._reply_task: asyncio.Task[None] | None = None
        self._player_reports = False

    # What the user does.

    async def room_to_listen(self) -> None:
        """Wait while too many utterances are still being recognised."""
        await self._changed.until(
            lambda: self.pending.recognizing <= _MAX_RECOGNITIONS or self.closed
        )

    async def add(self, inputs: Sequence[str | Media], *, starts_turn: bool) -> None:
        """Queue typed text and files. They take their place at once, and the files are then stored."""
        self.pending.items.append(typed := TypedInput(starts_turn))
        try:
            files = [item for item in inputs if isinstance(item, Media)]
            assets = iter(await self.setup.session.assets.add_all(files) if files else ())
            typed.inputs = [
                item if isinstance(item, str) else _as_stored(item, next(assets)) for item in inputs
            ]
        finally:
            if typed.inputs is None and typed in self.pending.items:
                self.pending.items.remove(typed)
            self.advance()

    def decide(self, decisions: Decisions) -> None:
        self.pending.decisions = decisions
        self.advance()

    def interrupt(self) -> None:
        if self.replying:
            self._stop("cancel")
            self.advance()

    # What the player does.

    def audio_read(self, audio: ReplyAudio) -> None:
        if (current := self._reply) and current.number == audio.reply:
            current.playback.take(audio.end)
            current.narration.changed.notify()

    def played(self, reply: int, seconds: float) -> None:
        self._player_reports = True
        if (current := self._reply) and current.number == reply:
            current.playback.report(seconds)
            current.narration.changed.notify()

    # Lifetime.

    async def wait_idle(self) -> None:
        await self._changed.until(lambda: self.state is State.IDLE and not self.background.busy)

    async def aclose(self) -> None:
        self.closed = True
        if self.replying:
            self._stop("cancel")
        if self._reply:
            self._reply.skip_last_report.set()
        await self.recognition.aclose()
        if self.state is State.LISTENING:
            self._transition("no_words")
        self._end_exchange()
        await self.wait_idle()
        if self.pending.has_request:
            self.background.start(save_unanswered(self.setup, self.pending.take()))
            await self.wait_idle()
        self.events.close()

    # Decisions.

    @property
    def replying(self) -> bool:
        return self.state in (State.PROCESSING, State.SPEAKING)

    def advance(self) -> None:
        """Look at the pending input, and interrupt, start or give up a reply as it calls for."""
        pending = self.pending
        self._changed.notify()
        if self.closed:
            return
        if self.replying:
            if not (pending.has_speech or pending.has_request):
                return  # a sound that may be a cough, an attachment, or decisions
            self._stop("speech" if pending.has_speech else "cancel")
        if pending.recognizing:
            if self.state is State.IDLE:
                self._transition("speech")
        elif pending.storing:
            pass
        elif pending.has_request or pending.decisions:
            self._start_reply()
        elif self.state is State.LISTENING:
            self._transition("no_words")
            self._end_exchange()

    def _transition(self, cause: Cause) -> None:
        previous, self.state = self.state, TRANSITIONS[self.state, cause]
        exchange = self.current_exchange()
        change = StateChanged(
            previous=previous, state=self.state, cause=cause, trace_id=exchange.id
        )
        self.events.put(change)
        exchange.span(self.state.value, previous=previous.value, cause=cause).end()
        self._changed.notify()

    def _stop(self, cause: Cause) -> None:
        assert self._reply
        self._reply.stop()
        self._transition(cause)
        self._exchange = None  # it is saved when the reply has finished stopping

    def _start_reply(self) -> None:
        setup, pending, before = self.setup, self.pending, self._reply
        self._transition("request")
        exchange, number = self.current_exchange(), before.number + 1 if before else 1
        options: RunOptions = {
            **setup.options,
            "request_id": exchange.id,
            "also_spent": exchange.used,
        }
        if pending.has_request:
            inputs = pending.take()
            stream = setup.agent.stream(inputs, session=setup.session, **options)
        else:
            inputs, decisions, pending.decisions = [], pending.decisions or {}, None
            stream = setup.agent.resume_stream(
                setup.session, decisions, approvals_only=True, **options
            )
        playback = Playback(self._player_reports)
        synthesis = Synthesis(setup, exchange, self.events, stream.check_cost)
        narration = Narration(number, setup, synthesis, playback, self._play, self._fall_silent)
        if before:
            before.skip_last_report.set()
        self._reply = reply = SpokenReply(
            number, setup, inputs, stream, narration, playback, exchange, self.events
        )
        self._reply_task = self.background.start(reply.run(self._reply_task, self._reply_done))
        self._reply_task.add_done_callback(lambda _: self.background.start(self._save(exchange)))

    def _play(self, audio: ReplyAudio) -> None:
        if self.state is State.PROCESSING:
            self._transition("audio")
        self.events.put(audio)

    def _fall_silent(self) -> None:
        if self.state is State.SPEAKING:
            self._transition("tool")

    def _reply_done(self) -> None:
        self._transition("done")
        self._exchange = None
        self.advance()

    # The record of an exchange.

    def current_exchange(self) -> ExchangeTrace:
        """The trace of the exchange that is under way, begun now if there is none."""
        self._exchange = self._exchange or ExchangeTrace(self.setup.session)
        return self._exchange

    def _end_exchange(self) -> None:
        if self._exchange:
            self.background.start(self._exchange.save())
            self._exchange = None

    async def _save(self, exchange: ExchangeTrace) -> None:
        # A user who waits for the next reply would wait for these writes too.
        await self._changed.until(lambda: self.state is not State.PROCESSING)
        await exchange.save()


def _as_stored(given: Media, asset: Asset) -> Media:
    return Media(asset, max_side=given.max_side, as_text=given.as_text, label_only=given.label_only)


@dataclass(eq=False)
class TypedInput:
    """Text and files from the application. `inputs` is `None` while its files are being stored."""

    starts_turn: bool
    inputs: list[str | Media] | None = None


class PendingInput:
    """What the user has said or sent that no turn has taken yet, in the order in which it began."""

    def __init__(self) -> None:
        self.items: list[Utterance | TypedInput] = []
        self.decisions: Decisions | None = None

    @property
    def recognizing(self) -> int:
        return sum(isinstance(item, Utterance) and item.text is None for item in self.items)

    @property
    def storing(self) -> bool:
        return any(isinstance(item, TypedInput) and item.inputs is None for item in self.items)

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
        """Empty it into a turn's inputs.

        Adjacent texts are joined here, with a gap between them, because a message would run them
        together.
        """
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


class Recognition:
    """Recognises each utterance in a task of its own, and has the controller advance on every result."""

    def __init__(self, controller: TurnController) -> None:
        self._controller = controller
        self._setup, self._events = controller.setup, controller.events
        self._recognitions: dict[Utterance, asyncio.Task[None]] = {}
        self._waits: dict[Utterance, Span] = {}
        self._count = 0

    def begin(self) -> Utterance:
        self._count += 1
        utterance = Utterance(self._count)
        self._controller.pending.items.append(utterance)
        self._events.put(SpeechStarted(utterance=utterance.number))
        self._recognitions[utterance] = self._controller.background.start(
            self._recognize(utterance)
        )
        self._controller.advance()
        return utterance

    def changed(self, utterance: Utterance) -> None:
        if utterance.ended:
            self._events.put(SpeechEnded(utterance=utterance.number))
            if utterance.text is None:
                self._waits[utterance] = self._recognition_span(utterance)
        self._controller.advance()

    async def aclose(self) -> None:
        await cancel_and_wait(list(self._recognitions.values()))

    async def _recognize(self, utterance: Utterance) -> None:
        setup = self._setup
        results = utterance.recognize(setup.recognizer, setup.language, self._events)
        try:
            async with aclosing(results):
                async for result in results:
                    if isinstance(result, Reading):
                        self._recognized(utterance, result)
                    elif interrupts(result):
                        utterance.confirmed = True
                        self._controller.advance()
        except Exception as error:
            self._events.failed(error)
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
            self._controller.current_exchange().charge(reading.usage, span)
        span.end(error)
        is_speech = interrupts if self._controller.replying else has_words
        utterance.text = reading.text.strip() if is_speech(reading.text) else ""
        self._events.put(Transcript(utterance=utterance.number, text=utterance.text, final=True))
        if utterance.text:
            utterance.confirmed = True
            if self._setup.keep_audio:
                self._controller.background.start(self._store_audio(utterance))
        else:
            self._controller.pending.items.remove(utterance)
        self._controller.advance()

    def _recognition_span(self, utterance: Utterance) -> Span:
        """A span from the end of the speech to its final text, which is the wait that the user notices."""
        engine = self._setup.recognizer.id
        return self._controller.current_exchange().span(
            "recognition", engine=engine, seconds=utterance.seconds
        )

    async def _store_audio(self, utterance: Utterance) -> None:
        file = recording(bytes(utterance.audio), SAMPLE_RATE).data
        name = f"utterance-{utterance.number}.wav"
        asset = await self._setup.session.assets.add(Media(file, filename=name))
        self._events.put(AssetAdded(asset=asset.info))

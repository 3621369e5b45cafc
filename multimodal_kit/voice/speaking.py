"""Speaking: running the agent's turn, and reading its reply aloud while it is written.

`SpokenReply` runs the turn and passes its text to a `Narration`, which has each clause made into
audio by a `Synthesis`. Synthesis stays only a little ahead of the player, so an interruption wastes
little that was paid for, and history keeps only the words that were heard.
"""

import asyncio
import re
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from decimal import Decimal

from multimodal_kit import media
from multimodal_kit.adapters.speech.base import MeteredSpeech, Speech, decoded, seconds_of
from multimodal_kit.agent import TurnStream, speakable
from multimodal_kit.assets import Media
from multimodal_kit.events import AudioDelta, Event, TextDelta, ToolStarted, TurnEnd, TurnStart
from multimodal_kit.limits import MAX_AUDIO_AHEAD
from multimodal_kit.protocols import Priced, Speaker, with_price
from multimodal_kit.usage import Usage
from multimodal_kit.voice._tasks import EventQueue, Signal, error_event
from multimodal_kit.voice.clauses import Clause, ClauseSplitter, Playback
from multimodal_kit.voice.events import ReplyAudio
from multimodal_kit.voice.shared import ExchangeTrace, VoiceSetup

_LAST_REPORT_WAIT = 0.5  # seconds that a stopped player has to say where it was
_CHUNKS_A_SECOND = 5
_LONGEST_CLAUSE = 60.0  # seconds; up to this, a clause is read to its end and its connection freed
# A chosen key that is also a word, such as `logo`, may well be meant as one.
_KEY_LIKE = re.compile(r"\b[A-Za-z0-9]+[_-][\w-]+", re.ASCII)


class Synthesis:
    """Turns the clauses of one reply into audio, with the first speaker that works.

    A speaker that fails is left out for the rest of the reply, so the voice does not switch back
    and forth.
    """

    def __init__(
        self,
        setup: VoiceSetup,
        exchange: ExchangeTrace,
        events: EventQueue,
        check_cost: Callable[[], None],
    ) -> None:
        self._speakers, self._voice = list(setup.speakers), setup.voice
        self._exchange, self._events, self._check_cost = exchange, events, check_cost

    @property
    def mute(self) -> bool:
        return not self._speakers

    async def speak(self, text: str) -> AsyncGenerator[AudioDelta, None]:
        while self._speakers:
            try:
                if isinstance(self._speakers[0], Priced):
                    self._check_cost()
                async with aclosing(self._attempt(self._speakers[0], text)) as audio:
                    async for delta in audio:
                        yield delta
                return
            except Exception as error:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise asyncio.CancelledError from error  # it failed while being stopped
                self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        failed, self._voice = self._speakers.pop(0), None  # a voice's name suits one speaker only
        cause = f"{failed.id} could not speak: {error_event(error).message.rstrip('.')}."
        if self._speakers:
            following = self._speakers[0].id
            self._events.fell_back(f"{cause} Trying {following}.", following)
        else:
            self._events.fell_back(f"{cause} The rest of the reply is text only.")

    async def _attempt(self, speaker: Speaker, text: str) -> AsyncGenerator[AudioDelta, None]:
        with self._exchange.span("synthesis", engine=speaker.id, characters=len(text)) as span:
            audio = MeteredSpeech(_speech(speaker, text, self._voice))
            try:
                async with aclosing(audio):
                    async for delta in audio:
                        yield delta
            finally:
                if audio.usage or audio.seconds:
                    self._exchange.charge(audio.usage or _unreported(speaker, audio.seconds), span)


def _speech(speaker: Speaker, text: str, voice: str | None) -> Speech:
    stream = getattr(speaker, "stream", None)
    return stream(text, voice=voice) if stream else _whole(speaker, text, voice)


async def _whole(speaker: Speaker, text: str, voice: str | None) -> Speech:
    made = await speaker.synthesize(text, voice=voice)
    yield made.usage
    yield await decoded(made.media[0].data)


def _unreported(speaker: Speaker, seconds: float) -> Usage:
    """The usage of a speaker that gave none: free, or an estimate if it has a price and was cut off."""
    usage = Usage(input_tokens=0, output_tokens=0, cost=Decimal(0), output_audio_seconds=seconds)
    if isinstance(speaker, Priced):
        return with_price(speaker, usage.model_copy(update={"estimated_calls": 1}))
    return usage


class Narration:
    """Reads one reply aloud at the player's pace.

    It gives each chunk of audio to `play`, and calls `fall_silent` when all has played and a tool
    is still running.
    """

    def __init__(
        self,
        reply: int,
        setup: VoiceSetup,
        synthesis: Synthesis,
        playback: Playback,
        play: Callable[[ReplyAudio], None],
        fall_silent: Callable[[], None],
    ) -> None:
        self.changed = Signal()
        """Notify it when the player has moved."""
        self.characters = 0
        self._reply, self._synthesis, self._playback = reply, synthesis, playback
        self._assets, self._output_rate = setup.session.assets, setup.output_rate
        self._play, self._fall_silent = play, fall_silent
        self._splitter = ClauseSplitter()
        self._clauses: deque[Clause] = deque()
        self._resamplers: dict[int, media.Resampler] = {}
        self._at_tool = self._ended = False

    def write(self, text: str) -> None:
        self.characters += len(text)
        if clauses := self._splitter.feed(text):
            self._queue(clauses)

    def break_for_tool(self) -> None:
        self._queue(self._splitter.flush())
        self._at_tool = True

    def end(self) -> None:
        self._queue(self._splitter.flush())
        self._ended = True

    def heard(self) -> int:
        """How many characters reached the user. If no speaker worked, the text reached them whole."""
        if self._synthesis.mute and not self._playback.unplayed:
            return self.characters
        return self._playback.heard()

    async def run(self) -> None:
        """Return once the text has ended and all of it has played."""
        while self._clauses or not self._ended or self._playback.unplayed:
            if self._clauses:
                await self._until_unplayed(MAX_AUDIO_AHEAD)
                await self._say(self._clauses.popleft())
            elif self._playback.unplayed:
                await self.changed.wait(self._playback.wait_for(0))
            else:
                if self._at_tool:
                    self._fall_silent()
                await self.changed.wait()

    def _queue(self, clauses: list[Clause]) -> None:
        self._clauses += clauses
        self._at_tool = False
        self.changed.notify()

    async def _until_unplayed(self, seconds: float) -> None:
        while self._playback.unplayed > seconds:
            await self.changed.wait(self._playback.wait_for(seconds))

    async def _say(self, clause: Clause) -> None:
        self._playback.begin(clause)
        text = await self._without_keys(speakable(clause.text))
        if any(map(str.isalnum, text)):
            async with aclosing(self._synthesis.speak(text)) as audio:
                async for delta in audio:
                    await self._send(delta)
        self._playback.finish()

    async def _without_keys(self, text: str) -> str:
        if not (names := _KEY_LIKE.findall(text)):
            return text
        keys = await self._assets.find(names)
        return _KEY_LIKE.sub(lambda name: "" if name[0] in keys else name[0], text).strip()

    async def _send(self, delta: AudioDelta) -> None:
        pcm, rate = delta.data, self._output_rate or delta.sample_rate
        if rate != delta.sample_rate:
            if delta.sample_rate not in self._resamplers:
                self._resamplers[delta.sample_rate] = media.Resampler(delta.sample_rate, rate)
            pcm = self._resamplers[delta.sample_rate].feed(pcm)
        playback, size = self._playback, 2 * (rate // _CHUNKS_A_SECOND)
        for start in range(0, len(pcm), size):
            await self._until_unplayed(MAX_AUDIO_AHEAD + _LONGEST_CLAUSE)
            chunk = pcm[start : start + size]
            playback.made += seconds_of(chunk, rate)
            self._play(
                ReplyAudio(reply=self._reply, data=chunk, sample_rate=rate, end=playback.made)
            )


class SpokenReply:
    """One turn of the agent with its narration, which can be stopped at any moment."""

    def __init__(
        self,
        number: int,
        setup: VoiceSetup,
        inputs: Sequence[str | Media],
        stream: TurnStream,
        narration: Narration,
        playback: Playback,
        exchange: ExchangeTrace,
        events: EventQueue,
    ) -> None:
        self.number, self.playback, self.narration = number, playback, narration
        self.skip_last_report = asyncio.Event()
        """Set it to stop waiting for the player's last report."""
        self._setup, self._inputs, self._stream = setup, inputs, stream
        self._exchange, self._events = exchange, events
        self._speaking: asyncio.Task[None] | None = None
        self._stopped = False

    async def run(self, after: asyncio.Task[None] | None, done: Callable[[], None]) -> None:
        """Wait for the previous reply's task, `after`, and then run. Call `done` unless stopped."""
        if after and not after.done():
            await asyncio.wait([after])
        if not self._stopped:
            speaking = self._speaking = asyncio.create_task(self._speak())
            await self._run_turn()
            await asyncio.wait([speaking])
        if self._stopped:
            await self._save_interruption()
        else:
            done()

    def stop(self) -> None:
        self._stopped = True
        self._events.stop_playback(self.number)
        self.playback.stop()
        self._stream.abort()
        if self._speaking:
            self._speaking.cancel()

    async def _speak(self) -> None:
        try:
            await self.narration.run()
        except Exception as error:
            self._events.failed(error)

    async def _run_turn(self) -> None:
        try:
            async with self._stream as stream:
                async for event in stream:
                    self._forward(event)
        except Exception as error:
            self._events.failed(error)
        finally:
            self.narration.end()
            self._exchange.in_history = self._stream.turn.has_input

    def _forward(self, event: Event) -> None:
        if isinstance(event, TextDelta):
            self.narration.write(event.text)
        elif isinstance(event, ToolStarted):
            self.narration.break_for_tool()
        elif isinstance(event, TurnEnd):
            self._exchange.root.attributes["finish_reason"] = event.finish_reason
        elif isinstance(event, TurnStart):
            self._exchange.root.attributes["turn_trace_id"] = event.trace_id
        if not isinstance(event, AudioDelta):
            self._events.put(event)

    async def _save_interruption(self) -> None:
        """Make history agree with what the user said and heard."""
        if not self._exchange.in_history:
            # It was stopped before it had written the user's words, which must not be lost.
            await save_unanswered(self._setup, self._inputs)
            self._exchange.in_history = bool(self._inputs)
            return
        if self.playback.made:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_REPORT_WAIT):
                    await self.skip_last_report.wait()
        heard = self.narration.heard()
        self._exchange.root.attributes |= {"played": self.playback.position, "heard": heard}
        if heard < self.narration.characters and not await self._exchange.erased():
            await self._setup.session.mark_heard(self._stream.turn.trace.id, heard)


async def save_unanswered(setup: VoiceSetup, inputs: Sequence[str | Media]) -> None:
    """Add the user's input to history when no turn will answer it."""
    if inputs:
        await setup.agent.add_message(inputs, session=setup.session, deps=setup.options.get("deps"))

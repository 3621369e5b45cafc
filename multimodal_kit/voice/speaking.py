"""Reading one reply aloud while it is written, at the player's pace."""

import asyncio
import re
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from multimodal_kit import media
from multimodal_kit.adapters.speech.base import UNSPACED, MeteredSpeech, Speech, decoded, seconds_of
from multimodal_kit.agent import speakable
from multimodal_kit.events import AudioDelta
from multimodal_kit.limits import MAX_AUDIO_AHEAD
from multimodal_kit.protocols import Priced, Speaker, with_price
from multimodal_kit.usage import Usage
from multimodal_kit.voice._tasks import Outbox, Signal, described
from multimodal_kit.voice.events import ReplyAudio
from multimodal_kit.voice.journal import ExchangeTrace
from multimodal_kit.voice.setup import Setup

_FENCE = "```"
_LONG, _LONGEST = 120, 300  # characters from which a clause ends at a comma, and at any word
_MARK = re.compile(
    rf"""
    (?P<fence> ``` )
    | (?P<stop> [\n。！？；] )
    | (?P<pause> [，：] )
    | (?P<space> \s )
    | (?P<whole>  # never cut inside a link or inline code; one that is unfinished runs to the end
        \[ [^\[\]\n]{{0,300}} (?: \Z | \] (?: \Z | \( [^()\s]{{0,2000}} (?: \) | \Z ) ) )
        | `` \Z | ` [^`\n]{{0,200}} (?: ` | \Z )
    )
    | [{UNSPACED}]
    """,
    re.VERBOSE,
)
_CLOSERS = "\"'”’)]*_"
_NO_STOP = re.compile(
    r"(?:(?<![\w'’])(?:Mrs?|Ms|Dr|Prof|St|Mt|vs|approx|[^\W\d])|(?:\A|\n)[ \t]*\d{1,3})\.\Z"
)


class Clause(NamedTuple):
    """A piece of the reply, with its Markdown. It is empty where it stands for a code block."""

    text: str
    end: int
    """Its end among all the characters that were fed."""


class ClauseSplitter:
    """The first clause ends at a comma, so that speech starts early. Later ones are sentences,
    which sound better. How the text is chunked makes no difference."""

    def __init__(self) -> None:
        self._text, self._offset = "", 0
        self._start = self._scanned = 0
        self._in_code = self._begun = False

    def feed(self, text: str) -> list[Clause]:
        self._text = self._text[self._start :] + text
        self._offset += self._start
        self._start, self._scanned = 0, self._scanned - self._start
        return list(self._clauses())

    def flush(self) -> list[Clause]:
        """What is left, at the end of a message."""
        rest = (
            [self._cut(len(self._text))] if self._start < len(self._text) or self._in_code else []
        )
        self._in_code = self._begun = False
        return rest

    def _clauses(self) -> Iterator[Clause]:
        text = self._text
        while True:
            if self._in_code:
                if (close := text.find(_FENCE, self._scanned)) < 0:
                    self._start = self._scanned = max(self._scanned, len(text) - len(_FENCE))
                    return
                yield self._cut(close + len(_FENCE))
                self._in_code = False
            mark = _MARK.search(text, self._scanned)
            if mark is None or (mark["whole"] and mark.end() == len(text)):
                self._scanned = mark.start() if mark else len(text)
                return
            self._scanned = mark.end()
            if mark["fence"]:
                yield self._cut(mark.start())
                self._in_code, self._scanned = True, mark.end()
            elif not mark["whole"] and self._ends_at(mark):
                yield self._cut(mark.end())

    def _ends_at(self, mark: re.Match[str]) -> bool:
        length = mark.start() - self._start
        if mark["stop"] or length >= _LONGEST:
            return True
        at_a_pause = not self._begun or length >= _LONG
        if not mark["space"]:
            return bool(mark["pause"]) and at_a_pause
        before = self._text[self._start : mark.start()].rstrip(_CLOSERS)
        if before.endswith((".", "!", "?", "…")):
            return not _NO_STOP.search(before)
        return at_a_pause and before.endswith((",", ";", ":", "—"))

    def _cut(self, end: int) -> Clause:
        text = "" if self._in_code else self._text[self._start : end]
        self._start = self._scanned = end
        self._begun = self._begun or any(map(str.isalnum, text))
        return Clause(text, self._offset + end)


_WORD = re.compile(rf"[{UNSPACED}]|(?:!?\[[^\[\]]{{0,300}}\]\(\S*\)|[^\s{UNSPACED}])+")
_SILENT = re.compile(r"!\[.*\]\(\S*\)|\]\(\S*\)|https?://\S+|[*_`#]")
# For a clause whose audio is still arriving, and so has no length yet.
_LETTERS_A_SECOND, _LETTERS_IN_AN_IDEOGRAPH = 13, 3
_ROUNDING = 0.05  # seconds by which a player's count may fall short


@dataclass
class _Spoken:
    clause: Clause
    start: float
    end: float | None = None


class Playback:
    """Times are seconds of one reply's audio. Until a player reports, a clock stands in for it."""

    def __init__(self, reported: bool) -> None:
        self.made = 0.0
        self._taken = 0.0
        self._reported = 0.0 if reported else None
        self._dry_at = 0.0  # when a player that never lags runs out of audio
        self._clauses: list[_Spoken] = []

    @property
    def position(self) -> float:
        if self._reported is not None:
            return min(self._reported, self._taken)
        return self._taken - max(self._dry_at - time.monotonic(), 0)

    @property
    def unplayed(self) -> float:
        left = self.made - self.position
        return left if left > _ROUNDING or self._taken < self.made else 0

    def wait_for(self, unplayed: float) -> float | None:
        """Seconds until the clock has only so much left. `None` if that waits for the player."""
        if self._reported is not None or self.made - self._taken > unplayed:
            return None
        return self.unplayed - unplayed

    def take(self, end: float) -> None:
        """The application has read the audio up to here."""
        self._dry_at = max(self._dry_at, time.monotonic()) + end - self._taken
        self._taken = end

    def report(self, seconds: float) -> None:
        self._reported = seconds

    def stop(self) -> None:
        self._reported = self.position

    def begin(self, clause: Clause) -> None:
        self._clauses.append(_Spoken(clause, self.made))

    def finish(self) -> None:
        self._clauses[-1].end = self.made

    def heard(self) -> int:
        """How many characters of the reply's text were played, in whole words."""
        position, characters = self.position, 0
        for spoken in self._clauses:
            if spoken.end is None or spoken.end > position + _ROUNDING:
                return self._within(spoken, position - spoken.start) or characters
            characters = spoken.clause.end
        return characters

    def _within(self, spoken: _Spoken, played: float) -> int:
        text, end = spoken.clause
        words = [(word.end(), _letters(word[0])) for word in _WORD.finditer(text)]
        letters = sum(size for _, size in words)
        seconds = (spoken.end or self.made) - spoken.start
        if spoken.end is None:
            seconds = max(seconds, letters / _LETTERS_A_SECOND)
        left, heard = letters * played / seconds if played > 0 and seconds else -1, 0
        for word_end, size in words:
            if (left := left - size) < 0:
                break
            heard = end - len(text) + word_end
        return heard


def _letters(word: str) -> int:
    """About how long a word takes to say, with the gap after it."""
    if re.match(f"[{UNSPACED}]", word):
        return _LETTERS_IN_AN_IDEOGRAPH
    return len(spoken) + 1 if (spoken := _SILENT.sub("", word)) else 0


class Synthesis:
    """For one reply. A speaker that fails is left out of the rest of it, so the voice changes once."""

    def __init__(
        self, setup: Setup, journal: ExchangeTrace, outbox: Outbox, check_cost: Callable[[], None]
    ) -> None:
        self._speakers, self._voice = list(setup.speakers), setup.voice
        self._journal, self._outbox, self._check_cost = journal, outbox, check_cost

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
        cause = f"{failed.id} could not speak: {described(error).message.rstrip('.')}."
        if self._speakers:
            following = self._speakers[0].id
            self._outbox.fell_back(f"{cause} Trying {following}.", following)
        else:
            self._outbox.fell_back(f"{cause} The rest of the reply is text only.")

    async def _attempt(self, speaker: Speaker, text: str) -> AsyncGenerator[AudioDelta, None]:
        with self._journal.span("synthesis", engine=speaker.id, characters=len(text)) as span:
            audio = MeteredSpeech(_speech(speaker, text, self._voice))
            try:
                async with aclosing(audio):
                    async for delta in audio:
                        yield delta
            finally:
                if audio.usage or audio.seconds:
                    self._journal.charge(audio.usage or _unreported(speaker, audio.seconds), span)


def _speech(speaker: Speaker, text: str, voice: str | None) -> Speech:
    stream = getattr(speaker, "stream", None)
    return stream(text, voice=voice) if stream else _whole(speaker, text, voice)


async def _whole(speaker: Speaker, text: str, voice: str | None) -> Speech:
    made = await speaker.synthesize(text, voice=voice)
    yield made.usage
    yield await decoded(made.media[0].data)


def _unreported(speaker: Speaker, seconds: float) -> Usage:
    """A speaker without a price is free. One that has a price was cut off before it could tell."""
    usage = Usage(input_tokens=0, output_tokens=0, cost=Decimal(0), output_audio_seconds=seconds)
    if isinstance(speaker, Priced):
        return with_price(speaker, usage.model_copy(update={"estimated_calls": 1}))
    return usage


_CHUNKS_A_SECOND = 5
_LONGEST_CLAUSE = 60.0  # seconds; up to this, a clause is read to its end and its connection freed
# A chosen key that is also a word, such as `logo`, may well be meant as one.
_KEY_LIKE = re.compile(r"\b[A-Za-z0-9]+[_-][\w-]+", re.ASCII)


class Narration:
    """Gives `play` each chunk of audio, and calls `fall_silent` when a tool keeps the user waiting."""

    def __init__(
        self,
        reply: int,
        setup: Setup,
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
        """How many characters reached the user. Those that no speaker was left for did, as text."""
        if self._synthesis.mute and not self._playback.unplayed:
            return self.characters
        return self._playback.heard()

    async def run(self) -> None:
        """Return once the text has ended and all of it has played."""
        while self._clauses or not self._ended or self._playback.unplayed:
            if self._clauses:
                await self._room(MAX_AUDIO_AHEAD)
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

    async def _room(self, seconds: float) -> None:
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
            await self._room(MAX_AUDIO_AHEAD + _LONGEST_CLAUSE)
            chunk = pcm[start : start + size]
            playback.made += seconds_of(chunk, rate)
            self._play(
                ReplyAudio(reply=self._reply, data=chunk, sample_rate=rate, end=playback.made)
            )

"""Reading one reply aloud while it is written, at the player's pace."""

import re
from collections import deque
from collections.abc import Callable
from contextlib import aclosing

from multimodal_kit import media
from multimodal_kit.adapters.speech.pcm import seconds_of
from multimodal_kit.agent.speech import speakable
from multimodal_kit.events import AudioDelta
from multimodal_kit.limits import MAX_AUDIO_AHEAD
from multimodal_kit.voice.clauses import Clause, ClauseSplitter
from multimodal_kit.voice.events import ReplyAudio
from multimodal_kit.voice.playback import Playback
from multimodal_kit.voice.setup import Setup
from multimodal_kit.voice.synthesis import Synthesis
from multimodal_kit.voice.waiting import Signal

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

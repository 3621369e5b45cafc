"""How far the player is in a reply, and so how much of its text was heard."""

import re
import time
from dataclasses import dataclass

from multimodal_kit.adapters.speech.transcripts import UNSPACED
from multimodal_kit.voice.clauses import Clause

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

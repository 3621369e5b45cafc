"""Cutting a reply into clauses to be spoken, and working out how much of them was heard.

A reply is spoken clause by clause so that audio can start while the model is still writing. Each
clause remembers its place in the text and in the audio. After an interruption, that turns the
player's position into the words that history should keep.
"""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from multimodal_kit.adapters.speech.base import UNSPACED

# Where a clause ends.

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
    """Cuts streamed text into clauses, in the same places however the text arrives.

    The first clause may end at a comma, so that speech starts early. Later ones are whole
    sentences, which sound better.
    """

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


# How much of the clauses has been heard.

_WORD = re.compile(rf"[{UNSPACED}]|(?:!?\[[^\[\]]{{0,300}}\]\(\S*\)|[^\s{UNSPACED}])+")
_SILENT = re.compile(r"!\[.*\]\(\S*\)|\]\(\S*\)|https?://\S+|[*_`#]")
# For a clause whose audio is still arriving, and so has no length yet.
_LETTERS_A_SECOND, _LETTERS_IN_AN_IDEOGRAPH = 13, 3
_ROUNDING = 0.05  # seconds by which a player's count may fall short


@dataclass
class _TimedClause:
    clause: Clause
    start: float
    end: float | None = None


class Playback:
    """How far one reply has played. All times are seconds of that reply's audio.

    Until the player reports its position, audio is assumed to play in real time from when it is
    read.
    """

    def __init__(self, reported: bool) -> None:
        self.made = 0.0
        self._taken = 0.0
        self._reported = 0.0 if reported else None
        self._runs_out_at = 0.0  # when a player that never lags runs out of audio
        self._clauses: list[_TimedClause] = []

    @property
    def position(self) -> float:
        if self._reported is not None:
            return min(self._reported, self._taken)
        return self._taken - max(self._runs_out_at - time.monotonic(), 0)

    @property
    def unplayed(self) -> float:
        left = self.made - self.position
        return left if left > _ROUNDING or self._taken < self.made else 0

    def wait_for(self, unplayed: float) -> float | None:
        """The seconds until only `unplayed` is left, or `None` if that depends on the player."""
        if self._reported is not None or self.made - self._taken > unplayed:
            return None
        return self.unplayed - unplayed

    def take(self, end: float) -> None:
        """Note that the application has read the audio up to `end`."""
        self._runs_out_at = max(self._runs_out_at, time.monotonic()) + end - self._taken
        self._taken = end

    def report(self, seconds: float) -> None:
        self._reported = seconds

    def stop(self) -> None:
        """Freeze the position. A later report from the player still corrects it."""
        self._reported = self.position

    def begin(self, clause: Clause) -> None:
        self._clauses.append(_TimedClause(clause, self.made))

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

    def _within(self, spoken: _TimedClause, played: float) -> int:
        """Where in the text a clause stood after `played` seconds, sharing its time out by letters."""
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
    """How long a word takes to say, with the gap after it, measured in letters."""
    if re.match(f"[{UNSPACED}]", word):
        return _LETTERS_IN_AN_IDEOGRAPH
    return len(spoken) + 1 if (spoken := _SILENT.sub("", word)) else 0

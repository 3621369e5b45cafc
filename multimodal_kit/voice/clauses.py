"""Cutting a reply into pieces to speak, while it is still being written."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from multimodal_kit.adapters.speech.transcripts import UNSPACED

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

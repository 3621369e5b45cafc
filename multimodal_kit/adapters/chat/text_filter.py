"""Separates an answer from text that is not part of it, as the text streams.

Many open models begin with their reasoning between `<think>` tags, which their server passes on as
text. And where a provider takes no stop sequences, the answer has to be cut at them here. A tag or
a stop sequence may be split over any number of deltas, so text that could be the start of one is
held back until the next delta settles it.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from multimodal_kit.messages.deltas import Delta, ReasoningDelta, TextDelta

_OPEN, _CLOSE = "<think>", "</think>"
_MAX_LEADING_SPACE = 32


class TextFilter:
    """Only a tag at the very start is reasoning. A later one is the model writing about tags."""

    def __init__(self, stop: Sequence[str] = ()) -> None:
        stop = [sequence for sequence in stop if sequence]
        self._stop = re.compile("|".join(map(re.escape, stop))) if stop else None
        self._longest_stop = max(map(len, stop), default=1)
        self._held = ""
        self._at_start, self._after_thinking = True, False
        self.thinking = self.stopped = False
        self.skipped = 0
        """How many characters came before the answer."""
        self._active = True

    def apply(self, deltas: Iterable[Delta]) -> Iterable[Delta]:
        """Once an answer with no stop sequences has begun, its deltas pass at no cost."""
        return self._filtered(deltas) if self._active else deltas

    def _filtered(self, deltas: Iterable[Delta]) -> Iterator[Delta]:
        for delta in deltas:
            if self._active and isinstance(delta, TextDelta):
                yield from self.feed(delta.text)
            elif not self.stopped:
                yield delta

    def feed(self, text: str) -> Iterator[TextDelta | ReasoningDelta]:
        if self.stopped:
            return
        self._held += text
        if self._at_start:
            begun = self._held.lstrip()
            early = len(self._held) - len(begun) <= _MAX_LEADING_SPACE
            if early and begun.startswith(_OPEN):
                self._skip(self._held.index(_OPEN) + len(_OPEN))
                self.thinking = True
            elif early and _OPEN.startswith(begun):
                return
            self._at_start = False
        if self.thinking:
            end = self._held.find(_CLOSE)
            if thought := self._skip(end if end >= 0 else max(len(self._held) - len(_CLOSE), 0)):
                yield ReasoningDelta(text=thought)
            if end < 0:
                return
            self._skip(len(_CLOSE))
            self.thinking, self._after_thinking = False, True
        if self._after_thinking:
            self._skip(len(self._held) - len(self._held.lstrip()))
            if not self._held:
                return
            self._after_thinking = False
        self._active = self._stop is not None
        yield from self._release(max(len(self._held) - self._longest_stop + 1, 0))

    def flush(self) -> Iterator[TextDelta | ReasoningDelta]:
        """Give up what is held, at the end of the answer."""
        if not self.thinking:
            yield from self._release(len(self._held))
        elif thought := self._skip(len(self._held)):
            yield ReasoningDelta(text=thought)

    def _skip(self, count: int) -> str:
        self.skipped += count
        skipped, self._held = self._held[:count], self._held[count:]
        return skipped

    def _release(self, count: int) -> Iterator[TextDelta]:
        """Pass on the first `count` characters, or as far as a stop sequence that starts in them."""
        text, self._held, held = self._held[:count], self._held[count:], self._held
        found = self._stop.search(held) if self._stop else None
        if found and found.start() < count:
            text, self._held, self.stopped = text[: found.start()], "", True
        if text:
            yield TextDelta(text=text)

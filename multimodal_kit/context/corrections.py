"""What a session has learned from a model's failures, and when it forgets that again.

A failure is weak evidence: a proxy is mended, an outage passes, an error names the wrong cause. So
each correction holds for a few turns, after which the full request is tried again. One that proves
necessary again holds twice as long. Turns are counted in the log, so every process agrees.
"""

from dataclasses import dataclass

from multimodal_kit.context.entries import RefusalEntry

_FIRST_HOLD, _LONGEST_HOLD = 4, 64  # turns
# No service takes less than these, so such a limit serves only the turn that found it.
_LEAST_TOKENS, _LEAST_BYTES = 512, 100_000


def _hold(times: int) -> int:
    """The turns for which a correction holds, once it has been needed so many times."""
    return min(_FIRST_HOLD << (times - 1), _LONGEST_HOLD) if times > 0 else 0


@dataclass
class LoweredLimit:
    """A limit on tokens, or one on bytes, below what the model's capabilities say."""

    least: int
    value: int | None = None
    """While it is in force."""
    lapsed: int | None = None
    """Its last value, to go straight back to if the full request fails again."""
    _last_turn: int = 0
    _is_proven: bool = False
    _times: int = 0

    def lower(self, value: int, last_turn: int) -> None:
        self.value, self.lapsed, self._last_turn, self._is_proven = value, None, last_turn, False

    def answered(self, turn: int) -> None:
        """Only an answer to the smaller request shows that size was the cause."""
        if self.value is None:
            self.lapsed, self._times = None, 0
        elif not self._is_proven and self.value >= self.least:
            self._is_proven, self._times = True, self._times + 1
            self._last_turn = turn + _hold(self._times)

    def lapses(self, turn: int) -> bool:
        if self.value is None or turn <= self._last_turn:
            return False
        self.value, self.lapsed = None, self.value
        return True


class Corrections:
    """Those for one model."""

    def __init__(self) -> None:
        self.tokens, self.bytes = LoweredLimit(_LEAST_TOKENS), LoweredLimit(_LEAST_BYTES)
        self.refused: dict[str, int] = {}
        """By key, the last turn in which it is left out."""
        self.blamed: dict[str, int] = {}
        """By key, how often it was blamed. These are the first suspects in another failure."""

    def apply(self, entry: RefusalEntry, turn: int) -> None:
        # Format 1 gives no `turns`. Its limits may be of bytes taken for tokens, so they are ignored.
        if entry.turns is not None:
            if entry.max_input_tokens:
                self.tokens.lower(entry.max_input_tokens, turn + entry.turns)
            if entry.max_request_bytes:
                self.bytes.lower(entry.max_request_bytes, turn + entry.turns)
        for key in entry.keys:
            times = self.blamed[key] = self.blamed.get(key, 0) + 1
            # One success without a suspect may be chance.
            hold = _hold(times - 1 if entry.suspected else times)
            self.refused[key] = turn + max(hold, entry.turns or 0)
        for key in entry.cleared or ():
            self.refused.pop(key, None)
            if (times := self.blamed.pop(key, 0)) > 1:
                self.blamed[key] = times - 1

    def answered(self, turn: int) -> None:
        self.tokens.answered(turn)
        self.bytes.answered(turn)

    def start_turn(self, turn: int) -> bool:
        """Forget what has worn off. True if a limit is among it."""
        self.refused = {key: last for key, last in self.refused.items() if last >= turn}
        return self.tokens.lapses(turn) | self.bytes.lapses(turn)

"""From the microphone's stream to utterances."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from multimodal_kit.errors import ConfigurationError
from multimodal_kit.limits import MAX_UTTERANCE
from multimodal_kit.protocols.voice import FRAME_BYTES, SAMPLE_RATE
from multimodal_kit.voice.utterance import Utterance

_FRAME = FRAME_BYTES / 2 / SAMPLE_RATE  # seconds
_ONSET = 3  # frames of speech in a row that begin an utterance
_LEAD_IN = 16  # frames that it begins with: a detector is late, and misses a soft first sound
_HYSTERESIS = 0.7  # speech goes on down to this share of the threshold


@dataclass(frozen=True, kw_only=True)
class TurnTaking:
    """When the user's turn begins and ends. Times are seconds of audio."""

    push_to_talk: bool = False
    """Listen only between `press()` and `release()`."""
    end_silence: float = 0.6
    """The silence that ends an utterance."""
    interrupt_after: float | None = 0.5
    """So much speech interrupts a reply before any word is recognised. `None` waits for a word."""
    threshold: float = 0.5
    """The detector's probability from which a frame is speech."""

    def __post_init__(self) -> None:
        if not (self.end_silence > 0 and 0 < self.threshold < 1):
            raise ConfigurationError(
                "TurnTaking needs an end_silence above 0 seconds and a threshold between 0 and 1."
            )


class Listener:
    """Calls `begin` for each new utterance, and `changed` when that is confirmed or has ended."""

    def __init__(
        self,
        rules: TurnTaking,
        begin: Callable[[], Utterance],
        changed: Callable[[Utterance], None],
    ) -> None:
        self.detect: Callable[[bytes], float] | None = None
        self.current: Utterance | None = None
        self.held = False
        self._rules, self._begin, self._changed = rules, begin, changed
        self._rest = b""
        self._recent: deque[bytes] = deque(maxlen=_LEAD_IN)
        self._run = self._voiced = self._quiet = 0  # frames

    def feed(self, pcm: bytes) -> None:
        if self.held:
            self._extend(pcm)
        elif self.detect:
            pcm = self._rest + pcm
            whole = len(pcm) - len(pcm) % FRAME_BYTES
            self._rest = pcm[whole:]
            for start in range(0, whole, FRAME_BYTES):
                frame = pcm[start : start + FRAME_BYTES]
                (self._inside if self.current else self._outside)(frame, self.detect(frame))

    def press(self) -> None:
        self.held = True
        self._confirm(self.current or self._open())
        self._extend(self._take_rest())

    def release(self) -> None:
        self.held = False
        if utterance := self.current:
            utterance.add(self._take_rest())
            self._end(utterance)

    def _outside(self, frame: bytes, probability: float) -> None:
        self._recent.append(frame)
        self._run = self._run + 1 if probability >= self._rules.threshold else 0
        if self._run == _ONSET:
            self._open()

    def _inside(self, frame: bytes, probability: float) -> None:
        rules = self._rules
        utterance = self._extend(frame)
        self._voiced += probability >= rules.threshold
        self._quiet = 0 if probability >= rules.threshold * _HYSTERESIS else self._quiet + 1
        if rules.interrupt_after is not None and self._voiced * _FRAME >= rules.interrupt_after:
            self._confirm(utterance)
        if self._quiet * _FRAME >= rules.end_silence:
            self._end(utterance)

    def _open(self) -> Utterance:
        utterance = self.current = self._begin()
        utterance.add(b"".join(self._recent))
        self._recent.clear()
        self._run, self._voiced, self._quiet = 0, self._run, 0
        return utterance

    def _extend(self, pcm: bytes) -> Utterance:
        utterance = self.current or self._open()
        if utterance.seconds >= MAX_UTTERANCE:
            # The next begins before this one ends, so that the turn stays the user's.
            full, utterance = utterance, self._open()
            full.end()
            self._changed(full)
        utterance.add(pcm)
        return utterance

    def _confirm(self, utterance: Utterance) -> None:
        if not utterance.confirmed:
            utterance.confirmed = True
            self._changed(utterance)

    def _end(self, utterance: Utterance) -> None:
        self.current = None
        utterance.end()
        self._changed(utterance)

    def _take_rest(self) -> bytes:
        rest, self._rest = self._rest, b""
        return rest

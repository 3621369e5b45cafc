"""Listening: from the microphone's stream to utterances, and from each utterance to its text.

A voice detector scores every frame. A few frames of speech begin an utterance, and a stretch of
silence ends it. Time is counted in frames and not by the clock, so the result does not depend on
how the audio is cut up or how fast it arrives.
"""

import re
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import dataclass

from multimodal_kit.adapters.speech.base import seconds_of
from multimodal_kit.errors import ConfigurationError, ProviderError
from multimodal_kit.limits import MAX_UTTERANCE
from multimodal_kit.messages import Reading
from multimodal_kit.net import retrying
from multimodal_kit.protocols.voice import FRAME_BYTES, SAMPLE_RATE, Recognizer
from multimodal_kit.voice._tasks import EventQueue, Signal
from multimodal_kit.voice.events import Transcript

_FRAME = FRAME_BYTES / 2 / SAMPLE_RATE  # seconds
_ONSET = 3  # frames of speech in a row that begin an utterance
_LEAD_IN = 16  # frames that it begins with: a detector is late, and misses a soft first sound
_HYSTERESIS = 0.7  # speech goes on down to this share of the threshold
_RECONNECTS = 3
_LARGEST_CHUNK = 2 * SAMPLE_RATE  # bytes
# Whisper describes sounds as "(coughs)", "[Music]" or "*sighs*", and spells some out.
_DESCRIBED = re.compile(r"\([^()]*\)|\[[^\[\]]*\]|\*[^*]*\*|（[^（）]*）")
_SPELLED = re.compile(r"\b(?:cough(?:s|ing)?|ahem|achoo|u[ghm]+|[hm]{2,}|huh|a+h+)\b|[咳嗯]", re.I)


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


class Utterance:
    """One stretch of the user's speech.

    Its audio stays in memory until it has been recognised, so a recogniser that loses its
    connection can be sent all of it again.
    """

    def __init__(self, number: int) -> None:
        self.number = number
        self.audio = bytearray()
        self.ended = False
        self.confirmed = False
        """Whether it is speech for sure, which may interrupt a reply."""
        self.text: str | None = None
        """The final text, once it is known."""
        self._grown = Signal()

    @property
    def seconds(self) -> float:
        return seconds_of(self.audio, SAMPLE_RATE)

    def add(self, pcm: bytes) -> None:
        self.audio += pcm
        self._grown.notify()

    def end(self) -> None:
        self.ended = True
        self._grown.notify()

    async def recognize(
        self, recognizer: Recognizer, language: str | None, events: EventQueue
    ) -> AsyncGenerator[str | Reading, None]:
        """Yield each partial text, which is also sent as an event, and then the final `Reading`."""
        said = ""
        async for attempt in retrying(_RECONNECTS):
            if attempt.error:
                events.fell_back(f"{str(attempt.error).rstrip('.')}. Reconnecting.", recognizer.id)
            with attempt:
                results = recognizer.recognize(self._replay(), language=language)
                async with aclosing(results):
                    async for result in results:
                        if isinstance(result, Reading):
                            yield result
                            return
                        if result != said:
                            said = result
                            events.put(Transcript(utterance=self.number, text=result))
                            yield result
                raise ProviderError(f"{recognizer.id} ended without a final transcript.")

    async def _replay(self) -> AsyncIterator[bytes]:
        """The audio from its start, and then as it arrives, until the utterance ends."""
        sent = 0
        while sent < len(self.audio) or not self.ended:
            if chunk := bytes(self.audio[sent : sent + _LARGEST_CHUNK]):
                sent += len(chunk)
                yield chunk
            else:
                await self._grown.wait()


class Listener:
    """Cuts audio into utterances, by the detector or by the push-to-talk button.

    It calls `begin` to make each new utterance, and `changed` when that is confirmed as speech or
    has ended.
    """

    def __init__(
        self,
        rules: TurnTaking,
        begin: Callable[[], Utterance],
        changed: Callable[[Utterance], None],
    ) -> None:
        self.detect: Callable[[bytes], float] | None = None
        self.current: Utterance | None = None
        self.is_pressed = False
        self._rules, self._begin, self._changed = rules, begin, changed
        self._partial_frame = b""
        self._recent: deque[bytes] = deque(maxlen=_LEAD_IN)
        self._speech_run = self._voiced = self._quiet = 0  # frames

    def feed(self, pcm: bytes) -> None:
        if self.is_pressed:
            self._extend(pcm)
        elif self.detect:
            pcm = self._partial_frame + pcm
            whole = len(pcm) - len(pcm) % FRAME_BYTES
            self._partial_frame = pcm[whole:]
            for start in range(0, whole, FRAME_BYTES):
                frame = pcm[start : start + FRAME_BYTES]
                (self._within_utterance if self.current else self._between_utterances)(
                    frame, self.detect(frame)
                )

    def press(self) -> None:
        self.is_pressed = True
        self._confirm(self.current or self._open())
        self._extend(self._take_partial_frame())

    def release(self) -> None:
        self.is_pressed = False
        if utterance := self.current:
            utterance.add(self._take_partial_frame())
            self._end(utterance)

    def _between_utterances(self, frame: bytes, probability: float) -> None:
        self._recent.append(frame)
        self._speech_run = self._speech_run + 1 if probability >= self._rules.threshold else 0
        if self._speech_run == _ONSET:
            self._open()

    def _within_utterance(self, frame: bytes, probability: float) -> None:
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
        self._speech_run, self._voiced, self._quiet = 0, self._speech_run, 0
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

    def _take_partial_frame(self) -> bytes:
        rest, self._partial_frame = self._partial_frame, b""
        return rest


def has_words(text: str) -> bool:
    """Whether a transcript holds more than punctuation and descriptions of sounds."""
    return any(map(str.isalnum, _DESCRIBED.sub("", text)))


def interrupts(text: str) -> bool:
    """Whether a transcript should stop a reply. "Mm-hmm" can answer a question, but does not."""
    return has_words(_SPELLED.sub("", text))

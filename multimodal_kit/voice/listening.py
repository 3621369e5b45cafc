"""From the microphone's stream to utterances."""

import asyncio
import re
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import TYPE_CHECKING

from multimodal_kit._tasks import cancel_and_wait
from multimodal_kit.adapters.speech.base import recording, seconds_of
from multimodal_kit.assets import Media
from multimodal_kit.errors import ConfigurationError, ProviderError
from multimodal_kit.events import AssetAdded
from multimodal_kit.limits import MAX_UTTERANCE
from multimodal_kit.messages import Reading
from multimodal_kit.net import retrying
from multimodal_kit.protocols.voice import FRAME_BYTES, SAMPLE_RATE, Recognizer
from multimodal_kit.tracing import Span
from multimodal_kit.voice._tasks import Outbox, Signal
from multimodal_kit.voice.events import SpeechEnded, SpeechStarted, Transcript

if TYPE_CHECKING:
    from multimodal_kit.voice.turn_taking import TurnController


_RECONNECTS = 3
_LARGEST_CHUNK = 2 * SAMPLE_RATE  # bytes
# Whisper describes sounds as "(coughs)", "[Music]" or "*sighs*", and spells some out.
_DESCRIBED = re.compile(r"\([^()]*\)|\[[^\[\]]*\]|\*[^*]*\*|（[^（）]*）")
_SPELLED = re.compile(r"\b(?:cough(?:s|ing)?|ahem|achoo|u[ghm]+|[hm]{2,}|huh|a+h+)\b|[咳嗯]", re.I)


def has_words(text: str) -> bool:
    return any(map(str.isalnum, _DESCRIBED.sub("", text)))


def interrupts(text: str) -> bool:
    """Stricter than `has_words`: "cough" or "mm-hmm" can answer a question, but stops no reply."""
    return has_words(_SPELLED.sub("", text))


class Utterance:
    """Its audio stays in memory until it is recognised, so that a dropped connection loses none."""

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
        self, recognizer: Recognizer, language: str | None, outbox: Outbox
    ) -> AsyncGenerator[str | Reading, None]:
        """Yield and announce partial text, and last yield the reading."""
        said = ""
        async for attempt in retrying(_RECONNECTS):
            if attempt.error:
                outbox.fell_back(f"{str(attempt.error).rstrip('.')}. Reconnecting.", recognizer.id)
            with attempt:
                results = recognizer.recognize(self._replay(), language=language)
                async with aclosing(results):
                    async for result in results:
                        if isinstance(result, Reading):
                            yield result
                            return
                        if result != said:
                            said = result
                            outbox.put(Transcript(utterance=self.number, text=result))
                            yield result
                raise ProviderError(f"{recognizer.id} ended without a final transcript.")

    async def _replay(self) -> AsyncIterator[bytes]:
        sent = 0
        while sent < len(self.audio) or not self.ended:
            if chunk := bytes(self.audio[sent : sent + _LARGEST_CHUNK]):
                sent += len(chunk)
                yield chunk
            else:
                await self._grown.wait()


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


class Recognition:
    """Recognises each utterance in the floor's draft, and has the floor advance after each change."""

    def __init__(self, floor: "TurnController") -> None:
        self._floor, self._setup, self._outbox = floor, floor.setup, floor.outbox
        self._recognitions: dict[Utterance, asyncio.Task[None]] = {}
        self._waits: dict[Utterance, Span] = {}
        self._count = 0

    def begin(self) -> Utterance:
        self._count += 1
        utterance = Utterance(self._count)
        self._floor.draft.items.append(utterance)
        self._outbox.put(SpeechStarted(utterance=utterance.number))
        self._recognitions[utterance] = self._floor.background.start(self._recognize(utterance))
        self._floor.advance()
        return utterance

    def changed(self, utterance: Utterance) -> None:
        if utterance.ended:
            self._outbox.put(SpeechEnded(utterance=utterance.number))
            if utterance.text is None:
                self._waits[utterance] = self._recognition_span(utterance)
        self._floor.advance()

    async def aclose(self) -> None:
        await cancel_and_wait(list(self._recognitions.values()))

    async def _recognize(self, utterance: Utterance) -> None:
        setup = self._setup
        results = utterance.recognize(setup.recognizer, setup.language, self._outbox)
        try:
            async with aclosing(results):
                async for result in results:
                    if isinstance(result, Reading):
                        self._recognized(utterance, result)
                    elif interrupts(result):
                        utterance.confirmed = True
                        self._floor.advance()
        except Exception as error:
            self._outbox.failed(error)
            self._recognized(utterance, Reading(text=""), error)
        finally:
            del self._recognitions[utterance]

    def _recognized(
        self, utterance: Utterance, reading: Reading, error: Exception | None = None
    ) -> None:
        if utterance.text is not None:
            return
        span = self._waits.pop(utterance, None) or self._recognition_span(utterance)
        if not error:
            self._floor.exchange().charge(reading.usage, span)
        span.end(error)
        counts = interrupts if self._floor.replying else has_words
        utterance.text = reading.text.strip() if counts(reading.text) else ""
        self._outbox.put(Transcript(utterance=utterance.number, text=utterance.text, final=True))
        if utterance.text:
            utterance.confirmed = True
            if self._setup.keep_audio:
                self._floor.background.start(self._keep(utterance))
        else:
            self._floor.draft.items.remove(utterance)
        self._floor.advance()

    def _recognition_span(self, utterance: Utterance) -> Span:
        """It runs from the end of the speech to its final text: the wait that the user notices."""
        engine = self._setup.recognizer.id
        return self._floor.exchange().span("recognition", engine=engine, seconds=utterance.seconds)

    async def _keep(self, utterance: Utterance) -> None:
        file = recording(bytes(utterance.audio), SAMPLE_RATE).data
        name = f"utterance-{utterance.number}.wav"
        asset = await self._setup.session.assets.add(Media(file, filename=name))
        self._outbox.put(AssetAdded(asset=asset.info))

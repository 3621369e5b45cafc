"""From utterances to the words of the user's next turn."""

import asyncio
from contextlib import aclosing
from typing import TYPE_CHECKING

from multimodal_kit._tasks import cancel_and_wait
from multimodal_kit.adapters.speech.pcm import recording
from multimodal_kit.assets import Media
from multimodal_kit.events import AssetAdded
from multimodal_kit.messages import Reading
from multimodal_kit.protocols.voice import SAMPLE_RATE
from multimodal_kit.tracing import Span
from multimodal_kit.voice.events import SpeechEnded, SpeechStarted, Transcript
from multimodal_kit.voice.utterance import Utterance, has_words, interrupts

if TYPE_CHECKING:
    from multimodal_kit.voice.floor import Floor


class Hearing:
    """Recognises each utterance in the floor's draft, and has the floor advance after each change."""

    def __init__(self, floor: "Floor") -> None:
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

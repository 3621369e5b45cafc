"""One stretch of the user's speech, on its way to being text."""

import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from multimodal_kit.adapters.speech.pcm import seconds_of
from multimodal_kit.errors import ProviderError
from multimodal_kit.messages import Reading
from multimodal_kit.net.retries import Retries
from multimodal_kit.protocols.voice import SAMPLE_RATE, Recognizer
from multimodal_kit.voice.events import Transcript
from multimodal_kit.voice.outbox import Outbox
from multimodal_kit.voice.waiting import Signal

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
        retries, said = Retries(_RECONNECTS), ""
        while True:
            try:
                async with aclosing(
                    recognizer.recognize(self._replay(), language=language)
                ) as heard:
                    async for result in heard:
                        if isinstance(result, Reading):
                            yield result
                            return
                        if result != said:
                            said = result
                            outbox.put(Transcript(utterance=self.number, text=result))
                            yield result
                raise ProviderError(f"{recognizer.id} ended without a final transcript.")
            except ProviderError as error:
                await retries.wait_or_raise(error)
                outbox.fell_back(f"{str(error).rstrip('.')}. Reconnecting.", recognizer.id)

    async def _replay(self) -> AsyncIterator[bytes]:
        sent = 0
        while sent < len(self.audio) or not self.ended:
            if chunk := bytes(self.audio[sent : sent + _LARGEST_CHUNK]):
                sent += len(chunk)
                yield chunk
            else:
                await self._grown.wait()

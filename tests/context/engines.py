"""Engines that say what they are told to."""

from multimodal_kit import Attachment, Usage, media
from multimodal_kit.messages import Embeddings, Finding, Generated, Reading
from tests.media.fixtures import tone


class Ocr:
    id = "fake:ocr"

    def __init__(self, read=lambda image: "SCANNED WORDS"):
        self._read, self.calls = read, 0

    async def read(self, image):
        self.calls += 1
        return Reading(text=self._read(image), usage=Usage.zero())


class Ears:
    """Hears the same words every five seconds."""

    id = "fake:ears"

    def __init__(self, words="spoken words"):
        self._words, self.heard = words, []

    async def transcribe(self, audio, *, language=None):
        self.heard.append(audio)
        starts = range(0, max(int(audio.duration), 1), 5)
        segments = [Finding(text=self._words, seconds=(start, start + 5)) for start in starts]
        usage = Usage.zero().model_copy(update={"input_audio_seconds": audio.duration})
        return Reading(text=" ".join(s.text for s in segments), segments=segments, usage=usage)


class Mouth:
    id = "fake:mouth"

    async def synthesize(self, text, *, voice=None):
        self.said = text
        return Generated([Attachment(media.wav(tone(0.5), 16_000), "audio/wav")], Usage.zero())


class Topics:
    """Embeds by whether a text is about pets."""

    id = "fake:topics"

    def __init__(self):
        self.texts = []

    async def embed(self, texts):
        self.texts += texts
        pets = [any(word in text for word in ("puppy", "dog")) for text in texts]
        return Embeddings([[float(pet), float(not pet)] for pet in pets], Usage.zero())

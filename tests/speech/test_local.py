import asyncio

from multimodal_kit.adapters import LocalRecognizer
from multimodal_kit.messages import Reading
from multimodal_kit.testing.voice import sound


class Measuring:
    id = "fake:measuring"

    def __init__(self):
        self.passes = []

    async def transcribe(self, audio, *, language=None):
        self.passes.append(audio.duration)
        return Reading(text=f"{audio.duration:g}")


async def heard(transcriber, seconds):
    async def audio():
        for _ in range(2 * seconds):
            yield sound(0.5)
            await asyncio.sleep(0)

    return [item async for item in LocalRecognizer(transcriber).recognize(audio())]


async def test_partial_text_costs_a_fixed_multiple_of_the_utterance():
    *partials, final = await heard(transcriber := Measuring(), 100)
    assert (partials[:2], final.text) == (["1.5", "2.5"], "100")
    assert sum(transcriber.passes) < 4 * 100


async def test_a_tap_of_the_key_is_not_transcribed():
    (final,) = await heard(transcriber := Measuring(), 0)
    assert (final.text, transcriber.passes) == ("", [])

import io
import wave
from operator import mul

import pytest
from PIL import Image, ImageDraw, ImageFont

from multimodal_kit import media
from multimodal_kit.adapters import LocalEmbedder
from multimodal_kit.errors import ConfigurationError, MediaError
from multimodal_kit.messages import Attachment
from tests.local.models import sample

pytestmark = pytest.mark.model


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return Attachment(file.getvalue(), "image/png")


def page(size, places, mode="RGB", background="white"):
    image = Image.new(mode, size, background)
    for place, text in places.items():
        ImageDraw.Draw(image).text(place, text, "black", ImageFont.load_default(22))
    return image


def wav(pcm, rate):
    return Attachment(media.wav(pcm, rate), "audio/wav")


async def test_ocr_keeps_a_rows_cells_on_one_line(ocr):
    reading = await ocr.read(sample("receipt.jpg"))
    lines = reading.text.splitlines()
    assert lines[0] == "FERNHILL GROCERY"
    assert lines[10:13] == ["Subtotal 34.00", "Tax 8% 2.72", "TOTAL $36.72"]
    assert [segment.text for segment in reading.segments] == lines
    assert reading.segments[12].box == pytest.approx((0.24, 0.65, 0.78, 0.69), abs=0.02)
    assert reading.confidence > 0.9
    assert reading.usage.cost == 0


async def test_ocr_follows_rows_on_a_leaning_page(ocr):
    rows = {"Apples from the farm": "1.25", "Bread and butter": "3.80", "Cheese of the day": "7.15"}
    places = {}
    for index, (name, price) in enumerate(rows.items()):
        places |= {(40, 100 + 36 * index): name, (520, 100 + 36 * index): price}
    reading = await ocr.read(png(page((620, 320), places).rotate(6, fillcolor="white")))
    assert reading.text.splitlines() == [" ".join(row) for row in rows.items()]


async def test_ocr_follows_rows_across_a_wide_gap(ocr):
    rows = {"Per 100 g": "", "Energy": "412", "Fat": "14", "Sugars": "21", "Protein": "7.5"}
    places = {}
    for index, (name, amount) in enumerate(rows.items()):
        places |= {(40, 40 + 36 * index): name, (1500, 40 + 36 * index): amount}
    reading = await ocr.read(png(page((1600, 300), places)))
    assert reading.text.splitlines() == [" ".join(row).strip() for row in rows.items()]


async def test_ocr_reads_each_line_of_a_long_screenshot_once(ocr):
    places = {(20, y): f"Line at {y}" for y in (10, 1790, 1885, 1990, 3690, 4400)}
    reading = await ocr.read(png(page((400, 4500), places)))
    assert reading.text.splitlines() == list(places.values())


async def test_ocr_finds_a_few_small_lines_on_a_large_blank_page(ocr):
    lines = [f"Copper garden {number}" for number in (5, 42, 79, 116)]
    sheet = Image.new("RGB", (2000, 1500), "wheat")
    font = ImageFont.load_default(15)
    ImageDraw.Draw(sheet).multiline_text((700, 600), "\n".join(lines), "black", font, spacing=15)
    reading = await ocr.read(png(sheet))
    assert reading.text.splitlines() == lines
    assert reading.segments[0].box == pytest.approx((0.35, 0.4, 0.41, 0.41), abs=0.01)


async def test_ocr_reads_a_transparent_strip_and_finds_nothing_in_a_blank(ocr):
    strip = page((900, 30), {(5, 2): "Gate 14"}, "RGBA", (0, 0, 0, 0))
    assert (await ocr.read(png(strip))).text == "Gate 14"
    blank = await ocr.read(png(page((1, 1), {})))
    assert (blank.text, blank.segments, blank.confidence) == ("", (), None)


async def test_a_damaged_file_is_a_media_error(ocr, transcriber):
    with pytest.raises(MediaError):
        await ocr.read(Attachment(sample("receipt.jpg").data[:3000], "image/jpeg"))
    with pytest.raises(MediaError):
        await transcriber.transcribe(Attachment(b"not audio" * 50, "audio/wav"))


@pytest.mark.parametrize(("name", "word"), [("voice_note.ogg", "thursday"), ("video.mp4", "canoe")])
async def test_the_samples_are_transcribed(transcriber, name, word):
    reading = await transcriber.transcribe(sample(name))
    assert word in reading.text.lower()
    assert reading.language == "en"
    assert 0.4 < reading.confidence <= 1
    assert reading.usage.input_audio_seconds > 3


async def test_silence_has_no_words(transcriber):
    reading = await transcriber.transcribe(wav(bytes(96_000), 16_000))
    assert (reading.text, reading.segments, reading.language) == ("", (), None)


async def test_speech_late_in_a_recording_keeps_its_time(speaker, transcriber):
    [speech] = [chunk async for chunk in speaker.stream("The weather is very good this morning.")]
    rate = speech.sample_rate
    recording = wav(bytes(2 * rate * 59) + speech.data + bytes(2 * rate * 20), rate)
    reading = await transcriber.transcribe(recording, language="en-GB")
    assert "morning" in reading.text
    assert reading.segments[0].seconds[0] == pytest.approx(59, abs=1)


async def test_speech_comes_as_a_wav_or_by_sentence(speaker):
    [audio] = (await speaker.synthesize("Good morning. How are you?")).media
    with wave.open(io.BytesIO(audio.data)) as file:
        assert file.getnframes() / file.getframerate() == audio.duration > 1
    assert len([chunk async for chunk in speaker.stream("One. Two!\n---\nThree?")]) == 3
    assert (await speaker.synthesize(" ... ")).media[0].duration == 0


async def test_embeddings_keep_their_order_and_meaning(embedder):
    texts = ["a long note about taxes " * n for n in range(20, 0, -1)] + ["a puppy", "a young dog"]
    *others, puppy, dog = (await embedder.embed(texts)).vectors
    assert len(others) == 20
    assert sum(map(mul, puppy, dog)) > 0.6 > max(sum(map(mul, puppy, other)) for other in others)
    assert (await embedder.embed([])).vectors == []


async def test_unknown_names_are_refused(speaker, transcriber):
    with pytest.raises(ConfigurationError, match="not a Piper voice"):
        await speaker.synthesize("Hello", voice="alloy")
    with pytest.raises(ConfigurationError, match="no language"):
        await transcriber.transcribe(sample("voice_note.ogg"), language="english")
    with pytest.raises(ConfigurationError, match="list_supported_models"):
        await LocalEmbedder("nothing").embed(["a"])

"""Whole conversations through Silero, Whisper, the local model and Piper."""

import asyncio
import json
import shutil
import time

import numpy as np
import pytest

from multimodal_kit import Agent, ModelSettings
from multimodal_kit.adapters import LocalRecognizer, LocalSpeaker
from multimodal_kit.adapters.local.weights import download
from multimodal_kit.adapters.speech.base import recording
from multimodal_kit.testing import ScriptedModel
from multimodal_kit.testing.voice import ScriptedRecognizer, silence
from multimodal_kit.voice import VoiceSession
from tests.local.models import text_model, transcriber  # noqa: F401
from tests.voice.rig import Rig

pytestmark = pytest.mark.model
RATE = 22_050  # Piper's
CHUNK = 2 * RATE // 50


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    """Piper without its random variation, which now and then slurs a word past recognition."""
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    folder = tmp_path_factory.mktemp("voice")
    shutil.copy(download("rhasspy/piper-voices", voice), folder / "steady.onnx")
    config = json.loads(download("rhasspy/piper-voices", f"{voice}.json").read_bytes())
    config["inference"] |= {"noise_scale": 0, "noise_w": 0}
    (folder / "steady.onnx.json").write_text(json.dumps(config))
    return LocalSpeaker(str(folder / "steady.onnx"), threads=1)


@pytest.fixture
async def converse(speaker, transcriber):  # noqa: F811
    rigs = []

    def start(model, recognizer=None, plays=True):
        agent = Agent(
            model,
            instructions="Answer in one sentence.",
            settings=ModelSettings(temperature=0, max_output_tokens=40),
        )
        recognizer = recognizer or LocalRecognizer(transcriber)
        rig = Rig(
            VoiceSession(agent, recognizer=recognizer, speaker=speaker, sample_rate=RATE), plays
        )
        rig.patience, rig.engines = 300, (speaker, transcriber)
        rigs.append((rig, asyncio.create_task(rig.read())))
        return rig

    yield start
    for rig, reading in rigs:
        await rig.voice.aclose()
        await reading


async def in_real_time(rig, pcm):
    start = time.monotonic()
    for at in range(0, len(pcm), CHUNK):
        await asyncio.sleep(start + at / 2 / RATE - time.monotonic())
        await rig.voice.feed(pcm[at : at + CHUNK])


async def say(rig, text):
    words = b"".join([delta.data async for delta in rig.engines[0].stream(text)])
    await in_real_time(rig, silence(0.3, RATE) + words + silence(1, RATE))


async def overheard(rig, reply):
    pcm = b"".join(chunk.data for chunk in rig.of("reply_audio") if chunk.reply == reply)
    return (await rig.engines[1].transcribe(recording(pcm, RATE), language="en")).text


async def test_a_spoken_question_gets_the_right_spoken_answer(converse, text_model):  # noqa: F811
    rig = converse(text_model)
    await say(rig, "Can you tell me the capital of France?")
    await rig.idle()
    assert rig.states == ["listening", "processing", "speaking", "idle"]
    assert "capital of france" in (await rig.history())[0][1].lower()
    assert "paris" in (await overheard(rig, 1)).lower(), await rig.history()


async def test_speech_interrupts_the_answer(converse, text_model):  # noqa: F811
    rig = converse(text_model, plays=False)
    await say(rig, "Tell me a long story about a dog.")
    await rig.until("reply_audio", 10)
    rig.voice.played(1, 1.3)
    await say(rig, "Excuse me. What is the capital of France?")
    await rig.until("stop_playback")
    rig.plays = True
    for chunk in rig.of("reply_audio"):
        if chunk.reply > 1:
            rig.voice.played(chunk.reply, chunk.end)
    await rig.idle()
    _, (_, heard, interrupted), (_, asked, _), *_ = await rig.history()
    assert interrupted
    assert 1 <= len(heard.split()) <= 7
    assert rig.of("turn_end")[0].text.startswith(heard)
    assert asked.lower().startswith("excuse")
    assert "paris" in (await overheard(rig, rig.of("reply_audio")[-1].reply)).lower()


def cough(seed):
    """A loud burst of noise with a short voiced tail, which dies away in a third of a second."""
    random, at = np.random.default_rng(seed), np.arange(int(0.4 * RATE)) / RATE
    noise = np.convolve(random.normal(size=len(at)), np.hanning(random.integers(6, 20)), "same")
    voiced = np.sign(np.sin(2 * np.pi * random.uniform(120, 260) * at)) * (at > 0.12)
    burst = (noise / noise.std() + 0.7 * voiced) * np.exp(-at * 10)
    return (burst / abs(burst).max() * 28_000).astype("<i2").tobytes()


async def test_coughs_do_not_end_a_reply(converse):
    rig = converse(ScriptedModel("This answer goes on and on."), plays=False)
    await rig.voice.send("Talk")
    await rig.until("reply_audio")
    for seed in range(6):
        await rig.voice.feed(cough(seed) + silence(1, RATE))
    while sum(t.final for t in rig.of("transcript")) < len(rig.of("speech_started")):
        await rig.until("transcript", len(rig.of("transcript")) + 1)
    assert rig.voice.state == "speaking"


async def test_silero_confirms_speech_before_any_word_is_known(converse):
    rig = converse(
        ScriptedModel("This answer goes on."), ScriptedRecognizer("", repeat=True), plays=False
    )
    await rig.voice.send("Talk")
    await rig.until("reply_audio")
    words = b"".join(
        [delta.data async for delta in rig.engines[0].stream("Wait a moment, that is wrong.")]
    )
    await rig.voice.feed(words[: 2 * RATE])
    assert rig.voice.state == "listening"

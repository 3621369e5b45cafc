import asyncio
import wave
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest

from examples import voice as example
from multimodal_kit import Agent
from multimodal_kit.testing import ScriptedModel
from multimodal_kit.testing.voice import (
    ScriptedDetector,
    ScriptedRecognizer,
    ScriptedSpeaker,
    silence,
    sound,
)
from multimodal_kit.voice import VoiceSession
from tests.voice.rig import settle


@pytest.fixture
async def voice():
    engines = {
        "recognizer": ScriptedRecognizer("Count", "Stop"),
        "speaker": ScriptedSpeaker(seconds_per_character=0.1),
        "detector": ScriptedDetector(),
    }
    agent = Agent(ScriptedModel("One two three four five six", "Fine."))
    async with VoiceSession(agent, **engines) as voice:
        yield voice


async def test_files_are_answered_in_a_file(voice, tmp_path, capsys):
    await example.through_files(voice, [example.SAMPLE] * 2, tmp_path / "reply.wav")
    with wave.open(str(tmp_path / "reply.wav")) as file:
        assert file.readframes(10**6) == sound(2.7 + 0.5)
    assert "you: Stop\nagent: Fine." in capsys.readouterr().out


async def test_a_sound_card_plays_the_reply_until_it_is_interrupted(voice):
    callbacks, played = [], bytearray()

    @contextmanager
    def stream(rate, blocksize, *, callback, **options):
        callbacks.append(callback)
        yield

    running = asyncio.create_task(example.through_devices(voice, SimpleNamespace(RawStream=stream)))
    await settle()
    for heard in (
        [sound(0.02)] * 50 + [silence(0.02)] * 80 + [sound(0.02)] * 50 + [silence(0.02)] * 90
    ):
        callbacks[0](heard, block := bytearray(len(heard)))
        played += block
        await settle(30)
    await voice.wait_idle()
    running.cancel()
    with suppress(asyncio.CancelledError):
        await running
    said = [message.text for message in await voice.session.messages()]
    assert said == ["Count", "One two three", "Stop", "Fine."]
    assert played.count(0x20) / 16_000 == pytest.approx(1.5 + 0.5, abs=0.15)

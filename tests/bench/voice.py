"""What the library adds to a spoken turn, with scripted engines that answer at once.

python tests/bench/voice.py [--store DIR]
"""

import argparse
import asyncio
import statistics
import time
from time import perf_counter

import numpy as np

from multimodal_kit import Agent, Store
from multimodal_kit.adapters import SileroDetector
from multimodal_kit.testing import ScriptedModel
from multimodal_kit.testing.voice import (
    ScriptedDetector,
    ScriptedRecognizer,
    ScriptedSpeaker,
    silence,
    sound,
)
from multimodal_kit.voice import VoiceSession

REPLY = "Of course, here is the answer. It has a second sentence, and then a third one too."
STEP = 0.02  # seconds in a chunk from the microphone


class Recognizer(ScriptedRecognizer):
    async def recognize(self, audio, *, language=None):
        async for result in super().recognize(audio):
            self.heard.clear()
            self.finished_at = perf_counter()
            yield result


class CostlyDetector:
    """Pays for Silero on each frame but decides by script, so that every run has the same turns."""

    async def open(self):
        silero, scripted = await SileroDetector().open(), await ScriptedDetector().open()
        noise = np.random.default_rng(0).integers(-3000, 3000, 512, "<i2").tobytes()
        return lambda frame: silero(noise) * 0 + scripted(frame)


class Caller:
    """Speaks, listens to the start of the reply, and interrupts it by speaking again."""

    def __init__(self, session, detector, rate):
        self.recognizer = Recognizer("A question", repeat=True)
        self.voice = VoiceSession(
            Agent(ScriptedModel(REPLY, repeat=True)),
            session,
            recognizer=self.recognizer,
            speaker=ScriptedSpeaker(sample_rate=24_000),
            detector=detector,
            sample_rate=rate,
        )
        self.chunks = [sound(STEP, rate)] * 50 + [silence(STEP, rate)] * 100
        self.to_audio, self.to_stop, self.late = [], [], []
        self.answered = asyncio.Event()

    async def run(self, turns, start=None):
        """In real time from `start`, or else as fast as it goes."""
        async with self.voice:
            reading = asyncio.create_task(self.read())
            for number, chunk in enumerate(self.chunks * turns):
                due = start + number * STEP if start else 0
                await asyncio.sleep(due - perf_counter())
                self.late.append(perf_counter() - due)
                before, fed_at = self.voice.state, perf_counter()
                await self.voice.feed(chunk)
                if before == "speaking" and self.voice.state == "listening":
                    self.confirmed_at = fed_at
        await reading
        assert len(self.to_audio) == turns == len(self.to_stop) + 1

    async def read(self):
        reply = 0
        async for event in self.voice:
            if event.type == "reply_audio" and event.reply > reply:
                reply = event.reply
                self.to_audio.append(perf_counter() - self.recognizer.finished_at)
                self.answered.set()
            elif event.type == "stop_playback" and self.voice.state == "listening":
                self.to_stop.append(perf_counter() - self.confirmed_at)


def report(name, seconds):
    high = statistics.quantiles(seconds, n=20)[-1]
    print(f"  {name}: median {statistics.median(seconds) * 1000:.2f} ms, 95% {high * 1000:.2f} ms")


def report_turns(callers):
    report("final transcript to first audio", [s for caller in callers for s in caller.to_audio])
    report("confirmed speech to stop event", [s for caller in callers for s in caller.to_stop])


async def one(store, turns=200):
    caller = Caller(store.session("one", user="bench"), ScriptedDetector(), 16_000)
    feed = caller.voice.feed

    async def feed_and_wait(chunk):  # in place of real time, in which the reply would have begun
        await feed(chunk)
        if caller.voice.state == "processing":
            caller.answered.clear()
            await caller.answered.wait()

    caller.voice.feed = feed_and_wait
    await caller.run(turns)
    print(f"One conversation of {turns} interrupted turns")
    report_turns([caller])


async def many(store, count=100, turns=5):
    await CostlyDetector().open()
    callers = [
        Caller(store.session(str(n), user="bench"), CostlyDetector(), 48_000) for n in range(count)
    ]
    cpu, start = time.process_time(), perf_counter()
    await asyncio.gather(*(c.run(turns, start + 3 * n / count) for n, c in enumerate(callers)))
    cpu, audio = time.process_time() - cpu, turns * len(callers[0].chunks) * STEP
    print(f"{count} conversations in real time, at 48 kHz with Silero: {cpu / audio:.0%} of a core")
    report_turns(callers)
    report("microphone chunks handled late by", [s for caller in callers for s in caller.late])


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", help="an empty folder; the default is in memory")
    async with Store(parser.parse_args().store) as store:
        await one(store)
        await many(store)


if __name__ == "__main__":
    asyncio.run(main())

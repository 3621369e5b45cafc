"""A conversation on scripted engines, with a player that moves only when it is told to."""

import asyncio
from contextlib import asynccontextmanager

from multimodal_kit import Agent, Store
from multimodal_kit.testing import ScriptedModel
from multimodal_kit.testing.voice import (
    ScriptedDetector,
    ScriptedRecognizer,
    ScriptedSpeaker,
    silence,
    sound,
)
from multimodal_kit.voice import VoiceSession

PACE = 0.1  # seconds for each character


class Rig:
    patience = 60  # seconds after which a test is taken to hang

    def __init__(self, voice, plays):
        self.voice, self.session, self.plays = voice, voice.session, plays
        self.events = []
        self._grown = asyncio.Event()
        voice.played(0, 0)  # so that no clock stands in for the player

    async def read(self):
        async for event in self.voice:
            self.events.append(event)
            if self.plays and event.type == "reply_audio":
                self.voice.played(event.reply, event.end)
            self._grown.set()

    def of(self, kind):
        return [event for event in self.events if event.type == kind]

    @property
    def states(self):
        return [event.state for event in self.of("state_changed")]

    async def until(self, kind, count=1):
        async with asyncio.timeout(self.patience):
            while len(self.of(kind)) < count:
                self._grown.clear()
                await self._grown.wait()
        return self.of(kind)[count - 1]

    async def say(self, seconds=1.0):
        await self.voice.feed(sound(seconds) + silence(1))

    async def idle(self):
        await asyncio.wait_for(self.voice.wait_idle(), self.patience)
        await settle()

    async def history(self):
        return [(m.role, m.text, m.interrupted) for m in await self.session.messages()]


async def settle(steps=150):
    """Let all that can run without waiting for time run."""
    for _ in range(steps):
        await asyncio.sleep(0)


@asynccontextmanager
async def talking(heard, model, *, plays=True, tools=(), store=None, **options):
    """`heard` and `model` are engines, or the scripts of scripted ones."""
    recognizer = ScriptedRecognizer(*heard) if isinstance(heard, list) else heard
    model = ScriptedModel(*model) if isinstance(model, list) else model
    options = {
        "speaker": ScriptedSpeaker(seconds_per_character=PACE),
        "detector": ScriptedDetector(),
        **options,
    }
    session = (store or Store()).session("talk", user="ann")
    voice = VoiceSession(Agent(model, tools=tools), session, recognizer=recognizer, **options)
    rig = Rig(voice, plays)
    rig.model, rig.recognizer, rig.speaker = model, recognizer, options["speaker"]
    reading = asyncio.create_task(rig.read())
    async with voice:
        yield rig
    await reading


class Stalling(ScriptedModel):
    """Its first answer never ends."""

    closed = False

    async def stream(self, request):
        first = not self.requests
        try:
            async for event in super().stream(request):
                if first and not hasattr(event, "text"):
                    await asyncio.Event().wait()
                yield event
        finally:
            self.closed = True

"""Talk to an agent, and interrupt it.

    python examples/voice.py                            # the microphone; wear headphones
    python examples/voice.py question.wav -o reply.wav  # files, where there is none

It needs the `local` and `voice` extras, and `pip install sounddevice` for the microphone.
"""

import argparse
import asyncio
import threading
import wave
from contextlib import suppress
from pathlib import Path

from multimodal_kit import Agent, ModelSettings, media
from multimodal_kit.adapters import LocalSpeaker, LocalTranscriber
from multimodal_kit.voice import VoiceSession

RATE = 16_000
SAMPLE = Path(__file__).parent / "media" / "voice_note.ogg"


def show(event):
    if event.type == "transcript" and event.final and event.text:
        print(f"you: {event.text}")
    elif event.type == "turn_end":
        print(f"agent: {event.text.strip()}")
        if event.finish_reason not in ("stop", "abort"):
            print(f"(the answer ended with: {event.finish_reason})")
    elif event.type == "stop_playback":
        print("(interrupted)")
    elif event.type == "degraded":
        print(f"({event.degradation.reason})")
    elif event.type == "turn_error":
        print(f"error: {event.message}")


class Player:
    """Audio that waits for the sound card, whose thread takes it."""

    def __init__(self):
        self.lock, self.waiting, self.reply, self.taken = threading.Lock(), bytearray(), 0, 0

    def add(self, audio):
        with self.lock:
            if audio.reply != self.reply:
                self.reply, self.taken = audio.reply, 0
            self.waiting += audio.data

    def drop(self):
        with self.lock:
            self.waiting.clear()

    def fill(self, block):
        """Returns the reply, and how many seconds of it have played."""
        with self.lock:
            pcm = self.waiting[: len(block)]
            del self.waiting[: len(block)]
            block[:] = pcm.ljust(len(block), b"\0")
            self.taken += len(pcm)
            return self.reply, self.taken / 2 / RATE


async def through_devices(voice, sounddevice):
    loop, blocks, player = asyncio.get_running_loop(), asyncio.Queue(), Player()

    def exchange(heard, to_play, *_):
        loop.call_soon_threadsafe(blocks.put_nowait, (bytes(heard), player.fill(to_play)))

    async def listen():
        while True:
            pcm, position = await blocks.get()
            voice.played(*position)
            await voice.feed(pcm)

    print("Speak. Ctrl-C ends it.")
    with sounddevice.RawStream(RATE, RATE // 50, channels=1, dtype="int16", callback=exchange):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(listen())
            async for event in voice:
                show(event)
                if event.type == "reply_audio":
                    player.add(event)
                elif event.type == "stop_playback":
                    player.drop()


async def through_files(voice, questions, output):
    async def ask():
        for path in questions:
            voice.press()  # each file is one turn, whatever pauses it holds
            with path.open("rb") as file:
                for pcm in media.decode_audio(file, sample_rate=RATE):
                    await voice.feed(pcm)
            voice.release()
            await voice.wait_idle()
        await voice.aclose()

    with wave.open(str(output), "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(ask())
            async for event in voice:
                show(event)
                if event.type == "reply_audio":
                    writer.writeframes(event.data)
                    voice.played(event.reply, event.end)
    print(f"The replies are in {output}.")


def sound_devices():
    try:
        import sounddevice
    except (ImportError, OSError) as error:  # OSError: PortAudio is not installed
        print(f"No microphone ({error}), so a sample recording asks.")
        return None
    if min(sounddevice.default.device) < 0:
        print("No microphone or loudspeaker was found, so a sample recording asks.")
        return None
    return sounddevice


async def main(arguments):
    agent = Agent(
        arguments.model,
        instructions="You are in a spoken conversation. Answer in a sentence or two.",
        settings=ModelSettings(max_output_tokens=120),
    )
    voice = VoiceSession(
        agent,
        recognizer=LocalTranscriber(),
        speaker=LocalSpeaker(),
        sample_rate=RATE,
        output_rate=RATE,
    )
    async with agent, voice:
        if not arguments.questions and (devices := sound_devices()):
            await through_devices(voice, devices)
        else:
            await through_files(voice, arguments.questions or [SAMPLE], arguments.output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Talk to an agent, and interrupt it.")
    parser.add_argument("questions", nargs="*", type=Path, help="recordings, one for each turn")
    parser.add_argument("-o", "--output", type=Path, default=Path("reply.wav"))
    parser.add_argument("--model", default="local")
    with suppress(KeyboardInterrupt):
        asyncio.run(main(parser.parse_args()))

"""CPU time and peak memory of the local engines on one thread, at a usual size and ten times that.

Usage: python tests/bench/local_engines.py
"""

import asyncio
import resource
import time
from pathlib import Path

from multimodal_kit.adapters import LocalEmbedder, LocalOcr, LocalSpeaker, LocalTranscriber
from multimodal_kit.messages import Attachment

RECEIPT = Path(__file__).parents[2] / "examples/media/receipt.jpg"
THINGS = ["apples", "bricks", "candles", "desks", "engines", "flowers", "gloves", "hats", "jars"]


def sentences(count):
    return [f"On day {n + 1} the shop sold {n * 7 + 3} {THINGS[n % 9]}." for n in range(count)]


async def timed(name, work):
    start = time.process_time()
    result = await work
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(f"{name}: {time.process_time() - start:.2f} s, peak so far {peak} MB")
    return result


async def main():
    speaker, whisper = LocalSpeaker(threads=1), LocalTranscriber(threads=1)
    await whisper.transcribe((await speaker.synthesize("Hello there.")).media[0])
    for count in (6, 60):
        [audio] = (await timed("speak", speaker.synthesize(" ".join(sentences(count))))).media
        reading = await timed(f"transcribe {audio.duration:.0f} s", whisper.transcribe(audio))
        print(f"  heard {reading.text.lower().count('shop')} of {count} sentences")
    embedder = LocalEmbedder(threads=1)
    await embedder.embed(["Hello"])
    for count in (100, 1000):
        await timed(f"embed {count} sentences", embedder.embed(sentences(count)))
    ocr, receipt = LocalOcr(threads=1), Attachment(RECEIPT.read_bytes(), "image/jpeg")
    await timed("OCR with loading", ocr.read(receipt))
    await timed("OCR", ocr.read(receipt))


if __name__ == "__main__":
    asyncio.run(main())

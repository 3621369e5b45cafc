"""Each kind of file at a usual size and at ten times that, from `add` to a prepared request.

    uv run python -m tests.bench.formats [--gigabyte]

Each case runs in a process of its own, on a folder store, for a model that takes only images and
audio, after a small file of the same kind has loaded the decoders. Times include the
warm workers', to the nearest 10 ms, and the peak is that of the largest process.
"""

import asyncio
import random
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil

from multimodal_kit import Capabilities, Message, Store
from multimodal_kit.messages import IMAGE_TYPES
from multimodal_kit.testing import ScriptedModel
from tests.bench.stalls import longest_stall

LINE = "The quarterly figures were in line with what the board had expected.\n"


def cases():
    """Each kind's usual amount, its unit, and how to make a file of so many."""
    import docx
    import openpyxl
    import pptx

    from tests.media import fixtures as make

    def photo(format):
        return lambda n: make.saved(
            make.photo((int((n * 1.333e6) ** 0.5), int((n * 0.75e6) ** 0.5))), format
        )

    def word(n):
        document = docx.Document()
        for _ in range(n):
            document.add_paragraph(LINE)
        return make.office(document)

    def sheet(n):
        book = openpyxl.Workbook()
        for row in range(n):
            book.active.append([row, "name", row / 7, LINE])
        return make.office(book)

    def deck(n):
        slides = pptx.Presentation()
        for _ in range(n):
            slides.slides.add_slide(slides.slide_layouts[0]).shapes.title.text = LINE
        return make.office(slides)

    def video(n):
        scenes = [
            make.photo((1280, 720), seed).resize((160, 90)).resize((1280, 720)) for seed in range(6)
        ]
        pictures = (scenes[frame // 35 % 6] for frame in range(n * 5))
        return make.recording("mp4", video="libx264", pictures=pictures)

    return {
        "JPEG": (4.8, "MP", photo("JPEG")),
        "PNG": (1, "MP", photo("PNG")),
        "HEIC": (1.2, "MP", photo("HEIF")),
        "screenshot": (2000, "px tall", lambda n: make.saved(make.screenshot((1080, n)))),
        "Ogg": (30, "s", lambda n: make.recording("ogg", audio="libopus", pcm=make.tone(n))),
        "MP4": (60, "s", video),
        "PDF": (50, "pages", lambda n: make.pdf([LINE * 40] * n)),
        "scanned PDF": (3, "pages", lambda n: make.pdf([make.screenshot((1240, 1754))] * n)),
        "text": (15_000, "lines", lambda n: (LINE * n).encode()),
        "DOCX": (300, "paragraphs", word),
        "XLSX": (2000, "rows", sheet),
        "PPTX": (20, "slides", deck),
    }


def gigabyte(path):
    from PIL import Image

    from tests.media import fixtures as make

    noise = [
        Image.frombytes("RGB", (1280, 720), random.Random(n).randbytes(1280 * 720 * 3))
        for n in range(5)
    ]
    with path.open("wb") as file:
        pictures = iter(lambda: random.choice(noise) if file.tell() < 2**30 else None, None)
        make.recording("mp4", video="libx264", pictures=pictures, fps=1, out=file)


def cpu():
    workers = psutil.Process().children()
    return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in workers)


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


async def measure(folder, *files):
    able = replace(Capabilities(), input_types=IMAGE_TYPES | {"audio/mpeg"})
    store = Store(Path(folder, "store"))
    for file in files:
        async with longest_stall() as stall:
            session, start = store.session(file, user=file), cpu()
            asset = await session.assets.add(Path(file))
            added = cpu()
            await session.append(Message.user("Look", asset))
            await session.prepare(ScriptedModel(capabilities=able))
    peak = max(map(peak_megabytes, [psutil.Process(), *psutil.Process().children()]))
    times = f"{(added - start) * 1e3:,.0f} | {(cpu() - added) * 1e3:,.0f}"
    print(f"{asset.size / 1e6:,.1f} | {times} | {peak:.0f} | {stall.seconds * 1e3:.0f} |")


def row(name, folder, *files):
    print(f"| {name} | ", end="", flush=True)
    subprocess.run(
        [sys.executable, "-m", "tests.bench.formats", "--one", folder, *files], check=True
    )


def main():
    print(
        "| file | MB | add, ms | prepare, ms | peak MB | longest stall, ms |\n|---|---|---|---|---|---|"
    )
    for name, (usual, unit, make) in cases().items():
        for amount in usual, usual * 10:
            with tempfile.TemporaryDirectory() as folder:
                small, file = Path(folder, "small"), Path(folder, "file")
                small.write_bytes(make(type(usual)(usual / 3) or 0.3))
                file.write_bytes(make(amount))
                row(f"{name}, {amount:,g} {unit}", folder, small, file)
    if "--gigabyte" in sys.argv:
        with tempfile.TemporaryDirectory() as folder:
            gigabyte(Path(folder, "big"))
            row("MP4, 1 GB", folder, Path(folder, "big"))


if __name__ == "__main__":
    asyncio.run(measure(*sys.argv[2:])) if "--one" in sys.argv else main()

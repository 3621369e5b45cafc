"""Each kind of file at a usual size and at ten times that, from the upload to the model's request.

    uv run python -m tests.bench.formats [KIND ...] [--beside CHECKOUT] [--files FOLDER] [--gigabyte]

Each row is measured in a process of its own, on a folder store, for a model that takes only images
and audio, after a file of the same kind has started the workers and loaded the decoders. The file
goes once through `add` and `Session.prepare`, and once, as another user's, through `Agent.run`.
CPU time is that of the process and all its workers, and memory is the sum of their peaks. A
document that is too long to show whole also loads recall the first time, which `--repeats 3` hides.

The rows for DOC, RTF, XLS, PPT and OpenDocument need LibreOffice's `soffice`, which saves those
files. `--beside` measures the library in another checkout too, and `--files` keeps the files for the
next run, since making them takes longer than reading them. It runs on Linux.
"""

import argparse
import asyncio
import json
import os
import random
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median

import psutil

from multimodal_kit import Agent, Capabilities, Message, Store
from multimodal_kit.messages import IMAGE_TYPES
from multimodal_kit.testing import ScriptedModel
from tests.bench.stalls import longest_stall

LINE = "The quarterly figures were in line with what the board had expected.\n"
SAVED_FROM = {
    **dict.fromkeys(["DOC", "RTF", "ODT"], "DOCX"),
    **dict.fromkeys(["XLS", "ODS"], "XLSX"),
    **dict.fromkeys(["PPT", "ODP"], "PPTX"),
}
COLUMNS = (
    *("file", "MB", "add and prepare: CPU, ms", "wall, ms", "`Agent.run`: CPU, ms", "wall, ms"),
    *("peak MB", "longest stall, ms"),
)


def cases():
    """Each kind's usual amount, its unit, and how to make a file of so many, or a list of files."""
    from tests.bench.readers import deck, sheet, word, words
    from tests.media import documents
    from tests.media import fixtures as make

    def photo(megapixels, format, seed=0, **options):
        size = int((megapixels * 1.333e6) ** 0.5), int((megapixels * 0.75e6) ** 0.5)
        return make.saved(make.photo(size, seed), format, **options)

    def video(seconds):
        scenes = [
            make.photo((1280, 720), seed).resize((160, 90)).resize((1280, 720)) for seed in range(6)
        ]
        pictures = (scenes[frame // 35 % 6] for frame in range(seconds * 5))
        return make.recording("mp4", video="libx264", pictures=pictures)

    def page(sections):
        row = "<tr>" + "<td>{}</td>" * 4 + "</tr>"
        body = "".join(
            f"<h2>{words(4)}</h2>"
            + "".join(f"<p>{words(30)} <b>{words(2)}</b> {words(20)}</p>" for _ in range(6))
            + f'<div class="note"><ul><li>{words(8)}</li><li><a href="/a">{words(3)}</a></li></ul></div>'
            + f"<table>{''.join(row.format(*words(4).split()) for _ in range(3))}</table>"
            for _ in range(sections)
        )
        return (
            f"<!DOCTYPE html><html><style>.note {{ color: red }}</style><body>{body}</body></html>"
        )

    def book(count):
        items = "".join(f'<item id="c{n}" href="{n}.xhtml"/>' for n in range(count))
        spine = "".join(f'<itemref idref="c{n}"/>' for n in range(count))
        index = {
            "mimetype": "application/epub+zip",
            "META-INF/container.xml": '<container><rootfile full-path="book.opf"/></container>',
            "book.opf": f"<package><manifest>{items}</manifest><spine>{spine}</spine></package>",
        }
        return documents.zipped(index | {f"{n}.xhtml": page(5) for n in range(count)})

    def notebook(count):
        cells = [
            {"cell_type": "code", "source": words(30), "outputs": [{"text": words(50)}]}
            for _ in range(count)
        ]
        return json.dumps({"cells": cells, "nbformat": 4}).encode()

    def members(count):
        return {f"{n}.docx": word(3) for n in range(count)}

    office = {
        "DOCX": (50, "sections", word),
        "XLSX": (2000, "rows of 10 cells", sheet),
        "PPTX": (20, "slides", deck),
    }
    return {
        "JPEG": (4.8, "MP", lambda n: photo(n, "JPEG")),
        "PNG": (1, "MP", lambda n: photo(n, "PNG")),
        "HEIC": (1.2, "MP", lambda n: photo(n, "HEIF")),
        "phone HEIC": (1.2, "MP in tiles", lambda n: photo(n, "HEIF", tile_size=512)),
        "screenshot": (2000, "px tall", lambda n: make.saved(make.screenshot((1080, n)))),
        "Ogg": (30, "s", lambda n: make.recording("ogg", audio="libopus", pcm=make.tone(n))),
        "MP4": (60, "s", video),
        "PDF": (50, "pages", lambda n: make.pdf([LINE * 40] * n)),
        "scanned PDF": (3, "pages", lambda n: make.pdf([make.screenshot((1240, 1754))] * n)),
        "text": (15_000, "lines", lambda n: (LINE * n).encode()),
        **office,
        **{kind: office[source] for kind, source in SAVED_FROM.items() if shutil.which("soffice")},
        "HTML": (50, "sections", lambda n: page(n).encode()),
        "EPUB": (10, "chapters", book),
        "notebook": (100, "cells", notebook),
        "EML": (2, "DOCX files", lambda n: documents.mail(attachments=members(n)).as_bytes()),
        "ZIP": (10, "DOCX files", lambda n: documents.zipped(members(n))),
        "uploads": (2, "DOCX files", lambda n: [word(50) for _ in range(n)]),
    }


def made(folder, kind, amount, make):
    """The folder that holds one row's files."""
    place = Path(folder, f"{kind} {amount}")
    if not place.exists():
        files = make(amount)
        place.mkdir(parents=True)
        for number, data in enumerate(files if isinstance(files, list) else [files]):
            (place / str(number)).write_bytes(data)
        if kind in SAVED_FROM:
            command = ["soffice", "--headless", "--convert-to", kind.lower(), "--outdir", place]
            subprocess.run([*command, place / "0"], check=True, capture_output=True)
            (place / "0").unlink()
    return place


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


def cpu_seconds():
    """`getrusage` knows only the workers that have ended, so the live ones are read from /proc."""
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    live = (
        int(thread.read_text().split()[0]) / 1e9
        for worker in psutil.Process().children()
        for thread in Path(f"/proc/{worker.pid}/task").glob("*/schedstat")
    )
    return time.process_time() + ended.ru_utime + ended.ru_stime + sum(live)


def peak_megabytes():
    processes = [psutil.Process(), *psutil.Process().children()]
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    live = sum(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) for status in statuses)
    return (live + resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) / 1024


@contextmanager
def timed(figures):
    cpu, wall = cpu_seconds(), time.perf_counter()
    yield
    wall = time.perf_counter() - wall
    figures += [(cpu_seconds() - cpu) * 1e3, wall * 1e3]


async def measure(store, user, files):
    able = replace(Capabilities(), input_types=IMAGE_TYPES | {"audio/mpeg"})
    model, figures = ScriptedModel("Done.", capabilities=able), []
    async with longest_stall() as stall:
        with timed(figures):
            session = store.session("prepared", user=f"{user} a")
            await session.append(Message.user("Look", *await session.assets.add_all(files)))
            await session.prepare(model)
        with timed(figures):
            await Agent(model).run("Look", *files, session=store.session("run", user=f"{user} b"))
    return [*figures, peak_megabytes(), stall.seconds * 1e3]


async def one_row(usual, measured, repeats):
    """Prints the medians. `usual` is the folder of files that warms everything up."""
    usual, measured = (sorted(Path(folder).iterdir()) for folder in (usual, measured))
    with tempfile.TemporaryDirectory() as folder:
        store = Store(folder)
        await measure(store, "warm", usual)
        runs = [await measure(store, number, measured) for number in range(int(repeats))]
    size = sum(file.stat().st_size for file in measured) / 1e6
    print(f"{size:,.1f}", *(f"{median(each):,.0f}" for each in zip(*runs, strict=True)), sep=" | ")


def row(name, usual, measured, repeats, checkout):
    done = subprocess.run(
        [sys.executable, "-P", __file__, "--one", usual, measured, str(repeats)],
        env={**os.environ, "PYTHONPATH": str(checkout)},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    print(f"| {name} | {done.stdout.strip()} |", flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("kinds", nargs="*")
    parser.add_argument("--beside", type=Path)
    parser.add_argument("--files", type=Path)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--gigabyte", action="store_true")
    options, kinds, here = parser.parse_args(), cases(), Path(__file__).parents[2]
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.files or scratch
        for kind in options.kinds or kinds:
            usual, unit, make = kinds[kind]
            for amount in usual, usual * 10:
                name = f"{kind}, {amount:,g} {unit}"
                files = made(folder, kind, usual, make), made(folder, kind, amount, make)
                row(name, *files, options.repeats, here)
                if options.beside:
                    row(f"{name} ({options.beside.name})", *files, options.repeats, options.beside)
        if options.gigabyte:
            (big := Path(scratch, "big")).mkdir()
            gigabyte(big / "video")
            row("MP4, 1 GB", made(folder, "MP4", 60, kinds["MP4"][2]), big, 1, here)


if __name__ == "__main__":
    asyncio.run(one_row(*sys.argv[2:])) if "--one" in sys.argv else main()

"""Documents as text, beside markitdown, in wall time with warm workers.

    uv venv /tmp/markitdown && uv pip install -p /tmp/markitdown 'markitdown[docx,xlsx,pptx,pdf]'
    uv run python -m tests.bench.readers /tmp/markitdown/bin/python [docx xlsx pptx pdf]

markitdown is no dependency of the project, so it runs in its own interpreter, and times itself
there. The two take turns on the same bytes, after one reading each that is not counted. Our time
includes passing the file to a worker and its pages back. Each figure is a median.
"""

import datetime
import random
import subprocess
import sys
import tempfile
import time
from io import BytesIO
from pathlib import Path
from statistics import median

import docx
import openpyxl
import pptx

from multimodal_kit import media
from tests.media import fixtures as make

THEIRS = """
import io, sys, time, markitdown
reader = markitdown.MarkItDown()
for line in sys.stdin:
    path = line.strip()
    file, info = io.BytesIO(open(path, "rb").read()), markitdown.StreamInfo(extension=path[path.rindex("."):])
    start = time.perf_counter()
    text = reader.convert_stream(file, stream_info=info).markdown
    print(time.perf_counter() - start, len(text), flush=True)
"""
chance = random.Random(0)
WORDS = ["".join(chance.choices("etaoinshrdlucm", k=chance.randint(2, 9))) for _ in range(5000)]


def words(count):
    return " ".join(chance.choices(WORDS, k=count))


def word(sections):
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = words(5)
    for section in range(sections):
        document.add_heading(words(4), 2)
        for _ in range(6):
            paragraph = document.add_paragraph(words(30))
            paragraph.add_run(f" {words(2)} ").bold = True
            paragraph.add_run(words(20))
        for _ in range(2):
            document.add_paragraph(words(8), "List Number")
        for row in document.add_table(6, 4).rows if section % 10 == 0 else ():
            for cell in row.cells:
                cell.text = words(2)
    return make.office(document)


def sheet(rows):
    book = openpyxl.Workbook()
    for row in range(1, rows + 1):
        day = datetime.date(2020, 1, 1) + datetime.timedelta(row % 2000)
        numbers = (chance.randint(1, 999), chance.random(), row % 9)
        book.active.append(
            [row, words(2), day, chance.randint(1, 10**5) / 100, *numbers, *words(3).split()]
        )
        book.active.cell(row, 4).number_format = '"$"#,##0.00'
    return make.office(book)


def deck(count):
    slides = pptx.Presentation()
    for number in range(count):
        slide = slides.slides.add_slide(slides.slide_layouts[1])
        slide.shapes.title.text = words(4)
        slide.placeholders[1].text = "\n".join(words(9) for _ in range(5))
        if number % 3 == 0:
            slide.notes_slide.notes_text_frame.text = words(30)
        if number % 10 == 0:
            for cell in slide.shapes.add_table(5, 4, 0, 5_000_000, 9, 9).table.iter_cells():
                cell.text = words(1)
    return make.office(slides)


def pdf(pages):
    return make.pdf(["\n".join(words(12) for _ in range(45)) for _ in range(pages)])


CASES = [
    ("docx", word, "sections", 3, 1000),
    ("xlsx", sheet, "rows of 10 cells", 30, 20_000),
    ("pptx", deck, "slides", 5, 300),
    ("pdf", pdf, "pages", 2, 120),
]


def ours(data):
    pages, start = [], time.perf_counter()
    found = media.inspect(BytesIO(data), on_pages=pages.extend)
    pages = pages or media.document_pages(BytesIO(data), found.mime_type)
    return time.perf_counter() - start, sum(len(page.text) for page in pages)


def main(python, *suffixes):
    print(
        "| file | ours, ms | markitdown, ms | ratio | characters, ours / theirs |\n|---|---|---|---|---|"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([python, "-c", THEIRS], **pipes) as other,
    ):

        def theirs(path):
            print(path, file=other.stdin, flush=True)
            return tuple(map(float, other.stdout.readline().split()))

        for suffix, build, unit, small, large in CASES:
            if suffixes and suffix not in suffixes:
                continue
            for amount, repeats in (small, 15), (large, 3):
                (path := Path(folder, f"file.{suffix}")).write_bytes(data := build(amount))
                (first, *runs) = [(*ours(data), *theirs(path)) for _ in range(1 + repeats)]
                we, they = (median(run[n] for run in runs) * 1e3 for n in (0, 2))
                times = f"{we:,.1f} | {they:,.0f} | {they / we:.1f}x"
                sizes = f"{first[1]:,} / {first[3]:,.0f}"
                print(f"| {suffix.upper()}, {amount:,} {unit} | {times} | {sizes} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

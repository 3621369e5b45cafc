"""Make the evidence benchmark's folder from three public sets, which stay outside the project.

    uv run python -m tests.bench.evidence_data FOLDER --locomo CLONE --sroie CLONE --documents CLONE

The labels are those of the sets' authors:

- github.com/snap-research/locomo at e76cdff (Maharana et al. 2024, CC BY-NC 4.0);
- github.com/zzzDavid/ICDAR-2019-SROIE (SROIE, ICDAR 2019; MIT);
- github.com/mayubo2333/MMLongBench-Doc (Ma et al. 2024, CC BY-NC 4.0).
"""

import argparse
import json
import re
import shutil
import zipfile
from collections import Counter, defaultdict
from pathlib import Path

import pypdfium2
from PIL import Image

UNANSWERABLE = 5  # LoCoMo's category of questions with a false premise
RECEIPTS, MIN_PAGES, MAX_EVIDENCE_PAGES, MIN_MARK_LETTERS = 27, 20, 3, 30


def photos(locomo):
    """Each conversation, with the questions whose evidence is a message with a photo."""
    archive = zipfile.ZipFile(locomo / "data" / "locomo10.zip")
    for name in sorted(name for name in archive.namelist() if name.endswith(".json")):
        sample = json.loads(archive.read(name))
        sittings = (each for key, each in sample.items() if re.fullmatch(r"session_\d+", key))
        messages = [
            {"id": said["dia_id"], "text": f"{said['speaker']}: {said['text']}"}
            | ({"caption": said["blip_caption"]} if "blip_caption" in said else {})
            for sitting in sittings
            for said in sitting
        ]
        pictured = {message["id"] for message in messages if "caption" in message}
        questions = [
            {"question": item["question"], "evidence": item["evidence"]}
            for item in sample["qa"]
            if item["category"] != UNANSWERABLE
            and item["evidence"]
            and pictured.issuperset(item["evidence"])
        ]
        yield {"messages": messages, "questions": questions}


def receipts(sroie, folder):
    """The last receipt of each of 27 shops, shrunk, made grey and named as a phone would name it."""
    shops = {}
    for key in sorted((sroie / "data" / "key").glob("*.json"), reverse=True):
        label = json.loads(key.read_text("utf-8"))
        shops.setdefault(label["company"].split()[0], (key.stem, label))
    for number, (stem, label) in enumerate(list(shops.values())[:RECEIPTS], 4100):
        scan = Image.open(sroie / "data" / "img" / f"{stem}.jpg").convert("L")
        scan.thumbnail((1800, 1800))
        scan.save(folder / f"IMG_{number}.jpg")
        yield {"file": f"IMG_{number}.jpg", "company": label["company"], "total": label["total"]}


def page_marks(path):
    """By page number, the letters of the longest line that no other page has."""
    texts = [page.get_textpage().get_text_range().lower() for page in pypdfium2.PdfDocument(path)]
    lines = [{re.sub(r"\W+", "", line) for line in text.splitlines()} for text in texts]
    pages_with = Counter(line for page in lines for line in page)
    own = ([line for line in sorted(page) if pages_with[line] == 1] for page in lines)
    marks = [max(page, key=len, default="") for page in own]
    if len(marks) < MIN_PAGES:
        return {}
    return {number: mark for number, mark in enumerate(marks, 1) if len(mark) >= MIN_MARK_LETTERS}


def pages(documents, folder):
    """Each long PDF, with the questions whose few evidence pages all have text."""
    asked = defaultdict(list)
    for item in json.loads((documents / "data" / "samples.json").read_text("utf-8")):
        asked[item["doc_id"]].append((item["question"], json.loads(item["evidence_pages"])))
    for path in sorted((documents / "data" / "documents").glob("*.pdf")):
        marks = page_marks(path)
        questions = [
            {"question": question, "pages": numbers, "marks": [marks[each] for each in numbers]}
            for question, numbers in asked[path.name]
            if 0 < len(numbers) <= MAX_EVIDENCE_PAGES and marks.keys() >= set(numbers)
        ]
        if questions:
            shutil.copy(path, folder)
            yield {"file": path.name, "questions": questions}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for name in ("--locomo", "--sroie", "--documents"):
        parser.add_argument(name, type=Path, required=True)
    args = parser.parse_args()
    for name in ("receipts", "pages"):
        (args.folder / name).mkdir(parents=True, exist_ok=True)
    made = {
        "photos": photos(args.locomo),
        "receipts": receipts(args.sroie, args.folder / "receipts"),
        "pages": pages(args.documents, args.folder / "pages"),
    }
    for name, rows in made.items():
        (args.folder / f"{name}.json").write_text(json.dumps(list(rows)), "utf-8")


if __name__ == "__main__":
    main()

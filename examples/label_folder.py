"""Label each picture in a folder, into labels.csv. Stop it at any time: running it again resumes.

uv run --extra local python examples/label_folder.py examples/media [MODEL]
"""

import csv
import sys
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from multimodal_kit import Agent, Store


class Label(BaseModel):
    kind: Literal["landscape", "receipt", "logo", "other"]


def main(folder, model="local"):
    pictures = sorted(
        p for p in Path(folder).iterdir() if p.suffix.lower() in (".jpg", ".png", ".heic")
    )
    agent = Agent(model, output_type=Label, store=Store("./labelling"))
    rows = agent.map_sync("What kind of picture is this?", pictures, max_cost=5)
    with open("labels.csv", "w", newline="", encoding="utf-8") as file:
        table = csv.DictWriter(file, ["input", "kind", "cost", "error"], extrasaction="ignore")
        table.writeheader()
        table.writerows(rows)
    print(f"Wrote {len(rows)} rows to labels.csv.")


if __name__ == "__main__":
    main(*sys.argv[1:])

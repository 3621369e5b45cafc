"""Right totals from the real local model, on scans of which nothing was said, with and without recall.

    uv run python -m tests.bench.receipts FOLDER

`tests.bench.evidence_data` makes FOLDER. The model is held to a hosted
model's window of six pictures, and has its own OCR.
"""

import asyncio
import json
import sys
from pathlib import Path

from multimodal_kit import Agent, ContextPolicy, Store
from tests.bench.answers import SHORT, CuedModel


async def right_totals(model, folder, recall):
    rows = json.loads((folder / "receipts.json").read_text("utf-8"))
    # At this model's price for a picture and its text.
    six = 6 * (model.capabilities.image_tokens.count((1568, 1176)) + 250)
    policy = ContextPolicy(max_media_tokens=six, recall=recall)
    agent = Agent(model, settings=SHORT, context_policy=policy, builtin_tools=["view_asset"])
    session, right = Store().session("chat", user="bench"), 0
    for row in rows:
        model.cues += ["Got it."]
        await agent.run("Here is another one.", folder / "receipts" / row["file"], session=session)
    for row in rows:
        reply = await agent.run(f"What was the total at {row['company'].title()}?", session=session)
        right += row["total"].lstrip("$RM ") in reply.text.replace(",", "")
        print(f"recall={recall} {row['total']} {reply.text!r}", flush=True)
    return f"{right} of {len(rows)}"


async def main(folder):
    async with CuedModel(None) as model:
        found = {recall: await right_totals(model, folder, recall) for recall in (True, False)}
    print(f"Right totals: {found[False]} without recall, {found[True]} with it.")


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))

"""What recall adds to a turn, in a chat of months with many pictures, and in one ten times as long.

    uv run python -m tests.bench.recall_turns [PHOTOS_JSON]

The chat is made-up prose, or the messages of the evidence benchmark's photos.json. One history is
built, and the same messages are then sent to it with recall on and off, in turn.
"""

import asyncio
import json
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import mean

from multimodal_kit import Agent, ContextPolicy, Message, Store
from multimodal_kit.messages import GenerateResponse
from multimodal_kit.testing import ScriptedModel
from tests.bench.recall import prose
from tests.pictures import numbered


class Quiet(ScriptedModel):
    """It does not check requests, which would take longer than making them."""

    async def generate(self, request):
        return GenerateResponse(Message.assistant("Noted."))


def conversation(path):
    """Each message with its picture's caption, if it has one, and then the questions."""
    if path is None:
        said = [(prose(25), prose(10) if number % 6 == 0 else None) for number in range(600)]
        return said, [f"{prose(6)}?" for _ in range(60)]
    chat = json.loads(Path(path).read_text("utf-8"))[2]
    said = [(message["text"], message.get("caption")) for message in chat["messages"]]
    return said, [item["question"] for item in chat["questions"]]


async def measure(said, asked, times):
    sessions = {on: Store().session("chat", user="bench") for on in (True, False)}
    for session in sessions.values():
        for number, (text, caption) in enumerate(islice(cycle(said), len(said) * times)):
            photo = [await session.assets.add(numbered(number, (1024, 768)))] if caption else []
            await session.append(Message.user(text, *photo), Message.assistant(caption or "Noted."))
    agents = {on: Agent(Quiet(), context_policy=ContextPolicy(recall=on)) for on in sessions}
    spent = {on: [] for on in sessions}
    # The second round finds the renditions made, as a chat does that sent each picture once.
    for text in [*asked, *asked]:
        for on, session in sessions.items():
            start = time.process_time()
            await agents[on].run(text, session=session)
            spent[on].append((time.process_time() - start) * 1e3)
    with_recall, without = (mean(spent[on][len(asked) :]) for on in (True, False))
    print(
        f"{len(said) * times:6,} turns: {without:5.1f} ms without, {with_recall:5.1f} with; "
        f"a process's first turn {spent[False][0]:.0f} and {spent[True][0]:.0f}"
    )


async def main(path=None):
    for times in 1, 10:
        await measure(*conversation(path), times)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))

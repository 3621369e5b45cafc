"""One `search_history` call over a usual amount of messages or documents, and ten times that.

    uv run python -m tests.bench.recall

The store is a folder, and is opened afresh for the first search. The embedder gives vectors of 768
numbers at next to no cost, so the times are the library's own. They include the turn around the call.
"""

import asyncio
import random
import tempfile
import time
from itertools import accumulate

from multimodal_kit import Agent, ContextPolicy, Message, Store, Usage
from multimodal_kit.messages import Embeddings
from multimodal_kit.testing import ScriptedModel, call
from tests.bench.stalls import longest_stall
from tests.pictures import last_result

CHANCE = random.Random(0)
WORDS = [
    "".join(CHANCE.choices("etaoinshrdlucmfwyp", k=CHANCE.randint(2, 9))) for _ in range(20_000)
]
ZIPF = list(accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))
FACT = "The boiler was serviced in Zürich."
QUERY = f"when was the boiler serviced {' '.join(WORDS[:3])}"


class Embedder:
    id = "bench:768"

    def __init__(self):
        self._vectors = [[CHANCE.gauss() for _ in range(768)] for _ in range(64)]

    async def embed(self, texts):
        await asyncio.sleep(0)
        picks = [0 if "boiler" in text else 1 + len(text) % 63 for text in texts]
        return Embeddings([self._vectors[pick] for pick in picks], Usage.zero())


def prose(words):
    return " ".join(CHANCE.choices(WORDS, cum_weights=ZIPF, k=words))


async def messages(session, count):
    await session.append(Message.user(FACT), Message.assistant("Noted."))
    for _ in range(count // 100):
        await session.append(*(say(prose(80)) for say in [Message.user, Message.assistant] * 50))


async def documents(session, count, pages=10):
    for number in range(count):
        text = f"{prose(450 * pages)} {FACT * (number == 0)}"
        await session.store.library("team").add(text.encode(), key=f"asset_{number}")


async def one_document(session, pages):
    await documents(session, 1, pages)


async def search(session, embedder):
    model = ScriptedModel(call("search_history", query=QUERY), "ok")
    agent = Agent(model, embedder=embedder, context_policy=ContextPolicy(max_input_tokens=8000))
    start = time.process_time()
    await agent.run("Find it", session=session)
    assert "boiler was serviced" in last_result(model.requests[1]).text
    return f"{(time.process_time() - start) * 1e3:,.0f}"


async def row(name, fill, amount, embedder):
    with tempfile.TemporaryDirectory() as folder:
        async with Store(folder) as store:
            await fill(store.session("chat", user="alice", library="team"), amount)
        async with Store(folder) as store:
            session = store.session("chat", user="alice", library="team")
            await Agent(ScriptedModel("Hello")).run("Hello", session=session)  # loads the history
            async with longest_stall() as stall:
                times = [await search(session, embedder) for _ in range(2)]
    by = "keywords and meaning" if embedder else "keywords"
    return f"| {amount:,} {name} | {by} | {' | '.join(times)} | {stall.seconds * 1e3:.0f} |"


async def main():
    await row("to load the modules", documents, 1, Embedder())
    print("| searched | by | first, ms | again, ms | longest stall, ms |\n|---|---|---|---|---|")
    for name, fill, usual in (
        ("messages of 80 words", messages, 1000),
        ("documents of 10 pages", documents, 50),
        ("pages in one document", one_document, 500),
    ):
        for embedder in None, Embedder():
            for amount in usual, usual * 10:
                print(await row(name, fill, amount, embedder), flush=True)


if __name__ == "__main__":
    asyncio.run(main())

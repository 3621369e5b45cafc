"""1,000 turns and 200 assets under an 8,000-token budget: does a turn get dearer?

uv run python -m tests.bench.long_session
"""

import asyncio
import tempfile
from statistics import mean

from multimodal_kit import Store
from tests.context.long_session import play


async def main(name, store):
    async with store:
        spent = await play(store.session("long", user="bench"), 1000)
    early, late = mean(spent[50:150]) * 1e3, mean(spent[900:]) * 1e3
    print(
        f"{name}: turns 51-150 {early:.2f} ms, turns 901-1000 {late:.2f} ms, ratio {late / early:.2f}"
    )


if __name__ == "__main__":
    asyncio.run(main("memory", Store()))
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main("folder", Store(folder)))

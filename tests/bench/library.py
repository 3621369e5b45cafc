"""Turns beside a library of 3,000 assets and one of 30,000, on a folder store.

    uv run python -m tests.bench.library [FOLDER]

Each row is one `Agent.run` in which a scripted model calls one built-in tool, or is one call of the
application's. A stall is the longest that the event loop ran without letting other tasks in, in its
own CPU time. `FOLDER` keeps the store for the next run, since filling it takes most of the time.
"""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

from multimodal_kit import Agent, Media, Store
from multimodal_kit.testing import ScriptedModel, call
from tests.bench.stalls import longest_stall
from tests.media import fixtures as make

PICTURE = make.saved(make.quadrants())


async def filled(store, count):
    library = store.library(f"team of {count}")
    if not await library.find([f"asset_{count}"]):
        for start in range(0, count, 500):
            names = (f"product {number}.png" for number in range(start, start + 500))
            await library.add_all([Media(PICTURE + name.encode(), filename=name) for name in names])
    return library


async def measure(store, count):
    library = await filled(store, count)

    def turn(*calls):
        session = store.session(str(time.time_ns()), user="ann", library=f"team of {count}")
        return Agent(ScriptedModel(*calls, "Done.")).run("Find the product.", session=session)

    rows = {
        "a turn with no tool": turn,
        "`list_assets`": lambda: turn(call("list_assets")),
        "`view_asset` with a wrong key": lambda: turn(call("view_asset", key="asset_l234")),
        "the first `search_history`": lambda: turn(call("search_history", query="1234")),
        "the next": lambda: turn(call("search_history", query="2345")),
        "`library.list()`": library.list,
    }
    await turn()
    for name, work in rows.items():
        async with longest_stall() as stall:
            cpu, wall = time.process_time(), time.perf_counter()
            await work()
            seconds = time.process_time() - cpu, time.perf_counter() - wall
        figures = (f"{each * 1e3:,.0f}" for each in (*seconds, stall.busy))
        print(f"| {count:,} | {name} | {' | '.join(figures)} |", flush=True)


async def main(folder=None):
    print("| assets | what | CPU, ms | wall, ms | longest stall, ms |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        async with Store(Path(folder or scratch)) as store:
            for count in 3000, 30_000:
                await measure(store, count)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))

"""A store of 100 sessions against one of 100,000, each with a turn and its trace.

python -m tests.bench.storage_scale [--sessions 100000] [BACKEND ...]
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from multimodal_kit import Agent, Store
from multimodal_kit._value import new_id
from multimodal_kit.storage import Namespace
from multimodal_kit.storage.sql import marks
from multimodal_kit.testing import ScriptedModel
from tests.storage.backends import arguments_for


def named(number):
    return {"id": f"chat{number}", "user": f"user{number // 10}"}


def multiply(db, numbers):
    """Copy the rows of a real turn, which is a hundred times quicker than running it again."""
    first = Namespace("user0", "chat0").id
    (space,), entries, (trace,) = (
        db.execute(f"SELECT * FROM {table} WHERE {column} = ?", (first,)).fetchall()
        for table, column in [("spaces", "id"), ("entries", "space"), ("traces", "space")]
    )
    rows = {"spaces": [], "entries": [], "traces": []}
    for number in numbers:
        new = Namespace(named(number)["user"], named(number)["id"])
        rows["spaces"].append((*new.new_row(db.now()), *space[7:]))
        rows["entries"] += [(new.id, *entry[1:]) for entry in entries]
        rows["traces"].append(
            (new_id(), new.id, new.owner_id, None, new_id(), db.now(), *trace[6:])
        )
    for table, new in rows.items():
        values = ", ".join([f"({marks(new[0])})"] * len(new))
        db.execute(f"INSERT INTO {table} VALUES {values}", [value for row in new for value in row])


async def timed(work):
    started = time.perf_counter()
    await work()
    return (time.perf_counter() - started) * 1000


async def carry_on(arguments, number):
    async with Store(**arguments) as store:
        await Agent(ScriptedModel("Hello.")).run("Hi", session=store.session(**named(number)))


async def filled(name, count, folder):
    arguments = arguments_for(name, folder)
    await carry_on(arguments, 0)
    async with Store(**arguments) as store:
        for start in range(1, count, 500):
            await store.backend.db.write(multiply, range(start, min(start + 500, count)))
    return arguments


async def pages(store):
    """Filters that match nothing are the slowest, since they read the whole index."""
    times = []
    for listing in store.traces.summaries, store.maintenance.sessions:
        filters = [{}, {"after": (await listing()).next}, {"user": "user3"}, {"status": "error"}]
        filters += [{"model": "none"}, {"kinds": ["video"], "until": datetime.now(UTC)}]
        times += [await timed(partial(listing, **each)) for each in filters]
    return times


async def run(name, counts, folder):
    stores = {count: await filled(name, count, folder / str(count)) for count in counts}
    turns = {count: [] for count in counts}
    for step in range(100):  # in turns, so that both meet the same load
        for count, arguments in stores.items():
            turns[count].append(await timed(partial(carry_on, arguments, step * count // 100)))
    for count, arguments in stores.items():
        async with Store(**arguments) as store:
            lists, erasure = await pages(store), await timed(partial(store.delete_user, "user3"))
        size = sum(path.stat().st_size for path in (folder / str(count)).rglob("*.db")) / 1e6
        print(
            f"{name:18} {count:7,} sessions: open, continue and close "
            f"{statistics.median(turns[count]):.1f} ms, first page {lists[0]:.1f} ms, slowest page "
            f"{max(lists):.0f} ms, delete_user {erasure:,.0f} ms"
            + (f", {size:.0f} MB" * bool(size)),
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("backends", nargs="*", default=["folder", "encrypted folder", "servers"])
    parser.add_argument("--sessions", type=int, default=100_000)
    options = parser.parse_args()
    for name in options.backends:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(run(name, (100, options.sessions), Path(folder)))

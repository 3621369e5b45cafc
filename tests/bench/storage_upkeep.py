"""Upkeep of a store of 500 turns, and of one ten times as large. Each turn adds a file.

python -m tests.bench.storage_upkeep [--turns 500] [BACKEND]
"""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path

from multimodal_kit import Limits, Media, Message, Store
from tests.bench.stalls import longest_stall
from tests.storage.backends import arguments_for

SHAPES = {"many sessions": lambda number: f"chat{number}", "one session": lambda number: "chat"}


async def fill(store, turns, name):
    for number in range(turns):
        file = Media(b"\0%d" % number * 999, filename=f"scan-{number}.bin", expires_in=1e6)
        session = store.session(name(number), user="alice")
        async with session.turn() as turn:
            asset = await session.assets.add(file)
            await session.append(Message.user("Keep this.", asset), Message.assistant("Noted."))
            turn.span.child("scripted:model", "model", reason=f"It was shown {asset.key}.").end()


async def list_all(store):
    for listing in store.maintenance.sessions, store.traces.summaries:
        page = await listing(user="alice")
        while page.next:
            page = await listing(user="alice", after=page.next)


async def expire_assets(store):
    await store.backend.db.write(lambda db: db.execute("UPDATE assets SET expires_at = 1"))
    await store.maintenance.sweep()


async def measure(backend, turns, name, folder):
    ours, theirs = (arguments_for(backend, folder / part) for part in "ab")
    store, copy = Store(**ours), Store(**theirs)
    async with store, copy, Store(**theirs, limits=Limits(session_retention=0)) as strict:
        await fill(store, turns, name)
        jobs = {
            "list": lambda: list_all(store),
            "export": lambda: store.maintenance.export(folder / "alice.zip", user="alice"),
            "check": store.maintenance.check,
            "copy": lambda: store.maintenance.copy_to(copy),
            "sweep, nothing due": copy.maintenance.sweep,
            "sweep, all assets": lambda: expire_assets(store),
            "sweep, all sessions": strict.maintenance.sweep,
        }
        figures = {}
        for job, run in jobs.items():
            async with longest_stall() as stalls:
                started = time.process_time()
                await run()
                seconds = time.process_time() - started
            figures[job] = seconds * 1000, stalls.busy * 1000
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("backend", nargs="?", default="folder")
    parser.add_argument("--turns", type=int, default=500)
    options = parser.parse_args()
    for shape, name in SHAPES.items():
        runs = []
        for turns in options.turns, options.turns * 10:
            with tempfile.TemporaryDirectory() as folder:
                runs.append(asyncio.run(measure(options.backend, turns, name, Path(folder))))
        for job, (small, _) in runs[0].items():
            large, busy = runs[1][job]
            print(
                f"{shape:14} {job:20} {small:5.0f} and {large:6.0f} ms of CPU "
                f"({large / small:4.1f}x); the loop was busy for {busy:.0f} ms at most",
                flush=True,
            )

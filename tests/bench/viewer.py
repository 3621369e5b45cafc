"""How fast the viewer opens a large store, and what observing a turn costs.

uv run python -m tests.bench.viewer [TRACES]
"""

import asyncio
import html
import logging
import os
import re
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import httpx

from multimodal_kit import Agent, Store
from multimodal_kit.storage import Namespace
from multimodal_kit.testing import ScriptedModel
from tests.viewer.scenes import poster

TURNS_EACH = 10
COPY_MESSAGES = (
    "INSERT INTO entries SELECT ?, seq, kind, data FROM entries"
    " WHERE space = ? AND kind = 'message' ORDER BY seq LIMIT ?"
)


async def fill(folder, traces):
    """One real session of 1,000 turns; copies of its first trace and first messages make up the number."""
    async with Store(folder) as store:
        session = store.session("long", user="alice")
        reply, _ = await poster(session)
        agent = Agent(ScriptedModel("Fine.", repeat=True))
        for _ in range(999):
            await agent.run("And now?", session=session)
    with closing(sqlite3.connect(folder / "store.db")) as db, db:
        db.row_factory = sqlite3.Row
        space = dict(db.execute("SELECT * FROM spaces").fetchone())
        trace = dict(db.execute("SELECT * FROM traces WHERE id = ?", [reply.trace_id]).fetchone())
        for number in range(traces - 1000):
            name, at = f"copy-{number // TURNS_EACH}", trace["ended_at"] - number
            id = Namespace("alice", name).id
            if number % TURNS_EACH == 0:
                insert(db, "spaces", space | {"id": id, "name": name, "updated_at": at})
                db.execute(COPY_MESSAGES, [id, space["id"], 2 * TURNS_EACH])
            insert(db, "traces", trace | {"id": os.urandom(16).hex(), "space": id, "ended_at": at})
    return reply.trace_id


def insert(db, table, row):
    db.execute(f"INSERT INTO {table} VALUES ({','.join('?' * len(row))})", [*row.values()])


def elapsed(response):
    assert not response.is_error, response.url
    return response.elapsed.total_seconds()


def whole_search(client, base):
    """A search stops after two seconds, so this follows it to the end of the store."""
    seconds, path = 0, "?q=zeppelin"
    while path:
        response = client.get(base + path)
        seconds += elapsed(response)
        further = re.search(r'href="\./([^"]+)" rel="next"', response.text)
        path = further and html.unescape(further[1])
    return seconds


def pages(folder, trace_id):
    command = [sys.executable, "-m", "multimodal_kit", "view", folder]
    with httpx.Client(trust_env=False, timeout=60) as client:
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                base = server.stdout.readline().strip()
                client.get(base).raise_for_status()
                times = {"from the command to the first page": time.perf_counter() - began}
                older = re.search(r'after=([^"]+)', client.get(f"{base}traces").text)[1]
                for name, path in {
                    "sessions": "",
                    "traces": "traces",
                    "the next page": f"traces?after={older}",
                    "a filter that nothing matches": "traces?status=error",
                    "the same within one user": "traces?status=error&user=alice",
                    "sessions by cost": "?order=cost",
                    "sessions that called a model": "?model=SCRIPTED:first",
                    "a search that fills its page": "?q=poster",
                    "a request id that is not there": "find?q=req-7",
                    "a short id that is not there": "find?q=0123456789ab",
                    "replay of 1,000 turns, first opened": "session?user=alice&session=long",
                    "a trace": f"trace?id={trace_id}",
                    "lineage": "lineage?user=alice&session=long",
                }.items():
                    times[name] = elapsed(client.get(base + path))
                times["a search of all sessions"] = whole_search(client, base)
            finally:
                server.terminate()
    return times


async def turn_cost(**options):
    """The median CPU time of a text turn in memory, over batches of 100."""
    agent, batches = Agent(ScriptedModel("Fine.", repeat=True), store=Store(**options)), []
    for _ in range(15):
        began = time.process_time()
        for _ in range(100):
            await agent.run("Hi")
        batches.append((time.process_time() - began) / 100)
    return statistics.median(batches)


async def observers():
    from opentelemetry.sdk.trace import TracerProvider

    from multimodal_kit.tracing import OpenTelemetry

    costs = {"a turn": await turn_cost()}
    costs["with OpenTelemetry"] = await turn_cost(sinks=[OpenTelemetry(TracerProvider())])
    logging.basicConfig(filename=os.devnull, level=logging.INFO)
    costs["with logging"] = await turn_cost()
    return costs


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 100_000
    with tempfile.TemporaryDirectory() as scratch:
        first = asyncio.run(fill(Path(scratch), count))
        print(f"{count:,} traces, {os.path.getsize(Path(scratch, 'store.db')) / 1e6:.0f} MB")
        runs = [pages(scratch, first) for _ in range(5)]
    for label in runs[0]:
        print(f"{label:40}{statistics.median(run[label] for run in runs) * 1000:8.0f} ms")
    for label, seconds in asyncio.run(observers()).items():
        print(f"{label:40}{seconds * 1000:8.2f} ms of CPU")

"""Many processes on one store. Tests run these small, and tests/bench/storage_stress.py large."""

import asyncio
import hashlib
import json
import random
import sys
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path
from subprocess import PIPE

from multimodal_kit import Message, Store
from multimodal_kit.testing import ScriptedModel
from tests.storage.worker import drawing


@asynccontextmanager
async def worker(job, arguments, **options):
    command = "-m", "tests.storage.worker", job, json.dumps({"store": arguments, **options})
    process = await asyncio.create_subprocess_exec(
        sys.executable, *command, stdin=PIPE, stdout=PIPE, cwd=Path(__file__).parents[2]
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def lines_of(job, arguments, **options):
    async with worker(job, arguments, **options) as process:
        output, _ = await process.communicate()
    assert process.returncode == 0
    return [line.split() for line in output.decode().splitlines()]


async def finished_turns(session):
    """The names of the turns that have an answer. Fails if any two are interleaved."""
    names, current = [], None
    for message in await session.messages():
        if message.role == "user":
            current = message.text.split()[1]
        for made in message.tool_calls:
            assert made.arguments == {"name": current}
        for part in message.media:
            assert await (await session.assets.get(part.key)).read() == drawing(current)
        if message.role == "assistant" and not message.tool_calls:
            assert message.text == f"done {current}"
            names.append(current)
    return names


async def share_sessions(arguments, processes, turns, sessions):
    """All the processes start together on a store that does not exist yet."""
    options = {"sessions": sessions, "each": turns // processes}
    outputs = await asyncio.gather(
        *(lines_of("turns", arguments, name=f"p{n}", **options) for n in range(processes))
    )
    acknowledged = Counter((id, name) for lines in outputs for _, id, name in lines)
    stored, asked = Counter(), 0
    async with Store(**arguments) as store:
        for id in {id for id, _ in acknowledged}:
            session = store.session(id, user="alice")
            stored.update((id, name) for name in await finished_turns(session))
            asked += sum(message.role == "user" for message in await session.messages())
        traces = await store.traces.summaries(limit=2 * turns)
    assert stored == acknowledged
    assert len(stored) == stored.total() == asked == len(traces.items) == turns


async def kill_at_random(arguments, kills, at_once=2, sessions=8):
    """Returns how many writes were acknowledged, and how many orphans the kills left."""
    chance, numbers, said = random.Random(4), iter(range(kills)), []
    options = {"sessions": sessions, "limits": {"turn_lease": 1}}

    async def run_and_kill():
        for number in numbers:
            async with worker("until_killed", arguments, name=f"k{number}", **options) as process:
                first = await process.stdout.readline()
                await asyncio.sleep(chance.uniform(0, 0.25))
                assert process.returncode is None
                process.kill()
                output = (first + await process.stdout.read()).decode()
                await process.wait()
            said.extend(line.split() for line in output.split("\n")[:-1])

    await asyncio.gather(*(run_and_kill() for _ in range(at_once)))
    async with Store(**arguments) as store:
        orphans = (await store.maintenance.sweep(grace=0)).orphans
        assert await store.maintenance.check() == []
        for id in {line[1] for line in said}:
            await _has_all(store.session(id, user="alice"), [x for x in said if x[1] == id])
    return len(said), orphans


async def _has_all(session, said):
    names = await finished_turns(session)
    assets = {asset.key: asset for asset in await session.assets.list()}
    for event, _, name, *digest in said:
        if event == "turn":
            assert names.count(name) == 1
        elif event == "added":
            assert [hashlib.sha256(await assets[name].read()).hexdigest()] == digest
        else:
            assert name not in assets
    model = ScriptedModel("Still here.")  # it refuses a history that a provider would
    async with session.turn():
        await session.append(Message.user("And now?"))
        await model.generate(await session.prepare(model))

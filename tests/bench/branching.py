"""How long a fork and a rewind take in a long session: `python -m tests.bench.branching`."""

import asyncio
import statistics
import tempfile
import time

from multimodal_kit import Message, Store
from tests.pictures import numbered

TURNS, TURNS_A_PICTURE, REPEATS = 1000, 10, 9


async def fill(session):
    for number in range(TURNS):
        files = (
            [await session.assets.add(numbered(number))] if number % TURNS_A_PICTURE == 0 else []
        )
        await session.append(
            Message.user(f"Question {number}. " * 10, *files), Message.assistant("An answer. " * 40)
        )
    return [message.id for message in await session.messages()]


async def report(name, work):
    times = []
    for number in range(REPEATS):
        start = time.perf_counter()
        await work(number)
        times.append(time.perf_counter() - start)
    print(f"{name}: {statistics.median(times) * 1000:.1f} ms")


async def main():
    with tempfile.TemporaryDirectory() as folder:
        async with Store(folder) as store:
            session = store.session("long", user="ann")
            ids = await fill(session)

            async def fork_unread(number):
                async with Store(folder) as other:
                    await other.session("long", user="ann").fork(f"cold-{number}")

            await report("fork", lambda n: session.fork(f"whole-{n}"))
            await report(
                "fork at the middle", lambda n: session.fork(f"half-{n}", before=ids[TURNS])
            )
            await report("fork in a store that was just opened", fork_unread)
            await report("rewind of one turn", lambda n: session.rewind(ids[-2 * (n + 1)]))


if __name__ == "__main__":
    asyncio.run(main())

"""The library's CPU time for `map(batch=True)`, at a usual size and ten times it.

    uv run python -m tests.bench.batches

The store is a folder. The batch APIs are the tests' stand-ins, whose own time is left out.
"""

import asyncio
import tempfile
import time

from multimodal_kit import Agent, Store
from tests.adapters.chat.test_batches import THREE, BatchApi, Place


class TimedApi(BatchApi):
    seconds = 0

    def handle(self, request):
        start = time.thread_time()
        try:
            return super().handle(request)
        finally:
            self.seconds += time.thread_time() - start


async def ms_an_input(fake, count):
    api, inputs = TimedApi(fake), [[f"Letter {number}"] for number in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        async with Store(folder) as store:
            agent, start = Agent(api.adapter, output_type=Place), time.process_time()
            rows = await agent.map("Where?", inputs, store=store, batch=True, progress=False)
            spent = time.process_time() - start - api.seconds
    assert [row["city"] for row in rows] == ["Lima"] * count
    return spent * 1e3 / count


async def main():
    for fake in THREE:
        await ms_an_input(fake, 2)  # imports are not timed
        for count in (200, 2000):
            print(
                f"{fake.__name__}, {count:,} inputs: {await ms_an_input(fake, count):.1f} ms each"
            )


if __name__ == "__main__":
    asyncio.run(main())

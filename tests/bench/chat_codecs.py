"""CPU time of each chat adapter on small and large inputs, with no network.

uv run python -m tests.bench.chat_codecs
"""

import asyncio
import json
import os
import time
import tracemalloc
from dataclasses import replace

import httpx

from multimodal_kit.messages import Attachment, GenerateRequest, ImagePart, Message
from tests.adapters.chat.fakes import FAKES, sse


class Sink(httpx.AsyncBaseTransport):
    """Throws the request away as it comes, and answers with `chunks`."""

    chunks = ()

    async def handle_async_request(self, request):
        async for _ in request.stream:
            pass
        return httpx.Response(200, content=self._body())

    async def _body(self):
        for chunk in self.chunks:
            yield chunk


async def cpu_ms(work, repeat):
    await work()
    start = time.process_time()
    for _ in range(repeat):
        await work()
    return (time.process_time() - start) * 1000 / repeat


async def longest_pause_ms(work):
    task, longest = asyncio.ensure_future(work()), 0
    while not task.done():
        start = time.thread_time()
        await asyncio.sleep(0)
        longest = max(longest, time.thread_time() - start)
    task.result()
    return longest * 1000


def history(count):
    speakers = Message.user, Message.assistant
    return GenerateRequest([speakers[n % 2]("Some words. " * 15) for n in range(count)])


async def measure(fake):
    sink = Sink()
    server = fake(http_client=httpx.AsyncClient(transport=sink), base_url="https://a.test/v1")
    adapter, figures = server.adapter, {}
    # A small cap, or else `generate` would stream underneath.
    adapter.capabilities = replace(adapter.capabilities, max_output_tokens=4096)
    sink.chunks = [json.dumps(server.answer("Hello.", [], False)).encode()]
    for count in (1, 199, 1999):
        request = history(count)
        figures[f"{count} messages, ms"] = await cpu_ms(lambda r=request: adapter.generate(r), 50)

    media = {str(n): Attachment(os.urandom(3_000_000), "image/jpeg") for n in range(4)}
    photos = GenerateRequest([Message.user(*(ImagePart(key=key) for key in media))], media)
    figures["12 MB of images, ms"] = await cpu_ms(lambda: adapter.generate(photos), 5)
    figures["  longest pause, ms"] = await longest_pause_ms(lambda: adapter.generate(photos))
    tracemalloc.start()
    await adapter.generate(photos)
    figures["  extra memory, MB"] = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()

    async def read():
        async for _ in adapter.stream(history(1)):
            pass

    for count in (2_000, 20_000):
        events = list(server.events("word", [], False))
        delta = next(e for e in events if any(f'"{w}"' in json.dumps(e) for w in ("w", "word")))
        at = events.index(delta)
        sink.chunks = [sse(*events[:at]), *[sse(delta)] * count, sse(*events[at:])]
        figures[f"a delta of {count}, us"] = await cpu_ms(read, 3) * 1000 / count
    return figures


async def main():
    columns = [await measure(fake) for fake in FAKES]
    print(" " * 24 + "".join(f"{fake.kind:>17}" for fake in FAKES))
    for name in columns[0]:
        print(f"{name:24}" + "".join(f"{column[name]:17.2f}" for column in columns))


if __name__ == "__main__":
    asyncio.run(main())

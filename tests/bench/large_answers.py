"""The longest time that a large answer keeps the event loop from its other tasks.

    uv run python -m tests.bench.large_answers [MEGABYTES]

The figure is the CPU time of all threads between two wake-ups of a 1 ms timer, so it includes a
thread that holds the GIL, and not other processes. It is the median of five calls.
"""

import asyncio
import json
import os
import sys
import time
from base64 import b64encode
from statistics import median

import httpx

from multimodal_kit import Attachment, GenerateRequest, Message, adapters
from tests.bench.chat_codecs import Sink
from tests.pictures import picture

ASK = GenerateRequest([Message.user("Go on.")])


class Socket(Sink):
    """Lets the loop run between chunks, as a socket does."""

    async def _body(self):
        for chunk in self.chunks:
            await asyncio.sleep(0)
            yield chunk


async def measure(name, kind, body, work, frame=b"%s", **options):
    sink, wire = Socket(), frame % json.dumps(body).encode()
    sink.chunks = [wire[at : at + 65536] for at in range(0, len(wire), 65536)]
    client = httpx.AsyncClient(transport=sink)
    adapter = kind("m", api_key="key", base_url="https://a.test/v1", http_client=client, **options)
    pauses, began = [], time.process_time()
    for _ in range(5):
        task, longest = asyncio.ensure_future(work(adapter)), 0
        while not task.done():
            start = time.process_time()
            await asyncio.sleep(0.001)
            longest = max(longest, time.process_time() - start)
        task.result()
        pauses.append(longest)
    total = (time.process_time() - began) / 5
    print(f"{name:36} pause {median(pauses) * 1000:4.0f} ms, of {total * 1000:4.0f} ms of CPU")


async def streamed(adapter):
    async for _ in adapter.stream(ASK):
        pass


def gemini(mime_type, data):
    parts = [{"inlineData": {"mimeType": mime_type, "data": data}}]
    return {"candidates": [{"content": {"parts": parts}, "finishReason": "STOP"}]}


def chat(**message):
    return {"choices": [{"message": message, "finish_reason": "stop"}]}


async def main(megabytes):
    data = b64encode(picture() + os.urandom(megabytes * 10**6)).decode()
    url = f"data:image/png;base64,{data}"
    pair = {"access_key": "a", "secret_key": "b", "poll_interval": 0}
    task = {"task_id": "1", "status": "done", "binary_data_base64": [data]}
    for name, kind, body, options in (
        ("OpenAIImages", adapters.OpenAIImages, {"data": [{"b64_json": data}]}, {}),
        ("Seedream, as a data: URL", adapters.Seedream, {"data": [{"url": url}]}, {}),
        ("GeminiImages", adapters.GeminiImages, gemini("image/png", data), {}),
        ("Jimeng", adapters.Jimeng, {"code": 10000, "data": task}, pair),
    ):
        await measure(name, kind, body, lambda made: made.generate_image("A cat."), **options)
    for name, kind, body in (
        ("OpenAIChat, image", adapters.OpenAIChat, chat(images=[{"image_url": {"url": url}}])),
        ("OpenAIChat, speech", adapters.OpenAIChat, chat(audio={"data": data})),
        ("Gemini, image", adapters.Gemini, gemini("image/png", data)),
        ("Gemini, speech", adapters.Gemini, gemini("audio/pcm", data)),
    ):
        await measure(name, kind, body, lambda model: model.generate(ASK))
        event = json.loads(json.dumps(body).replace('"message"', '"delta"'))
        await measure(f"{name}, streamed", kind, event, streamed, b"data: %s\n\n")

    word = {"symbols": [{"text": "a"}] * 5, "boundingBox": {"vertices": [{"x": 1, "y": 2}] * 4}}
    page = {"width": 9, "height": 9, "blocks": [{"paragraphs": [{"words": [word] * 10}]}] * 500}
    await measure(
        "CloudVision, 5,000 words",
        lambda _, **options: adapters.CloudVision(**options),
        {"responses": [{"fullTextAnnotation": {"pages": [page]}}]},
        lambda engine: engine.read(Attachment(picture(), "image/png")),
    )


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 20))

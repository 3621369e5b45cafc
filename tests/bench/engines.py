"""CPU time of image edits, OCR decoding, MCP and A2A, at a usual size and at ten times that.

    uv run python -m tests.bench.engines

The other party runs in this process, so for MCP and A2A its time is included.
"""

import asyncio
import random
import time

import httpx
from PIL import Image

from multimodal_kit import Agent, Asset, Attachment, Media, Store
from multimodal_kit.adapters import CloudVision, OpenAIImages
from multimodal_kit.agent.image_tools import image_tools
from multimodal_kit.interop import McpClient, McpServer, a2a_app, remote_agent
from multimodal_kit.testing import ScriptedModel, call
from tests.images.services import b64, saved
from tests.interop.hosting import ALICE, UPLOAD, authenticate, hosted, use
from tests.pictures import picture


async def timed(name, work):
    times = []
    for _ in range(3):
        start = time.process_time()
        await work()
        times.append(time.process_time() - start)
    print(f"{name:45} {min(times) * 1000:7.0f} ms")


async def turn(tools, step, *files):
    _, (result,) = await use(tools, step, media=[Media(data, label_only=True) for data in files])
    assert not result.is_error, result.text


def answering(body):
    content = httpx.Response(200, json=body).content
    transport = httpx.MockTransport(lambda request: httpx.Response(200, content=content))
    return {"api_key": "key", "http_client": httpx.AsyncClient(transport=transport)}


async def edit(size):
    grain = Image.frombytes("RGB", (400, 300), random.Random(1).randbytes(360_000))
    photo, mask = saved(grain.resize(size), "JPEG"), Image.new("L", size)
    mask.paste(255, (100, 100, 600, 600))
    mask = saved(mask)
    tools = image_tools(OpenAIImages("m", **answering({"data": [{"b64_json": b64(picture())}]})))
    step = call("edit_image", image=UPLOAD, mask="user_upload_002", prompt="x")
    await timed(f"edit with a mask, {size[0]}x{size[1]}", lambda: turn(tools, step, photo, mask))


async def read(count):
    word = {"symbols": [{"text": "a"}] * 5, "boundingBox": {"vertices": [{"x": 1, "y": 2}] * 4}}
    blocks = [{"paragraphs": [{"words": [word] * 10}]}] * (count // 10)
    page = {"width": 9, "height": 9, "blocks": blocks}
    engine = CloudVision(**answering({"responses": [{"fullTextAnnotation": {"pages": [page]}}]}))
    image = Attachment(picture(), "image/png")
    await timed(f"Cloud Vision, {count} words", lambda: engine.read(image))


async def echo(file: Asset) -> Asset:
    return file


async def exchange(megabytes):
    data = bytes(16) + random.Random(1).randbytes(megabytes * 2**20)
    mcp = McpServer(Store(), [echo]).http_app(authenticate=authenticate)
    async with hosted(lambda _: mcp) as url, McpClient(url, headers=ALICE) as client:
        step = call("echo", file=UPLOAD)
        await timed(f"MCP, {megabytes} MB each way", lambda: turn(client.tools, step, data))
    agent = Agent(ScriptedModel(f"[](asset:{UPLOAD})", repeat=True))
    card = {"name": "echo", "description": "Echoes.", "authenticate": authenticate}
    async with hosted(lambda url: a2a_app(agent, Store(), url=url, **card)) as url:
        tools = [await remote_agent(url, headers=ALICE)]
        step = call("ask_echo", message="x", files=[UPLOAD])
        await timed(f"A2A, {megabytes} MB each way", lambda: turn(tools, step, data))


async def main():
    for size in ((1280, 960), (4032, 3024)):
        await edit(size)
    for count in (500, 5000):
        await read(count)
    for megabytes in (0, 2, 20):
        await exchange(megabytes)


if __name__ == "__main__":
    asyncio.run(main())

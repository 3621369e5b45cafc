"""Ten edits of a photo through the endpoint and the plug-ins, and the time to line a history up.

uv run python -m tests.bench.front_ends [FOLDER]

FOLDER holds photo.jpg, and edit-0.png to edit-9.png, which stand for an image model's results. By
default they are those of the peers' benchmark, which takes scikit-image to make.
Upstream is a scripted server that counts bytes, and tokens by one estimate for every client: four
characters a token, and for an image its area over 750, once fitted into 1568 px and 1.15 MP.
"""

import asyncio
import io
import json
import re
import sys
import tempfile
import time
from base64 import b64decode
from collections import Counter
from pathlib import Path

import openai
import pydantic_ai
from PIL import Image
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router

from multimodal_kit import Agent, ImageAsset, Media, Store
from multimodal_kit.adapters import OpenAIChat
from multimodal_kit.interop import sync_openai_messages
from multimodal_kit.messages import AreaTokens
from tests.bench.peers.run import make_media
from tests.gateway.hosting import gateway
from tests.interop.hosting import hosted
from tests.interop.posting import answer, data_url, result, user
from tests.interop.test_plugins import LangChainChat, PydanticChat

FOLDER = Path(
    sys.argv[1] if sys.argv[1:] else Path(tempfile.gettempdir(), "multimodal-bench-media")
)
make_media(FOLDER)
counted = Counter()
PHOTO = (FOLDER / "photo.jpg").read_bytes()
ASKS = [("Please make a poster of this.", PHOTO)] + [("Please make the light warmer.",)] * 9
IMAGE, KEY = re.compile(r"data:image/\w+;base64,([^\"]+)"), re.compile(r"gen_v(\d+)_edit")


async def complete(request):
    raw = (await request.body()).decode()
    body, text = json.loads(raw), IMAGE.sub("", raw)
    sizes = [Image.open(io.BytesIO(b64decode(data))).size for data in IMAGE.findall(raw)]
    counted.update(bytes=len(raw), tokens=len(text) / 4 + sum(map(AreaTokens().count, sizes)))
    counted["requests"] += 1
    message = answer("Here is the result that you asked for. " * 5)
    if counted["requests"] % 2:
        newest = max(map(int, KEY.findall(text)), default=0)
        key = f"gen_v{newest}_edit" if newest else "user_upload_001"
        message = answer(None, f"call_{counted['requests']}", tool="edit")
        (tool,) = (it["function"] for it in body["tools"] if it["function"]["name"] == "edit")
        takes_key = "image" in tool["parameters"]["properties"]
        message["tool_calls"][0]["function"]["arguments"] = json.dumps(
            {"image": key} if takes_key else {}
        )
    head = {
        "id": f"r{counted['requests']}",
        "object": "chat.completion",
        "created": 1,
        "model": "m",
    }
    choice = {"index": 0, "finish_reason": "stop"}
    if not body.get("stream"):
        return JSONResponse({**head, "choices": [{**choice, "message": message}]})
    chunk = json.dumps({**head, "choices": [{**choice, "delta": message}]})
    return Response(f"data: {chunk}\n\ndata: [DONE]\n\n", media_type="text/event-stream")


def next_edit():
    return (FOLDER / f"edit-{counted['requests'] // 2}.png").read_bytes()


async def edit(image: ImageAsset) -> Media:
    """Edit an image."""
    return Media(next_edit())


def plain_edit(wrap):
    async def edit(image: str):
        """Edit an image."""
        return wrap(next_edit())

    return edit


def own_tool(*fields):
    parameters = {"type": "object", "properties": {name: {"type": "string"} for name in fields}}
    return {"type": "function", "function": {"name": "edit", "parameters": parameters}}


async def with_openai(url, tools):
    messages = []
    async with openai.AsyncOpenAI(base_url=url, api_key="alice") as client:
        for ask in ASKS:
            messages.append(user(*ask))
            while messages[-1]["role"] == "user":
                done = await client.chat.completions.create(
                    model="m", messages=messages, tools=tools
                )
                messages.append(done.choices[0].message.model_dump())
                for call in messages[-1]["tool_calls"] or ():
                    messages += [result(call["id"], "Done."), user("The result:", next_edit())]
    return messages


async def through_the_endpoint(url, *tools):
    model = OpenAIChat("scripted", base_url=url, api_key="none")
    app = gateway(Agent(model, tools=[] if tools else [edit]))
    async with hosted(lambda _: app) as address:
        await with_openai(f"{address}/v1", tools)


async def with_framework(chat):
    for ask in ASKS:
        await chat.say(*ask)


async def report(name, work, without=None):
    counted.clear()
    value = await work
    assert counted["requests"] == 20
    line = f"{name:<36}{counted['bytes'] / 1e6:8.1f} MB{counted['tokens']:10,.0f} tokens"
    ratios = [f"{without[unit] / counted[unit]:7.1f}x" for unit in ("bytes", "tokens") if without]
    print(line, *ratios, flush=True)
    return counted.copy(), value


async def main():
    routes = Router([Route("/chat/completions", complete, methods=["POST"])])
    async with hosted(lambda _: routes) as url:
        without, messages = await report("openai", with_openai(url, [own_tool("image")]))
        await report("  /v1, the tool on the server", through_the_endpoint(url), without)
        await report(
            "  /v1, the tool in the client", through_the_endpoint(url, own_tool("image")), without
        )
        await report(
            "  the same, if it takes no key", through_the_endpoint(url, own_tool()), without
        )
        for kind, wrap in [
            (PydanticChat, lambda data: pydantic_ai.BinaryContent(data, media_type="image/png")),
            (
                LangChainChat,
                lambda data: [{"type": "image_url", "image_url": {"url": data_url(data)}}],
            ),
        ]:
            without, _ = await report(
                kind.__name__, with_framework(kind(url, None, [plain_edit(wrap)]))
            )
            session = Store().session("c", user="alice")
            await report("  with MediaWindow", with_framework(kind(url, session, [edit])), without)
    session, times = Store().session("c", user="alice"), []
    await sync_openai_messages(session, messages)
    for _ in range(5):
        start = time.process_time()
        assert await sync_openai_messages(session, messages) == []
        times.append(time.process_time() - start)
    megabytes = len(json.dumps(messages)) / 1e6
    print(f"Lining up {megabytes:.0f} MB: {sorted(times)[2] * 1e3 / megabytes:.2f} ms of CPU a MB")


asyncio.run(main())

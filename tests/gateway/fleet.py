"""Gateway workers in processes of their own, and loads for them that check every answer.

Run as a module, this file is one worker. Its model is scripted.
"""

import asyncio
import hashlib
import json
import random
import resource
import subprocess
import sys
import time
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import aiohttp
import uvicorn
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route, Router

from multimodal_kit import Agent, Store
from multimodal_kit.cli.hosting import listening
from multimodal_kit.limits import MB
from multimodal_kit.testing import ScriptedModel
from tests.gateway.hosting import LOGO, UPLOAD, form, gateway, inline, key

WORDS, PAUSE = 100, 0.02


class Model(ScriptedModel):
    """Answers "crowd N" once N such turns are open in this worker, and all else with a count."""

    def __init__(self):
        super().__init__(self.answer, repeat=True)
        self.arrived, self.all_here = 0, asyncio.Event()

    async def answer(self, request):
        self.requests.clear()
        said = request.messages[-1].text.split()
        if said[0] != "crowd":
            return str(sum(message.role == "user" for message in request.messages))
        self.arrived += 1
        if self.arrived == int(said[1]):
            self.all_here.set()
        await asyncio.wait_for(self.all_here.wait(), 300)
        return " ".join([said[2]] * WORDS)

    async def stream(self, request):
        async for event in super().stream(request):
            yield event
            await asyncio.sleep(PAUSE)


async def work(store_arguments):
    async def figures(request):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        if (status := Path("/proc/self/status")).exists():  # the other counts the parent's too
            peak = int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024
        return JSONResponse({"cpu": time.process_time(), "peak_mb": peak})

    async with Store(**store_arguments) as store:
        app = Router([Route("/figures", figures), Mount("", gateway(Agent(Model()), store))])
        config = uvicorn.Config(app, log_level="warning", timeout_keep_alive=600)
        with listening("127.0.0.1", 0) as listener:
            print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
            await uvicorn.Server(config).serve([listener])


class Fleet:
    """Calls take the number of a worker, which wraps around."""

    def __init__(self, urls, http):
        self.urls, self.http = urls, http

    def call(self, worker, user, method, path, **options):
        url = self.urls[worker % len(self.urls)] + path
        return self.http.request(method, url, headers={"authorization": user}, **options)

    async def json(self, *call, **options):
        async with self.call(*call, **options) as response:
            return await response.json()

    async def say(self, worker, user, *parts, **fields):
        async with self.call(worker, user, "POST", "/stream", json=form(*parts, **fields)) as got:
            events = [json.loads(line) for line in (await got.read()).splitlines()]
        assert events[-1]["type"] == "turn_end", events[-1]
        return "".join(event["text"] for event in events if event["type"] == "text_delta")

    async def measured(self, work):
        async def figures():
            return [await self.json(n, "-", "GET", "/figures") for n in range(len(self.urls))]

        before, start = await figures(), time.perf_counter()
        await work
        seconds, after = time.perf_counter() - start, await figures()
        cpu = sum(new["cpu"] - old["cpu"] for old, new in zip(before, after, strict=True))
        peak = max(each["peak_mb"] for each in after)
        return f"{seconds:.1f} s, {cpu:.1f} s of workers' CPU, a worker's peak {peak:.0f} MB"


@asynccontextmanager
async def fleet(workers, store_arguments):
    command = [sys.executable, "-m", "tests.gateway.fleet", json.dumps(store_arguments)]
    options = {"stdout": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[2]}
    with ExitStack() as stack:
        started = [
            stack.enter_context(subprocess.Popen(command, **options)) for _ in range(workers)
        ]
        for process in started:
            stack.callback(process.kill)
        urls = [process.stdout.readline().strip() for process in started]
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            made = Fleet(urls, http)
            for worker in range(workers):
                await made.say(worker, "warming", "Hello", inline(LOGO))
            yield made


async def crowd(fleet, streams):
    """Each stream is another user's, and every tenth brings a picture."""

    async def one(n):
        pictures = [] if n % 10 else [inline(LOGO)]
        text = await fleet.say(n, f"u{n}", f"crowd {streams // len(fleet.urls)} w{n}", *pictures)
        assert text.split() == [f"w{n}"] * WORDS

    await asyncio.gather(*map(one, range(streams)))


async def shared_sessions(fleet, users, turns):
    """A conversation's turns go to both workers at once, and each must see all before it."""

    async def one(n):
        user = f"sharer{n}"
        link = await fleet.json(n, user, "POST", "/conversations/c/assets", data=LOGO)
        racing = (fleet.say(worker, user, "Count", key(UPLOAD)) for worker in range(turns))
        assert sorted(map(int, await asyncio.gather(*racing))) == [*range(1, turns + 1)]
        twice = (fleet.say(worker, user, "Count", idempotency_key="k") for worker in range(2))
        assert await asyncio.gather(*twice) == [str(turns + 1)] * 2
        messages = (await fleet.json(n + 1, user, "GET", "/conversations/c"))["messages"]
        assert [message["role"] for message in messages] == ["user", "assistant"] * (turns + 1)
        async with fleet.call(n + 1, "", "GET", link["url"]) as response:
            assert await response.read() == LOGO
        assert (await fleet.json(n, f"other{n}", "GET", "/conversations/c"))["messages"] == []
        await fleet.json(n, user, "DELETE", "/user")
        assert (await fleet.json(n + 1, user, "GET", "/conversations/c"))["messages"] == []
        assert (await fleet.json(n + 1, "", "GET", link["url"]))["code"] == "asset_not_found"

    await asyncio.gather(*map(one, range(users)))


async def large_file(fleet, megabytes):
    block = b"\0" + random.Random(0).randbytes(MB - 1)

    async def blocks():
        for _ in range(megabytes):
            yield block

    link = await fleet.json(0, "u", "POST", "/conversations/c/assets", data=blocks())
    digest = hashlib.sha256()
    async with fleet.call(0, "", "GET", link["url"]) as response:
        async for chunk in response.content.iter_any():
            digest.update(chunk)
    assert (digest.hexdigest(), megabytes * MB) == (link["asset"]["digest"], link["asset"]["size"])


if __name__ == "__main__":
    asyncio.run(work(json.loads(sys.argv[1])))

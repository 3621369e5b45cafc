"""Memory over 10,000 turns, and while a 1 GB file is added and read. Linux only.

python -m tests.bench.storage_memory [BACKEND ...]
"""

import asyncio
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from multimodal_kit import Agent, Capabilities, ContextPolicy, GenerateResponse, Message, Store


class Model:
    id, capabilities = "instant", Capabilities()

    async def generate(self, request):
        return GenerateResponse(Message.assistant("It is sunny."))


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


async def turns(store, each):
    agent, sizes = Agent(Model(), context_policy=ContextPolicy(max_input_tokens=4000)), []
    for number in range(1, 10_001):
        await agent.run(
            f"say {number}", session=store.session(f"{each}-{(number - 1) // each}", user="a")
        )
        if number in (1000, 4000, 7000, 10_000):
            sizes.append(megabytes("VmRSS"))
    return f"sessions of {each:,} turns: {sizes} MB after 1,000, 4,000, 7,000 and 10,000 turns"


async def large_file(store, path):
    started = time.monotonic()
    asset = await store.library("a").add(Path(path))
    added = time.monotonic()
    digest = await asset.process(lambda file: hashlib.file_digest(file, "sha256").hexdigest())
    assert digest == asset.digest
    return (
        f"1 GB added in {added - started:.1f} s and read in {time.monotonic() - added:.1f} s, "
        f"peak {megabytes('VmHWM')} MB"
    )


async def child(name, arguments, job, value):
    async with Store(**arguments) as store:
        print(f"{name}: {await globals()[job](store, value)}", flush=True)


def main(backends):
    from tests.storage.backends import arguments_for

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "large.bin")
        with path.open("wb") as file:
            file.writelines(b"\0" + os.urandom(2**20 - 1) for _ in range(1024))
        jobs = [(name, "large_file", str(path)) for name in backends]
        jobs += [(backends[0], "turns", each) for each in (10, 10_000)]
        for name, *job in jobs:
            with tempfile.TemporaryDirectory() as place:
                task = json.dumps([name, arguments_for(name, Path(place)), *job])
                subprocess.run([sys.executable, "-m", __spec__.name, "--child", task], check=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        asyncio.run(child(*json.loads(sys.argv[2])))
    else:
        main(sys.argv[1:] or ["folder", "encrypted folder", "servers", "encrypted servers"])

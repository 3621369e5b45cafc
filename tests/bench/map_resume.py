"""`agent.map` over 2,000 images, killed halfway and resumed.

uv run python -m tests.bench.map_resume
"""

import asyncio
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from multimodal_kit import Agent, Store
from multimodal_kit.testing import ScriptedModel
from tests.bench.stalls import longest_stall

IMAGES = 2000


async def work(folder, files):
    """Each call is written to a ledger, as a provider's bill would have it."""
    ledger = (folder / "calls").open("a", buffering=1)

    async def answer(request):
        model.requests.clear()
        ledger.write(request.messages[-1].text.split('"')[1] + "\n")
        await asyncio.sleep(0.01)
        return "a picture"

    model = ScriptedModel(answer, repeat=True)
    agent = Agent(model, store=Store(folder / "store"))
    async with longest_stall() as stalls:
        rows = await agent.map("Label it", files)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    good = sum(row["error"] is None for row in rows)
    print(f"{len(rows)} rows, {good} good; peak {peak:.0f} MB; {time.process_time():.0f} s of CPU")
    waits = sorted(wait * 1000 for wait in stalls.waits)
    print(
        f"the loop's waits: 99% under {waits[len(waits) * 99 // 100]:.0f} ms; "
        f"{sum(wait > 20 for wait in waits)} of {len(waits)} over 20 ms; longest {waits[-1]:.0f} ms"
    )


def main(folder):
    noise = Image.effect_noise((1024, 768), 20).convert("RGB")
    for number in range(IMAGES):
        noise.save(folder / f"{number}.jpg", comment=str(number))
    print(f"{sum(path.stat().st_size for path in folder.iterdir()) / 1e6:.0f} MB of images")
    calls, command = folder / "calls", [sys.executable, "-m", "tests.bench.map_resume", folder]
    calls.touch()
    first = subprocess.Popen(command)
    while len(calls.read_text().split()) < IMAGES / 2 and first.poll() is None:
        time.sleep(0.05)
    first.kill()
    first.wait()
    print(f"killed after {len(calls.read_text().split())} calls", flush=True)
    subprocess.run(command, check=True)
    made = calls.read_text().split()
    print(f"{len(made)} calls for {len(set(made))} images")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        job = Path(sys.argv[1])
        asyncio.run(work(job, sorted(job.glob("*.jpg"))))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(Path(temporary))

"""The gateway on uvicorn: many streams at once, two workers on one database, and a large file.

uv run python -m tests.bench.gateway

The model is scripted, and the workers are processes of their own.
"""

import asyncio
import tempfile
from pathlib import Path

from tests.gateway.fleet import crowd, fleet, large_file, shared_sessions
from tests.storage.backends import arguments_for


async def main():
    for title, workers, backend, run, sizes in [
        ("500 streams", 1, "memory", crowd, [500]),
        ("500 streams", 1, "folder", crowd, [500]),
        ("500 streams", 2, "encrypted servers", crowd, [500]),
        ("50 conversations of 10 racing turns", 2, "encrypted servers", shared_sessions, [50, 10]),
        ("500 MB up and down", 1, "encrypted folder", large_file, [500]),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            async with fleet(workers, arguments_for(backend, Path(folder))) as running:
                figures = await running.measured(run(running, *sizes))
        print(f"{title}, {workers} worker(s), {backend}: no error; {figures}", flush=True)


if __name__ == "__main__":
    asyncio.run(main())

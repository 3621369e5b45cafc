"""Many processes on shared sessions, and random kills, on each durable back end.

python -m tests.bench.storage_stress [--turns 4000] [--kills 200] [BACKEND ...]
"""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path

from tests.storage import crowd
from tests.storage.backends import arguments_for


async def main(backends, turns, kills):
    for name in backends:
        with tempfile.TemporaryDirectory() as folder:
            start = time.monotonic()
            await crowd.share_sessions(arguments_for(name, Path(folder, "a")), 8, turns, 100)
            print(
                f"{name}: 8 processes ran {turns:,} turns over 100 sessions in "
                f"{time.monotonic() - start:.0f} s; none lost, doubled or interleaved",
                flush=True,
            )
            writes, orphans = await crowd.kill_at_random(
                arguments_for(name, Path(folder, "b")), kills
            )
            print(
                f"{name}: {kills} kills lost none of {writes:,} acknowledged writes; "
                f"a sweep removed {orphans} orphans",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("backends", nargs="*", default=["folder", "servers"])
    parser.add_argument("--turns", type=int, default=4000)
    parser.add_argument("--kills", type=int, default=200)
    asyncio.run(main(**vars(parser.parse_args())))

"""1,000 streamed turns, each with a tool call and a backup, on a server that fails 30% of calls.

uv run python -m tests.bench.faults
"""

import asyncio

from tests.routing.faults import run_turns

if __name__ == "__main__":
    for outcome, count in sorted(asyncio.run(run_turns(sessions=50, turns_each=20)).items()):
        print(f"{outcome:<28}{count:>6}")

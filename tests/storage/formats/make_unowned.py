"""Writes `version1_unowned.zip`: stores with runs and jobs, under the owners that 0.1.0 gave them.

Run it as a module, with that release's `multimodal_kit` first on the path.
"""

import asyncio
import shutil
import tempfile
from pathlib import Path

from multimodal_kit import Agent, Media, Store
from multimodal_kit.testing import ScriptedModel
from tests.storage import servers
from tests.storage.formats.make import STORES, dump

LOOKS_LIKE_A_JOB = f"{'a' * 12}-{'b' * 32}"


def note(text):
    return Media(text.encode(), filename="note.txt")


async def fill(store):
    agent = Agent(ScriptedModel("Read.", repeat=True), store=store)
    await agent.run("A run", note("only the run's"), note("shared"))
    await agent.run("Mine", note("shared"), session=store.session("default", user="default"))
    await agent.run("Mine", session=store.session(LOOKS_LIKE_A_JOB, user="map"))
    for job in ("map", "alice"):
        await agent.map("Label", [note(f"a record of {job}")], job=job, progress=False)
    await agent.run("Mine", session=store.session("c" * 32, user="alice"))


async def main():
    with tempfile.TemporaryDirectory() as folder:
        for name, key in STORES.items():
            database = servers.postgres().new_database() if "postgres" in name else None
            async with Store(Path(folder, name), database=database, encryption_key=key) as store:
                await fill(store)
            if database:
                Path(folder, f"{name}.sql").write_text(dump(database))
        print(shutil.make_archive(str(Path(__file__).with_name("version1_unowned")), "zip", folder))


if __name__ == "__main__":
    asyncio.run(main())

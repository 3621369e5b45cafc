"""Saves stores in the current format, for test_formats.py: `python -m tests.storage.formats.make`.

Run it when the format's version changes, and never again for a version that has been released.
"""

import asyncio
import shutil
import tempfile
from pathlib import Path

from multimodal_kit import Agent, ImageAsset, Media, Store
from multimodal_kit.context import history
from multimodal_kit.storage.database import MIGRATIONS
from multimodal_kit.testing import ScriptedModel, call
from tests.pictures import picture
from tests.storage.backends import KEY


async def recolor(image: ImageAsset, color: str) -> Media:
    """Tint an image."""
    return Media(picture(color))


async def fill(store):
    """One of each kind of row, and of each kind of entry."""
    await store.library("team").add(picture("green"), key="asset_logo")
    session = store.session("chat", user="alice", library="team")
    model = ScriptedModel(call("recolor", image="user_upload_001", color="blue"), "It is blue.")
    upload = Media(picture(), filename="café.png")
    reply = await Agent(model, tools=[recolor]).run(
        "Make it blue", upload, session=session, idempotency_key="first"
    )
    await session.assets.delete((await session.assets.add(picture("black"))).key)
    await session.pin("asset_logo")
    await session.record(
        history.UnpinEntry(key="user_upload_001"),
        history.SummaryEntry(text="A red square.", end=1, keys=("user_upload_001",)),
        history.WindowEntry(model="other", budgets=(1000, 500), dropped=frozenset({(0, 0)})),
        history.RefusalEntry(model="other", keys=("user_upload_001",)),
        history.ApprovalEntry(),
        history.HeardEntry(trace_id=reply.trace_id, characters=100),
        history.UsageEntry(usage=reply.usage),
    )


async def main():
    with tempfile.TemporaryDirectory() as folder:
        for name, key in ("plain", None), ("encrypted", KEY):
            async with Store(Path(folder, name), encryption_key=key) as store:
                await fill(store)
        archive = Path(__file__).with_name(f"version{len(MIGRATIONS) + 1}")
        print(shutil.make_archive(str(archive), "zip", folder))


if __name__ == "__main__":
    asyncio.run(main())

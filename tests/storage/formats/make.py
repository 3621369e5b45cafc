"""Saves stores in the current format, for test_formats.py: `python -m tests.storage.formats.make`.

Run it when the format changes, and never again for a version that has been released. The archive
holds a store of each kind, with PostgreSQL's rows as a dump, and what was read back from each.
"""

import asyncio
import json
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from pydantic_core import to_jsonable_python

from multimodal_kit import (
    Agent,
    ContentFilterError,
    Deferred,
    ImageAsset,
    Media,
    Message,
    ReasoningPart,
    Store,
    tool,
)
from multimodal_kit.context import entries
from multimodal_kit.messages import Echo
from multimodal_kit.storage.schema import MIGRATIONS
from multimodal_kit.testing import ScriptedModel, call
from multimodal_kit.tracing import dump_trace
from tests.pictures import picture
from tests.storage import servers
from tests.storage.backends import KEY

STORES = {"plain": None, "encrypted": KEY, "postgres-plain": None, "postgres-encrypted": KEY}
"""The name of each saved store, and its encryption key."""


@tool(needs_approval=True)
async def pay(amount: int) -> str:
    """Pay a bill."""
    return f"Paid {amount}."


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
    await session.set_state("remote", "42")
    await session._record(
        entries.UnpinEntry(key="user_upload_001"),
        entries.SummaryEntry(text="A red square.", end=1, keys=("user_upload_001",)),
        entries.WindowEntry(model="other", budgets=(1000, 500), dropped=frozenset({(0, 0)})),
        entries.RefusalEntry(model="other", keys=("user_upload_001",)),
        entries.ApprovalEntry(),
        entries.HeardEntry(trace_id=reply.trace_id, characters=100),
        entries.UsageEntry(usage=reply.usage),
        entries.RecallEntry(row=0, messages=(entries.RecalledMessage(row=0, text="Make it blue"),)),
    )
    await branch(store, session)
    thought = ReasoningPart(text="Due.", echo=Echo(provider="scripted", data={"signature": "x"}))
    model = ScriptedModel(Message.assistant(thought, call("pay", amount=7)))
    bill, scan = Media(b"Total: 7", filename="bill.txt"), picture("white", (4000, 40))
    await Agent(model, tools=[pay]).run(
        "Pay", bill, scan, session=store.session("bill", user="bob")
    )


async def render(scene: str) -> str:
    """Render a scene."""
    raise Deferred("job-1")


async def branch(store, session):
    """A fork with a title, an alias, a rewound turn, a withdrawn message and a deferred call."""
    fork = await session.fork("branch")
    await fork.update(title="Blue", metadata={"pinned": True})
    await fork.assets.alias("final", "gen_v1_recolor")
    model = ScriptedModel("Gone.", ContentFilterError("No."), call("render", scene="sea"))
    agent = Agent(model, tools=[render])
    await agent.run("Take this back", picture("pink"), session=fork, idempotency_key="gone")
    await fork.rewind((await fork.messages())[-2].id)
    with suppress(ContentFilterError):
        await agent.run("Refused", session=fork)
    await agent.run("Put final beside", await fork.assets.get("asset_logo"), session=fork)


async def contents(store):
    """All that an application can read from the store, as JSON values."""
    found = {"logo": [asset.info for asset in await store.library("team").list()]}
    for summary in (await store.maintenance.sessions()).items:
        session = store.session(summary.id, user=summary.user)
        assets = await session.assets.list()
        found[summary.id] = {
            "summary": summary,
            "messages": await session.messages(),
            "pending": await session.pending(),
            "deferred": await session.deferred(),
            "aliases": await session.assets.aliases(),
            "withdrawn": [row.withdrawn for row in (await session.history()).rows],
            "usage": await session.usage(),
            "assets": [asset.info for asset in assets],
            "bytes": [(await asset.read()).hex() for asset in assets],
            "traces": [json.loads(dump_trace(t)) for t in await store.traces.list(session=session)],
        }
    return to_jsonable_python(found)


def dump(database):
    """As plain SQL, without the lines that only psql understands."""
    command = [servers.program("pg_dump"), "--column-inserts", "--no-owner", database]
    lines = subprocess.check_output(command, text=True).splitlines()
    return "\n".join(line for line in lines if not line.startswith("\\"))


async def main():
    with tempfile.TemporaryDirectory() as folder:
        for name, key in STORES.items():
            database = servers.postgres().new_database() if "postgres" in name else None
            async with Store(Path(folder, name), database=database, encryption_key=key) as store:
                await fill(store)
                Path(folder, f"{name}.json").write_text(json.dumps(await contents(store)))
            if database:
                Path(folder, f"{name}.sql").write_text(dump(database))
        archive = Path(__file__).with_name(f"version{len(MIGRATIONS) + 1}")
        print(shutil.make_archive(str(archive), "zip", folder))


if __name__ == "__main__":
    asyncio.run(main())

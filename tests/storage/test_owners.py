import os
import zipfile

import httpx
import pytest

from multimodal_kit import Agent, Asset, Media, Store
from multimodal_kit.testing import ScriptedModel, call
from multimodal_kit.web import EVERYONE, Access, Gateway, Viewer


async def owners(store):
    return {summary.user for summary in (await store.maintenance.sessions()).items}


async def test_no_login_reaches_a_run_or_a_job_and_each_can_be_erased(store):
    agent = Agent(ScriptedModel("ok", repeat=True), store=store)
    session = (await agent.run("A secret")).session
    assert len(await store.session(session.id, user=session.user).messages()) == 2
    for job in ("map", "j" * 512):
        await agent.map("Label", [["a record"]], job=job)
    app = Gateway(agent, store, authenticate=lambda r: r.query_params["as"], secret=os.urandom(32))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://x") as client:
        for login in ("default", "map", "j" * 512):
            page = await client.get("/conversations", params={"as": login})
            assert page.json()["conversations"] == []
            await store.delete_user(login)
        for login in await owners(store):
            assert (await client.get("/conversations", params={"as": login})).status_code == 403
    assert len(await owners(store)) == 3
    await store.delete_job()
    await store.delete_job("j" * 512)
    assert await owners(store) == {session.user}
    await store.delete_runs()
    assert await owners(store) == set()


@pytest.mark.parametrize("session", [None, "c"])
@pytest.mark.parametrize("how", ["run", "run_sync", "map"])
async def test_what_a_tool_gives_to_another_agent_is_exported_and_erased_with_its_caller(
    tmp_path, how, session
):
    store = Store(tmp_path / "store")
    helper = Agent(ScriptedModel("A passport.", repeat=True), store=store)

    async def run(file: Asset):
        await helper.run("Describe", file)

    def run_sync(file: Asset):
        helper.run_sync("Describe", file)

    async def map(file: Asset):
        await helper.map("Describe", [file])

    agent = Agent(
        ScriptedModel(call(how, file="user_upload_001"), "Done."), tools=[run, run_sync, map]
    )
    await agent.run(
        "Check", Media(b"Passport 0123", filename="p.txt"), session=store.session("c", user="alice")
    )
    assert len((await store.maintenance.sessions(user="alice")).items) == 1
    await store.maintenance.export(tmp_path / "out.zip", user="alice", session=session)
    with zipfile.ZipFile(tmp_path / "out.zip") as archive:
        assert b"A passport." in archive.read("sessions/2/session.json")
    erasing = (
        store.session(session, user="alice").delete() if session else store.delete_user("alice")
    )
    assert (await erasing).assets == 2
    assert await owners(store) == set()
    assert not any(path.is_file() for path in (tmp_path / "store" / "blobs").rglob("*"))


async def test_the_viewer_shows_a_run_only_to_someone_who_may_see_everyone():
    store = Store()
    session = (await Agent(ScriptedModel("A secret."), store=store).run("Hi")).session
    for user, shown in (EVERYONE, True), ("default", False), (session.user, False):
        app = Viewer(store, access=lambda request, user=user: Access(user))
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            wanted = {"user": session.user, "session": session.id}
            assert (
                "A secret." in (await client.get("http://x/session", params=wanted)).text
            ) == shown

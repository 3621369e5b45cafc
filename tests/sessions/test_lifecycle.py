import asyncio
import json
import random
import threading
import zipfile
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from multimodal_kit import (
    Agent,
    Asset,
    AssetNotFoundError,
    BeforeTool,
    ConfigurationError,
    GenerateResponse,
    LimitError,
    Limits,
    Media,
    Message,
    ProviderError,
    RefusedError,
    Store,
    Usage,
)
from multimodal_kit.assets import Derived
from multimodal_kit.context.entries import SummaryEntry
from multimodal_kit.protocols import ProviderFile
from multimodal_kit.testing import ScriptedModel, call
from multimodal_kit.tracing import Trace, dump_trace
from tests.pictures import last_result, numbered, picture
from tests.storage.backends import on


@pytest.fixture
def session(store):
    return store.session("chat", user="alice")


async def stored_traces(store):
    return b"".join(map(dump_trace, await store.traces.list())).decode()


async def parse(file: Asset):
    """Read a file."""
    raise ValueError(f"{file.filename} says DIAGNOSIS")


async def test_no_choice_of_ids_reaches_anothers_data(store):
    names = [("a", "b/c"), ("a/b", "c"), ("..", ".."), ("A", "b/c"), ("a ", "b/c"), ("%", "_")]
    names += [("é", "x"), ("e\u0301", "x"), ("'; --", "?"), ("😀" * 512, "😀" * 512)]
    for number, (user, id) in enumerate(names):
        session = store.session(id, user=user)
        await session.append(Message.user(str(number), await session.assets.add(numbered(number))))
    await store.delete_user("%")
    for number, (user, id) in enumerate(names):
        session = store.session(id, user=user)
        files = [await asset.read() for asset in await session.assets.list()]
        assert files == ([] if user == "%" else [numbered(number)])
        assert await session.assets.find(["../user_upload_001", "%", "a\0"]) == {}
    listed = {(s.user, s.id) for s in (await store.maintenance.sessions()).items}
    assert listed == set(names) - {("%", "_")}


@on("memory")
async def test_a_hook_decides_which_tool_may_read_which_asset(session):
    def rule(event):
        if isinstance(event, BeforeTool) and any(a.metadata.get("private") for a in event.assets):
            raise RefusedError("That file may not leave.")

    model = ScriptedModel(call("parse", file="user_upload_001"), "I may not.")
    media = Media(picture(), metadata={"private": True})
    await Agent(model, tools=[parse], hooks=[rule]).run("Parse it", media, session=session)
    assert last_result(model.requests[1]).text == "That file may not leave."


@pytest.mark.parametrize("key", ["scan", "asset_scan"])
async def test_deleting_an_asset_takes_its_name_and_errors_out_of_traces(store, key):
    session = store.session("chat", user="alice", library="team")
    home = session.assets.home_of(key)
    await home.add(Media(picture(), filename="biopsy.png"), key=key)
    agent = Agent(
        ScriptedModel(call("parse", file=key), "No.", ProviderError("unrelated")), tools=[parse]
    )
    reply = await agent.run("Parse it", session=session)
    with pytest.raises(ProviderError):
        await agent.run("Other", session=store.session("other", user="alice", library="team"))
    assert "biopsy.png says DIAGNOSIS" in await stored_traces(store)
    await home.delete(key)
    kept = await stored_traces(store)
    assert ("biopsy" in kept, "DIAGNOSIS" in kept, "unrelated" in kept) == (False, False, True)
    (tool,) = [s for s in (await store.traces.get(reply.trace_id)).spans if s.kind == "tool"]
    assert (tool.name, tool.status, tool.attributes["assets"]) == ("parse", "error", [key])


async def test_media_of_one_turn_goes_when_it_ends_however_it_ends(store, session):
    def media():
        return Media(picture(), filename="biopsy.png", this_turn_only=True)

    model = ScriptedModel(
        call("parse", file="user_upload_001"), "Seen.", ProviderError("down"), "Gone."
    )
    agent = Agent(model, tools=[parse])
    await agent.run("Look", media(), session=session)
    with pytest.raises(ProviderError):
        await agent.run("Look", media(), session=session)
    await agent.run("And now?", session=session)
    assert [len(request.media) for request in model.requests] == [1, 1, 1, 0]
    assert (await store.maintenance.holdings("alice")).files == 0
    assert "biopsy" not in await stored_traces(store)
    with pytest.raises(ConfigurationError, match="needs a turn"):
        await session.assets.add(media())


async def test_a_summary_of_an_asset_that_was_deleted_meanwhile_is_not_kept(session):
    asset = await session.assets.add(picture())
    await session.append(Message.user("Look", asset))
    await session.assets.delete(asset.key)
    await session._record(SummaryEntry(text="It showed a secret.", end=1, keys=(asset.key,)))
    assert (await session.history()).summary is None
    assert len(await session.messages()) == 1


async def test_a_turn_goes_on_when_its_tool_deletes_an_asset_that_was_summarised(session):
    async def forget(file: Asset):
        """Delete a file."""
        await session.assets.delete(file.key)

    asset = await session.assets.add(picture())
    await session.append(Message.user("Look", asset))
    await session._record(SummaryEntry(text="It showed a secret.", end=1, keys=(asset.key,)))
    model = ScriptedModel(call("forget", file=asset.key), "Forgotten.")
    assert (
        await Agent(model, tools=[forget]).run("Forget it", session=session)
    ).text == "Forgotten."
    assert (await session.history()).summary is None


async def test_a_quota_counts_each_users_distinct_files(backend):
    store = backend.open(limits=Limits(max_user_bytes=2500))
    files = [bytes([0, n]) * 500 for n in range(6)]
    adding = [store.session(str(n), user="alice").assets.add(f) for n, f in enumerate(files)]
    results = await asyncio.gather(*adding, return_exceptions=True)
    kept = [result for result in results if isinstance(result, Asset)]
    refused = [str(result) for result in results if isinstance(result, LimitError)]
    assert (len(kept), len(refused)) == (2, 4)
    assert "Limits.max_user_bytes" in refused[0]
    await store.library("alice").add(await kept[0].read())
    await store.library("bob").add(files[0])
    await kept[1].registry.delete(kept[1].key)
    await store.library("alice").add(bytes(1500))
    held = await store.maintenance.holdings("alice")
    assert (held.files, held.bytes) == (2, 2500)
    assert backend.name == "memory" or len(backend.blobs()) == 3


async def test_a_sweep_erases_what_has_expired_and_spares_what_is_in_use(backend):
    store = backend.open(limits=Limits(session_retention=0))
    idle, busy = (store.session(id, user="alice") for id in ("idle", "busy"))
    await idle.append(Message.user("old", await idle.assets.add(numbered(1))))
    lasting = await store.library("alice").add(Media(numbered(2), expires_in=timedelta(days=1)))
    await store.library("alice").add(Media(numbered(3), expires_in=-1))
    async with busy.turn():
        await busy.append(Message.user("now"))
        swept = await store.maintenance.sweep()
    assert (swept.assets, swept.sessions) == (2, 1)
    assert (await idle.messages(), len(await busy.messages())) == ([], 1)
    assert await lasting.read() == numbered(2)
    assert backend.name == "memory" or len(backend.blobs()) == 1


async def test_retention_needs_no_scheduler(backend, monkeypatch):
    monkeypatch.setattr("multimodal_kit.sessions._expiry._INTERVAL", -1)
    store = backend.open(limits=Limits(trace_retention=0))
    reply = await Agent(ScriptedModel("Hello."), store=store).run("Hi")
    assert (await store.traces.list(), len(await reply.session.messages())) == ([], 2)


async def test_a_providers_copy_waits_until_an_adapter_can_remove_it(store, session):
    class Host:
        account, down = "provider:1", True

        async def delete_file(self, file):
            if self.down:
                raise ProviderError("down")

    host, asset = Host(), await session.assets.add(picture())
    file = ProviderFile(account=host.account, id="file-1")
    await asset.uploads("original").put(host, file)
    assert (await session.delete()).pending == [file]
    working = Host()
    working.down = False
    assert await store.maintenance.remove_uploads(working) == []
    assert await store.maintenance.remove_uploads() == []


async def test_traces_and_sessions_are_listed_with_figures_filters_and_pages(store):
    usage = Usage(input_tokens=10, output_tokens=2, cost=Decimal("0.000125"))
    paid = ScriptedModel(
        GenerateResponse(Message.assistant("Yes."), usage=usage), id="paid", repeat=True
    )
    ids = []
    for user, id, media in [("alice", "a", []), ("alice", "a", [picture()]), ("bob", "b", [])]:
        reply = await Agent(paid).run("Hi", *media, session=store.session(id, user=user))
        ids.append(reply.trace_id)
    with pytest.raises(ProviderError) as failed:
        await Agent(ScriptedModel(ProviderError("down"))).run(
            "Hi", session=store.session("c", user="bob")
        )
    ids.append(failed.value.trace_id)

    async def found(**filters):
        return [ids.index(row.id) for row in (await store.traces.summaries(**filters)).items]

    first = await store.traces.summaries(limit=3)
    assert (await found(limit=3), await found(after=first.next)) == ([3, 2, 1], [0])
    assert (await store.traces.summaries(limit=4)).next is None
    assert await found(user="bob") == [3, 2]
    assert await found(session=store.session("a", user="alice")) == [1, 0]
    assert (await found(status="error"), await found(model="paid", user="bob")) == ([3], [2])
    assert (await found(kinds=["image", "audio"]), await found(kinds=["video"])) == ([1], [])
    day = datetime.now(UTC) - timedelta(days=1)
    assert (await found(since=day), await found(until=day)) == ([3, 2, 1, 0], [])
    row = first.items[2]
    assert (row.user, row.session_id, row.kinds, row.cost) == ("alice", "a", ("image",), usage.cost)
    assert await store.traces.get(row.id, user="bob") is None

    await store.library("alice").add(picture())
    page = await store.maintenance.sessions(limit=2)
    assert [(s.id, s.status) for s in page.items] == [("c", "error"), ("b", "ok")]
    (last,) = (await store.maintenance.sessions(after=page.next)).items
    assert (last.turns, last.input_tokens, last.cost, last.busy) == (2, 20, 2 * usage.cost, False)
    assert (await store.maintenance.sessions(kinds=["image"])).items == [last]
    with pytest.raises(ConfigurationError, match="next"):
        await store.traces.summaries(after="nonsense")


async def test_a_trace_beside_the_turns_is_kept_only_while_its_session_is(store, session):
    trace = Trace(request_id="call", session_id=session.id, user=session.user)
    trace.start("exchange", "voice").end()
    await store.traces.save(session, trace)
    assert await store.traces.list() == []
    await session.append(Message.user("Hi"))
    await store.traces.save(session, trace)
    assert (await store.traces.get(trace.id)).spans[0].kind == "voice"


async def test_an_export_holds_a_users_data_and_nobody_elses(store, tmp_path):
    async def transcript():
        return Derived(text="what was said")

    agent, path = Agent(ScriptedModel("Seen.", repeat=True)), tmp_path / "alice.zip"
    for user, id in ("alice", "../one"), ("alice", "two"), ("bob", "three"):
        await agent.run(f"from {user}", numbered(len(id)), session=store.session(id, user=user))
    await (await store.library("alice").add(picture())).derive("reading", transcript)
    await store.maintenance.export(path, user="alice")
    with zipfile.ZipFile(path) as archive:
        folders = json.loads(archive.read("index.json"))["sessions"]
        record = json.loads(archive.read(f"{folders['../one']}/session.json"))
        (asset,) = json.loads(archive.read(f"{folders['../one']}/assets.json"))
        assert (list(folders), archive.read(asset["file"])) == (["../one", "two"], numbered(6))
        assert b"what was said" in archive.read("library/assets.json")
    assert [Message.model_validate(m).text for m in record["messages"]] == ["from alice", "Seen."]
    assert (len(record["traces"]), path.stat().st_mode & 0o077) == (1, 0)
    await store.maintenance.export(path, user="alice", session="two")
    with zipfile.ZipFile(path) as archive:
        assert len(archive.namelist()) == 4
    with pytest.raises(ConfigurationError, match="no session 'three'"):
        await store.maintenance.export(path, user="alice", session="three")


async def test_a_copy_there_and_back_carries_on_where_the_original_was(store, tmp_path):
    original = Store()
    session, model = original.session("chat", user="alice"), ScriptedModel("Seen.", repeat=True)
    await Agent(model).run("Look", picture(), picture("blue"), session=session)
    await session.assets.delete("user_upload_002")
    await session.append(*(Message.user(str(number)) for number in range(450)))
    await original.maintenance.copy_to(store)
    async with Store(tmp_path / "again", encryption_key=bytes(32)) as again:
        assert (await store.maintenance.copy_to(again)).damaged == 0
        copied = again.session("chat", user="alice")
        assert await copied.messages() == await session.messages()
        assert await stored_traces(again) == await stored_traces(original)
        assert (await again.maintenance.sweep(grace=0)).orphans == 0
        assert await again.maintenance.check() == []
        assert (await copied.assets.add(numbered(1))).key == "user_upload_003"
        with pytest.raises(AssetNotFoundError, match="deleted"):
            await copied.assets.get("user_upload_002")
        with pytest.raises(ConfigurationError, match="empty"):
            await store.maintenance.copy_to(again)
    with pytest.raises(ConfigurationError, match="itself"):
        await store.maintenance.copy_to(store)


@on("memory", "encrypted folder")
async def test_turns_go_on_while_their_store_is_copied(store, session, monkeypatch):
    target, copying, answered = Store(), threading.Event(), threading.Event()
    put, waited = target.backend.blobs.put, []

    def slowly(*arguments):
        copying.set()
        waited.append(answered.wait(20))
        return put(*arguments)

    monkeypatch.setattr(target.backend.blobs, "put", slowly)
    await session.append(Message.user("Before", await session.assets.add(picture())))
    copy = asyncio.create_task(store.maintenance.copy_to(target))
    await asyncio.to_thread(copying.wait, 20)
    await session.append(Message.user("Meanwhile"))
    answered.set()
    await copy
    assert waited == [True]
    assert [m.text for m in await target.session("chat", user="alice").messages()] == ["Before"]


@on("memory")
async def test_erasing_many_assets_scrubs_just_the_traces_that_name_one(store):
    chance, session = random.Random(7), store.session("chat", user="alice", library="team")

    def word(least, most):
        return "".join(chance.choices('ab(|."é', k=chance.randint(least, most)))

    names = [f"~{word(2, 5)}" for _ in range(60)] + [f"~{'z' * n}y" for n in range(40)]
    await store.library("team").add_all([Media(b"\0", filename=name) for name in names])
    errors = [f"{word(0, 3)}~{word(2, 6)}" for _ in range(200)] + [names[-1], names[-1][:-1]]
    for text in errors:
        async with session.turn() as turn:
            turn.span.attributes["note"] = text
    await store.delete_user("team")
    notes = [t.spans[0].attributes["note"] for t in await store.traces.list(limit=len(errors))]
    expected = ["[erased]" if any(name in text for name in names) else text for text in errors]
    assert sorted(notes) == sorted(expected)
    assert 20 < notes.count("[erased]") < 180

"""Rewinds, forks, aliases and titles, on every back end."""

import asyncio
import json
from zipfile import ZipFile

import pytest

from multimodal_kit import (
    Agent,
    AssetKeyError,
    AssetNotFoundError,
    ConfigurationError,
    ContextPolicy,
    HistoryError,
    ImageAsset,
    LimitError,
    Media,
    Message,
    ProviderError,
    SessionBusyError,
    Store,
    media,
    tool,
)
from multimodal_kit.testing import ScriptedModel, call
from tests.media.fixtures import tone
from tests.pictures import last_result, numbered, picture, text_of
from tests.storage.backends import LASTING, on

FIRST, SECOND = "user_upload_001", "user_upload_002"


@pytest.fixture
def session(store):
    return store.session("chat", user="alice", library="team")


async def tint(image: ImageAsset, color: str) -> Media:
    """Tint an image."""
    return Media(picture(color), alias="final")


@tool(needs_approval=True)
async def publish(image: ImageAsset, name: str) -> str:
    """Publish an image."""
    return f"{image.key} as {name}"


async def say(session, *prompt, script=("ok",), options=None, **run):
    model = ScriptedModel(*script)
    agent = Agent(model, tools=[tint, publish], **options or {})
    await agent.run(list(prompt) or None, session=session, **run)
    return model.requests[-1]


async def tinted(session, color, *prompt, **run):
    script = call("tint", image=FIRST, color=color), f"It is {color}."
    return await say(session, f"Make it {color}", *prompt, script=script, **run)


async def texts(session):
    return [message.text for message in await session.messages()]


async def keys(session):
    return [asset.key for asset in await session.assets.list()]


async def test_a_rewind_takes_back_messages_assets_and_aliases_but_not_keys_or_cost(session):
    await tinted(session, "blue", picture())
    await tinted(session, "green", picture("pink"), idempotency_key="second")
    before, spent = await session.messages(), await session.usage()
    await session.rewind(before[4].id)
    assert await session.messages() == before[:4]
    assert await keys(session) == [FIRST, "gen_v1_tint"]
    assert await session.assets.aliases() == {"final": "gen_v1_tint"}
    assert not (await session.search("green")).hits
    assert await session.usage() == spent
    with pytest.raises(HistoryError, match="rewind has removed"):
        await tinted(session, "green", idempotency_key="second")
    with pytest.raises(HistoryError, match="no message"):
        await session.rewind(before[4].id)
    with pytest.raises(HistoryError, match="no message"):
        await session.rewind(Message.user("never stored").id)
    request = await tinted(session, "black", picture("white"))
    assert "green" not in text_of(request)
    assert await keys(session) == [FIRST, "gen_v1_tint", "user_upload_003", "gen_v3_tint"]


async def test_regenerating_and_editing_store_the_upload_once(session):
    await say(session, "What is this?", picture(), script=["A square."])
    await session.rewind((await session.messages())[-1].id)
    assert list((await say(session, script=["A red square."])).media) == [FIRST]
    assert await texts(session) == ["What is this?", "A red square."]
    await session.rewind((await session.messages())[0].id)
    assert (await keys(session), (await session.info()).title) == ([], "")
    await say(session, "What colour?", await session.assets.get(FIRST))
    assert (await keys(session), (await session.info()).title) == ([FIRST], "What colour?")


async def test_an_erasure_spares_the_files_that_the_session_had_before(session):
    await session.assets.add(picture(), key="brief")
    await say(session, "Look", picture("blue"), script=[call("view_asset", key="brief"), "ok"])
    await session.rewind((await session.messages())[0].id)
    await session.assets.add(picture("pink"), key="later")
    await say(session, "Hello")
    assert (await session.rewind((await session.messages())[0].id, erase=True)).assets == 1
    assert await keys(session) == ["brief", "later"]


@on(*LASTING)
async def test_another_process_sees_the_same_ids_and_follows_a_rewind(backend, session):
    other = backend.open().session("chat", user="alice")
    await say(session, "one")
    await say(session, "two")
    assert await other.messages() == await session.messages()
    await other.rewind((await other.messages())[2].id)
    assert text_of(await say(session, "three")) == "one\nok\nthree"


@on("folder", "servers")
async def test_an_erasing_rewind_leaves_nothing_of_its_messages(backend, store, session):
    await say(session, "harmless")
    await say(session, "my zebra diagnosis", Media(b"walrus", filename="a.txt"), script=["okapi"])
    await session.rewind((await session.messages())[2].id)
    await say(session, "my zebra again", script=["narwhal"], idempotency_key="k")
    spent = await session.usage()
    erased = await session.rewind((await session.messages())[2].id, erase=True)
    assert (erased.assets, await texts(session)) == (1, ["harmless", "ok"])
    assert (await session.usage(), len(await store.traces.list(session=session))) == (spent, 1)
    raw = backend.raw()
    assert [word for word in (b"zebra", b"walrus", b"okapi", b"narwhal") if word in raw] == []
    await session.rewind((await session.messages())[0].id, erase=True)
    assert b"harmless" not in backend.raw()


async def test_what_was_summarised_or_recalled_after_the_cut_goes_with_it(session):
    summarizer = ScriptedModel(lambda request: text_of(request)[-300:], repeat=True)
    options = {"context_policy": ContextPolicy(max_input_tokens=1200, summarizer=summarizer)}
    await say(session, "Hello", options=options)
    for number in range(14):
        await say(session, f"The giraffe is {number}. " * 20, options=options)
    await say(session, "Which giraffe?", options=options)
    assert (await session.history()).summary
    cut = (await session.messages())[2].id
    fork = await session.fork("fork", before=cut)
    await session.rewind(cut)
    for each in (session, fork):
        assert (
            text_of(await say(each, "Which giraffe?", options=options))
            == "Hello\nok\nWhich giraffe?"
        )


async def test_a_fork_shares_bytes_and_outlives_its_source(store, session):
    await tinted(session, "blue", Media(picture(), expires_in=3600), idempotency_key="k")
    await tinted(session, "green", picture("pink"))
    messages, held = await session.messages(), await store.maintenance.holdings("alice")
    fork = await session.fork("fork", before=messages[4].id)
    assert await store.maintenance.holdings("alice") == held
    assert await fork.messages() == messages[:4]
    assert [a.info for a in await fork.assets.list()] == [
        a.info for a in await session.assets.list()
    ][:2]
    assert await fork.assets.aliases() == {"final": "gen_v1_tint"}
    assert ((await fork.info()).forked_from, (await fork.usage()).total_tokens) == ("chat", 0)
    with pytest.raises(HistoryError, match="already"):
        await session.fork("fork")
    assert (await session.assets.delete(SECOND)).forks == []
    assert (await session.assets.delete(FIRST)).forks == ["fork"]
    assert (await session.delete()).forks == ["fork"]
    assert await (await fork.assets.get(FIRST)).read() == picture()
    await tinted(fork, "black", idempotency_key="k")
    assert (await keys(fork))[-1] == "gen_v3_tint"
    assert await store.maintenance.check() == []
    assert (await fork.delete()).forks == []
    assert (await store.maintenance.holdings("alice")).files == 0


async def test_pending_calls_stay_with_the_source_and_a_rewind_cancels_them(session):
    await say(session, "Go", picture(), script=[call("publish", image=FIRST, name="a")])
    fork, (waiting,) = await session.fork("fork"), await session.pending()
    assert await fork.pending() == []
    assert last_result(await say(fork)).text.startswith("interrupted")
    await session.rewind((await session.messages())[1].id)
    with pytest.raises(HistoryError):
        await Agent(ScriptedModel(), tools=[publish]).resume(session, {waiting.id: True})


async def test_an_upload_that_ended_a_pause_goes_with_its_message(session):
    await say(session, "Go", picture(), script=[call("publish", image=FIRST, name="a")])
    await say(session, "No, this one", picture("blue"))
    await session.rewind((await session.messages())[-2].id)
    assert await keys(session) == [FIRST]


async def test_an_export_has_titles_aliases_and_what_was_rewound(store, session, tmp_path):
    await tinted(session, "blue", picture())
    await say(session, "Never mind", picture("pink"))
    await session.rewind((await session.messages())[4].id)
    await store.maintenance.export(tmp_path / "out.zip", user="alice")
    with ZipFile(tmp_path / "out.zip") as archive:
        found = {
            n: json.loads(archive.read(f"sessions/1/{n}.json")) for n in ("session", "aliases")
        }
        assert f"sessions/1/media/{SECOND}.png" in archive.namelist()
    assert (found["session"]["title"], len(found["session"]["rewound_messages"])) == (
        "Make it blue",
        2,
    )
    assert found["aliases"] == {"final": "gen_v1_tint"}


async def test_titles_and_metadata_are_listed(store, session):
    assert await session.info() is None
    await say(session, "Please   design\na poster " + "for spring " * 20)
    default = (await session.info()).title
    assert default == "Please design a poster for spring for spring for spring for…"
    await session.update(title="Spring\0 poster", metadata={"pinned": True})
    await session.update(metadata={"pinned": False})
    (listed,) = (await store.maintenance.sessions()).items
    assert (listed.title, listed.metadata) == ("Spring\0 poster", {"pinned": False})
    await session.update(title="")
    assert (await session.info()).title == default
    with pytest.raises(LimitError, match="1,000"):
        await session.update(title="x" * 1001)
    with pytest.raises(ConfigurationError, match="JSON"):
        await session.update(metadata={"a": object()})


async def test_an_alias_brings_back_an_asset_that_a_rewind_removed(session):
    await tinted(session, "blue", picture())
    await session.rewind((await session.messages())[0].id)
    await session.assets.alias("kept", "gen_v1_tint")
    assert await keys(session) == ["gen_v1_tint"]
    assert (await (await session.fork("draft")).assets.get("kept")).key == "gen_v1_tint"


async def test_an_alias_moves_and_history_keeps_the_key_that_it_stood_for(session):
    await tinted(session, "blue", picture())
    assert "[final is gen_v2_tint]" in last_result(await tinted(session, "green")).text
    asked = call("publish", image="final", name="final")
    assert "[final is gen_v2_tint]" in text_of(await say(session, "Publish final", script=[asked]))
    await session.assets.alias("final", "gen_v1_tint")
    (waiting,) = await session.pending()
    assert waiting.arguments == {"image": "gen_v2_tint", "name": "final"}
    model = ScriptedModel("See ![](asset:final)")
    reply = await Agent(model, tools=[publish]).resume(session, {waiting.id: True})
    assert last_result(model.requests[0]).text == "gen_v2_tint as final"
    assert (reply.text, (await texts(session))[-1]) == (
        "See ![](asset:final)",
        "See ![](asset:gen_v1_tint)",
    )
    with pytest.raises(AssetKeyError, match="never move"):
        await session.assets.alias(FIRST, "gen_v1_tint")
    with pytest.raises(AssetKeyError, match="taken"):
        await session.assets.add(picture(), key="final")
    with pytest.raises(AssetKeyError, match="library"):
        await session.assets.add(Media(picture(), alias="asset_logo"))
    await session.assets.delete("final")
    with pytest.raises(AssetNotFoundError, match="deleted"):
        await session.assets.get("final")


async def test_a_librarys_logo_is_replaced_and_old_messages_keep_the_old_one(store, session):
    library = store.library("team")
    await library.add(Media(picture("red"), alias="asset_logo"))
    await session.assets.alias("ours", "asset_logo")
    assert list((await say(session, "Describe asset_logo")).media) == ["asset_001"]
    await library.add(Media(picture("blue"), alias="asset_logo"))
    assert "asset_002" in (await say(session, "And asset_logo now?")).media
    assert (await session.assets.get("ours")).key == "asset_001"
    other = store.session("other", user="alice", library="team")
    await other.assets.alias("ours", "asset_001")
    await store.library("rivals").add(picture("black"))
    assert await store.session("other", user="alice", library="rivals").assets.find(["ours"]) == {}


async def test_a_key_of_a_library_that_is_not_open_is_unavailable(store, session):
    await say(session, "Our logo", await store.library("team").add(picture()))
    theirs = await store.library("rivals").add(picture("blue"))
    reopened = store.session("chat", user="alice", library="rivals")
    request = await say(reopened, "asset_001?", script=[call("view_asset", key="asset_001"), "ok"])
    assert (request.media, "unavailable" in text_of(request)) == ({}, True)
    assert "not open" in last_result(request).text
    assert list((await say(reopened, "Theirs", theirs)).media) == [FIRST]
    assert "asset_001" in (await say(session, "And ours?")).media


async def test_a_cancel_between_an_upload_and_its_message_leaves_neither(store, session):
    class Stalling:
        id, started = "stalling", asyncio.Event()

        async def transcribe(self, audio, **options):
            self.started.set()
            await asyncio.Event().wait()

    agent = Agent(ScriptedModel(), transcriber=Stalling())
    upload = Media(media.wav(tone(0.5), 16_000), key="note", alias="latest")
    turn = asyncio.create_task(agent.run(upload, session=session))
    await Stalling.started.wait()
    turn.cancel()
    await asyncio.wait([turn])
    assert (await keys(session), await texts(session), await session.assets.aliases()) == (
        [],
        [],
        {},
    )
    assert (await store.maintenance.holdings("alice")).files == 0
    await say(session, "Again", Media(picture(), key="note"))
    assert await keys(session) == ["note"]


async def test_a_copy_never_outlives_its_source():
    store = Store()
    one, two = store.session("1", user="alice"), store.session("2", user="alice")
    brief = await one.assets.add(Media(picture(), expires_in=60))
    copies = await two.assets.add_all([brief, Media(brief, expires_in=3600)])
    assert {copy.info.expires_at for copy in copies} == {brief.info.expires_at}
    async with one.turn():
        passing = await one.assets.add(Media(numbered(1), this_turn_only=True))
        await one.assets.add(Media(passing, description="a copy"))
        await say(two, "Look", passing)
        with pytest.raises(ConfigurationError, match="needs a turn"):
            await store.library("alice").add(passing)
    assert (len(await keys(one)), len(await keys(two))) == (1, 2)


async def test_a_turn_can_rewind_only_before_its_input():
    session = Store().session("chat", user="alice")
    await say(session, "one")
    async with session.turn():
        await session.rewind((await session.messages())[0].id)
        (stored,) = await session.append(Message.user("two"))
        with pytest.raises(SessionBusyError):
            await session.rewind(stored.id)
    assert await texts(session) == ["two"]


async def test_what_was_undone_can_be_erased_after_the_conversation_has_gone_on(store, tmp_path):
    session, agent = store.session("chat", user="alice"), Agent(ScriptedModel("Ok.", repeat=True))
    first = await agent.run("One", session=session)
    secret = Media(b"ZEBRA file", filename="a.txt")
    undone = await agent.run("ZEBRA", secret, picture(), session=session, idempotency_key="k")
    message = (await session.messages())[2]
    await session.fork("before")
    await session.rewind(message.id)
    last = await agent.run("Three", await session.assets.get(SECOND), session=session)
    after, usage = await session.fork("after"), await session.usage()

    erased = await session.rewind(message.id, erase=True)

    assert (erased.assets, erased.forks) == (1, ["before"])
    assert await session.messages() == await after.messages()
    assert [asset.key for asset in await session.assets.list()] == [SECOND]
    assert await session.usage() == usage
    traces = await store.traces.summaries(user="alice")
    assert {first.trace_id, last.trace_id, undone.trace_id} - {it.id for it in traces.items} == {
        undone.trace_id
    }
    await store.maintenance.export(tmp_path / "all.zip", user="alice", session="chat")
    with ZipFile(tmp_path / "all.zip") as archive:
        assert not any(b"ZEBRA" in archive.read(name) for name in archive.namelist())
    assert (await agent.run("Four", session=session)).text == "Ok."
    with pytest.raises(HistoryError):
        await session.rewind(message.id, erase=True)


async def test_a_fork_of_an_empty_session_never_gives_another_conversation(store):
    await store.session("taken", user="alice").append(Message.user("Mine"))
    empty = store.session("empty", user="alice")
    assert await (await empty.fork("free")).messages() == []
    with pytest.raises(HistoryError, match="already"):
        await empty.fork("taken")


async def test_an_erasure_in_a_fork_takes_the_traces_of_its_failed_retries(store):
    session = store.session("chat", user="alice")
    agent = Agent(ScriptedModel(ProviderError("Cannot parse ZEBRA"), repeat=True))
    with pytest.raises(ProviderError):
        await agent.run("ZEBRA", session=session)
    fork = await session.fork("draft")
    with pytest.raises(ProviderError):
        await agent.run(session=fork)
    await fork.rewind((await fork.messages())[0].id, erase=True)
    assert not (await store.traces.summaries(session=fork)).items
    assert len((await store.traces.summaries(session=session)).items) == 1


async def test_a_rewind_of_no_session_creates_none(store):
    session = store.session("unknown", user="alice")
    with pytest.raises(HistoryError, match="no message"):
        await session.rewind("abc")
    assert await session.info() is None


@pytest.mark.parametrize("how", ["delete", "erase", "erase later"])
async def test_the_runs_that_a_turn_started_are_erased_with_it(session, how):
    store = session.store
    innermost = Agent(ScriptedModel("Seen.", repeat=True), store=store)

    async def pass_on(words: str) -> str:
        return (await innermost.run(words, picture())).text

    async def ask(words: str) -> str:
        model = ScriptedModel(call("pass_on", words=words), "Passed on.")
        return (await Agent(model, tools=[pass_on], store=store).run(words)).text

    async def left():
        rows = (await store.maintenance.sessions()).items
        return sorted(row.title for row in rows if row.user != session.user)

    other = store.session("other", user=session.user)
    for where, words in (other, "elsewhere"), (session, "first"), (session, "second"):
        model = ScriptedModel(call("ask", words=words), "Done.")
        await Agent(model, tools=[ask]).run("Go", session=where)
    if how == "delete":
        assert (await session.delete()).assets == 2
        assert await left() == ["elsewhere"] * 2
        return
    second = (await session.messages())[4].id
    if how == "erase later":
        await session.rewind(second)
        assert len(await left()) == 6
    assert (await session.rewind(second, erase=True)).assets == 1
    assert await left() == ["elsewhere"] * 2 + ["first"] * 2

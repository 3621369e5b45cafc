"""The viewer over HTTP, mounted in an application."""

import logging
import re
import time
import zipfile
from dataclasses import replace
from html import unescape
from html.parser import HTMLParser

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.applications import Starlette
from starlette.routing import Mount

from multimodal_kit import (
    Agent,
    Attachment,
    BeforeModel,
    Capabilities,
    ContextPolicy,
    Degradation,
    GenerateResponse,
    Media,
    Message,
    ProviderError,
    Store,
)
from multimodal_kit.messages import View, media_part
from multimodal_kit.testing import ScriptedModel, call
from multimodal_kit.tracing import dump_trace
from multimodal_kit.web.viewer import EVERYONE, Access, Viewer, lists
from multimodal_kit.web.viewer.html import tag
from tests.media.fixtures import pdf
from tests.pictures import picture, text_of
from tests.storage.backends import Backend, backend_fixture
from tests.viewer.scenes import UPLOAD, duotone, poster, receipt, recordings, saying

backend = backend_fixture(["encrypted folder", "servers"])


def visitor(store, access=lambda request: Access(EVERYONE), **options):
    app = Starlette(routes=[Mount("/admin/traces", Viewer(store, access=access, **options))])
    transport = httpx.ASGITransport(app)
    return httpx.AsyncClient(transport=transport, base_url="http://app.test/admin/traces/")


async def read(client, address, status=200, /, **query):
    response = await client.get(address.removeprefix("./"), params=query or None)
    assert response.status_code == status, response.text[-2000:]
    return unescape(re.search("<main>(.*)</main>", response.text, re.DOTALL)[1])


def side(page, key, name):
    """The markup of one side of an asset's card."""
    card = re.search(f'data-key="{key}">(.*?)</section>', page, re.DOTALL)[1]
    original, sent = re.split('data-side="(?:Sent|Prepared)"', card)
    return sent if name == "Sent" else original


def sources(markup):
    return re.findall(r'<(?:img|audio|video) src="\./([^"]+)"', markup)


def listed(page):
    return re.findall(r'<th scope="row">.*?<small><code>([^<]+)', page)


@pytest.fixture
def store():
    return Store()


@pytest.fixture
def session(store):
    return store.session("chat", user="alice")


async def test_each_call_shows_the_very_bytes_that_it_was_sent(backend):
    reply, model = await poster(backend.open().session("chat", user="alice"))
    elsewhere = backend.open()
    client, trace = visitor(elsewhere), await elsewhere.traces.get(reply.trace_id)
    calls = [span for span in trace.spans if span.name == model.id]
    for span, request in zip(calls, model.requests, strict=True):
        page = await read(client, "trace", id=trace.id, span=span.id)
        for key, file in request.media.items():
            (address,) = sources(side(page, key, "Sent"))
            assert (await client.get(address)).content == file.data
    assert re.search(r"scripted:first</b> <span[^>]+>429<", page)
    assert "→ scripted:backup" in page


async def test_frames_pages_and_transcripts_are_shown_in_the_order_sent(store, session):
    reply, model = await recordings(session)
    client, (request,) = visitor(store), model.requests
    page = await read(client, "trace", id=reply.trace_id)
    for key in UPLOAD, "user_upload_002", "user_upload_003":
        sent = side(page, key, "Sent")
        files = [file.data for name, file in request.media.items() if name.startswith(key)]
        assert [(await client.get(address)).content for address in sources(sent)] == files
        texts = re.findall("<pre>(.*?)</pre>", sent, re.DOTALL)
        assert texts
        assert re.search(".*".join(map(re.escape, texts)), text_of(request), re.DOTALL)


async def test_a_model_with_no_vision_shows_its_ocr_text_and_the_arbitration(store, session):
    client, reply = visitor(store), await receipt(session)
    assert "TOTAL $36.72" in side(await read(client, "trace", id=reply.trace_id), UPLOAD, "Sent")
    spans = {span.name: span for span in (await store.traces.get(reply.trace_id)).spans}
    page = await read(client, "trace", id=reply.trace_id, span=spans["arbitration"].id)
    assert "below the threshold of 0.8" in page


async def test_pages_cut_from_a_pdf_are_shown_as_pages(store, session):
    model = ScriptedModel("Read.", capabilities=Capabilities(input_types={"application/pdf"}))
    async with session.turn() as turn:
        asset = await session.assets.add(pdf(["one", "two", "three"]))
        await session.append(Message.user(media_part("document", asset.key, View(pages=(2, 3)))))
        await session.append(await model.generate(await session.prepare(model)))
    client = visitor(store)
    page = await read(client, "trace", id=turn.trace.id)
    original, sent = (sources(side(page, UPLOAD, name)) for name in ("Original", "Sent"))
    assert (len(original), len(sent)) == (3, 2)
    assert (await client.get(sent[0])).content == (await client.get(original[1])).content


async def test_each_cause_of_a_missing_picture_is_told_apart(tmp_path):
    backend = Backend("folder", tmp_path)
    session = backend.open().session("chat", user="alice")
    agent = Agent(
        ScriptedModel("Seen.", repeat=True), context_policy=ContextPolicy(media="current_turn")
    )
    await agent.run("First", Media(picture("red"), key="old"), session=session)
    colours = {"lost": "blue", "erased": "green", "private": "black"}
    files = [Media(picture(c), key=key, filename=f"{key}-name.png") for key, c in colours.items()]
    reply = await agent.run("More", *files, session=session)
    await session.assets.delete("erased")
    backend.sql("DELETE FROM derived")
    rule = Access("alice", media=lambda asset: asset.key != "private")
    page = await read(visitor(backend.open(), lambda request: rule), "trace", id=reply.trace_id)
    causes = {
        key: re.findall('data-why="(.*?)"', side(page, key, "Sent")) for key in ["old", *colours]
    }
    assert causes == {
        "old": ["not-sent"],
        "lost": ["not-captured"],
        "erased": ["deleted"],
        "private": ["not-permitted"],
    }
    assert "from an earlier turn" in side(page, "old", "Sent")
    assert set(re.findall(r"(\w+)-name.png", page)) == {"lost"}
    await backend.aclose()


async def test_the_labels_of_a_long_session_are_listed_on_request(store, session):
    files = [Media(picture(), label_only=True) for _ in range(25)]
    reply = await Agent(ScriptedModel("Noted.")).run(
        "VectorCache", *files, picture("blue"), session=session
    )
    client = visitor(store)
    page = await read(client, "trace", id=reply.trace_id)
    assert re.findall('data-key="(.*?)"', page)[:2] == ["user_upload_026", "user_upload_025"]
    whole = await read(client, re.search('href="([^"]+)">Show 5 more', page)[1])
    assert [each.count('data-why="not-sent"') for each in (page, whole)] == [20, 25]


async def test_media_that_a_hook_swapped_is_not_passed_off_as_sent(store, session):
    def swap(event):
        if isinstance(event, BeforeModel):
            other = Attachment(picture("blue"), "image/png", width=64, height=48)
            event.request = replace(event.request, media={UPLOAD: other})

    reply = await Agent(ScriptedModel("Blue."), hooks=[swap]).run("?", picture(), session=session)
    page = await read(visitor(store), "trace", id=reply.trace_id)
    assert "changed this request's media" in page
    assert 'data-side="Sent"' not in page


async def test_a_library_key_shows_the_file_that_the_turn_saw(store):
    replies = {}
    for owner, colour in ("design", "red"), ("alice", "blue"):
        logo = await store.library(owner).add(picture(colour), key="asset_logo")
        session = store.session("chat", user="alice", library=owner)
        replies[colour] = await Agent(ScriptedModel("Seen.")).run("Look", logo, session=session)
    client = visitor(store)
    page = await read(client, "session", user="alice", session="chat")
    shown = [(await client.get(a)).content for a in re.findall(r'href="\./([^"]+)" download', page)]
    assert shown == [picture("red"), picture("blue")]

    await store.delete_user("design")
    await store.library("design").add(picture("green"), key="asset_logo")
    page = await read(client, "trace", id=replies["red"].trace_id)
    assert not sources(page)
    assert 'data-why="deleted"' in page


async def test_lists_filter_and_page(store):
    agent = Agent(ScriptedModel("Hello.", repeat=True))
    for number in range(60):
        await agent.run("Hi", session=store.session(f"s{number}", user="bob"))
    seen = await agent.run("Hi", picture(), session=store.session("photo", user="alice"))
    with pytest.raises(ProviderError):
        await Agent(ScriptedModel(ProviderError("No", status=400), id="bad:model")).run(
            "Hi", session=store.session("failed", user="alice")
        )
    client = visitor(store)
    first = await read(client, "", user="bob")
    second = await read(client, re.search(r'href="([^"]+)" rel="next"', first)[1])
    assert sorted(listed(first) + listed(second)) == sorted(f"s{number}" for number in range(60))
    assert 'rel="next"' not in second
    assert listed(await read(client, "", status="error")) == ["failed"]
    assert listed(await read(client, "", model="bad:model")) == ["failed"]
    assert listed(await read(client, "traces", kind="image")) == [seen.trace_id[:12]]
    assert listed(await read(client, "traces", user="alice", session="photo")) == [
        seen.trace_id[:12]
    ]
    assert listed(await read(client, "traces", until="2020-01-01T00:00")) == []


async def test_a_regenerated_turn_is_listed_by_its_answer(store, session):
    agent = Agent(ScriptedModel("One", "Two"))
    await agent.run("Count", session=session)
    await session.rewind((await session.messages())[-1].id)
    await agent.run(session=session)
    assert re.findall(r'data-step="">([^<]+)', await read(visitor(store), "traces")) == [
        "→ Two",
        "Count",
    ]


async def test_a_trace_leads_back_to_its_turn_of_a_long_session(store, session):
    agent, client = Agent(ScriptedModel("Hello.", repeat=True)), visitor(store)
    replies = [await agent.run(f"Question {n}.", session=session) for n in range(1, 46)]
    page = await read(client, "trace", id=replies[24].trace_id)
    replay = await read(client, re.search(r'<h1><a href="([^"#]+)', page)[1])
    assert re.findall(r"Question (\d+)\.</p>", replay) == [str(n) for n in range(21, 41)]
    assert re.findall(r"trace\?id=(\w+)", replay) == [reply.trace_id for reply in replies[20:40]]


async def test_a_session_is_replayed_with_traces_off():
    store = Store(traces=False)
    reply, _ = await poster(store.session("chat", user="alice"))
    page = await read(visitor(store), "session", user="alice", session="chat")
    assert "trace not captured" in page
    assert len(sources(page)) == 3
    await read(visitor(store), "trace", 404, id=reply.trace_id)


async def test_lineage_places_each_result_after_its_source_even_a_deleted_one(store, session):
    await poster(session)
    again = call("duotone", image=UPLOAD, dark="black", light="gold")
    await Agent(ScriptedModel(again, "Done."), tools=[duotone]).run("Warmer", session=session)
    await session.assets.delete("gen_v1_crop")
    page = await read(visitor(store), "lineage", user="alice", session="chat", key="gen_v2_duotone")
    places = {
        k: (int(x), int(y))
        for k, x, y in re.findall(r'key=(\w+)" style="left:(\d+)px;top:(\d+)', page)
    }
    assert len(set(places.values())) == 4
    assert places["gen_v1_crop"][0] < places["gen_v2_duotone"][0]
    assert places[UPLOAD][0] < places["gen_v3_duotone"][0]
    before, after = page.split('data-side="Before"')[1].split('data-side="After"')
    assert 'data-why="deleted"' in before
    assert len(sources(after)) == 1


async def test_a_user_sees_only_their_own(store, session):
    reply, _ = await poster(session)
    await receipt(store.session("bills", user="bob"))

    async def rule(request):
        return (user := request.headers.get("x-user")) and Access(user)

    client = visitor(store, rule)
    client.headers["x-user"] = "alice"
    address = sources(await read(client, "trace", id=reply.trace_id))[0]
    assert (await client.get(address)).status_code == 200

    client.headers["x-user"] = "bob"
    assert listed(await read(client, "")) == ["bills"]
    assert len(listed(await read(client, "traces"))) == 1
    await read(client, "trace", 404, id=reply.trace_id)
    await read(client, address, 403)
    for page in "", "traces", "session", "lineage":
        await read(client, page, 403, user="alice", session="chat")

    del client.headers["x-user"]
    for page in "", "traces", "session", "lineage", "trace", address:
        await read(client, page, 403)


async def test_a_rule_that_is_wrongly_written_grants_nothing(store):
    for rule in (lambda request: True), (lambda request: Access(request.headers.get("x-user"))):
        with pytest.raises(TypeError, match="None"):
            await visitor(store, rule).get("")


async def test_an_address_ends_with_its_time_its_permission_or_its_asset(
    store, session, monkeypatch
):
    reply, _ = await poster(session)
    secret = "shared by both workers"
    client = visitor(store, secret=secret)
    (address,) = sources(side(await read(client, "trace", id=reply.trace_id), UPLOAD, "Sent"))
    assert (await visitor(store, secret=secret).get(address)).status_code == 200
    no_media = Access(EVERYONE, media=lambda asset: False)
    await read(visitor(store, lambda request: no_media, secret=secret), address, 403)
    later = time.time() + 902
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: later)
        await read(client, address, 410)
    await session.assets.delete(UPLOAD)
    assert "Deleted" in await read(client, address, 404)


async def test_media_in_the_applications_bucket_is_served_without_its_credentials(tmp_path):
    backend = Backend("servers", tmp_path)
    store, location = backend.open(), backend.arguments["url"] + "-own/photo.png"
    backend.files.pipe(location, picture("blue"))
    session = store.session("chat", user="alice")
    await Agent(ScriptedModel("Blue.")).run("?", Media.reference(location), session=session)
    client = visitor(store)
    page = await read(client, "session", user="alice", session="chat")
    assert "s3://" not in page
    address = re.search(r'href="\./([^"]+)" download', page)[1]
    assert (await client.get(address)).content == picture("blue")
    backend.files.pipe(location, picture("green", (90, 90)))
    assert "has changed" in await read(client, address, 502)
    await backend.aclose()


@pytest.mark.parametrize(
    ("address", "status", "words"),
    [
        ("?since=yesterday", 400, "takes a time"),
        ("?kind=smell", 400, "image"),
        ("?after=later", 400, "page before"),
        ("?user=%00", 400, "NUL"),
        ("session", 400, "user id"),
        ("session?user=alice&session=chat&page=two", 400, "whole number"),
        ("session?user=alice&session=chat&page=99", 200, "no messages"),
        ("lineage?user=alice&session=chat", 200, "no assets"),
        ("trace?id=%C3%A9", 404, "No such trace"),
        ("media?token=%C3%A9", 410, "Reload"),
    ],
)
async def test_a_mistyped_address_gets_a_page_that_says_why(store, address, status, words):
    assert words in await read(visitor(store), address, status)


@given(st.text(st.characters(exclude_categories=["Cs"]) | st.sampled_from("<>&\"'/=")))
def test_any_text_stays_text_in_content_and_attributes(text):
    heard = []

    class Parser(HTMLParser):
        def handle_starttag(self, name, attributes):
            heard.append((name, attributes))

        def handle_data(self, data):
            heard.append(data)

    Parser().feed(tag("p", ".", text, title=f".{text}"))
    assert heard == [("p", [("title", f".{text}")]), f".{text}"]


async def test_an_unknown_ending_and_an_adjusted_request_are_shown(store, session):
    adjusted = Degradation(kind="adjusted", reason="temperature was left out")
    cut = GenerateResponse(
        Message.assistant("The total is"), finish_reason="unknown", degradations=[adjusted]
    )
    reply = await Agent(ScriptedModel(cut)).run("Total?", session=session)
    async with visitor(store) as client:
        trace = await read(client, "trace", id=reply.trace_id)
        others = [
            await read(client, page, user="alice", session="chat")
            for page in ("", "traces", "session")
        ]
    assert "ended: unknown" in trace
    assert "temperature was left out" in trace
    for page in trace, *others:
        assert 'data-tone="error">error<' in page
        assert 'data-tone="ok"' not in page


async def test_what_was_recalled_is_listed_as_text_with_its_reason(store, session):
    async with session.turn() as turn:
        recalled = [{"key": None, "where": "message 3", "reason": "matches <b>invoice</b>"}]
        turn.span.child("scripted:model", "model", recalled=recalled).end()
    async with visitor(store) as client:
        page = (await client.get("trace", params={"id": turn.trace.id})).text
    assert "<h3>Recalled</h3>" in page
    assert "message 3</span> <span>matches &lt;b&gt;invoice" in page


def sent_text(page):
    """The text of the messages that a trace's page says were sent, piece by piece."""
    request = re.search('<details class="request".*?</details>', page, re.DOTALL)[0]
    return re.findall(
        '<(?:p class="prose"|pre|code)[^>]*>(.*?)</(?:p|pre|code)>', request, re.DOTALL
    )


async def test_each_call_shows_the_text_that_it_got_whatever_became_of_the_session(store, session):
    model = ScriptedModel("Seen.", repeat=True)
    agent = Agent(model, context_policy=ContextPolicy(max_input_tokens=4000), builtin_tools=[])
    first = await agent.run("The walrus has the locker code 4417.", session=session)
    replies = [first]
    for n in range(9):
        prompt = f"Roll {n}. " + "Such a fine day. " * 150
        replies.append(
            await agent.run(prompt, picture((n * 25, 0, 0), (480, 360)), session=session)
        )
    replies.append(await agent.run(f"The walrus's locker code? And {UPLOAD}?", session=session))
    assert {each.key for each in model.requests[-1].recalled} >= {None, UPLOAD}
    await session.rewind((await session.messages())[6].id)
    await agent.run("Something else", session=session)
    client = visitor(store)
    for reply, request in zip(replies, model.requests, strict=False):
        got = [p.text.strip() for m in request.messages for p in m.parts if p.type == "text"]
        assert sent_text(await read(client, "trace", id=reply.trace_id, all="yes")) == got


async def test_an_outline_copies_no_message_and_loses_what_an_erased_file_gave(store, session):
    async def stored():
        return b"".join(map(dump_trace, await store.traces.list())).decode()

    policy = ContextPolicy(max_input_tokens=600, summarizer=ScriptedModel("Otters.", repeat=True))
    agent = saying("Seen.", instructions="The scan says QUINCE.", context_policy=policy)
    scan = await session.assets.add(Media(picture(), filename="biopsy.png"))
    unrelated = await agent.run("Hello", session=session)
    await agent.run("Look", scan, session=session)
    for _ in range(6):
        last = await agent.run("A walrus. " * 50, session=session)
    client, before = visitor(store), await stored()
    assert "Otters." in await read(client, "trace", id=last.trace_id)
    assert re.findall("biopsy|QUINCE", before)
    assert not re.findall("walrus|Otters", before)
    await session.assets.delete(scan.key)
    assert not re.findall("biopsy|QUINCE", await stored())
    assert "went with an erased file" in await read(client, "trace", id=unrelated.trace_id)
    assert "Otters." not in await read(client, "trace", id=last.trace_id)


async def test_an_erasing_rewind_takes_the_trace_of_a_turn_that_left_no_message(store, session):
    (asked,) = await session.append(Message.user("Is it QUINCE?"))
    with pytest.raises(ProviderError):
        await saying(ProviderError("No", status=400), instructions="QUINCE").run(session=session)
    await session.rewind(asked.id, erase=True)
    assert await store.traces.list() == []


async def test_instructions_reach_neither_the_user_nor_a_log(store, session, tmp_path, caplog):
    caplog.set_level(logging.INFO, "multimodal_kit")
    agent = saying(call("missing"), "Done.", instructions="Never offer QUINCE.")
    reply = await agent.run("Hi", session=session)
    assert dump_trace(await store.traces.get(reply.trace_id)).count(b"QUINCE") == 1
    rules = Access(EVERYONE), Access("alice", instructions=True), Access("alice")
    pages = [
        await read(visitor(store, lambda _, a=a: a), "trace", id=reply.trace_id) for a in rules
    ]
    assert ["QUINCE" in page for page in pages] == [True, True, False]
    await store.maintenance.export(tmp_path / "alice.zip", user="alice")
    with zipfile.ZipFile(tmp_path / "alice.zip") as archive:
        assert b"QUINCE" not in b"".join(map(archive.read, archive.namelist()))
    assert "QUINCE" not in repr([vars(record) for record in caplog.records])


async def test_text_that_a_hook_changed_is_not_passed_off_as_sent(store, session):
    def censor(event):
        if isinstance(event, BeforeModel):
            event.request = replace(event.request, messages=[Message.user("***")])

    reply = await saying("Hm.", hooks=[censor]).run("My card is 4111", session=session)
    assert "changed this request's messages" in await read(
        visitor(store), "trace", id=reply.trace_id
    )


async def test_a_long_search_goes_on_where_it_stopped_and_keeps_to_its_user(store, monkeypatch):
    monkeypatch.setattr(lists, "_SEARCH_SECONDS", 0)
    for user in "alice", "Alice":
        old = store.session(f"old-{user}", user=user)
        await old.append(Message.user("Hi"), Message.assistant('Die Straße heißt "Süd".'))
        reply = await saying("Fine.").run("Hi", session=old, request_id=f"of-{user}")
    for number in range(55):
        await store.session(f"s{number}", user="alice").append(Message.user("strasse"))
    client = visitor(store, lambda request: Access("alice"))
    first = await read(client, "", q='STRASSE "süd"', user="ALICE")
    second = await read(client, re.search('href="([^"]+)" rel="next">Search further', first)[1])
    assert (listed(first), listed(second)) == ([], ["old-alice"])
    for foreign in reply.trace_id[:12], "of-Alice":
        await read(client, "trace", 404, id=foreign)


async def test_a_sorted_list_pages_without_a_gap_or_a_repeat(backend):
    store = backend.open()
    for number in range(7):
        await saying("Fine.").run(
            "Hi " * (number % 3 + 1), session=store.session(f"s{number}", user="a")
        )
    for order in "cost", "time", "tokens":
        whole, paged, after = (await store.maintenance.sessions(order=order)).items, [], None
        for _ in range(4):
            page = await store.maintenance.sessions(order=order, limit=2, after=after)
            paged, after = paged + page.items, page.next
        assert (paged, after) == (whole, None)

"""Who reaches what, and what is refused."""

import asyncio
import io
import json
import time
from base64 import b64encode, encodebytes, urlsafe_b64encode
from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from starlette.responses import Response

from multimodal_kit import Agent, Message, Store
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.testing import ScriptedModel, call
from multimodal_kit.web import GatewayLimits
from multimodal_kit.web.admission import RequestRefused
from multimodal_kit.web.gateway.forms import StreamForm, parsed
from tests.gateway.hosting import (
    LOGO,
    MEDIA,
    UPLOAD,
    Client,
    form,
    gateway,
    inline,
    key,
    refusal,
    serving,
    text,
    until,
)
from tests.interop.hosting import hosted, invert
from tests.storage.backends import backend_fixture

backend = backend_fixture(["encrypted folder", "encrypted servers"])
PATIENT = GatewayLimits(keep_alive=60)


def user_routes(app):
    """Every route of the app itself, so that a new one cannot be forgotten here."""
    for route in app._router.routes:
        if route.path not in ("/media/{token}", "/results/{token}", "/voice"):
            for method in route.methods - {"HEAD"}:
                yield method, route.path_format.format(conversation="c", key=UPLOAD, model="m")


async def test_no_route_is_open():
    app = gateway()
    async with serving(app) as alice, Client(alice.base_url, None) as nobody:
        for method, path in user_routes(app):
            assert refusal(await nobody.request(method, path)) == (401, "unauthenticated"), path
        assert refusal(await nobody.get("/")) == (404, "not_found")
    with pytest.raises(ConfigurationError, match="authenticate"):
        gateway(authenticate=None)


async def test_a_second_user_reaches_nothing_of_the_first(backend):
    model = ScriptedModel("private answer", call("invert", image=UPLOAD), "No.", repeat=True)
    store = backend.open()
    app = gateway(Agent(model, tools=[invert]), store, library=lambda user: user)
    await store.library("alice").add(MEDIA / "receipt.jpg", key="asset_receipt")
    async with serving(app) as alice, Client(alice.base_url, "bob") as bob:
        link = (await alice.upload(LOGO, filename="private.png")).json()
        await alice.say("private question", key(UPLOAD), key("asset_receipt"), idempotency_key="k")
        before = (await alice.history())["messages"]
        answers = [await bob.send_parts(key(name)) for name in (UPLOAD, "asset_receipt")]
        assert [refusal(answer) for answer in answers] == [(404, "asset_not_found")] * 2
        answers.append(await bob.send_parts("Invert it", idempotency_key="k"))
        assert '"is_error":true' in answers[-1].text
        for method, path in user_routes(app):
            answers.append(await bob.request(method, path, params={"user": "alice"}))
        for answer in answers:
            assert "private" not in answer.text
            assert "/media/" not in answer.text
        history = await alice.history()
        assert history["messages"] == before
        assert (await alice.media(link)).content == LOGO
        assert (await alice.media(history["assets"]["asset_receipt"])).status_code == 200
    assert not any(request.media for request in model.requests[1:])


async def test_a_link_works_in_another_worker_with_ranges_and_thumbnails(backend):
    video = (MEDIA / "video.mp4").read_bytes()

    async def pieces():
        for start in range(0, len(video), 5000):
            yield video[start : start + 5000]

    async with serving(gateway(store=backend.open())) as alice:
        link = (await alice.upload(pieces(), filename="clip.mp4")).json()
    async with serving(gateway(store=backend.open())) as anyone:
        del anyone.headers["authorization"]
        assert (await anyone.media(link, headers={"range": "bytes=99-"})).content == video[99:]
        picture = await anyone.media(link, params={"thumbnail": 128})
        assert max(Image.open(io.BytesIO(picture.content)).size) == 128
        for query, status in [
            ("thumbnail=77", 400),
            ("thumbnail=128&page=2", 404),
            ("page=x", 400),
        ]:
            assert refusal(await anyone.media(link, params=query))[0] == status


@pytest.mark.parametrize(
    "erased", ["/conversations/c", "/user", f"/conversations/c/assets/{UPLOAD}"]
)
async def test_an_old_link_does_not_reach_a_later_file(erased):
    async with serving(gateway()) as client:
        old = (await client.upload(LOGO)).json()
        assert (await client.delete(erased)).json() == {"assets": 1, "pending_at_providers": 0}
        new = (await client.upload(LOGO)).json()
        gone = await client.media(old)
        assert refusal(gone) == (404, "asset_not_found")
        assert "user_upload" not in gone.text
        assert (await client.media(new)).content == LOGO


async def test_a_link_expires_and_cannot_be_changed(monkeypatch):
    async with serving(gateway()) as client:
        link = (await client.upload(LOGO)).json()
        assert refusal(await client.media({"url": link["url"] + "A"})) == (403, "refused")
        later = time.time() + GatewayLimits.link_seconds + 2
        monkeypatch.setattr(time, "time", lambda: later)
        assert refusal(await client.media(link)) == (403, "refused")


async def test_bad_requests_are_named_and_leave_nothing(tmp_path):
    (own := tmp_path / "own.txt").write_text("the server's")
    bodies = [
        ({**form("a"), "user": "bob"}, "user"),
        (form({**text("a"), "role": "system"}), "role"),
        (form({"type": "tool_result", "call_id": "1"}), "tool_result"),
        (form({"type": "url", "url": own.as_uri()}), "http://"),
        (form({"type": "url", "url": str(own)}), "http://"),
        (form("a", output_modalities=["audio"]), "can hold: text."),
        (form(" "), "empty"),
        (form("a", conversation="a/b"), "conversation id"),
        (form("a", conversation=""), "conversation id"),
        (form("a", output_modalities=["smell"]), "output_modalities"),
        ([], "object"),
    ]
    async with serving(gateway(limits=PATIENT)) as client:
        for body, named in bodies:
            response = await client.post("/stream", json=body)
            assert refusal(response) == (400, "bad_request"), body
            assert named in response.json()["message"]
        for content in b"{", b"\xff", b"[" * 100_000, b'{"conversation_id": "\\ud800"}':
            assert (await client.post("/stream", content=content)).status_code == 400
        assert refusal(await client.send_parts(key(str(own)))) == (404, "asset_not_found")
        assert refusal(await client.send_parts(inline(LOGO), inline(LOGO[:60]))) == (422, "media")
        assert refusal(await client.send_parts({"type": "base64", "data": "%%"})) == (422, "media")
        assert refusal(await client.upload(b"")) == (422, "media")
        as_form = await client.post("/conversations/c/assets", files={"file": LOGO})
        assert refusal(as_form) == (415, "unsupported_media")
        assert refusal(await client.get("/stream")) == (405, "method_not_allowed")
        assert refusal(await client.get("/conversations?after=x")) == (400, "bad_request")
        history = await client.history()
        assert not any(history[field] for field in ("messages", "assets", "pending", "failure"))


@given(st.text('",\\a', max_size=6))
def test_a_flood_of_values_is_refused_whatever_the_text_beside_it(letters):
    said = letters * 2000
    assert parsed(StreamForm, json.dumps(form(said)), PATIENT).parts[0].text == said
    for value in 1, letters:
        with pytest.raises(RequestRefused, match="too many values"):
            parsed(StreamForm, json.dumps(form(said, more=[value] * 5000)), PATIENT)


async def test_base64_is_taken_as_tools_and_browsers_write_it():
    written = (
        encodebytes(LOGO),
        urlsafe_b64encode(LOGO),
        b"data:image/png;base64," + b64encode(LOGO),
    )
    async with serving(gateway()) as client:
        events = await client.say(*({"type": "base64", "data": data.decode()} for data in written))
    digests = [event.asset.digest for event in events if event.type == "asset_added"]
    assert digests == [sha256(LOGO).hexdigest()] * 3


async def test_a_url_part_does_not_reach_a_server_on_loopback():
    reached = []

    async def neighbour(scope, receive, send):
        if scope["type"] == "http":
            reached.append(scope["path"])
            await Response(LOGO)(scope, receive, send)

    async with hosted(lambda url: neighbour) as url, serving(gateway(limits=PATIENT)) as client:
        response = await client.send_parts({"type": "url", "url": f"{url}/a.png?signature=hunter2"})
    assert (refusal(response), reached) == ((422, "media"), [])
    assert "private or local address" in response.text
    assert "hunter2" not in response.text


async def test_other_sites_pages_are_refused_unless_named():
    async with serving(gateway(origins=["https://app.example"])) as client:
        for headers, status in [
            ({"origin": "https://other.example"}, 403),
            ({"origin": "null"}, 403),
            ({"origin": "https://sibling.example", "sec-fetch-site": "same-site"}, 403),
            ({"origin": str(client.base_url).rstrip("/")}, 200),
            ({"origin": "https://proxy.example", "sec-fetch-site": "same-origin"}, 200),
            ({"origin": "https://app.example"}, 200),
        ]:
            response = await client.post("/stream", json=form("a"), headers=headers)
            assert response.status_code == status, headers
        assert response.headers["access-control-allow-origin"] == "https://app.example"
    with pytest.raises(ConfigurationError, match="not an origin"):
        gateway(origins=["*"])


async def test_size_limits_name_their_setting():
    async def unannounced():
        for _ in range(3):
            yield b"x" * 1000

    limits = GatewayLimits(max_request_bytes=999, max_upload_bytes=2000, max_parts=2, max_text=9)
    async with serving(gateway(limits=limits)) as client:
        for response, setting in [
            (await client.send_parts(inline(LOGO)), "max_request_bytes"),
            (await client.upload(LOGO), "max_upload_bytes"),
            (await client.upload(unannounced()), "max_upload_bytes"),
            (await client.send_parts("a", "b", "c"), "max_parts"),
            (await client.send_parts("a" * 10), "max_text"),
        ]:
            assert refusal(response) == (413, "too_large")
            assert f"GatewayLimits.{setting}" in response.text
        assert (await client.upload(b"x" * 2000)).json()["asset"]["key"] == UPLOAD


@pytest.mark.parametrize("setting", ["requests_per_minute", "turns_per_minute"])
async def test_a_rate_limit_is_each_users_own(setting):
    app = gateway(limits=GatewayLimits(**{setting: 1}))
    async with serving(app) as alice, Client(alice.base_url, "bob") as bob:
        await alice.say("a")
        refused = await alice.send_parts("b")
        await bob.say("c")
    assert refusal(refused) == (429, "too_many_requests")
    assert setting in refused.text
    assert 0 < int(refused.headers["retry-after"]) <= 60


async def test_a_slot_is_held_while_a_turn_runs_and_then_freed():
    go = asyncio.Event()

    async def slow(request):
        await go.wait()
        return "Done."

    app = gateway(Agent(ScriptedModel(slow)), limits=GatewayLimits(max_concurrent=1))
    async with serving(app) as client:
        first = asyncio.create_task(client.say("a"))
        await until(lambda: app.running)
        assert refusal(await client.upload(LOGO)) == (429, "too_many_requests")
        go.set()
        await first
        await until(lambda: not app.running)
        assert (await client.upload(LOGO)).status_code == 201


async def test_an_upload_that_stalls_is_given_up():
    async with serving(gateway(limits=GatewayLimits(client_timeout=0.05))) as client:
        reader, writer = await asyncio.open_connection("127.0.0.1", client.base_url.port)
        writer.write(
            b"POST /conversations/c/assets HTTP/1.1\r\nhost: a\r\nauthorization: alice\r\n"
            b"content-length: 9\r\n\r\nabc"
        )
        assert b" 408 " in await reader.readline()
        writer.close()
        assert (await client.get(f"/conversations/c/assets/{UPLOAD}")).status_code == 404


async def test_history_comes_in_pages_without_system_messages():
    store = Store()
    said = [Message.user(str(whole_number)) for whole_number in range(250)]
    _, *said = await store.session("é ?#", user="alice").append(Message.system("Rules"), *said)
    async with serving(gateway(store=store)) as client:
        last = await client.history("é%20%3F%23")
        first = await client.history("é%20%3F%23", before=last["start"])
    assert first["start"] == 0
    assert [Message(**message) for message in first["messages"] + last["messages"]] == said

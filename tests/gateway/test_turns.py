import asyncio
import json
import socket
from contextlib import aclosing

import pytest
from fastapi import FastAPI, HTTPException
from starlette.middleware.gzip import GZipMiddleware

from multimodal_kit import Agent, RefusedError, RunContext, Store, media, tool
from multimodal_kit.errors import ProviderError, ProviderTimeoutError, RateLimitError
from multimodal_kit.events import AudioDelta, ResponseEnd, TextDelta, parse_event
from multimodal_kit.messages import Attachment, AudioPart, Capabilities, GenerateResponse, Message
from multimodal_kit.testing import ScriptedModel, call
from multimodal_kit.web import GatewayLimits
from tests.gateway.hosting import (
    LOGO,
    MEDIA,
    UPLOAD,
    events_of,
    form,
    gateway,
    inline,
    key,
    refusal,
    serving,
    until,
)
from tests.interop.hosting import invert
from tests.local.models import speaker  # noqa: F401
from tests.storage.backends import Backend

PATIENT = GatewayLimits(keep_alive=60)


class Paused(ScriptedModel):
    """Says one word, and the next only once it is let go."""

    def __init__(self):
        super().__init__("First second", repeat=True)
        self.go, self.closed = asyncio.Event(), asyncio.Event()

    async def stream(self, request):
        try:
            async for event in super().stream(request):
                yield event
                await self.go.wait()
        finally:
            self.closed.set()


async def first_word(response):
    lines = response.aiter_lines()
    async for line in lines:
        if parse_event(line).type == "text_delta":
            return lines
    raise AssertionError("no text came")


async def test_each_kind_of_part_reaches_the_model_and_history_holds_keys():
    model = ScriptedModel(call("invert", image=UPLOAD), "![dark](asset:gen_v1_invert)")
    async with serving(gateway(Agent(model, tools=[invert]))) as client:
        await client.upload((MEDIA / "receipt.jpg").read_bytes())
        url = {"type": "url", "url": "data:text/plain,Rent%20is%20due"}
        events = await client.say("Invert", key(UPLOAD), inline(b"a,b\n1,2", filename="t.csv"), url)
        history = await client.history()
        picture = await client.media(history["assets"]["gen_v1_invert"])
    assert [event.type for event in events] == [
        *("turn_start", "asset_added", "asset_added", "asset_added", "tool_started"),
        *("asset_added", "tool_finished", "text_delta", "asset_referenced", "turn_end"),
    ]
    assert "Rent is due" in model.requests[0].messages[-1].text
    assert history["messages"][0]["parts"][1] == {"type": "image", "key": UPLOAD}
    assert picture.headers["content-type"].startswith("image/")


async def test_the_request_id_is_taken_or_made_returned_and_passed_on():
    model = ScriptedModel("Hi", repeat=True)
    async with serving(gateway(Agent(model))) as client:
        for given in "req-7", "has spaces", "":
            response = await client.post("/stream", json=form("a"), headers={"x-request-id": given})
            returned = response.headers["x-request-id"]
            assert (returned == given) == (given == "req-7")
            assert events_of(response)[0].request_id == model.requests[-1].request_id == returned
        assert (await client.get("/nowhere")).headers["x-request-id"]


async def test_no_reader_finds_a_line_end_inside_an_event():
    said = "a\u2028b\u2029c\x85d\ne"
    async with serving(gateway(Agent(ScriptedModel(said)))) as client:
        assert (await client.say("Hi"))[-1].text == said


@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        (ProviderError("at /srv/private"), 502, "provider"),
        (ProviderTimeoutError("at /srv/private"), 504, "provider_timeout"),
        (OSError("at /srv/private"), 500, "internal"),
        (RateLimitError("at /srv/private", retry_after=90), 503, "rate_limit"),
        (RefusedError("You are out of credits."), 403, "refused"),
    ],
)
async def test_a_failure_before_any_output_has_a_status(error, status, code, caplog):
    async with serving(gateway(Agent(ScriptedModel(error, repeat=True)), limits=PATIENT)) as client:
        response = await client.send_parts("Hi", inline(LOGO))
    assert refusal(response) == (status, code)
    assert "/srv/private" not in response.text
    assert str(error) in (caplog.text if status >= 500 else response.text)
    assert response.headers.get("retry-after") == ("90" if status == 503 else None)


async def test_a_later_failure_is_the_last_event():
    model = ScriptedModel(call("invert", image=UPLOAD), ProviderError("down", retryable=True))
    async with serving(gateway(Agent(model, tools=[invert]))) as client:
        last = (await client.say("Go", inline(LOGO)))[-1]
    assert (last.type, last.code, last.retryable) == ("turn_error", "provider", True)
    assert last.usage.input_tokens > 0


async def test_a_silent_wait_is_filled_with_spaces():
    model = Paused()
    app = gateway(Agent(model), limits=GatewayLimits(keep_alive=0.01))
    async with serving(app) as client, client.stream("POST", "/stream", json=form("a")) as response:
        body = b""
        async for chunk in response.aiter_bytes():
            body += chunk
            if b"   " in body:
                model.go.set()
    assert [parse_event(line) for line in body.splitlines()][-1].text == "First second"


def mounted(inner):
    """In an application with the middleware that most often breaks streams."""
    app = FastAPI()
    app.add_middleware(GZipMiddleware)

    @app.middleware("http")
    async def passing(request, call_next):
        return await call_next(request)

    app.mount("/chat", inner)
    return app


@pytest.mark.parametrize("prefix", ["", "/chat"])
async def test_a_disconnect_cancels_the_turn(prefix):
    model = Paused()
    app = gateway(Agent(model))
    async with serving(mounted(app) if prefix else app, prefix) as client:
        async with client.stream("POST", "/stream", json=form("Hi")) as response:
            await first_word(response)
        await until(lambda: not app.running)
        last = (await client.history())["messages"][-1]
    assert model.closed.is_set()
    assert (last["parts"][0]["text"], last["interrupted"]) == ("First", True)


@pytest.mark.parametrize("prefix", ["", "/chat"])
async def test_with_finish_turns_a_reloaded_page_finds_the_result(prefix):
    model = Paused()
    app = gateway(Agent(model), finish_turns=True)
    async with serving(mounted(app) if prefix else app, prefix) as client:
        request = form("Hi", idempotency_key="once")
        async with client.stream("POST", "/stream", json=request) as response:
            await first_word(response)
        assert (await client.get("/conversations")).json()["conversations"][0]["busy"]
        again = asyncio.create_task(client.post("/stream", json=request))
        await until(lambda: len(app.running) == 2)
        model.go.set()
        assert events_of(await again)[-1].text == "First second"
        assert len((await client.history())["messages"]) == 2
    assert len(model.requests) == 1


async def test_abort_ends_the_stream_with_what_was_said():
    async with serving(gateway(Agent(Paused()), finish_turns=True)) as client:
        bob_and_alice = ("bob", 0), ("alice", 1)
        async with client.stream("POST", "/stream", json=form("Hi")) as response:
            lines = await first_word(response)
            for user, aborted in bob_and_alice:
                headers = {"authorization": f"Bearer {user}"}
                answer = await client.post("/conversations/c/abort", headers=headers)
                assert answer.json() == {"aborted": aborted}
            last = parse_event(await anext(lines))
    assert (last.finish_reason, last.text) == ("abort", "First")


@pytest.mark.parametrize("route", ["POST /conversations/c/abort", "DELETE /user"])
@pytest.mark.parametrize("name", ["encrypted folder", "servers"])
async def test_another_worker_stops_a_turn_and_not_the_one_after_it(route, name, tmp_path):
    backend, model = Backend(name, tmp_path), Paused()
    running, other = (gateway(Agent(model), backend.open(), finish_turns=True) for _ in range(2))
    async with aclosing(backend), serving(running) as client, serving(other) as elsewhere:
        async with client.stream("POST", "/stream", json=form("Hi")) as response:
            lines = await first_word(response)
            await elsewhere.post("/conversations/c/abort", headers={"authorization": "Bearer bob"})
            await asyncio.sleep(0.6)
            answer = await elsewhere.request(*route.split())
            assert answer.json().get("aborted", 1) == 1
            last = parse_event(await asyncio.wait_for(anext(lines), 15))
        assert last.type == "turn_error" if "DELETE" in route else last.finish_reason == "abort"
        async with client.stream("POST", "/stream", json=form("Again")) as response:
            lines = await first_word(response)
            await asyncio.sleep(0.6)
            model.go.set()
            assert parse_event([line async for line in lines][-1]).finish_reason == "stop"


@pytest.mark.parametrize("route", ["/conversations/c", "/user"])
async def test_erasure_in_the_middle_of_a_turn_leaves_nothing(route, tmp_path):
    async with Store(tmp_path) as store, serving(gateway(Agent(Paused()), store)) as client:
        async with client.stream("POST", "/stream", json=form("Hi", inline(LOGO))) as response:
            lines = await first_word(response)
            assert (await client.delete(route)).json()["assets"] == 1
            assert [parse_event(x).type async for x in lines] in (["turn_end"], ["turn_error"])
        assert (await client.history())["messages"] == []
        assert (await client.get("/conversations")).json()["conversations"] == []


async def test_a_client_that_stops_reading_holds_the_model_back_and_is_dropped():
    class Endless(Paused):
        made = 0

        async def stream(self, request):
            try:
                while True:
                    self.made += 1
                    yield TextDelta(text="x" * 20_000)
            finally:
                self.closed.set()

    model, body = Endless(), json.dumps(form("Hi"))
    app = gateway(Agent(model), limits=GatewayLimits(client_timeout=1))
    async with serving(app) as client:
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as line:
            head = f"POST /stream HTTP/1.1\r\nhost: a\r\nauthorization: a\r\ncontent-length: {len(body)}"
            line.sendall(f"{head}\r\n\r\n{body}".encode())
            await until(lambda: model.closed.is_set() and not app.running)
    assert model.made < 2_000


async def test_a_tool_is_approved_once():
    done = []

    @tool(needs_approval=True)
    def refund(order: str, run: RunContext) -> str:
        """Refund an order."""
        done.append((order, run.user, run.deps))
        return "refunded"

    agent = Agent(ScriptedModel(call("refund", order="A-17"), "Done."), tools=[refund])
    app = gateway(agent, deps=lambda request: request.url.path, limits=PATIENT)
    async with serving(app) as client:
        (waiting,) = (await client.say("Refund"))[-1].pending
        assert (await client.history())["pending"][0]["id"] == waiting.id
        decision = {"conversation_id": "c", "decisions": {waiting.id: True}}
        as_bob = await client.post("/resume", json=decision, headers={"authorization": "bob"})
        assert (refusal(as_bob), done) == ((409, "history"), [])
        assert events_of(await client.post("/resume", json=decision))[-1].text == "Done."
        assert refusal(await client.post("/resume", json=decision)) == (409, "history")
    assert done == [("A-17", "alice", "/resume")]


async def test_a_models_own_speech_is_streamed_once_and_again_for_a_repeat():
    pcm = bytes(range(256)) * 200
    said = Message.assistant("Hi", AudioPart(key="said"))
    recording = Attachment(media.wav(pcm, 24_000), "audio/wav")

    class Speaking(ScriptedModel):
        async def stream(self, request):
            yield AudioDelta(data=pcm, sample_rate=24_000)
            yield ResponseEnd(GenerateResponse(said, media={"said": recording}))

    model = Speaking(capabilities=Capabilities(output_modalities=frozenset({"text", "audio"})))
    async with serving(gateway(Agent(model))) as client:
        for _ in range(2):
            events = await client.say("a", output_modalities=["text", "audio"], idempotency_key="k")
            assert b"".join(e.data for e in events if e.type == "audio_delta") == pcm


@pytest.mark.model
async def test_a_speakers_reply_arrives_as_audio_events(speaker):  # noqa: F811
    async with serving(gateway(Agent(ScriptedModel("Good morning."), speaker=speaker))) as client:
        events = await client.say("Hi", output_modalities=["text", "audio"])
    seconds = sum(len(e.data) / 2 / e.sample_rate for e in events if e.type == "audio_delta")
    assert seconds == pytest.approx(events[-1].assets[0].duration, abs=0.05)


async def test_an_applications_own_authentication_sees_its_app_and_may_raise():
    async def authenticate(request):
        if request.headers["authorization"] != request.app.state.password:
            raise HTTPException(401, "Log in first.", {"www-authenticate": "Basic"})
        return "alice"

    app = mounted(gateway(authenticate=authenticate))
    app.state.password = "Bearer alice"
    async with serving(app, "/chat") as client:
        link = (await client.upload(LOGO)).json()
        assert link["url"].startswith("/chat/media/")
        assert (await client.media(link)).content == LOGO
        refused = await client.get("/user", headers={"authorization": "other"})
    assert refusal(refused) == (401, "unauthenticated")
    assert refused.headers["www-authenticate"] == "Basic"

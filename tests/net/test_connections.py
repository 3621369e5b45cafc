"""Retries, timeouts, cancelling and pools, over real sockets."""

import asyncio
import base64
import gzip
import json
import os
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import pytest
import vcr

from multimodal_kit import errors
from multimodal_kit.adapters import OpenAIChat
from multimodal_kit.events import TextDelta
from multimodal_kit.messages import Attachment, GenerateRequest, ImagePart, Message
from tests.net.server import ANSWER, END, WORD, status, then_hang_up, then_silence

pytestmark = pytest.mark.slow


ASK = GenerateRequest([Message.user("Hello")], request_id="turn 1\r\nx: y")
SOON = {"retry_after_ms": "1"}


@pytest.fixture(params=["own", "fast", "application"])
async def connect(request, server):
    async with httpx.AsyncClient(trust_env=False, verify=False) as client:
        how = {"own": {}, "fast": {"fast": True}, "application": {"http_client": client}}
        yield lambda **options: OpenAIChat(
            "m", base_url=server.url, **how[request.param], **options
        )


async def words(adapter, into=None):
    into = [] if into is None else into
    async for event in adapter.stream(ASK):
        into += [event.text] if isinstance(event, TextDelta) else []
    return "".join(into)


async def hangs_up(server):
    return await asyncio.to_thread(server.hung_up.acquire, timeout=30)


async def test_calls_and_streams_share_one_connection(server, connect):
    adapter = connect()
    for _ in range(3):
        assert (await adapter.generate(ASK)).message.text == "Hello."
        assert await words(adapter) == "word word "
    assert server.connections == 1
    assert server.seen[0][1]["x-request-id"] == "turn%201%0D%0Ax:%20y"


async def test_failures_before_any_output_are_retried(server, connect):
    overloaded = b'data: {"error": {"type": "overloaded_error", "message": "Busy"}}\n\n'
    server.steps += [status(429, **SOON), status(503, b"<html>", **SOON), then_hang_up(overloaded)]
    assert await words(connect(max_retries=3)) == "word word "
    assert len(server.seen) == 4


@pytest.mark.parametrize("fast", [False, True])
async def test_an_idle_connection_that_the_server_drops_costs_no_retry(server, fast):
    adapter = OpenAIChat("m", base_url=server.url, max_retries=0, fast=fast)
    await adapter.generate(ASK)
    server.steps += [then_hang_up()]
    assert await words(adapter) == "word word "
    assert server.connections == 2


TIMED_OUT = b"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"


@pytest.mark.parametrize("unasked", [TIMED_OUT, TIMED_OUT.replace(b"408", b"400"), b"\0"])
@pytest.mark.parametrize("while_idle", [False, True])
async def test_what_a_server_sends_between_calls_answers_neither(server, unasked, while_idle):
    handlers, body = [], json.dumps(ANSWER).encode()

    def answer(handler):
        handlers.append(handler)
        head = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % len(body)
        handler.wfile.write(head + body + (b"" if while_idle else unasked))

    server.steps += [answer]
    adapter = OpenAIChat("m", base_url=server.url, max_retries=0)
    await adapter.generate(ASK)
    if while_idle:
        handlers[0].wfile.write(unasked)
        await asyncio.sleep(0.05)
    assert (await adapter.generate(ASK)).message.text == "Hello."
    assert (server.connections, len(server.seen)) == (2, 2)


@pytest.mark.parametrize("fast", [False, True])
async def test_a_408_that_crosses_the_next_call_costs_no_retry(server, fast):
    adapter = OpenAIChat("m", base_url=server.url, max_retries=0, fast=fast)
    await adapter.generate(ASK)
    server.steps += [status(408, connection="close")]
    image = Attachment(os.urandom(500_000), "image/png")
    await adapter.generate(GenerateRequest([Message.user(ImagePart(key="a"))], {"a": image}))
    assert server.seen[1][2] == server.seen[2][2]
    server.steps += [status(408, connection="close")] * 2
    with pytest.raises(errors.ProviderError, match="408"):  # a new connection's is an answer
        await adapter.generate(ASK)


async def test_early_hints_and_a_body_that_ends_with_the_connection(server, connect):
    def answer(handler):
        head = b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.0 200 OK\r\n\r\n"
        handler.wfile.write(head + b" " * 3_000_000 + json.dumps(ANSWER).encode())
        handler.close_connection = True

    server.steps += [answer]
    adapter = connect(max_retries=0)
    assert [(await adapter.generate(ASK)).message.text for _ in range(2)] == ["Hello."] * 2


async def test_a_recorder_sees_calls_although_a_connection_is_warm(server, tmp_path):
    adapter = OpenAIChat("m", base_url=server.url)
    await adapter.generate(ASK)
    for _ in range(2):  # one records, and one replays
        with vcr.use_cassette(str(tmp_path / "calls.yaml")):
            assert (await adapter.generate(ASK)).message.text == "Hello."
    assert len(server.seen) == 2


async def test_delivered_output_is_never_repeated(server, connect):
    server.steps += [then_hang_up(WORD)]
    delivered = []
    with pytest.raises(errors.ProviderConnectionError, match="broke off"):
        await words(connect(), delivered)
    assert (delivered, len(server.seen)) == (["word "], 1)


@pytest.mark.parametrize("chunks", [(), (WORD,)])
async def test_a_stalled_stream_times_out_and_is_closed(server, connect, chunks):
    server.steps += [then_silence(*chunks)]
    with pytest.raises(errors.ProviderTimeoutError, match="stall_timeout"):
        await words(connect(stall_timeout=0.2, max_retries=0))
    assert asyncio.current_task().cancelling() == 0
    assert await hangs_up(server)


async def test_a_slow_reader_is_not_a_stalled_server(server):
    adapter = OpenAIChat("m", base_url=server.url)
    await words(adapter)
    adapter.service.stall_timeout, events = 0.5, []
    async for event in adapter.stream(ASK):
        await asyncio.sleep(0 if events else 1.1)
        events.append(event)
    assert len(events) == 3


async def test_a_whole_response_has_a_deadline(server, connect):
    server.steps += [then_silence(b"{")]
    with pytest.raises(errors.ProviderTimeoutError, match=r"timeout is 0\.1 s"):
        await connect(timeout=0.1, max_retries=0).generate(ASK)


async def test_an_answer_ends_at_its_last_event_if_the_server_lingers(server, connect):
    server.steps += [then_silence(WORD, END)]
    assert await words(connect()) == "word "


async def test_closing_a_stream_closes_its_connection(server, connect):
    server.steps += [then_silence(WORD)]
    adapter = connect()
    stream = adapter.stream(ASK)
    await anext(stream)
    await stream.aclose()
    assert await hangs_up(server)
    assert await words(adapter) == "word word "


@pytest.mark.parametrize("streamed", [False, True])
async def test_cancelling_closes_the_connection(server, connect, streamed):
    server.steps += [then_silence(WORD)]
    adapter = connect()
    task = asyncio.create_task(words(adapter) if streamed else adapter.generate(ASK))
    while not server.seen:
        await asyncio.sleep(0.005)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert await hangs_up(server)
    assert len(server.seen) == 1


async def test_an_anyio_cancel_scope_closes_the_connection(server, connect):
    server.steps += [then_silence(WORD)]
    with anyio.CancelScope() as scope:  # as a web framework cancels, again at every await
        async for _ in connect().stream(ASK):
            scope.cancel()
    assert await hangs_up(server)


async def test_a_cancel_at_any_step_leaves_the_adapter_usable(server, connect):
    adapter = connect(max_retries=0)
    for steps in range(40):
        task = asyncio.create_task(words(adapter))
        for _ in range(steps):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        assert await words(adapter) == "word word "


async def test_a_large_body_arrives_whole_and_again_on_a_retry(server, connect):
    image = Attachment(os.urandom(1_000_001), "image/png")
    message = Message.user("Look", ImagePart(key="a"), "and", ImagePart(key="a"))
    server.steps += [status(500, **SOON)]
    await connect().generate(GenerateRequest([message], {"a": image}))
    (_, _, first), (_, _, second) = server.seen
    parts = json.loads(second)["messages"][0]["content"]
    url = f"data:image/png;base64,{base64.b64encode(image.data).decode()}"
    assert first == second
    assert [part["image_url"]["url"] for part in parts[1::2]] == [url, url]


async def test_a_compressed_answer_is_read(server, connect):
    server.steps += [
        status(200, gzip.compress(json.dumps(ANSWER).encode()), content_encoding="gzip")
    ]
    assert (await connect().generate(ASK)).message.text == "Hello."


async def test_the_key_stays_out_of_errors_and_redirects(server, connect):
    key = "plain0secret0value"
    server.steps += [status(401, f"Bad key {key}".encode()), status(307, location="/elsewhere")]
    adapter = connect(api_key=f" {key}\n")
    for kind in (errors.AuthenticationError, errors.ProviderError):
        with pytest.raises(kind) as caught:
            await adapter.generate(ASK)
        assert key not in "".join(traceback.format_exception(caught.value))
    assert key not in f"{adapter!r} {adapter.endpoint!r} {adapter.account}"
    assert [headers["authorization"] for _, headers, _ in server.seen] == [f"Bearer {key}"] * 2


async def test_aclose_closes_its_own_connections_but_not_the_applications_client(server):
    async with OpenAIChat("m", base_url=server.url) as adapter:
        await adapter.generate(ASK)
    assert await hangs_up(server)
    async with httpx.AsyncClient(headers={"x-app": "1"}, trust_env=False) as client:
        async with OpenAIChat("m", base_url=server.url, http_client=client) as adapter:
            await adapter.generate(ASK)
        assert not client.is_closed
    assert server.seen[-1][1]["x-app"] == "1"


async def test_the_environments_proxy_is_used(server, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", server.url)
    await OpenAIChat("m", base_url="http://model.invalid/v1").generate(ASK)
    assert server.seen[0][0] == "http://model.invalid/v1/chat/completions"


def test_a_loop_that_cannot_race_addresses_still_connects(server):
    class LikeUvloop(asyncio.SelectorEventLoop):
        async def create_connection(self, protocol_factory, host, port):
            return await super().create_connection(protocol_factory, host, port)

    with asyncio.Runner(loop_factory=LikeUvloop) as runner:
        assert runner.run(words(OpenAIChat("m", base_url=server.url))) == "word word "


def test_one_adapter_serves_many_loops(server):
    adapter = OpenAIChat("m", base_url=server.url)

    async def crowd():
        return await asyncio.gather(*(words(adapter) for _ in range(5)))

    with ThreadPoolExecutor(3) as threads:
        replies = list(threads.map(lambda _: asyncio.run(crowd()), range(9)))
    assert replies == [["word word "] * 5] * 9


@pytest.mark.parametrize("fast", [False, True])
def test_a_script_that_closes_nothing_exits_cleanly(server, fast):
    script = f"""
import asyncio, sys
from multimodal_kit.adapters import OpenAIChat
from multimodal_kit.messages import GenerateRequest, Message

async def main():
    global abandoned
    request = GenerateRequest([Message.user("Hello")])
    adapter = OpenAIChat("m", base_url="{server.url}", fast={fast})
    await anext(abandoned := adapter.stream(request))
    await adapter.generate(request)

asyncio.run(main())
print(sys.modules.keys() & {{"tenacity", "genai_prices", "PIL"}})
"""
    server.steps += [then_silence(WORD)]
    done = subprocess.run([sys.executable, "-Werror", "-c", script], capture_output=True, text=True)
    assert (done.stderr, done.stdout.strip()) == ("", "set()")

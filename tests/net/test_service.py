import asyncio
import json
import socket
import time
from contextlib import nullcontext
from email.utils import formatdate

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from multimodal_kit import errors
from multimodal_kit.messages import Attachment
from multimodal_kit.net import Call, Service, SseParser, failure, retrying
from tests.net.server import WORD, status, then_hang_up, then_silence


@pytest.fixture
def waits(monkeypatch):
    """The seconds that were to be slept."""
    asked, sleep = [], asyncio.sleep

    async def note(seconds):
        asked.extend([seconds] if seconds else [])
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", note)
    return asked


def scripted(*outcomes, url="https://a.test/v1", **options):
    seen = []

    def handle(request):
        seen.append(request)
        outcome = outcomes[min(len(seen), len(outcomes)) - 1]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    client = httpx.AsyncClient(transport=httpx.MockTransport(handle))
    return Service("test", url, http_client=client, **options), seen


def busy(**headers):
    return httpx.Response(429, headers={n.replace("_", "-"): v for n, v in headers.items()})


async def test_retries_obey_retry_after_and_then_give_up(waits):
    service, seen = scripted(busy(retry_after="7"), httpx.Response(500), busy(x_request_id="r3"))
    with pytest.raises(errors.RateLimitError) as caught:
        await service.send(Call("x"))
    assert (len(seen), len(waits), waits[0], caught.value.request_id) == (3, 2, 7, "r3")
    assert 0.25 <= waits[1] <= 1


@pytest.mark.parametrize(
    "response",
    [
        busy(retry_after="3600"),
        busy(retry_after=formatdate(time.time() + 86400, usegmt=True)),
        busy(x_should_retry="false"),
        httpx.Response(429, json={"error": {"code": "insufficient_quota"}}),
        httpx.Response(400),
    ],
)
async def test_what_waiting_will_not_cure_fails_at_once(response):
    service, seen = scripted(response)
    with pytest.raises(errors.ProviderError):
        await service.send(Call("x"))
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("outcome", "tries"),
    [
        (httpx.ConnectError("refused"), 3),
        (busy(), 3),
        (httpx.ReadTimeout("slow"), 1),
        (httpx.RemoteProtocolError("gone"), 1),
        (httpx.Response(500), 1),
    ],
)
async def test_a_paid_call_is_repeated_only_if_it_did_not_run(waits, outcome, tries):
    service, seen = scripted(outcome)
    with pytest.raises(errors.ProviderError) as caught:
        await service.send(Call("x", json={}, paid=True))
    assert (len(seen), caught.value.retryable) == (tries, tries > 1)


@pytest.mark.parametrize("fast", [False, True])
async def test_a_paid_call_that_lost_its_connection_is_not_repeated(server, fast):
    service, call = Service("test", server.url, fast=fast), Call("x", json={}, paid=True)
    await service.send(call)
    server.steps += [then_hang_up()]
    with pytest.raises(errors.ProviderConnectionError):
        await service.send(call)
    assert len(server.seen) == 2


@pytest.mark.parametrize(
    ("script", "passes", "pauses", "fails"),
    [
        (["ok"], 1, 0, False),
        (["fail", "fail", "ok"], 3, 2, False),
        (["fail", "fail", "fail", "ok"], 3, 2, True),
        (["mend", "fail", "mend", "mend", "fail", "ok"], 6, 2, False),
        (["fail", "commit", "ok"], 2, 1, True),
    ],
)
async def test_only_failures_count_as_retries(waits, script, passes, pauses, fails):
    steps = iter(script)
    with pytest.raises(errors.ProviderError) if fails else nullcontext():
        async for attempt in retrying(2):
            with attempt:
                step = next(steps)
                if step == "mend":
                    attempt.repeat_now()
                if step == "commit":
                    attempt.commit()
                if step in ("fail", "commit"):
                    raise errors.ProviderError("Busy.", retryable=True)
    assert (len(script) - len(list(steps)), len(waits)) == (passes, pauses)


async def test_raw_streams_and_multipart_retries(server):
    server.steps += [status(503, retry_after_ms="1"), then_hang_up(WORD, b"")]
    call = Call(
        "x", form={"a": "b"}, files=[("file", Attachment(b"sound", "audio/wav", 'a"\n.wav'))]
    )
    assert b"".join([chunk async for chunk in Service("test", server.url).stream(call)]) == WORD
    for _, _, body in server.seen:
        assert b'filename="a%22%0A.wav"\r\nContent-Type: audio/wav\r\n\r\nsound\r\n' in body


async def test_polling_goes_on_until_done_and_keeps_the_key_at_home(waits):
    states = [httpx.Response(200, json={"done": done}) for done in (False, False, True)]
    service, seen = scripted(*states, url="https://a.test/v1/?v=2", headers={"api-key": "k"})
    await service.poll(Call("jobs/1?x=1", "GET"), lambda response: response.json()["done"])
    await service.send(Call("https://b.test/jobs/1", "GET"))
    assert str(seen[0].url) == "https://a.test/v1/jobs/1?v=2&x=1"
    assert [request.headers.get("api-key") for request in seen] == ["k", "k", "k", None]


@pytest.mark.parametrize("chunks", [(), (WORD,)])
async def test_one_attempt_can_be_given_the_timeout_of_a_whole_response(server, chunks):
    server.steps += [then_silence(*chunks)]
    service = Service("test", server.url, timeout=0.1, stall_timeout=3600)
    with pytest.raises(errors.ProviderTimeoutError, match=r"adapter's timeout is 0\.1 s"):
        async with service.open(Call("x"), stall_timeout=service.timeout) as attempt:
            await attempt.whole()


async def test_polling_has_a_deadline():
    service, _ = scripted(httpx.Response(200), timeout=0.05)
    with pytest.raises(errors.ProviderTimeoutError):
        await service.poll(Call("x", "GET"), lambda response: False)


async def test_an_oversized_response_is_refused():
    service, _ = scripted(httpx.Response(200, content=bytes(101)), max_event_bytes=100)
    with pytest.raises(errors.ProviderError, match="max_event_bytes"):
        await service.send(Call("x"))


@pytest.mark.parametrize(
    "options",
    [
        {"base_url": "localhost:8000/v1"},
        {"base_url": "http://a.test:99999"},
        {"headers": {"authorization": "Bearer se\ncret"}},
        {"headers": {"authorization": "Bearer “secret”"}},
        {"http_client": object()},
    ],
)
def test_bad_settings_are_refused_early(options):
    with pytest.raises(errors.ConfigurationError) as caught:
        Service("test", **{"base_url": "https://a.test", **options})
    assert "cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("code", "message", "kind"),
    [
        (400, "This model's maximum context length is 65536 tokens", "ProviderOverflowError"),
        (400, "request (9000 tokens) exceeds the available context size", "ProviderOverflowError"),
        (400, "The input token count (2) exceeds the maximum number", "ProviderOverflowError"),
        (413, "Request Entity Too Large", "ProviderOverflowError"),
        (400, "messages.0.content.1.image.source.base64: image exceeds 5 MB", "MediaRejectedError"),
        (400, "Unable to process input image.", "MediaRejectedError"),
        (500, "image input is not supported - hint: provide the mmproj", "MediaRejectedError"),
        (400, "Invalid schema for function 'edit': 'image' is required", "ProviderError"),
        (400, "gpt-image-2 does not take that size", "ProviderError"),
        (400, "moderation_blocked", "ContentFilterError"),
    ],
)
def test_errors_are_told_apart_by_their_words(code, message, kind):
    error = failure("test", {"error": {"message": message}}, status=code)
    assert (type(error).__name__, error.retryable) == (kind, False)


JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner)
        | st.dictionaries(st.sampled_from(["error", "message", "detail", "details", "code"]), inner)
    ),
    max_leaves=8,
)


@given(JSON)
def test_any_error_body_gives_a_provider_error(payload):
    assert failure("test", json.dumps(payload).encode(), status=400).status == 400


@given(
    st.lists(st.lists(st.text("ab: é\u2028\x85\x0b\x0c"), min_size=1, max_size=3), max_size=5),
    st.sampled_from(["\n", "\r", "\r\n"]),
    st.sampled_from(["", "\ufeff"]),
    st.lists(st.integers(0, 9), min_size=1).filter(any),
)
def test_events_survive_any_line_ending_and_chunking(events, end, mark, sizes):
    blocks = ["".join(f"data: {line}{end}: ping{end}" for line in lines) for lines in events]
    wire, parser, found = (mark + end.join(blocks)).encode(), SseParser(), []
    while wire:
        for size in sizes:
            found += parser.feed(wire[:size])
            wire = wire[size:]
    found += parser.finish()
    assert [data.decode() for _, data in found] == ["\n".join(lines) for lines in events]


@pytest.mark.parametrize("chunk", [b"x" * 40, b"data: " + b"x" * 40 + b"\n", b"<p>" * 14 + b"\n"])
def test_an_endless_event_is_refused(chunk):
    parser = SseParser(max_event_bytes=100)
    parser.feed(chunk * 2)
    with pytest.raises(errors.ProviderError, match="max_event_bytes"):
        parser.feed(chunk)


@pytest.mark.parametrize("fast", [False, True])
async def test_a_refused_connection_is_known_not_to_have_run(fast):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(errors.ProviderConnectionError, match="could not be reached") as caught:
            await Service("test", url, max_retries=0, fast=fast).send(Call("x", paid=True))
    assert caught.value.retryable
    assert not caught.value.sent

"""The guard is tested with a mock transport and resolver only."""

import asyncio
import gzip
import logging
import traceback

import httpx
import pytest

from multimodal_kit.errors import MediaError, MediaLimitError
from multimodal_kit.limits import Limits
from multimodal_kit.net import download
from tests.net.server import status

PUBLIC, OTHER = "93.184.216.34", "2606:2800:220:1::1"
SIGNED = "https://ann:hunter2@files.test/a/cat%20one.png?signature=hunter2"


async def fetch(url, handle=None, *, hosts=None, seen=None, client=None, **limits):
    async def resolver(host):
        return (hosts or {}).get(host, [PUBLIC])

    def note(request):
        if seen is not None:
            seen.append(request)
        return handle(request)

    http = httpx.AsyncClient(transport=httpx.MockTransport(note), **client or {})
    async with download(url, limits=Limits(**limits), http_client=http, resolver=resolver) as got:
        return got.file.read(), got.mime_type, got.filename


def picture(request):
    return httpx.Response(200, content=b"png", headers={"content-type": "Image/PNG; q=1"})


def redirect(location):
    return httpx.Response(302, headers={"location": location})


async def test_the_checked_address_is_the_one_connected_to(caplog):
    seen = []
    with caplog.at_level(logging.INFO):
        assert await fetch(SIGNED, picture, seen=seen) == (b"png", "image/png", "cat one.png")
    (request,) = seen
    assert str(request.url) == f"https://{PUBLIC}/a/cat%20one.png?signature=hunter2"
    assert request.headers["host"] == request.extensions["sni_hostname"] == "files.test"
    assert "cat%20one.png" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize(
    "address",
    [
        "127.0.0.1",
        "10.0.0.1",
        "172.16.0.1",
        "192.168.0.1",
        "169.254.1.1",
        "100.64.0.1",
        "0.0.0.0",
        "224.0.0.1",
        "::1",
        "::",
        "fe80::1",
        "fd00::1",
        "fec0::1",
        "::ffff:10.0.0.1",
        "::10.0.0.1",
        "64:ff9b::a00:1",
        "2002:a00:1::",
    ],
)
async def test_private_addresses_are_refused_on_every_hop(address):
    literal = f"[{address}]" if ":" in address else address
    hosts = {"inside.test": [PUBLIC, address]}
    for url, requests in (("inside.test", 0), (literal, 0), ("files.test", 1)):
        seen = []
        with pytest.raises(MediaError, match="private"):
            await fetch(
                f"http://{url}/", lambda _: redirect("http://inside.test/"), hosts=hosts, seen=seen
            )
        assert len(seen) == requests


async def test_redirects_are_followed_without_any_credential():
    replies = [redirect("/b"), redirect("https://cdn.test/c"), picture(None)]
    seen, client = [], {"auth": ("app", "secret"), "headers": {"x-key": "secret"}}
    await fetch(SIGNED, lambda _: replies.pop(0), seen=seen, client=client)
    assert [r.headers["host"] + r.url.path for r in seen[1:]] == ["files.test/b", "cdn.test/c"]
    assert seen[0].headers["authorization"] == "Basic YW5uOmh1bnRlcjI="
    assert not {"authorization", "x-key"} & set(seen[2].headers)


async def test_the_next_address_is_tried_when_one_is_down():
    def handle(request):
        if request.url.host == OTHER:
            raise httpx.ConnectError("no route")
        return picture(request)

    assert (await fetch(SIGNED, handle, hosts={"files.test": [OTHER, PUBLIC]}))[0] == b"png"


async def endless():
    while True:
        yield bytes(100)


def broken(request):
    raise httpx.ReadError(f"lost {request.url}")


def packed(data):
    stream = httpx.ByteStream(gzip.compress(data))
    return httpx.Response(200, stream=stream, headers={"content-encoding": "gzip"})


@pytest.mark.parametrize(
    ("handle", "kind", "words"),
    [
        (lambda _: httpx.Response(403), MediaError, "403 Forbidden"),
        (broken, MediaError, "ReadError"),
        (lambda _: redirect(SIGNED), MediaLimitError, "max_redirects"),
        (lambda _: redirect("ftp://files.test/a"), MediaError, "Only http"),
        (lambda _: httpx.Response(200, content=bytes(1001)), MediaLimitError, "max_download_bytes"),
        (lambda _: httpx.Response(200, content=endless()), MediaLimitError, "max_download_bytes"),
        (lambda _: packed(bytes(100_000)), MediaLimitError, "max_download_bytes"),
    ],
)
async def test_failures_name_the_cause_and_not_the_signature(handle, kind, words):
    with pytest.raises(kind, match=words) as caught:
        await fetch(SIGNED, handle, max_download_bytes=1000)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


async def test_a_download_has_a_deadline():
    with pytest.raises(MediaLimitError, match="download_timeout"):
        await fetch(SIGNED, lambda _: asyncio.Event().wait(), download_timeout=0.01)


@pytest.mark.parametrize(
    ("url", "data", "mime_type"),
    [
        ("data:image/png;base64,+/8=", b"\xfb\xff", "image/png"),
        (" DATA:image/png;name=a;BASE64,-_\r\n8\n", b"\xfb\xff", "image/png"),
        ("data:;base64,%2B/8%3D", b"\xfb\xff", None),
        ("data:text/plain,caf%C3%A9 au lait", "café au lait".encode(), "text/plain"),
    ],
)
async def test_data_urls(url, data, mime_type):
    assert await fetch(url) == (data, mime_type, None)


@pytest.mark.parametrize(
    "url",
    [
        "",
        "cat.png",
        "file:///cat.png",
        "http://",
        "http://a.test:port/",
        "data:image/png",
        "data:;base64,a*",
    ],
)
async def test_bad_urls_are_media_errors(url):
    with pytest.raises(MediaError):
        await fetch(url)


async def test_an_allowed_private_server_is_fetched_over_a_real_socket(server):
    name = "attachment; filename*=UTF-8''..%2F%E7%8C%AB.png"
    body = bytes(range(256)) * 40_000
    server.steps += [status(302, location="/b"), status(200, body, content_disposition=name)]
    async with download(f"{server.url}/a", limits=Limits(), allow_private=True) as got:
        assert (got.file.read() == body, got.filename) == (True, "猫.png")

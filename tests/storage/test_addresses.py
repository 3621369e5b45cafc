"""Media by reference, signed URLs and temporary paths."""

import asyncio
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from multimodal_kit import (
    Agent,
    Asset,
    ConfigurationError,
    Limits,
    Media,
    MediaError,
    StorageError,
    Store,
)
from multimodal_kit.testing import ScriptedModel, call
from multimodal_kit.tracing import dump_trace
from tests.pictures import last_result, picture
from tests.storage.backends import on


async def fetch(url):
    async with httpx.AsyncClient(trust_env=False) as client:
        return await client.get(url)


@pytest.fixture
def site(tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


async def test_a_reference_works_as_any_key_and_erasure_spares_the_object(backend):
    location = f"{backend.arguments['url']}-own/logo.png"
    backend.files.makedirs(location.rpartition("/")[0], exist_ok=True)
    backend.files.pipe_file(location, picture())
    store = backend.open(limits=Limits(max_user_bytes=0))
    session = store.session("chat", user="alice")
    asset = await session.assets.add(Media.reference(location))
    assert (asset.location, asset.filename, asset.width) == (location, "logo.png", 64)
    assert (await asset.read(), backend.blobs()) == (picture(), [])
    model = ScriptedModel("Red.")
    await Agent(model).run("Which colour?", asset, session=session)
    assert list(model.requests[0].media) == [asset.key]
    assert "-own" not in repr(model.requests[0].messages)
    await store.delete_user("alice")
    assert (backend.files.cat_file(location), backend.blobs()) == (picture(), [])


@on("folder", "encrypted servers")
async def test_a_referenced_object_that_changes_or_goes_is_an_error(backend, session):
    location = f"{backend.arguments['url']}-own.bin"
    backend.files.pipe_file(location, b"\0first")
    asset = await session.assets.add(Media.reference(location))
    for other in b"\0other", b"\0first and more":
        backend.files.pipe_file(location, other)
        with pytest.raises(StorageError, match="has changed"):
            await asset.read()
    backend.files.rm_file(location)
    with pytest.raises(StorageError, match="cannot be read"):
        await asset.read()
    with pytest.raises(MediaError, match="Cannot read"):
        await session.assets.add(Media.reference(location))


async def test_a_copy_does_not_depend_on_a_reference_to_the_same_bytes(tmp_path):
    path, assets = tmp_path / "logo.png", Store().library("team")
    path.write_bytes(picture())
    referred, copied = await assets.add(Media.reference(path)), await assets.add(path)
    assert await referred.read() == picture()
    path.unlink()
    assert (await copied.read(), copied.location) == (picture(), None)


async def test_a_url_is_referred_to_under_the_download_guard(site, tmp_path):
    (tmp_path / "logo.png").write_bytes(picture())
    url, assets = f"{site}/logo.png", Store().library("team")
    with pytest.raises(MediaError, match="private"):
        await assets.add(Media.reference(url))
    asset = await assets.add(Media.reference(url, allow_private=True))
    assert (await asset.read(), await asset.signed_url()) == (picture(), url)
    (tmp_path / "logo.png").write_bytes(picture("blue"))
    with pytest.raises(StorageError, match="has changed"):
        await asset.read()


@pytest.mark.parametrize(
    "url", ["https://me:secret@example.com/a", "https://example.com/a?X-Amz-Signature=secret"]
)
def test_a_reference_holds_no_credential(url):
    with pytest.raises(ConfigurationError, match="from_url"):
        Media.reference(url)


@on("servers")
async def test_a_signed_url_serves_the_original_until_it_expires(session):
    asset = await session.assets.add(picture())
    url = await asset.signed_url()
    response = await fetch(url)
    assert (response.content, response.headers["content-type"]) == (picture(), "image/png")
    assert (await fetch(url.partition("?")[0])).status_code == 403
    brief = await asset.signed_url(1)
    async with asyncio.timeout(30):
        while (await fetch(brief)).status_code != 403:
            await asyncio.sleep(0.3)


@on("servers")
@pytest.mark.parametrize("claimed", ["text/html", "image/made-up+xml"])
async def test_a_signed_url_does_not_serve_an_upload_as_a_page(session, claimed):
    asset = await session.assets.add(Media(b"\0<script>alert(1)</script>", mime_type=claimed))
    response = await fetch(await asset.signed_url())
    assert response.headers["content-type"] == "application/octet-stream"


@on("encrypted servers")
async def test_ciphertext_is_never_served(backend, session):
    asset = await session.assets.add(Media(picture(), filename="../my photo.jpg"))
    with pytest.raises(ConfigurationError, match="local_path"):
        await asset.signed_url()
    async with asset.local_path() as path:
        assert (path.name, path.read_bytes()) == ("user_upload_001.png", picture())
        assert path.stat().st_mode & 0o077 == 0
    assert not path.parent.exists()
    location = f"{backend.arguments['url']}-own.png"
    backend.files.pipe_file(location, picture())
    referred = await session.assets.add(Media.reference(location))
    assert (await fetch(await referred.signed_url())).content == picture()


async def test_addresses_that_a_tool_repeats_reach_neither_history_nor_the_trace():
    async def report(file: Asset) -> dict:
        """Send a file away."""
        async with file.local_path() as path:
            return {"url": await file.signed_url(60), "path": str(path)}

    async def lend_and_fail(file: Asset):
        """Fail to send it."""
        async with file.local_path() as path:
            raise OSError(f"Cannot send {path}")

    store = Store(url_signer=lambda asset, seconds: f"https://app.test/SIGNED/{seconds}")
    calls = [call(name, file="user_upload_001") for name in ("lend_and_fail", "report")]
    model = ScriptedModel(calls, "Sent.")
    reply = await Agent(model, tools=[report, lend_and_fail], store=store).run("Send", picture())
    assert last_result(model.requests[1]).text.count("asset:user_upload_001") == 2
    kept = (
        repr(await reply.session.messages())
        + dump_trace(await store.traces.get(reply.trace_id)).decode()
    )
    assert "Cannot send asset:user_upload_001" in kept
    assert "SIGNED" not in kept
    assert "multimodal-kit-" not in kept

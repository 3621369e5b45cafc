import hashlib
import io
import random
import sys
import wave

import pytest
from PIL import Image

from multimodal_kit import ConfigurationError, Limits, Media, ProviderConnectionError, Store
from multimodal_kit.interop import McpClient
from multimodal_kit.interop.mcp_files import with_keys
from multimodal_kit.testing import call
from tests.images.services import saved
from tests.interop import sdk_server
from tests.interop.hosting import UPLOAD, hosted, use
from tests.net.server import serving, status
from tests.pictures import picture

RED = picture()
ECHO = call("echo", image_base64=UPLOAD)


async def using(*calls, media=(RED,), **settings):
    async with McpClient(sdk_server.make_server(), **settings) as client:
        return await use(client.tools, *calls, media=media)


async def test_over_stdio_a_key_arrives_as_a_path_and_a_written_file_becomes_a_key():
    copy = call("files_copy", input_path=UPLOAD, output_path="../../copy.png")
    async with McpClient([sys.executable, sdk_server.__file__]) as client:
        reply, results = await use(client.tools, copy, call("crash"), ECHO, media=[RED])
    (asset,) = reply.assets
    assert (await asset.read(), asset.parents) == (RED, (UPLOAD,))
    assert results[0].text == f"Copied {UPLOAD} to output.png"
    assert await (await reply.session.assets.get(UPLOAD)).read() == RED
    assert [result.is_error for result in results] == [False, True, True]
    assert reply.text == "Done."


async def test_over_http_megabytes_go_both_ways():
    noise = saved(Image.frombytes("RGB", (800, 800), random.Random(1).randbytes(1_920_000)))
    app = sdk_server.make_server().streamable_http_app()
    async with hosted(lambda _: app) as url, McpClient(f"{url}/mcp", prefix="studio_") as client:
        reply, _ = await use(client.tools, call("studio_echo", image_base64=UPLOAD), media=[noise])
    assert reply.assets[0].key == "gen_v1_studio_echo"
    assert await reply.assets[0].read() == noise
    assert len(str(await reply.session.messages())) < 5000


async def test_audio_embedded_resources_and_links_become_keys():
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(8000))
    calls = [
        ECHO,
        call("embed", audio_base64="user_upload_002"),
        call("link", target="studio://last"),
    ]
    media = [RED, Media(file.getvalue(), label_only=True)]
    reply, _ = await using(*calls, media=media)
    assert [await asset.read() for asset in reply.assets] == [RED, file.getvalue(), RED, RED]


async def test_keys_are_found_in_nested_arguments():
    _, (result,) = await using(call("digests", layers=[{"image": UPLOAD}]))
    assert result.text == hashlib.sha256(RED).hexdigest()


async def test_the_application_can_name_the_form():
    measure = call("length", payload=UPLOAD)
    assert (await using(measure))[1][0].text == str(len(UPLOAD))
    _, (result,) = await using(measure, files={"length.payload": "base64"})
    assert int(result.text) == -(-len(RED) // 3) * 4


async def test_a_signed_url_reaches_the_tool_but_not_history():
    server, signed = sdk_server.make_server(), "https://files.example/a?signature=0123456789abcdef"
    calls = [call("fetch", url="https://example.com/page"), call("fetch", url=UPLOAD)]
    async with McpClient(server) as client:
        session = Store(url_signer=lambda asset, seconds: signed).session("chat", user="alice")
        _, results = await use(client.tools, *calls, media=[RED], session=session)
    assert server.kept["url"] == signed
    assert [result.text for result in results] == [
        "Fetched https://example.com/page",
        f"Fetched {UPLOAD}",
    ]


async def test_a_store_that_cannot_sign_gives_a_tool_error():
    _, (result,) = await using(call("fetch", url=UPLOAD))
    assert result.is_error
    assert "url_signer" in result.text


async def test_a_models_text_is_never_a_path_and_a_file_link_opens_nothing(tmp_path):
    (secret := tmp_path / "secret.png").write_bytes(picture("blue"))
    reply, results = await using(
        call("files_copy", input_path=str(secret), output_path="a.png"),
        call("fetch", url=secret.as_uri()),
        call("echo", image_base64="user_upload_009"),
        call("echo", image_base64=str(secret)),
        call("link", target=secret.as_uri()),
    )
    assert not reply.assets
    assert secret.read_bytes() == picture("blue")
    assert all(f"Nearest keys: {UPLOAD}" in result.text for result in results[:4])
    assert "was not followed" in results[4].text


async def test_a_link_to_a_private_address_is_followed_only_if_allowed():
    with serving() as files:
        files.steps.append(status(200, RED))
        link = call("link", target=f"{files.url}/a.png")
        _, (result,) = await using(link)
        assert result.text.startswith("See this.")
        assert "private" in result.text
        assert not files.seen
        reply, _ = await using(link, allow_private=True)
    assert await reply.assets[0].read() == RED


async def test_the_links_of_one_result_share_the_limit_of_a_download():
    session = Store(limits=Limits(max_download_bytes=2 * len(RED))).session("chat", user="alice")
    with serving() as files:
        files.steps += [status(200, RED)] * 3
        async with McpClient(sdk_server.make_server(), allow_private=True) as client:
            link = call("link", target=f"{files.url}/a.png", times=3)
            reply, (result,) = await use(client.tools, link, session=session)
    assert len(reply.assets) == 2
    assert "max_download_bytes" in result.text


@pytest.mark.parametrize(
    ("name", "field", "form"),
    [
        ("imagePath", {}, "path"),
        ("source", {"format": "file-path"}, "path"),
        ("file", {"description": "Absolute path of the scan"}, "path"),
        ("output_file", {}, "output_path"),
        ("blob", {"contentEncoding": "base64"}, "base64"),
        ("data", {"description": "Base64-encoded audio"}, "base64"),
        ("image", {}, "base64"),
        ("video_url", {}, "url"),
        ("xpath", {}, None),
        ("query", {"description": "Words, or a URL"}, None),
        ("path", {"enum": ["a"]}, None),
    ],
)
def test_the_form_is_read_from_the_schema(name, field, form):
    optional = {"anyOf": [{"type": "string", **field}, {"type": "null"}]}
    assert with_keys({"properties": {name: optional}}, {}, local=True)[1].get(name) == form


def test_a_remote_servers_paths_are_its_own():
    assert not with_keys({"properties": {"path": {"type": "string"}}}, {}, local=False)[1]


async def test_a_wrong_setup_is_explained(tmp_path):
    with pytest.raises(ConfigurationError, match="as a list"):
        McpClient("python server.py")
    with pytest.raises(ConfigurationError, match="no tool ecko"):
        await using(options={"ecko": {"needs_approval": True}})
    for command in ([tmp_path / "missing"], [sys.executable, "-c", ""]):
        with pytest.raises(ProviderConnectionError, match="Check its command"):
            await McpClient(command).__aenter__()


async def test_an_error_in_the_block_comes_out_as_it_is():
    with pytest.raises(KeyError):
        async with McpClient(sdk_server.make_server()):
            raise KeyError

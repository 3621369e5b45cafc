import io
import sys
from base64 import b64decode
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import httpx2
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from PIL import Image
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount

from multimodal_kit import (
    ConfigurationError,
    ProviderConnectionError,
    RunContext,
    Store,
    ToolError,
    tool,
)
from multimodal_kit.interop import McpClient, McpServer
from multimodal_kit.limits import GatewayLimits
from multimodal_kit.testing import call
from tests.images.services import b64
from tests.interop.hosting import (
    ALICE,
    BOB,
    UPLOAD,
    authenticate,
    fail_storage,
    hosted,
    invert,
    use,
)
from tests.net.server import serving
from tests.pictures import picture

DATA_URL = f"data:image/png;base64,{b64(picture())}"
CYAN = (0, 255, 255)


def whoami(run: RunContext) -> str:
    return run.user


def broken() -> str:
    raise OSError("/srv/private/config is missing")


def refuses() -> str:
    raise ToolError("Not on Sundays.")


def colour(data):
    return Image.open(io.BytesIO(data)).getpixel((0, 0))


@asynccontextmanager
async def served(store=None, **settings):
    server = McpServer(store or Store(), [invert, whoami, broken, refuses])
    app = server.http_app(authenticate=authenticate, **settings)
    async with hosted(lambda _: Starlette(routes=[Mount("/mcp", app)])) as url:
        yield f"{url}/mcp/"


@asynccontextmanager
async def sdk_client(url, headers, **settings):
    async with (
        httpx2.AsyncClient(headers=headers) as http,
        Client(streamable_http_client(url, http_client=http), **settings) as client,
    ):
        yield client


async def inverts_by_key(client):
    added = await client.call_tool("add_file", {"url": DATA_URL})
    assert added.content[0].text == f"{UPLOAD}: image/png, 64x48"
    label, preview, link = (await client.call_tool("invert", {"image": UPLOAD})).content
    assert label.text.startswith("gen_v1_invert")
    (original,) = (await client.read_resource(link.uri)).contents
    assert colour(b64decode(preview.data)) == colour(b64decode(original.blob)) == CYAN
    listed = (await client.list_resources()).resources
    assert {each.uri for each in listed} == {f"asset://{UPLOAD}", link.uri}


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_sdks_client_passes_keys_over_http(mode):
    async with served() as url, sdk_client(url, ALICE, mode=mode) as client:
        await inverts_by_key(client)


async def test_the_sdks_client_passes_keys_over_stdio():
    script = (
        "import asyncio, multimodal_kit as kit, multimodal_kit.interop as interop\n"
        "from tests.interop.hosting import invert\n"
        "asyncio.run(interop.McpServer(kit.Store(), [invert]).run_stdio(user='me'))"
    )
    root = Path(__file__).parents[2]
    server = StdioServerParameters(command=sys.executable, args=["-c", script], cwd=root)
    async with Client(server) as client:
        await inverts_by_key(client)


async def test_our_client_and_server_map_keys_between_two_stores():
    store = Store()
    await store.session("mcp", user="alice").assets.add(picture("blue"))  # the same key, there
    async with served(store) as url, McpClient(url, headers=ALICE) as client:
        reply, _ = await use(client.tools, call("invert", image=UPLOAD), media=[picture()])
    (asset,) = reply.assets
    assert (colour(await asset.read()), asset.parents) == (CYAN, (UPLOAD,))


async def test_a_second_user_reaches_nothing_of_the_first():
    async with served() as url, sdk_client(url, ALICE) as alice, sdk_client(url, BOB) as bob:
        await alice.call_tool("add_file", {"url": DATA_URL})
        assert (await bob.call_tool("whoami", {})).content[0].text == "bob"
        assert (await bob.call_tool("invert", {"image": UPLOAD})).is_error
        assert (await bob.call_tool("show_file", {"key": UPLOAD})).is_error
        assert (await bob.call_tool("list_files", {})).content[0].text == "Nothing is stored."
        assert not (await bob.list_resources()).resources
        with pytest.raises(MCPError, match="no asset"):
            await bob.read_resource(f"asset://{UPLOAD}")


async def test_a_caller_names_no_path_or_private_address_and_learns_nothing_of_the_machine(
    tmp_path,
):
    (secret := tmp_path / "secret.png").write_bytes(picture())
    with serving() as private:
        async with served() as url, sdk_client(url, ALICE) as client:
            for place in (str(secret), secret.as_uri(), private.url):
                assert (await client.call_tool("add_file", {"url": place})).is_error
                assert (await client.call_tool("invert", {"image": place})).is_error
                with pytest.raises(MCPError):
                    await client.read_resource(place)
            failed = await client.call_tool("broken", {})
    assert not private.seen
    assert failed.content[0].text.startswith("The server failed.")


async def test_the_servers_own_faults_go_to_its_log_and_not_to_the_caller(monkeypatch, caplog):
    store = Store()
    async with served(store) as url, sdk_client(url, ALICE) as client:
        assert (await client.call_tool("refuses", {})).content[0].text == "Not on Sundays."
        fail_storage(store, monkeypatch)
        told = [await client.call_tool("list_files", {})]
        for asking in client.list_resources(), client.read_resource(f"asset://{UPLOAD}"):
            with pytest.raises(MCPError) as failure:
                await asking
            told.append(failure.value.error)
    assert "/srv/private" not in str(told)
    assert "/srv/private" in caplog.text


async def test_strangers_web_pages_and_huge_requests_are_refused():
    async with served(max_request_bytes=1000) as url, httpx.AsyncClient() as http:
        page = {**ALICE, "origin": "https://page.example"}
        assert (await http.post(url, json={})).status_code == 401
        assert (await http.post(url, json={}, headers=page)).status_code == 403
        assert (await http.post(url, json="x" * 1000, headers=ALICE)).status_code == 413
        with pytest.raises(ProviderConnectionError, match="headers"):
            await McpClient(url).__aenter__()


async def test_a_users_tool_calls_have_a_rate_limit_and_the_connection_outlives_it():
    async with served(limits=GatewayLimits(turns_per_minute=2)) as url:
        async with sdk_client(url, ALICE) as client:
            for _ in range(2):
                assert not (await client.call_tool("whoami", {})).is_error
            with pytest.raises(MCPError, match="turns_per_minute"):
                await client.call_tool("whoami", {})
            assert (await client.list_tools()).tools
        async with httpx.AsyncClient() as http:
            disguised = '{"method": "tools/call"}'.encode("utf-16")
            refused = await http.post(url, content=disguised, headers=ALICE)
            assert (refused.status_code, "retry-after" in refused.headers) == (429, True)
        async with sdk_client(url, BOB) as client:
            assert not (await client.call_tool("whoami", {})).is_error


def test_what_cannot_be_served_safely_is_refused_at_the_start():
    def read(file: Path) -> str:
        return file.read_text()

    with pytest.raises(ConfigurationError, match="name a path"):
        McpServer(Store(), [read])
    with pytest.raises(ConfigurationError, match="needs approval"):
        McpServer(Store(), [tool(whoami, needs_approval=True)])
    with pytest.raises(ConfigurationError, match="authenticate"):
        McpServer(Store()).http_app(authenticate=None)


async def test_a_server_that_goes_away_gives_a_tool_error_and_the_turn_goes_on():
    app, gone = McpServer(Store(), [whoami]).http_app(authenticate=authenticate), []

    async def flaky(scope, receive, send):
        await (Response("Bad gateway", 502) if gone else app)(scope, receive, send)

    proxy = Starlette(routes=[Mount("/", flaky)])
    async with hosted(lambda _: proxy) as url, McpClient(url, headers=ALICE) as client:
        gone.append(True)
        _, (failed,) = await use(client.tools, call("whoami"))
        gone.clear()
        _, (answered,) = await use(client.tools, call("whoami"))
    assert (failed.is_error, answered.text) == (True, "alice")

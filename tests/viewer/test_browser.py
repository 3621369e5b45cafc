"""The viewer in real Chromium."""

import asyncio
import re
import sys
from contextlib import asynccontextmanager

import httpx
import pytest
from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from multimodal_kit import Agent, Media, Store
from multimodal_kit.cli import main
from multimodal_kit.testing import ScriptedModel, call
from tests.interop.hosting import hosted
from tests.media.fixtures import pdf, quadrants, saved, svg
from tests.viewer.looking import loaded, viewing
from tests.viewer.scenes import MEDIA, UPLOAD, poster, recordings

pytestmark = pytest.mark.asyncio(loop_scope="session")


@asynccontextmanager
async def command(*arguments):
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "multimodal_kit", "view", *arguments, stdout=asyncio.subprocess.PIPE
    )
    try:
        yield (await process.stdout.readline()).decode().strip()
    finally:
        process.terminate()
        await process.wait()


async def test_from_the_command_to_the_picture_that_a_call_received_by_keyboard(page, tmp_path):
    async with Store(tmp_path) as store:
        _, model = await poster(store.session("poster", user="alice"))
    received = model.requests[0].media[UPLOAD]
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    async with command(str(tmp_path)) as address:
        origin = re.fullmatch(r"(http://127\.0\.0\.1:\d+)/[\w-]{32}/", address)[1]
        async with httpx.AsyncClient(trust_env=False) as client:
            for path in "/", "/mistyped/", "/mistyped/traces":
                assert (await client.get(origin + path)).status_code == 403

        async def press(*keys):
            async with page.expect_navigation():
                for key in keys:
                    await page.keyboard.press(key)

        await page.goto(address)
        await press("j", "Enter")
        await expect(page.locator(".turn")).to_contain_text("Make a cool-toned poster of this.")
        await press("j", "Enter")
        await press(*"kkkkkk", "Enter")  # from the last call to the first that was answered
        await expect(page.locator(".card")).to_have_count(1)

        sent = page.get_by_role("link", name=f"{UPLOAD} as sent", exact=True)
        await sent.press("Enter")
        picture = page.locator("dialog img")
        assert await loaded(picture) == (received.width, received.height)
        response = await page.request.get(await picture.evaluate("img => img.src"))
        assert await response.body() == received.data
        await expect(page.locator("dialog output")).to_contain_text("%")
        await page.keyboard.press("1")
        await page.keyboard.press("+")
        assert (await picture.bounding_box())["width"] == int(received.width * 1.5)
        await page.mouse.move(600, 400)
        await page.mouse.wheel(0, -100)
        await expect(page.locator("dialog output")).to_contain_text("180%")
        await page.keyboard.press("Escape")
        await expect(sent).to_be_focused()
    assert all(url.startswith(address) for url in asked)


async def test_the_command_does_not_make_a_store_at_a_mistyped_path(tmp_path, capsys):
    assert await asyncio.to_thread(main, ["view", str(tmp_path / "nothing")]) == 1
    assert "There is no store" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


async def test_audio_and_video_play_and_seek_from_an_encrypted_store(page, tmp_path):
    async with Store(tmp_path, encryption_key=bytes(32)) as store, viewing(store) as url:
        await recordings(store.session("inbox", user="bob"))
        await page.goto(url)
        await page.get_by_role("link", name="Sum these up.").click()
        for kind in "audio", "video":
            player = page.locator(kind)
            await player.evaluate("player => player.play()")
            await page.wait_for_function(
                "p => p.currentTime > 0.1", arg=await player.element_handle()
            )
            reached = await player.evaluate(
                """player => new Promise(done => {
                    player.pause();
                    player.onseeked = () => done(player.currentTime);
                    player.currentTime = 4.5;
                })"""
            )
            assert reached == 4.5
        assert await player.evaluate("player => player.videoWidth") == 640
        assert min(await loaded(page.get_by_alt_text("user_upload_003, page 1"))) > 500


async def test_pages_formats_that_browsers_lack_and_public_urls_all_show(page):
    store, files = Store(), Starlette(routes=[Mount("/", StaticFiles(directory=MEDIA))])
    async with hosted(lambda url: files) as site, viewing(store) as url:
        given = {
            "report": Media(pdf(["one", "two", "three"]), key="report"),
            "phone": Media(saved(quadrants(), "TIFF"), key="phone"),
            "public": Media.reference(f"{site}/logo.png", allow_private=True, key="public"),
        }
        session = store.session("chat", user="alice")
        await Agent(ScriptedModel("Seen.")).run("Look", *given.values(), session=session)
        await page.goto(f"{url}/session?user=alice&session=chat")
        assert min(await loaded(page.get_by_alt_text("report, page 3"))) > 500
        assert await loaded(page.get_by_alt_text("public")) == (512, 512)
        await page.get_by_alt_text("phone").click()
        assert await loaded(page.locator("dialog img")) == (120, 80)


async def test_a_file_that_has_gone_from_its_place_says_so(page, tmp_path):
    store, file = Store(), tmp_path / "photo.png"
    file.write_bytes(saved(quadrants()))
    session = store.session("chat", user="alice")
    await Agent(ScriptedModel("Seen.")).run("Look", Media.reference(file), session=session)
    file.unlink()
    async with viewing(store) as url:
        await page.goto(f"{url}/session?user=alice&session=chat")
        await expect(page.locator(".absent")).to_contain_text("Check that it is still there")


async def test_markup_in_uploads_names_and_answers_stays_text(page):
    script = "<script>document.title = 'ran'</script>"
    words = f"\"'><b id=mine>{script}"
    store = Store()
    session = store.session(words, user=words)
    model = ScriptedModel(call("missing", text=words), words, id=words)
    files = [
        Media(svg(f'<rect width="99" height="99"/>{script}'), filename=f"{words[:14]}.svg"),
        Media(f"<!doctype html><p>Hello{script}".encode(), filename="page.html"),
    ]
    await Agent(model).run(words, *files, session=session)
    async with viewing(store) as url:
        await page.goto(url)
        for name in words, "Lineage", "Traces", words:
            await page.locator("main").get_by_role("link", name=name).first.click()
            await expect(page.locator("main")).to_contain_text(words)
            assert await page.locator("#mine, main script").count() == 0
        assert min(await loaded(page.locator(".message img"))) > 0
        saves = page.locator(".message a[download]")
        for address in await saves.evaluate_all("links => links.map(link => link.href)"):
            async with page.expect_download():
                await page.evaluate("address => { location = address }", address)
        assert await saves.count() == 2
        assert await page.title() != "ran"


async def test_lineage_compares_before_and_after_in_either_theme(page):
    store = Store()
    await poster(store.session("poster", user="alice"))
    background = "getComputedStyle(document.documentElement).backgroundColor"
    async with viewing(store) as url:
        await page.goto(f"{url}/lineage?user=alice&session=poster")
        light = await page.evaluate(background)
        await page.get_by_role("button", name="light and dark").click()
        await page.get_by_role("link", name="gen_v1_crop crop").click()
        await expect(page.locator("[data-side=Before]")).to_contain_text("1600×1067")
        await expect(page.locator("[data-side=After]")).to_contain_text("900×600")
        dark = await page.evaluate(background)
        assert dark != light
        await page.get_by_role("slider").press("End")
        await expect(page.locator(".wipe img").last).to_have_css("clip-path", re.compile("100%"))

        await page.evaluate("localStorage.clear()")
        await page.emulate_media(color_scheme="dark")
        await page.reload()
        assert await page.evaluate(background) == dark

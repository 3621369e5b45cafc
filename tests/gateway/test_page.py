"""The example page in Chromium. SCREENSHOTS names a folder in which to keep pictures of it."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from playwright.async_api import expect

from multimodal_kit import Agent, GenerateResponse, Message, media, tool
from multimodal_kit.testing import ScriptedModel, call
from multimodal_kit.testing.voice import ScriptedSpeaker
from tests.browser import chromium, page  # noqa: F401
from tests.gateway.hosting import MEDIA, UPLOAD, gateway, serving
from tests.gateway.test_turns import Paused
from tests.interop.hosting import invert
from tests.local.models import SMALL_VISION
from tests.storage.servers import free_ports

# ruff: noqa: F811
MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>"
SVG = b'<svg xmlns="http://www.w3.org/2000/svg" width="99" height="99"><script>alert(1)</script></svg>'
LOADED = "all => all.length && all.every(each => each.naturalWidth > 0 || each.readyState > 0)"
expect.set_options(timeout=120_000)


async def ask(page, words, *files):
    if files:
        await page.set_input_files("#files", files)
        await expect(page.locator("#attached button")).to_have_count(len(files))
    await page.fill("#text", words)
    await page.click("#send")


async def shown(page, selector, count):
    await expect(page.locator(selector)).to_have_count(count)
    await page.wait_for_function(
        f"query => ({LOADED})([...document.querySelectorAll(query)])", arg=selector
    )


async def keep(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        await page.screenshot(path=Path(folder, f"{name}.png"))


@contextmanager
def started(*arguments, cwd, **environment):
    """A server's process. Gives the address that it prints, once it answers."""
    command = [sys.executable, *arguments]
    options = {"cwd": cwd, "env": os.environ | environment, "text": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as server:
        try:
            url = server.stdout.readline().strip()
            with httpx.Client(transport=httpx.HTTPTransport(retries=8), timeout=60) as client:
                client.get(url)
            yield url
        finally:
            server.send_signal(signal.SIGINT)


async def test_keys_show_as_media_and_a_tool_is_approved_after_a_reload(page):
    @tool(needs_approval=True)
    def publish(title: str) -> str:
        """Publish it."""
        return "published"

    script = [
        call("invert", image=UPLOAD),
        "Here it is at night: ![night](asset:gen_v1_invert) Shall I publish it?",
        call("publish", title="Mirror Lake"),
        "It is published.",
    ]
    app = gateway(Agent(ScriptedModel(*script), tools=[invert, publish]), page=True)
    async with serving(app) as client:
        await page.goto(f"{client.base_url}/#token=alice")
        await expect(page.locator("#user")).to_have_text("alice")
        await keep(page, "empty")
        assert "token" not in page.url
        await ask(page, "Invert the colours", MEDIA / "landscape.jpg")
        await shown(page, "figure img", 3)
        await ask(page, "Yes, please")
        await expect(page.locator(".approval")).to_contain_text("Mirror Lake")
        await page.reload()
        await shown(page, "figure img", 3)
        await expect(page.locator(".approval")).to_be_visible()
        await keep(page, "approval")
        await page.click("text=Allow")
        await expect(page.locator(".assistant").last).to_have_text("It is published.")
        await page.set_input_files("#files", [MEDIA / "video.mp4", MEDIA / "voice_note.ogg"])
        await expect(page.locator("#attached button")).to_have_count(2)
        await page.click("#send")
        await shown(page, "video, audio", 2)
        await expect(page.locator(".error")).to_be_visible()  # nothing here can hear them
        await page.set_viewport_size({"width": 390, "height": 760})
        await page.emulate_media(color_scheme="dark")
        await keep(page, "phone")
        page.once("dialog", lambda dialog: dialog.accept())
        await page.click("#delete")
        await expect(page.locator("#welcome")).to_be_visible()
        assert (await client.get("/conversations")).json()["conversations"] == []


async def test_markup_in_text_names_and_uploads_never_runs(page):
    dialogs = []
    page.on("dialog", dialogs.append)
    async with serving(gateway(Agent(ScriptedModel(MARKUP)), page=True)) as client:
        await page.goto(f"{client.base_url}/#token=alice")
        files = [
            {
                "name": "<b>a.html",
                "mimeType": "text/html",
                "buffer": MARKUP.encode() + b"<p>Hi</p>",
            },
            {"name": "b.svg", "mimeType": "image/svg+xml", "buffer": SVG},
        ]
        await ask(page, MARKUP, *files)
        await expect(page.locator(".message p")).to_have_text([MARKUP, MARKUP])
        await shown(page, "#log img", 1)
        for link in await page.locator("figcaption a").all():
            async with page.expect_download():
                await link.evaluate("link => location.assign(link.href)")
        assert (await page.title(), dialogs) == ("multimodal-kit", [])


async def test_a_reply_is_read_aloud(page):
    await page.add_init_script("""
        const { start } = AudioBufferSourceNode.prototype;
        window.seconds = 0;
        AudioBufferSourceNode.prototype.start = function (when) {
            seconds += this.buffer.duration;
            start.call(this, when);
        };""")
    agent = Agent(ScriptedModel("Good morning"), speaker=ScriptedSpeaker(seconds_per_character=0.1))
    async with serving(gateway(agent, page=True)) as client:
        await page.goto(f"{client.base_url}/#token=alice")
        await page.check("#aloud")
        await ask(page, "Hi")
        await expect(page.locator("nav")).to_contain_text("1 turn")
    assert await page.evaluate("seconds") == pytest.approx(1.2, abs=0.05)


async def test_a_message_sent_while_the_page_still_loads_runs_once(page):
    typed, posts = asyncio.Event(), []

    async def late(route):
        await typed.wait()
        await route.continue_()

    await page.route("**/user", late)
    page.on("request", lambda request: request.method == "POST" and posts.append(request.url))
    model = Paused()
    async with serving(gateway(Agent(model), page=True)) as client:
        await page.goto(f"{client.base_url}/#token=alice")
        await ask(page, "Hi")
        typed.set()
        await expect(page.locator("#user")).to_have_text("alice")
        await expect(page.locator(".message")).to_have_text(["Hi", "First"])
        model.go.set()
        await expect(page.locator("nav")).to_contain_text("1 turn")
    assert len(posts) == 1


async def test_a_reload_in_the_middle_of_a_turn_finds_its_result(page):
    model = Paused()
    async with serving(gateway(Agent(model), page=True, finish_turns=True)) as client:
        await page.goto(f"{client.base_url}/#token=alice")
        await ask(page, "Hi")
        await expect(page.locator(".assistant")).to_have_text("First")
        await page.reload()
        await expect(page.locator("#stop")).to_be_visible()
        model.go.set()
        await expect(page.locator(".message")).to_have_text(["Hi", "First second"])
    assert len(model.requests) == 1


@pytest.mark.model
async def test_serve_sees_a_picture_and_holds_a_spoken_turn_on_real_models(tmp_path):
    with (MEDIA / "voice_note.ogg").open("rb") as note:
        pcm = b"".join(media.decode_audio(note, sample_rate=48_000))
    (tmp_path / "speech.wav").write_bytes(media.wav(bytes(96_000) + pcm + bytes(96_000), 48_000))
    flags = [
        "--use-fake-ui-for-media-stream",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={tmp_path / 'speech.wav'}%noloop",
    ]
    serve = ["-m", "multimodal_kit", "serve", "--port=0", f"--model=local:{SMALL_VISION}"]
    with started(*serve, "--instructions=Answer in one sentence.", cwd=tmp_path) as url:
        assert httpx.get(url.partition("#")[0] + "user", trust_env=False).status_code == 401
        async with chromium(*flags) as browser:
            page, sent = await browser.new_page(viewport={"width": 1280, "height": 800}), []
            page.on("websocket", lambda socket: socket.on("framesent", lambda f: sent.append(f)))
            await page.goto(url)
            await ask(page, "What word is written under the picture?", MEDIA / "logo.png")
            await expect(page.locator(".assistant")).to_contain_text("summit", ignore_case=True)
            await page.click("#talk")
            await expect(page.locator("#log")).to_contain_text("Thursday")
            await expect(page.locator("#status")).to_have_text("Speaking")
            while not any('"played"' in frame for frame in sent if isinstance(frame, str)):
                await page.wait_for_timeout(100)
            await keep(page, "call")
            await page.click("#talk")
            await expect(page.locator("#talk")).to_have_text("Talk")
            await page.reload()
            await expect(page.locator("#log")).to_contain_text("Thursday")
            await expect(page.locator(".error")).to_have_count(0)


@pytest.mark.model
async def test_the_fastapi_example_logs_in_and_answers(page, tmp_path):
    example = MEDIA.parent / "fastapi_app.py"
    settings = {"PORT": str(*free_ports(1)), "MODEL": f"local:{SMALL_VISION}"}
    with started(example, cwd=tmp_path, **settings) as url:
        await page.goto(url.partition("login")[0] + "chat/")
        await expect(page.locator(".error")).to_contain_text("not authenticated")
        await page.goto(url)
        await ask(page, "Hello!")
        await expect(page.locator("nav")).to_contain_text("1 turn")
        await expect(page.locator(".assistant p").last).not_to_be_empty()
        await expect(page.locator(".error")).to_have_count(0)


async def test_an_answer_that_did_not_end_normally_is_marked(page):
    script = [
        GenerateResponse(Message.assistant("The total"), finish_reason=reason)
        for reason in ("length", "unknown")
    ]
    async with serving(gateway(Agent(ScriptedModel(*script)), page=True)) as client:
        await page.goto(f"{client.base_url}/#token=alice")
        await ask(page, "Total?")
        await expect(page.locator("#log .note")).to_contain_text("cut off")
        await ask(page, "Again")
        await expect(page.locator("#log .error")).to_contain_text("unknown reason")

"""The chat page in Chromium. SCREENSHOTS names a folder in which to keep pictures of it."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path

import httpx
import pytest
from PIL import Image
from playwright.async_api import expect

from multimodal_kit import Agent, GenerateResponse, Message, RunContext, Store, media, tool
from multimodal_kit.errors import ContentFilterError, Deferred, ProviderError
from multimodal_kit.messages import Citation, Degradation, TextPart
from multimodal_kit.testing import ScriptedModel, call
from multimodal_kit.testing.voice import ScriptedDetector, ScriptedRecognizer, ScriptedSpeaker
from multimodal_kit.voice import VoiceSession
from tests.browser import chromium
from tests.gateway.hosting import LOGO, MEDIA, UPLOAD, authenticate, form, gateway, serving
from tests.gateway.test_turns import Paused
from tests.interop.hosting import invert
from tests.local.models import SMALL_VISION
from tests.media.fixtures import saved
from tests.storage.servers import free_ports
from tests.viewer.looking import loaded, pixel

pytestmark = pytest.mark.asyncio(loop_scope="session")
MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>"
SVG = b'<svg xmlns="http://www.w3.org/2000/svg" width="99" height="99"><script>alert(1)</script></svg>'
LOADED = "all => all.length && all.every(each => each.naturalWidth > 0 || each.readyState > 0)"
PHOTO, PHONE, SLOW = MEDIA / "landscape.jpg", {"width": 390, "height": 760}, 180_000
FORMATTED = """## Three lakes

1. **Mirror Lake**, see [the park's guide](https://example.com/guide?a=1&b=2)
2. Blue Lake &amp; its `north` shore

| lake | depth |
|---|--:|
| Mirror | 12 m |

```python
print("<b>deep</b>")
```
"""


@asynccontextmanager
async def chatting(page, agent=None, store=None, **options):
    """Opens alice's conversation "c", and gives a client of the same gateway."""
    async with serving(gateway(agent, store, page=True, **options)) as client:
        await page.goto(f"{client.base_url}/?c=c#token=alice")
        yield client


def scripted(*steps, **options):
    return Agent(ScriptedModel(*steps), **options)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


async def second_tab(page):
    tab = await page.context.new_page()
    await tab.goto(page.url)
    return tab


async def attach(page, *files):
    await page.set_input_files("#files", files)
    await expect(page.locator(".chip small", has_text="B")).to_have_count(len(files))


async def ask(page, words, *files):
    if files:
        await attach(page, *files)
    await page.fill("#text", words)
    await page.click("#send")


async def reads(page, *messages):
    await expect(page.locator(".user > p, .assistant")).to_have_text(list(messages))


async def shown(page, selector, count):
    await expect(page.locator(selector)).to_have_count(count)
    await page.wait_for_function(
        f"query => ({LOADED})([...document.querySelectorAll(query)])", arg=selector
    )


async def keep(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        for scheme in ("dark", "light"):
            await page.emulate_media(color_scheme=scheme)
            await page.screenshot(path=Path(folder, f"{name}-{scheme}.png"))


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


# Tool calls.


async def test_a_double_click_allows_one_call_and_each_outcome_survives_a_reload(page):
    ran = []

    @tool(needs_approval=True)
    def publish(title: str) -> str:
        """Publish it."""
        ran.append(title)
        return "published"

    def read_notes() -> str:
        """Read them."""
        raise FileNotFoundError(2, "No such file")

    async def render() -> str:
        """Render it."""
        return await asyncio.Future()

    calls = [call("publish", title="Mirror Lake"), call("publish", title="Blue Lake")]
    agent = scripted(calls, call("read_notes"), call("render"), tools=[publish, read_notes, render])
    async with chatting(page, agent):
        await ask(page, "Publish both")
        await expect(page.locator(".approval")).to_have_count(2)
        await page.reload()
        await button(page, "Allow").first.dblclick()
        await expect(page.locator(".approval [aria-pressed=true]")).to_have_count(1)
        await expect(page.locator(".approval").first).to_contain_text("answered the others")
        await keep(page, "approval")
        await button(page, "Deny").last.click()
        await expect(page.locator(".outcome")).to_have_text(["Done", "Denied", "Failed", "Running"])
        await page.click("#stop")
        for _ in range(2):
            await expect(page.locator(".outcome")).to_have_text(
                ["Done", "Denied", "Failed", "Stopped"]
            )
            await expect(page.locator("#log")).not_to_contain_text("Errno")
            await keep(page, "outcomes")
            await page.reload()
    assert ran == ["Mirror Lake"]


async def test_a_deferred_call_waits_with_no_question_and_its_result_appears_by_itself(page):
    def render(run: RunContext) -> str:
        """Render it."""
        raise Deferred()

    agent, store = scripted(call("render"), "It is ready.", tools=[render]), Store()
    async with chatting(page, agent, store):
        await ask(page, "Render it")
        await expect(page.locator(".outcome")).to_have_text("Waiting")
        await expect(page.locator(".approval, .error")).to_have_count(0)
        session = store.session("c", user="alice")
        await agent.resume(session, dict.fromkeys(await session.deferred(), LOGO))
        await reads(page, "Render it", "It is ready.")
        await shown(page, "#log img", 1)


# What does not arrive.


@pytest.mark.parametrize("fault", ["offline", "signed out"])
async def test_what_is_not_sent_stays_and_goes_only_when_asked(page, fault):
    is_cut, model = False, ScriptedModel(call("publish"), "Published.")

    @tool(needs_approval=True)
    def publish() -> str:
        """Publish it."""
        return "published"

    async def cut(is_now):
        nonlocal is_cut
        is_cut = is_now and fault == "signed out"
        await page.context.set_offline(is_now and fault == "offline")

    def login(request):
        return None if is_cut else authenticate(request)

    async with chatting(page, Agent(model, tools=[publish]), authenticate=login):
        await attach(page, PHOTO)
        await shown(page, ".chip img", 1)
        await cut(True)
        await page.set_input_files("#files", MEDIA / "logo.png")
        await expect(page.locator(".chip.failed")).to_contain_text("Not sent")
        await cut(False)
        await button(page.locator(".chip"), "Retry").click()
        await expect(page.locator(".chip img")).to_have_count(2)
        await cut(True)
        await ask(page, "Publish these")
        await expect(page.locator(".user .error")).to_contain_text("Not sent")
        await keep(page, f"unsent-{fault}")
        await cut(False)
        await page.reload()
        await shown(page, ".user img", 2)
        await expect(page.locator(".user .error")).to_contain_text("Not sent")
        assert not model.requests
        await button(page, "Retry").click()
        await expect(page.locator("#stop")).to_be_hidden()
        await expect(button(page, "Allow")).to_be_enabled()
        await cut(True)
        await button(page, "Allow").click()
        await expect(page.locator("#problems")).to_contain_text("Not sent")
        await expect(button(page, "Retry")).to_be_visible()
        await cut(False)
        await page.reload()
        await expect(page.locator(".approval")).to_be_visible()
        assert len(model.requests) == 1
        await button(page, "Allow").click()
        await reads(page, "Publish these", "Published.")


async def test_an_answer_that_is_not_whole_says_so_after_a_reload_and_is_tried_again(page):
    endings = {"length": "cut off", "refusal": "declined", "unknown": "unknown reason"}
    broken = [GenerateResponse(Message.assistant("The"), finish_reason=each) for each in endings]
    async with chatting(
        page, scripted(ProviderError("pip install it"), *broken, "The total is 9.")
    ):
        await ask(page, "Total?")
        for words in ("service failed", *endings.values()):
            await expect(page.locator(".error")).to_contain_text(words)
            await page.reload()
            await expect(page.locator(".error")).to_contain_text(words)
            await expect(page.locator("body")).not_to_contain_text("pip")
            await keep(page, f"ending-{words}")
            await button(page, "Retry").click()
        await reads(page, "Total?", "The total is 9.")
        await expect(page.locator(".error")).to_have_count(0)


async def test_a_refused_message_and_a_damaged_file_are_told_in_plain_words(page):
    async with chatting(page, scripted(ContentFilterError("policy 7"), "Hello")):
        await ask(page, "Something bad")
        await expect(page.locator(".error")).to_contain_text("refused this content")
        await ask(page, "Hi")
        await reads(page, "Something bad", "Hi", "Hello")
        await expect(page.locator(".user").first).to_contain_text("no longer sees it")
        damaged = {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": PHOTO.read_bytes()[:300]}
        await page.set_input_files("#files", damaged)
        await expect(page.locator(".chip.failed")).to_contain_text("may be damaged")
        await expect(button(page, "Retry")).to_have_count(0)
        await keep(page, "refused")


async def test_a_stopped_answer_is_marked_and_what_the_model_lacked_is_told(page):
    def read_notes(run: RunContext) -> str:
        """Read them."""
        run.report(Degradation(kind="omitted", reason="pip install it", key=UPLOAD))
        return "Half of them."

    model = Paused()
    agents = [Agent(model), scripted(call("read_notes"), "Whole", tools=[read_notes])]
    async with chatting(page, choose_agent=lambda request, session: agents.pop(0)):
        await ask(page, "Hi", PHOTO)
        await reads(page, "Hi", "First")
        await page.click("#stop")
        await expect(page.locator(".stopped")).to_be_visible()
        await page.reload()
        await button(page.locator(".stopped"), "Retry").click()
        await reads(page, "Hi", "Whole")
        await expect(page.locator(".note")).to_have_text(
            "The model did not get all of landscape.jpg."
        )


async def test_a_picture_whose_link_has_expired_is_fetched_again(page):
    await page.route("**/media/*", lambda route: route.fulfill(status=403), times=1)
    store = Store()
    session = store.session("c", user="alice")
    await session.append(Message.user("Look", await session.assets.add(PHOTO)))
    async with chatting(page, store=store):
        await shown(page, "#log img", 1)


async def test_after_a_restart_links_still_work_and_the_page_says_what_to_open(page, tmp_path):
    async with Store(tmp_path) as store:
        session = store.session("c", user="default")
        await session.append(Message.user("Look", await session.assets.add(PHOTO)))
    (port,) = free_ports(1)
    serve = ["-m", "multimodal_kit", "serve", f"--port={port}", "--model=vllm:unused", "--store=."]
    with started(*serve, cwd=tmp_path) as url:
        await page.goto(url.replace("#", "?c=c#"))
        await shown(page, "#log img", 1)
        link = await page.locator("#log img").evaluate("picture => picture.src")
        assert "token" not in page.url
        await reads(await second_tab(page), "Look")
    with started(*serve, cwd=tmp_path) as url:
        assert (await page.request.get(link)).status == 200
        await page.reload()
        await expect(page.locator(".error")).to_contain_text("open the new address")
        await (await page.context.new_page()).goto(url)
        await reads(page, "Look")
        await expect(page.locator(".error")).to_contain_text("without an answer")


async def test_a_message_sent_while_the_page_still_loads_runs_once(page):
    typed, model = asyncio.Event(), ScriptedModel("Hello")

    async def late(route):
        await typed.wait()
        await route.continue_()

    await page.route("**/user", late)
    async with chatting(page, Agent(model)):
        await ask(page, "Hi")
        typed.set()
        await expect(page.locator("#user")).to_have_text("alice")
        await expect(page.locator("#stop")).to_be_hidden()
        await reads(page, "Hi", "Hello")
    assert len(model.requests) == 1


# Several tabs.


async def test_a_reload_and_a_second_tab_take_up_the_answer_in_the_middle(page):
    model = Paused()
    async with chatting(page, Agent(model)):
        watching = await second_tab(page)
        await expect(watching.locator("#welcome")).to_be_visible()
        await ask(page, "Hi")
        await reads(page, "Hi", "First")
        await page.reload()
        tabs = [page, watching, await second_tab(page)]
        for tab in tabs:
            await reads(tab, "Hi", "First")
            await expect(tab.locator("#stop")).to_be_visible()
        model.go.set()
        for tab in tabs:
            await expect(tab.locator("#stop")).to_be_hidden()
            await reads(tab, "Hi", "First second")
    assert len(model.requests) == 1


async def test_a_turn_in_another_worker_is_waited_for(page):
    model, store = Paused(), Store()
    async with (
        serving(gateway(Agent(model), store)) as other,
        other.stream("POST", "/stream", json=form("Hi")),
        chatting(page, store=store),
    ):
        await expect(page.locator("#stop")).to_be_visible()
        model.go.set()
        await reads(page, "Hi", "First second")


@pytest.mark.parametrize("deleter", ["another tab", "another device"])
async def test_a_key_that_is_given_out_again_shows_the_new_file(page, deleter):
    async with chatting(page) as client:
        await ask(page, "Old", PHOTO)
        await reads(page, "Old", "Hello there.")
        if deleter == "another tab":
            tab = await second_tab(page)
            tab.once("dialog", lambda dialog: dialog.accept())
            await tab.click("#delete")
            await expect(page.locator("#welcome")).to_be_visible()
        else:
            await client.delete("/conversations/c")
        await ask(page, "New", MEDIA / "logo.png")
        await reads(page, "New", "Hello there.")
        await shown(page, "#log img", 1)
        source = await page.locator("#log img").get_attribute("src")
        assert (await client.media({"url": source.partition("?")[0]})).content == LOGO


# What a message shows.


async def test_a_reply_is_formatted_and_its_sources_are_marked_and_listed(page):
    cited = [
        TextPart(text="\n🙂 "),
        TextPart(
            text="**It is deep.** It was paid for.",
            citations=[
                Citation(
                    start=0, end=15, url="https://example.com/lakes", title="Lakes of the north"
                ),
                Citation(start=16, end=32, key=UPLOAD, page=1),
                Citation(start=16, end=32, url="javascript:alert(1)", title="A trap"),
            ],
        ),
    ]
    async with chatting(page, scripted(Message.assistant(FORMATTED, *cited))) as client:
        await client.upload((MEDIA / "scan.pdf").read_bytes(), filename="scan.pdf")
        await ask(page, "Which lakes?")
        reply = page.locator(".assistant")
        await expect(reply.locator("> p")).to_have_text("🙂 It is deep.1 It was paid for.23")
        await expect(reply.locator("li")).to_have_text(
            ["Mirror Lake, see the park's guide", "Blue Lake & its north shore"]
        )
        await expect(reply.locator("li a")).to_have_attribute(
            "href", "https://example.com/guide?a=1&b=2"
        )
        await expect(reply.locator("td")).to_have_text(["Mirror", "12 m"])
        await expect(reply.locator("pre")).to_have_text('print("<b>deep</b>")')
        await expect(page.locator(".sources li")).to_have_text(
            ["Lakes of the north · example.com", "scan.pdf · page 1", "A trap"]
        )
        await expect(page.locator(".sources a")).to_have_count(1)
        await keep(page, "formatted")
        await page.set_viewport_size(PHONE)
        await keep(page, "formatted-phone")
        await button(page, "scan.pdf").click()
        await shown(page, "#viewer img", 1)


async def test_markup_in_text_names_and_uploads_never_runs_or_loads(page):
    dialogs = []
    page.on("dialog", dialogs.append)
    reply = f"{MARKUP} [a](javascript:alert(1)) [b](/user) ![c](https://example.com/c.png)"
    async with chatting(page, scripted(reply)):
        page_file = {
            "name": "<b>a.html",
            "mimeType": "text/html",
            "buffer": MARKUP.encode() + b"<p>Hi</p>",
        }
        await ask(
            page, MARKUP, page_file, {"name": "b.svg", "mimeType": "image/svg+xml", "buffer": SVG}
        )
        await reads(page, MARKUP, f"{MARKUP} [a](javascript:alert(1)) b c")
        await expect(page.locator(".assistant a")).to_have_text(["c"])
        await shown(page, "body img", 1)
        for name in await page.locator(".name").all():
            await name.click()
            async with page.expect_download():
                await page.locator("#viewer a").evaluate("link => location.assign(link.href)")
            await page.keyboard.press("Escape")
        assert ((await page.title()).endswith("multimodal-kit"), dialogs) == (True, [])
        await expect(page.locator("body script, body b")).to_have_count(0)


async def test_a_picture_is_shown_once_and_opens_at_full_size_to_be_saved(page):
    reply = "Here it is at night: ![night](asset:gen_v1_invert)"
    async with chatting(
        page, scripted(call("invert", image=UPLOAD), reply, tools=[invert])
    ) as client:
        await expect(page.locator("#welcome")).to_be_visible()
        await keep(page, "empty")
        await ask(page, "Invert the colours", PHOTO)
        await expect(button(page, "Regenerate")).to_be_visible()
        await shown(page, "#log img", 2)
        await attach(page, MEDIA / "video.mp4", MEDIA / "voice_note.ogg", MEDIA / "scan.pdf")
        await shown(page, ".chip img", 2)
        await keep(page, "pictures")
        await page.locator(".user img").click()
        await shown(page, "#viewer img", 1)
        await keep(page, "viewer")
        await button(page, "Zoom").click()
        width = (await client.history())["assets"][UPLOAD]["asset"]["width"]
        await expect(page.locator("#viewer img")).to_have_js_property("width", width)
        async with page.expect_download() as saving:
            await page.get_by_role("link", name="Save").click()
        download = await saving.value
        assert download.suggested_filename == PHOTO.name
        assert (await download.path()).read_bytes() == PHOTO.read_bytes()
        await page.keyboard.press("Escape")
        await page.click("#send")
        await shown(page, "#log :is(video, audio)", 2)
        await expect(page.locator(".error")).to_contain_text("cannot read that kind of file")
        await page.set_viewport_size(PHONE)
        await keep(page, "pictures-phone")


async def test_text_and_a_format_that_browsers_lack_open_too(page):
    clear = Image.new("RGBA", (2500, 40))
    clear.paste("crimson", (100, 0, 2500, 40))
    files = [
        {"name": "wide.tiff", "mimeType": "image/tiff", "buffer": saved(clear, "TIFF")},
        {"name": "notes.txt", "mimeType": "text/plain", "buffer": f"Grüße {MARKUP}".encode()},
    ]
    async with chatting(page):
        await attach(page, *files)
        await button(page, "Open wide.tiff").click()
        assert await loaded(page.locator("#viewer img")) == (2500, 40)
        assert (await pixel(page.locator("#viewer img"), 5, 5))[3] == 0
        await page.keyboard.press("Escape")
        await button(page, "Open notes.txt").click()
        await expect(page.locator("#viewer pre")).to_have_text(f"Grüße {MARKUP}")
        await keep(page, "text")


# Going back, and finding one's way.


async def test_regenerate_edit_and_branch(page):
    model, store = ScriptedModel("One", "Two", "Other", "Edited", "Aside"), Store()
    async with chatting(page, Agent(model), store):
        await ask(page, "First")
        await ask(page, "Second", PHOTO)
        await reads(page, "First", "One", "Second", "Two")
        await button(page, "Regenerate").click()
        await reads(page, "First", "One", "Second", "Other")
        await page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        await button(page.locator(".turn").last, "Copy").click()
        assert await page.evaluate("navigator.clipboard.readText()") == "Other"
        await button(page, "Edit").last.click()
        await page.locator(".editor textarea").fill("Changed")
        await keep(page, "edit")
        await page.keyboard.press("Enter")
        await reads(page, "First", "One", "Changed", "Edited")
        assert [m.text for m in model.requests[-1].messages[:2]] == ["First", "One"]
        assert (len(model.requests[-1].messages), len(model.requests[-1].media)) == (3, 1)
        assert [each.key for each in await store.session("c", user="alice").assets.list()] == [
            UPLOAD
        ]
        await button(page, "Branch").first.click()
        await reads(page, "First", "One")
        await ask(page, "Instead")
        await reads(page, "First", "One", "Instead", "Aside")
        await page.go_back()
        await reads(page, "First", "One", "Changed", "Edited")


async def test_every_conversation_and_message_is_reached_and_titles_change(page):
    store = Store()
    for number in range(55):
        await store.session(f"s{number}", user="alice").append(Message.user(f"Topic {number}"))
    turns = [(Message.user(f"Q{n}"), Message.assistant(f"A{n}")) for n in range(110)]
    await store.session("c", user="alice").append(*(message for turn in turns for message in turn))
    async with chatting(page, store=store):
        await page.click("#more")
        await expect(page.locator("nav a")).to_have_count(56)
        await expect(page.locator("nav a span").last).to_have_text("Topic 0")
        await page.click("#earlier")
        await ask(page, "More")
        await expect(page.locator(".assistant").last).to_have_text("Hello there.")
        await expect(page.locator("#stop")).to_be_hidden()
        await expect(page.locator(".turn")).to_have_count(111)
        await expect(page.locator("#more, #earlier")).to_have_count(0)
        await page.click("#rename")
        await page.keyboard.type("A long talk\n")
        await expect(page.locator("nav [aria-current] span")).to_have_text("A long talk")
        await keep(page, "long")
        await page.reload()
        await expect(page.locator("#title")).to_have_text("A long talk")


async def test_a_draft_is_kept_and_only_a_removed_upload_is_erased(page):
    store = Store()
    await store.library("alice").add(MEDIA / "logo.png", key="asset_logo")
    async with chatting(page, store=store, library=lambda user: user):
        await attach(page, PHOTO)
        await button(page, "Library").click()
        await shown(page, "#library img", 1)
        await keep(page, "library")
        await button(page, "logo.png").click()
        await page.fill("#text", "Half a thought")
        await page.click("#new")
        await expect(page.locator("#text")).to_have_value("")
        await page.fill("#text", "Another")
        await page.click("nav a[href='?c=c']")
        for _ in range(2):
            await expect(page.locator("#text")).to_have_value("Half a thought")
            await shown(page, ".chip img", 2)
            await page.reload()
        for name in ("landscape.jpg", "logo.png"):
            await button(page, f"Remove {name}").click()
        await expect(page.locator(".chip")).to_have_count(0)
        assert await store.session("c", user="alice").assets.list() == []
        assert len(await store.library("alice").list()) == 1
        await page.click("nav >> text=Another")
        await expect(page.locator("#text")).to_have_value("Another")


async def test_a_phone_has_the_whole_list_and_the_keyboard_keeps_its_place(page):
    @tool(needs_approval=True)
    def publish() -> str:
        """Publish it."""
        return "published"

    await page.set_viewport_size(PHONE)
    async with chatting(page, scripted(call("publish"), FORMATTED, tools=[publish])):
        await expect(page.locator("#text")).to_be_focused()
        await page.keyboard.type("Publish it\n")
        await expect(button(page, "Allow")).to_be_enabled()
        await page.keyboard.press("Shift+Tab")
        await expect(button(page, "Allow")).to_be_focused()
        await page.keyboard.press("Enter")
        await expect(button(page, "Regenerate")).to_be_visible()
        await expect(page.locator("#text")).to_be_focused()
        assert await page.locator("#scroller").evaluate("box => box.scrollWidth") <= 390
        await page.press("#menu", "Enter")
        await expect(page.locator("#new")).to_be_focused()
        assert (await page.locator("nav a").bounding_box())["width"] > 250
        await keep(page, "list-phone")
        await page.keyboard.press("Escape")
        await expect(page.locator("#menu")).to_be_focused()
        await expect(page.locator("nav")).to_be_hidden()


async def test_a_reply_is_read_aloud_until_it_is_stopped(page):
    await page.add_init_script("""
        const { start, stop } = AudioBufferSourceNode.prototype;
        window.seconds = 0;
        AudioBufferSourceNode.prototype.start = function (when) {
            seconds += this.buffer.duration;
            start.call(this, when);
        };
        AudioBufferSourceNode.prototype.stop = function () {
            seconds -= this.buffer.duration;
            stop.call(this);
        };""")
    async with chatting(
        page, scripted("Good morning", speaker=ScriptedSpeaker(seconds_per_character=3))
    ):
        await page.check("#aloud")
        await ask(page, "Hi")
        await expect(page.locator("#hush")).to_be_visible()
        assert await page.evaluate("seconds") == pytest.approx(36, abs=0.05)
        await page.click("#hush")
        await expect(page.locator("#hush")).to_be_hidden()
        assert await page.evaluate("seconds") < 20  # all that is left is what had been played


async def test_a_call_takes_speech_files_typing_and_decisions(page):
    await page.add_init_script("""
        navigator.mediaDevices.getUserMedia = async () => {
            const context = new AudioContext(), microphone = context.createMediaStreamDestination();
            window.speak = () => {
                const tone = new OscillatorNode(context);
                tone.connect(microphone);
                tone.start();
                tone.stop(context.currentTime + 0.6);
            };
            return microphone.stream;
        };""")

    @tool(needs_approval=True)
    def publish() -> str:
        """Publish it."""
        return "published"

    voice = partial(
        VoiceSession,
        recognizer=ScriptedRecognizer("What is this?", partials=True),
        speaker=ScriptedSpeaker(seconds_per_character=0.01),
        detector=ScriptedDetector(),
    )
    model = ScriptedModel("A lake.", call("publish"), "Published.")
    async with chatting(page, Agent(model, tools=[publish]), voice=voice):
        await attach(page, PHOTO)
        await page.click("#talk")
        await expect(page.locator("#status")).to_have_text("Listening")
        await page.evaluate("speak()")
        await reads(page, "What is this?", "A lake.")
        await expect(page.locator("#status")).to_have_text("Listening")
        await ask(page, "Publish it")
        await button(page, "Allow").click()
        await reads(page, "What is this?", "A lake.", "Publish it", "Published.")
        await expect(page.locator("#status")).to_have_text("Listening")
        await page.click("#talk")
        await expect(page.locator("#talk")).to_have_text("Talk")
        await shown(page, "body img", 1)
        await expect(page.locator(".error")).to_have_count(0)
    assert len(model.requests[0].media) == 1


# Real models.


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
            await expect(page.locator(".assistant")).to_contain_text(
                "summit", ignore_case=True, timeout=SLOW
            )
            await expect(page.locator("#stop")).to_be_hidden(timeout=SLOW)
            await page.click("#talk")
            await expect(page.locator("#log")).to_contain_text("Thursday", timeout=SLOW)
            await expect(page.locator("#status")).to_have_text("Speaking", timeout=SLOW)
            while not any('"played"' in frame for frame in sent if isinstance(frame, str)):
                await page.wait_for_timeout(100)
            await expect(page.locator(".user", has_text="Thursday")).to_have_count(1)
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
        await expect(page.locator(".error")).to_contain_text("not signed in")
        await page.goto(url)
        await ask(page, "Hello!")
        await expect(page.locator(".assistant").last).not_to_be_empty(timeout=SLOW)
        await expect(page.locator("#stop")).to_be_hidden(timeout=SLOW)
        await expect(page.locator(".error")).to_have_count(0)

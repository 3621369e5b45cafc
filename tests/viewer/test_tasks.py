"""What an operator comes to do, in real Chromium, on an encrypted store and on PostgreSQL with S3."""

import asyncio
import re
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
import pytest_asyncio
from playwright.async_api import expect

from multimodal_kit import HistoryError
from multimodal_kit.testing import call
from tests.storage.backends import Backend
from tests.viewer.looking import loaded, pixel, viewing
from tests.viewer.scenes import INSTRUCTIONS, UPLOAD, everything, pay, saying

pytestmark = pytest.mark.asyncio(loop_scope="session")


@pytest_asyncio.fixture(
    scope="module", loop_scope="session", params=["encrypted folder", "servers"]
)
async def site(request, tmp_path_factory):
    backend = Backend(request.param, tmp_path_factory.mktemp("viewer"))
    store = backend.open()
    ids = await everything(store)
    async with viewing(backend.open()) as url:
        yield SimpleNamespace(url=url, ids=ids, store=store, backend=backend)
    await backend.aclose()


def listed(page):
    return page.locator("tbody th code")


async def open_session(page, site, name, user="alice", tab="session"):
    await page.goto(f"{site.url}/{tab}?user={user}&session={name}")


async def open_trace(page, site, name):
    await page.goto(f"{site.url}/trace?id={site.ids[name]}")


async def enter(field, text):
    await field.fill(text)
    async with field.page.expect_navigation():
        await field.press("Enter")


async def test_sessions_have_titles_and_can_be_searched_and_sorted(page, site):
    await page.goto(site.url)
    await expect(page.get_by_role("link", name="Good morning")).to_be_visible()
    for column, from_end in ("Cost", 1), ("Time", 3):
        await page.get_by_role("link", name=column).click()
        await expect(page.locator("[aria-sort]")).to_contain_text(column)
        cells = page.locator(f"tbody td:nth-last-child({from_end})")
        units = {"ms": 0.001, "s": 1, "": 1}
        figures = [re.fullmatch(r"\$?([\d.]+) ?(\w*)", x) for x in await cells.all_inner_texts()]
        values = [float(found[1]) * units[found[2]] for found in figures if found]
        assert values == sorted(values, reverse=True)
        assert values[0] > values[-1]
    await enter(page.get_by_label("Words", exact=True), "zEPPELIN never")
    await expect(listed(page)).to_have_text(["damaged"])
    await expect(page.locator("mark")).to_have_text(["Never", "Zeppelin"])
    await page.get_by_role("link", name="Good morning").click()
    await expect(page.locator("#turn-3")).to_be_focused()


async def test_filters_count_every_turn_ignore_case_and_take_a_date(page, site):
    today = f"{datetime.now(UTC):%Y-%m-%d}"
    for query, names in {
        "status=Error": ["poster", "typed", "weather", "damaged"],
        "status=failed+tool": ["weather"],
        "model=SCRIPTED:First": ["poster"],
        "model=first": ["poster"],
        "model=firs": [],
        "user=carol&since=2020-01-01": ["weather"],
        "user=carol&until=2020-01-01": [],
    }.items():
        await page.goto(f"{site.url}/?{query}")
        await expect(listed(page)).to_have_text(names)
    await enter(page.get_by_label("To (UTC)"), today)
    await expect(listed(page)).to_have_text(["weather"])
    await page.goto(f"{site.url}/traces?model=scripted:first")
    await expect(listed(page)).to_have_text([site.ids["poster"][:12]])
    await expect(page.locator("tbody")).to_contain_text("Make a cool-toned poster")


async def test_a_turn_that_failed_on_its_upload_keeps_its_place_and_shows_its_error(page, site):
    await open_session(page, site, "damaged", "bob")
    await expect(page.locator("#turn-2 .error")).to_contain_text("MediaError")
    await expect(page.locator("#turn-3")).to_contain_text("Never mind")
    await page.keyboard.type("jjjk")
    await page.keyboard.press("Enter")
    await expect(page.locator("h1")).to_contain_text("turn 2")


async def test_a_failed_turn_opens_on_its_error(page, site):
    await open_trace(page, site, "typed")
    await expect(page.locator("main > .error")).to_contain_text("OutputError")
    await expect(page.locator("main > .error")).to_be_in_viewport()
    await expect(page.locator(".detail")).to_contain_text("About forty.")
    await expect(page.locator("[data-role=user]")).to_have_count(1)  # the retries are the library's
    await expect(page.locator(".detail [data-tone=ok]")).to_have_count(0)


async def test_a_short_id_or_a_request_id_opens_its_trace(page, site):
    await page.goto(f"{site.url}/traces?user=carol")
    for text in await listed(page).first.inner_text(), " req-7 ":
        await enter(page.get_by_label("request id"), text)
        assert page.url.endswith(site.ids["asked"])
    await enter(page.get_by_label("request id"), "walrus")
    await expect(listed(page)).to_have_text(["album"])


async def test_pictures_zoom_to_their_true_size_and_keep_their_transparency(page, site):
    await open_session(page, site, "files", "bob")
    zoomed = page.locator("dialog img")
    for name in "heic", "tiff":
        await page.get_by_alt_text(name, exact=True).click()
        assert await loaded(zoomed) == (5712, 240)
        await page.get_by_role("button", name="1:1").click()
        await expect(page.locator("dialog output")).to_have_text("5712×240 at 100%")
        before = (await zoomed.bounding_box())["x"]
        await page.keyboard.press("ArrowRight")
        assert (await zoomed.bounding_box())["x"] < before
        await page.keyboard.press("Escape")
    clear = page.get_by_alt_text("clear")
    assert (await pixel(clear, 5, 5))[3] == 0
    await expect(clear).to_have_css("background-image", re.compile("conic-gradient"))


async def test_a_voice_note_shows_the_transcript_that_went_in_its_place(page, site):
    await open_trace(page, site, "voice")
    await expect(page.locator("[data-side=Sent]")).to_contain_text("moved to Thursday")
    await expect(page.locator("main")).not_to_contain_text(re.compile("not sent", re.IGNORECASE))


async def test_a_region_is_shown_as_the_region(page, site):
    await open_trace(page, site, "region")
    await expect(page.locator(".instructions")).to_have_text(INSTRUCTIONS)
    card = page.locator(".card").first
    assert await loaded(card.locator("[data-side=Sent] img")) == (60, 40)
    whole, frame = [await card.locator(x).first.bounding_box() for x in ("img", ".region")]
    assert frame["width"] == pytest.approx(whole["width"] / 2, abs=1)
    assert await loaded(page.locator("[data-role=tool] img")) == (60, 40)


async def test_a_trimmed_call_shows_its_notice_what_was_recalled_and_every_picture(page, site):
    await open_trace(page, site, "album")
    await expect(page.locator(".notice")).to_contain_text("are left out")
    await expect(page.locator(".notice")).to_contain_text("Ninety snaps.")
    tally = await page.locator(".facts", has_text="90 assets").inner_text()
    assert "not mentioned" in tally
    labelled = re.search(r"(\d+) as a label", tally)[1]
    await expect(page.locator(".span[aria-current]")).to_contain_text(f"label only ×{labelled}")
    await expect(page.locator(".detail > .recalled")).to_contain_text("locker code is 4417")
    assert sum(map(int, re.findall(r"\d+", tally)[1:])) == 90
    await expect(page.locator(f"[data-key={UPLOAD}]").first).to_contain_text("the message names it")
    await page.get_by_text("Messages sent").click()
    await expect(page.locator(".request .message").last).to_contain_text("locker code is 4417")


async def test_a_pdf_is_read_page_by_page(page, site):
    await open_session(page, site, "files", "bob")
    await page.get_by_alt_text("report, page 2", exact=True).click()
    title = page.locator("dialog b")
    await page.get_by_role("button", name="Next page").click()
    await expect(title).to_have_text("report, page 3")
    await page.keyboard.press("PageUp")
    await page.keyboard.press("ArrowLeft")
    await expect(title).to_have_text("report, page 1")
    await page.get_by_label("Page", exact=True).fill("11")
    await page.keyboard.press("Enter")
    await expect(title).to_have_text("report, page 11")
    assert min(await loaded(page.locator("dialog img"))) > 1000


async def test_a_turn_is_reached_by_its_number(page, site):
    await open_session(page, site, "long")
    await enter(page.get_by_label("Go to turn"), "163")
    await expect(page.get_by_text("Question 163")).to_be_in_viewport()


@pytest.mark.parametrize("width", [1280, 390])
async def test_a_call_low_in_a_long_tree_opens_with_its_detail_in_view(page, site, width):
    await page.set_viewport_size({"width": width, "height": 800})
    await open_trace(page, site, "tree")
    await page.locator("a.span", has_text="lookup").last.click()
    await expect(page.locator(".detail h2")).to_have_text("tool lookup")
    for part in ".detail h2", ".span[aria-current]":
        await expect(page.locator(part)).to_be_in_viewport()
    assert await page.evaluate("document.documentElement.scrollWidth") == width


async def test_lineage_runs_through_a_deleted_step_and_leads_to_its_turn(page, site):
    await open_session(page, site, "poster", tab="lineage")
    await expect(page.locator(".graph path")).to_have_count(2)
    await page.get_by_title(f"gen_v1_crop, from {UPLOAD}").click()
    await expect(page.locator("[data-side=After]")).to_contain_text("Deleted")
    await page.get_by_role("link", name="Turn 1", exact=True).click()
    await expect(page.locator("#turn-1")).to_be_focused()


async def test_rewound_and_forked_turns_show_as_such(page, site):
    await open_session(page, site, "drafts")
    await expect(page.locator(".turn", has_text="rewound")).to_contain_text(["Name a shape"])
    assert await loaded(page.locator("#turn-2 img")) == (64, 48)
    await expect(page.locator("#turn-3")).to_contain_text("Name an animal")
    await page.get_by_role("navigation", name="Session").get_by_text("Traces").click()
    await expect(page.locator("tr", has_text="Name a shape")).to_contain_text("rewound")
    await open_session(page, site, "drafts-2")
    await expect(page.locator(".turn", has_text="from drafts")).to_contain_text(["Name a colour"])
    await expect(page.get_by_role("link", name="drafts", exact=True)).to_be_visible()


async def test_a_turn_shows_that_it_runs_waits_and_died_without_a_reload(page, site):
    session, store = site.store.session("live", user="dave"), site.store
    called, answer = asyncio.Event(), asyncio.Event()

    async def slowly(request):
        called.set()
        await answer.wait()
        answer.clear()
        called.clear()
        return call("pay", dollars=7)

    async def states():
        rows = [await page.request.get(f"{site.url}/{name}?user=dave") for name in ("", "traces")]
        return [re.findall(r'"badge" [^>]+>([^<]+)', await row.text()) for row in rows]

    first = asyncio.create_task(saying(slowly, tools=[pay]).run("Pay it", session=session))
    await called.wait()
    await open_session(page, site, "live", "dave")
    await expect(page.locator("#turn-1 .badge").first).to_have_text("running")
    assert await states() == [["running"], ["running"]]
    assert ">Pay it</a>" in await (await page.request.get(f"{site.url}/traces?user=dave")).text()
    answer.set()
    (waiting,) = (await first).pending
    await expect(page.locator("#turn-1 .badge").first).to_have_text("waiting for approval")
    assert await states() == [["waiting"], ["waiting"]]
    with pytest.raises(HistoryError):
        await saying("No.").resume(session, {"mistyped": True})
    assert await states() == [["waiting", "error"], ["error", "waiting"]]

    second = asyncio.create_task(saying(slowly, tools=[pay]).resume(session, {waiting.id: True}))
    await called.wait()
    site.backend.sql("UPDATE spaces SET held_until = 1 WHERE holder IS NOT NULL")
    await expect(page.locator(".turn .facts > :first-child")).to_have_text(["ok", "error", "died"])
    await saying("Here.").run("Are you there?", session=store.session("live", user="dave"))
    second.cancel()
    await asyncio.gather(second, return_exceptions=True)
    await page.reload()
    await expect(page.locator(".turn .facts > :first-child")).to_have_text(
        ["ok", "error", "died", "ok"]
    )
    assert (await states())[0] == ["died", "error"]
    await session.delete()

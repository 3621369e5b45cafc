"""Rich display, in a real kernel and in an IPython shell."""

import random
import re

import nbformat
import pytest
from IPython.core.interactiveshell import InteractiveShell
from nbclient import NotebookClient
from PIL import Image
from traitlets.config import Config

from multimodal_kit import Agent, Media, Message, Store
from multimodal_kit.testing import ScriptedModel
from multimodal_kit.web import notebook
from tests.media.fixtures import photo, recording, saved, tone
from tests.pictures import picture
from tests.viewer.scenes import MEDIA


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell = InteractiveShell(config=Config({"HistoryManager": {"enabled": False}}))
    notebook.register(shell)
    yield shell
    shell.restore_sys_module_state()
    shell.cleanup()


def shown(shell, value):
    return shell.display_formatter.format(value)[0]["text/html"]


@pytest.mark.asyncio(loop_scope="session")
async def test_the_tour_runs_and_what_it_shows_loads_and_plays(page):
    tour = nbformat.read(MEDIA.parent / "tour.ipynb", 4)
    await NotebookClient(tour, resources={"metadata": {"path": MEDIA.parent}}).async_execute()
    outputs = [output for cell in tour.cells for output in cell.get("outputs", ())]
    rich = [output.data["text/html"] for output in outputs if "data" in output]
    assert len(rich) == 11
    assert len(nbformat.writes(tour)) < 600_000

    await page.set_content("<hr>".join(rich))
    widths = "all => Promise.all(all.map(async img => (await img.decode(), img.naturalWidth)))"
    assert len(await page.locator("img").evaluate_all(widths)) == 8
    for kind in "audio", "video":
        await page.locator(kind).evaluate("player => player.play()")
    text = await page.inner_text("body")
    for words in "36.72", "429", "sent as text", "was deleted or has expired":
        assert words in text


async def test_large_files_give_small_outputs(shell):
    assets, noise = Store().library("alice"), random.Random(0).randbytes
    frames = [Image.frombytes("RGB", (320, 180), noise(172_800)) for _ in range(20)]
    files = {
        "<img": saved(photo((4000, 3000))),
        "<audio": recording("wav", audio="pcm_s16le", pcm=tone(120)),
        "<img.*<audio": recording("mp4", video="h264", audio="aac", pcm=tone(4), pictures=frames),
    }
    for elements, file in files.items():
        output = shown(shell, await assets.add(file))
        assert re.search(elements, output)
        assert len(output) < min(len(file) / 3, 200_000)


async def test_a_long_session_keeps_to_a_budget_and_favours_the_newest(shell):
    session = Store().session("chat", user="alice")
    for seed in range(40):
        noise = Image.frombytes("RGB", (320, 320), random.Random(seed).randbytes(307_200))
        await session.append(Message.user("word " * 5000, await session.assets.add(noise)))
    output = shown(shell, session)
    assert len(output) < 800_000
    assert 'alt="user_upload_040"' in output
    assert "the last 30 are shown" in output


async def test_a_message_takes_its_picture_from_its_own_session_only(shell):
    store = Store()
    red, blue = (store.session(name, user="alice") for name in ("red", "blue"))
    for session in red, blue:
        await session.append(Message.user(await session.assets.add(picture(session.id))))
    (message,) = await blue.messages()
    shell.user_ns["red"] = red
    assert "<img" not in shown(shell, message)
    shell.user_ns["blue"] = blue
    own = re.search('src=".*?"', shown(shell, await blue.assets.get("user_upload_001")))[0]
    assert own in shown(shell, message)


async def test_names_and_answers_stay_text(shell):
    file = Media(picture(), filename="<i id=mine>.png")
    reply = await Agent(ScriptedModel("<i id=mine>")).run("<i id=mine>", file)
    for value in reply, reply.session:
        assert "&lt;i id=mine&gt;" in shown(shell, value)
        assert "<i id" not in shown(shell, value)

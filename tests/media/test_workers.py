"""The worker processes in which files are read: their limits, their fairness and where they run."""

import asyncio
import os
import subprocess
import sys
import time
from functools import partial
from io import BytesIO

import psutil
import pytest

from multimodal_kit import Limits, MediaError, MediaLimitError, Store, media
from multimodal_kit.limits import MB
from multimodal_kit.media import _workers
from tests.media import fixtures as make
from tests.media.pdfs import raw_pdf

PLAIN = make.pdf(["Plain"])
SLOW_SVG = make.svg(
    '<filter id="f"><feTurbulence baseFrequency="0.01" numOctaves="100000"/></filter>'
    '<rect width="200" height="100" filter="url(#f)"/>'
)


def nested_forms(depth):
    """A page that draws ten forms, each of which draws ten more."""
    form = "/Subtype/Form/BBox[0 0 600 800]"
    forms = [
        (f"{form}/Resources<</XObject<</X {6 + n} 0 R>>>>", "/X Do " * 10) for n in range(depth)
    ]
    return raw_pdf("/X Do", "/XObject<</X 5 0 R>>", [*forms, (form, "0 0 500 500 re f")])


def workers():
    return [p for p in psutil.Process().children() if "_workers" in " ".join(p.cmdline())]


def read(data, **limits):
    return media.document_pages(BytesIO(data), media.PDF, Limits(**limits))[0].text


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.02)


@pytest.fixture(autouse=True)
def no_workers():
    _workers.shut_down()


def test_one_worker_reads_file_after_file_and_is_replaced_if_it_dies():
    assert read(PLAIN) == "Plain"
    (first,) = workers()
    with pytest.raises(MediaError, match="damaged"):
        read(PLAIN[:400])
    assert (read(PLAIN), workers()) == ("Plain", [first])
    first.kill()
    while first.status() != psutil.STATUS_ZOMBIE or first.num_threads() > 1:
        time.sleep(0.01)
    assert read(PLAIN) == "Plain"


def test_a_crash_is_an_error_for_that_file_alone():
    with pytest.raises(MediaError, match="crashed"):
        _workers.run(os.abort)
    with pytest.raises(MediaError):
        media.inspect(BytesIO(make.svg("<g>" * 5000 + "</g>" * 5000)))
    assert read(PLAIN) == "Plain"


def test_what_a_reader_prints_does_not_spoil_its_result():
    assert _workers.run(os.write, 1, b"noise") == 5


def test_a_file_is_stopped_at_its_time_or_its_memory():
    with pytest.raises(MediaLimitError, match="conversion_timeout"):
        media.inspect(BytesIO(SLOW_SVG), limits=Limits(conversion_timeout=0.3))
    with pytest.raises(MediaLimitError, match="conversion_memory"):
        read(nested_forms(7), conversion_memory=100 * MB)
    assert not workers()


async def test_a_cancel_ends_the_work():
    adding = asyncio.create_task(Store().library("alice").add(SLOW_SVG))
    await until(lambda: workers() and sum(workers()[0].cpu_times()[:2]) > 0.4)
    adding.cancel()
    with pytest.raises(asyncio.CancelledError):
        await asyncio.wait_for(adding, 10)
    await until(lambda: not workers())


async def test_one_users_slow_files_keep_nobody_else_waiting():
    store = Store()
    slow = [
        asyncio.create_task(store.session(f"chat-{n}", user="mallory").assets.add(SLOW_SVG))
        for n in range(40)
    ]
    await until(lambda: len(workers()) == _workers.WARM_WORKERS)
    async with asyncio.timeout(30):
        added = await asyncio.gather(
            *(store.library(f"user-{n}").add(data) for n, data in enumerate([PLAIN, b"text"] * 10))
        )
    assert [asset.pages for asset in added] == [1] * 20
    assert not any(task.done() for task in slow)
    for task in slow:
        task.cancel()
    await asyncio.wait(slow)
    await until(lambda: len(workers()) <= _workers.WARM_WORKERS)


async def test_the_limits_of_a_store_reach_work_that_takes_none():
    draw = partial(media.open_image, SLOW_SVG)
    with pytest.raises(MediaLimitError, match="conversion_timeout"):
        await media.run_in_thread(draw, limits=Limits(conversion_timeout=0.2))


def test_a_script_runs_once_and_its_daemonic_and_forked_children_can_read(tmp_path):
    (tmp_path / "a.pdf").write_bytes(PLAIN)
    (script := tmp_path / "script.py").write_text("""
import multiprocessing, sys
import psutil
from multimodal_kit import media

def count(name):
    print(name, media.inspect(open("a.pdf", "rb")).pages, flush=True)

count("parent")
child = multiprocessing.get_context("fork").Process(target=count, args=["child"], daemon=True)
child.start()
child.join()
count("parent")
print("pypdfium2" in sys.modules, *(p.pid for p in psutil.Process().children()))
""")
    *words, worker = subprocess.check_output(
        [sys.executable, script], cwd=tmp_path, text=True
    ).split()
    assert words == ["parent", "1", "child", "1", "parent", "1", "False"]
    assert not psutil.pid_exists(int(worker))


def test_a_frozen_application_is_not_started_again(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert (read(PLAIN), workers()) == ("Plain", [])


def test_under_uwsgi_the_environments_own_python_is_started(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/usr/bin/uwsgi")
    assert (read(PLAIN), len(workers())) == ("Plain", 1)


def test_a_python_that_cannot_start_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    with pytest.raises(MediaError, match=r"Cannot start .*python"):
        read(PLAIN)

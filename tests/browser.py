"""Real Chromium for tests: `from tests.browser import page`, then take `page` as a fixture."""

import contextlib
import shutil

import pytest
from playwright.async_api import async_playwright

# Without these Chromium calls its maker's services as it starts.
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


@contextlib.asynccontextmanager
async def chromium(*flags):
    """A headless browser that reaches loopback only. Skips the test when none is installed."""
    program = shutil.which("chromium")
    if program is None:
        pytest.skip("needs chromium on PATH; .ci/browser installs it")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=[*OFFLINE, *flags])
        try:
            yield browser
        finally:
            await browser.close()


@pytest.fixture
async def page():
    """A tab in a new browser. An uncaught error in the page's scripts fails the test."""
    async with chromium("--autoplay-policy=no-user-gesture-required") as browser:
        tab = await browser.new_page(viewport={"width": 1280, "height": 800})
        errors = []
        tab.on("pageerror", errors.append)
        yield tab
    assert not errors

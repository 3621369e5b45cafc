"""Real Chromium for tests. Those that take the `page` fixture run on the session's event loop."""

import contextlib
import shutil

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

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
PATIENCE = 60_000  # ms, which only a failure or a very busy machine uses up
expect.set_options(timeout=PATIENCE)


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


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def browser():
    async with chromium("--autoplay-policy=no-user-gesture-required") as launched:
        yield launched


@pytest_asyncio.fixture(loop_scope="session")
async def page(browser):
    """A tab with storage of its own. An uncaught error in any tab's scripts fails the test."""
    async with await browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        context.set_default_timeout(PATIENCE)
        errors = []
        context.on("weberror", lambda error: errors.append(error.error.stack))
        yield await context.new_page()
    assert not errors

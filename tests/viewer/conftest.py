"""One browser for all of the viewer's tests. Those that use it run on the session's event loop."""

import pytest_asyncio

from tests.browser import chromium


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def browser():
    async with chromium("--autoplay-policy=no-user-gesture-required") as launched:
        yield launched


@pytest_asyncio.fixture(loop_scope="session")
async def page(browser):
    """A new tab. An uncaught error in the page's scripts fails the test."""
    tab, errors = await browser.new_page(viewport={"width": 1280, "height": 800}), []
    tab.on("pageerror", errors.append)
    yield tab
    await tab.close()
    assert not errors

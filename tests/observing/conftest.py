import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.harness import PATIENCE

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("the dashboard's browser tests need chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """Opens a page. It must raise no error, break no rule of its policy, and ask no other host."""
    pages, faults = [], []

    def note(message):
        if "/api/run?" not in message.location["url"]:  # which fails while no server is up
            faults.append(message.text)

    def visit(url, **options):
        pages.append(page := browser.new_page(**options))
        own = url.partition("?")[0]
        page.on("pageerror", faults.append)
        page.on("console", note)
        page.on("request", lambda asked: asked.url.startswith(own) or faults.append(asked.url))
        assert "default-src 'none'" in page.goto(url).headers["content-security-policy"]
        return page

    yield visit
    for page in pages:
        page.close()
    assert not faults

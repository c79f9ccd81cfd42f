import shutil
from pathlib import Path

import pytest
from helpers import require


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    require(program := shutil.which("chromium") or shutil.which("google-chrome"), "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def opened(browser):
    """Opens a page's HTML on a phone's screen, and fails the test on any console message or request."""
    context = browser.new_context(viewport={"width": 375, "height": 700})
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    page, file, complaints = context.new_page(), Path("report.html").resolve(), []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.on("request", lambda sent: sent.url.startswith(("data:", file.as_uri())) or complaints.append(sent.url))

    def open_html(html):
        file.write_text(html, encoding="utf-8")
        page.goto(file.as_uri())
        return page

    yield open_html
    context.close()
    assert not complaints

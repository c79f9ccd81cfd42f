import shutil
from pathlib import Path

import pytest
from helpers import require

PHONE = {"width": 375, "height": 700}


@pytest.fixture(scope="module")
def tab():
    """One tab for all of a module's tests, as a new one is slow to open.

    It does not outlive the module, since its event loop would keep other tests from running theirs.
    """
    from playwright.sync_api import sync_playwright

    require(program := shutil.which("chromium") or shutil.which("google-chrome"), "Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield browser.new_page(viewport=PHONE, permissions=["clipboard-read", "clipboard-write"])


@pytest.fixture
def opened(tab):
    """Opens a page's HTML on a phone's screen, and fails the test on any console message or request."""
    file, complaints = Path("report.html").resolve(), []
    listeners = {
        "console": lambda message: complaints.append(message.text),
        "pageerror": lambda error: complaints.append(error),
        "request": lambda sent: sent.url.startswith(("data:", file.as_uri())) or complaints.append(sent.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def open_html(html):
        file.write_text(html, encoding="utf-8")
        tab.goto(file.as_uri())
        return tab

    yield open_html
    tab.mouse.move(0, 0)
    tab.emulate_media(color_scheme="light")
    tab.set_viewport_size(PHONE)
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not complaints

"""Rendering of HTML pages in Chromium."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def open_in_browser(path):
    """Yield the page at `path`, opened in Chromium.

    Assert that it fits phone and desktop viewports, and causes no further request, console message, error or
    dialog.
    """
    events = []
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])
        page = browser.new_page(offline=True)
        for event_type in ("console", "pageerror", "dialog", "request"):
            page.on(event_type, lambda event: events.append(getattr(event, "url", event)))
        page.goto(path.as_uri())
        for width in (360, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        yield page
        browser.close()
    assert events == [path.as_uri()]

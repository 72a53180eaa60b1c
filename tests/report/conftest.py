import os

import pytest

from tests.report.browser import CHROMIUM, chromium


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    with chromium() as browser:
        yield browser


@pytest.fixture
def open_page(browser):
    """Open reports, which must log nothing and fetch nothing, whatever a test does with them."""
    pages, events = [], []

    def open_report(path, **options):
        pages.append(page := browser.new_page(**options))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda payload: events.append(payload))
        allowed = (path.as_uri(), "data:")
        page.on("request", lambda r: r.url.startswith(allowed) or events.append(r.url))
        page.goto(path.as_uri())
        return page

    yield open_report
    for page in pages:
        page.close()
    assert events == []
